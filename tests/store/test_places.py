"""Stores and mounts: one live run in each, no credentials shown, and few demands on them."""

import errno
import fcntl
import logging
import os
import traceback
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import netwright as nw
from netwright._io import leases, readers, storage
from netwright._io.urls import redacted
from netwright.archive._internal import Piece, Sharded, Snapshot
from netwright.errors import ArgumentError, CheckpointError, NetwrightError
from netwright.store._internal import Contents, Directory, Retention, Writer
from tests.processes import started, wait_for
from tests.store.runs import command, running
from tests.test_files import refusing

HOLDER = """
import sys, time
from netwright._io import leases
leases.RENEWAL = 0.02
with leases.Lease(sys.argv[1] + "/.leases"):
    print("held", flush=True)
    time.sleep(600)
"""


def mount(monkeypatch, folder, kind, options="rw"):
    mounts = [SimpleNamespace(mountpoint=str(folder), fstype=kind, opts=options)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.fixture(params=["store", "no locks", "fuse.gcsfuse", "nfs"])
def unlockable(request, tmp_path, monkeypatch):
    if request.param == "store":
        return f"local://{tmp_path}"
    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    else:  # these grant a lock that other machines do not see
        mount(monkeypatch, tmp_path, request.param, "rw,nolock" * (request.param == "nfs"))
    return tmp_path


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(unlockable, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL", 0.1)
    monkeypatch.setattr(leases, "PATIENCE", 600)
    with started("-c", HOLDER, tmp_path, preload="base") as holder:
        wait_for(holder, "held")
        with pytest.raises(CheckpointError, match="in use by another"), running(unlockable):
            pass
        holder.kill()
        holder.wait()
    with running(unlockable) as save:
        with pytest.raises(CheckpointError, match="in use by another"), running(unlockable):
            pass
        save(1, {})
    assert set(os.listdir(tmp_path)) - {".lock"} == {"step-000000001.safetensors"}


def test_a_run_that_falls_silent_is_taken_over_and_then_writes_nothing(monkeypatch):
    url = f"memory://{uuid.uuid4().hex}/run"
    monkeypatch.setattr(leases, "RENEWAL", 3600)
    with running(url, keep=1) as silent:
        silent(1, {"by": "first"})
        monkeypatch.setattr(leases, "_machine", lambda: "another")
        monkeypatch.setattr(leases, "_held", set())
        monkeypatch.setattr(leases, "PATIENCE", 0)
        with leases.Lease(f"{url}/.leases") as other:
            with pytest.raises(CheckpointError, match="taken over"):
                silent(2, {"by": "first"})
            assert other.is_held()
    assert [checkpoint.step for checkpoint in nw.checkpoints(url)] == [1]


@pytest.mark.parametrize(
    "url",
    [
        "sftp://ada:SECRET@host/run",
        "ftp://ada:a@/SECRET#1@host:21/run",
        "ftp:/ada:SECRET@host/run",
        "https://SECRET@host/run",
        "https://host:8080/a b.safetensors?X-Amz-Credential=SECRET%2F1&X-Amz-Signature=SECRET",
        "abfss://box@account.dfs.core.windows.net/run?sv=2024&sig=SECRET",
        "zip://run::sftp://ada:SECRET@host/all.zip",
    ],
)
def test_credentials_are_hidden_and_the_place_is_not(url):
    message = str(NetwrightError(f"{url}: it failed."))
    assert "SECRET" not in message
    assert message.endswith(": it failed.")
    assert "host" in message or "box@account" in message


@pytest.mark.parametrize("text", ["s3://bucket/run[1]/a?", "http://host:80/a@b", "a?b=c at 1:2@3"])
def test_other_text_is_left_alone(text):
    assert redacted(text) == text


class Vault(MemoryFileSystem):
    """A store whose URLs hold credentials, and whose errors repeat them."""

    protocol = "vault"
    is_down = False

    @classmethod
    def _strip_protocol(cls, path):
        if cls.is_down:
            raise ConnectionError("the key hunter22 was refused") from OSError(path)
        return super()._strip_protocol(path.rpartition("@")[2].partition("?")[0])


fsspec.register_implementation("vault", Vault, clobber=True)


@pytest.mark.parametrize("form", ["vault://ada:hunter22@{}/run", "vault://a@{}/run?sig=hunter22"])
def test_no_log_error_warning_or_output_shows_credentials(form, caplog, monkeypatch):
    url, shown = form.format(uuid.uuid4().hex), []
    with caplog.at_level(logging.INFO, "netwright"), running(url, keep=2) as save:
        paths = [save(step, {"w": np.ones(900)}) for step in range(3)]
    shown += caplog.messages, nw.checkpoints(url), command("inspect", url), command("verify", url)
    shown += command("inspect", paths[2]), command("verify", paths[2])
    Vault().pipe_file(paths[2], b"damaged")
    with pytest.warns(UserWarning, match="damaged") as warned:
        nw.load(url)
    shown.append(warned[0].message)
    monkeypatch.setattr(Vault, "is_down", True)
    with pytest.raises(NetwrightError, match="was refused") as caught:
        nw.load(url)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    shown += traceback.format_exception(caught.value)
    assert "pruned vault://" in caplog.text
    assert "hunter22" not in repr(shown)


def test_a_url_that_went_through_pathlib_never_becomes_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"memory://{uuid.uuid4().hex}/file"
    nw.save(7, Path(url))
    assert (nw.load(url), os.listdir()) == (7, [])
    for scheme in "s3", "gs", "abfss":
        assert storage.locate(Path(f"{scheme}://box/a") / "b") == f"{scheme}://box/a/b"
        with pytest.raises(ArgumentError, match="as a string"):
            storage.locate(Path(f"{scheme}://box/a").resolve())
    os.mkdir("s3:")  # as an earlier release made it
    with pytest.raises(ArgumentError, match="rename a local folder"):
        storage.locate(Path("s3://box/a"))


def save_shards(directory, steps):
    with closing(Writer(directory, Retention(keep=2))) as writer:
        for step in steps:
            token = uuid.uuid4().hex
            table = Sharded("float64", [2], [Piece(Piece.file_of(0, token), "t", [0], [2])])
            parts = {"archive": Snapshot({"t": table}), "shard": Snapshot({"t": np.ones(2) * step})}
            writer.begin(directory.name_of(step), Contents(parts, step, token))
        writer.wait()


def test_a_folder_in_a_store_counts_once_its_index_is_there():
    directory = Directory(url := f"memory://{uuid.uuid4().hex}/run")
    save_shards(directory, [1, 2, 3, 3])
    storage.touch(directory.path(f"{directory.name_of(4)}/{Piece.file_of(0, 'a')}"))
    assert nw.load(url, framework="numpy")["t"].tolist() == [3, 3]
    with directory.claimed():
        pass
    assert sorted(storage.names(url)) == [directory.name_of(2), directory.name_of(3)]
    assert len(storage.names(directory.path(directory.name_of(3)))) == 2


@pytest.mark.parametrize("kind", ["gcsfuse", "Mountpoint"])
def test_a_mount_that_cannot_rename(tmp_path, monkeypatch, kind):
    """gcsfuse renames no folders. Mountpoint renames nothing, and writes only in order."""
    replace = os.replace

    def rename(old, new):
        if kind == "Mountpoint" or os.path.isdir(old):
            refusing(errno.ENOSYS if kind == "Mountpoint" else errno.ENOTSUP)()
        replace(old, new)

    mount(monkeypatch, tmp_path, "fuse")
    monkeypatch.setattr(os, "replace", rename)
    monkeypatch.setattr(os, "rename", rename)
    directory = Directory(str(tmp_path))
    with directory.claimed():
        save_shards(directory, [1, 2, 3, 3])
        assert nw.load(tmp_path, framework="numpy")["t"].tolist() == [3, 3]
        directory.set_aside(directory.name_of(3))
    assert nw.load(tmp_path, framework="numpy")["t"].tolist() == [2, 2]
    assert [name[13:] for name in sorted(os.listdir(tmp_path))] == [
        "2.safetensors",
        "3.safetensors.damaged",
    ]


def test_a_file_that_windows_holds_open_is_pruned_later(tmp_path, monkeypatch):
    def in_use(_):
        error = PermissionError(errno.EACCES, "in use")
        error.winerror = 32
        raise error

    with running(tmp_path, keep=1) as save:
        save(1, {})
        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", lambda path: in_use(path) if "/step" in str(path) else None)
            save(2, {})
        assert len(nw.checkpoints(tmp_path)) == 2
        save(3, {})
    assert [checkpoint.step for checkpoint in nw.checkpoints(tmp_path)] == [3]


def spoil(path):
    """Change a byte, and leave the file's size and time as they were."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"\x07")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("place", ["disk", "store", "restart"])
def test_nothing_is_built_on_a_base_that_changed(tmp_path, place):
    url = f"memory://{uuid.uuid4().hex}/run" if place == "store" else tmp_path
    table = np.zeros((2000, 8))
    with ExitStack() as stack:
        save = stack.enter_context(running(url, incremental=True))
        base = save(1, {"table": table})
        save(2, {"table": table})
        if place == "restart":
            stack.close()
            save = stack.enter_context(running(url, incremental=True))
        if place == "store":
            store = fsspec.filesystem("memory")
            store.pipe_file(base, store.cat_file(base)[:-1] + b"\x07")
        else:
            spoil(base)
        table[0] = 1
        with pytest.warns(UserWarning, match="step-000000001.*damaged.*written in full"):
            newest = save(3, {"table": table})
    np.testing.assert_array_equal(nw.load(newest)["table"], table)


def test_a_shared_base_that_changed_is_written_anew(tmp_path):
    with running(tmp_path, "lightning", incremental=True, keep=None) as save:
        save(1, {"w": np.zeros(9000)}, name="1.ckpt")
        save(2, {"w": np.zeros(9000)}, name="2.ckpt")
        spoil(*tmp_path.glob("base-*"))
        assert not nw.load(save(3, {"w": np.zeros(9000)}, name="3.ckpt"))["w"].any()


def test_a_link_is_neither_built_on_nor_written_through(tmp_path):
    with running(tmp_path / "old") as save:
        old = Path(save(1, {"w": np.zeros(9000)}))
    before = old.read_bytes()
    for step in 1, 2:
        (run := tmp_path / str(step)).mkdir()
        (run / old.name).symlink_to(old)
        with running(run, incremental=True, keep=1) as save:
            assert nw.load(save(step, {"w": np.eye(1, 9000)[0]}))["w"].sum() == 1
    assert old.read_bytes() == before


def test_windows_maps_no_file_since_it_could_not_then_be_replaced(tmp_path, monkeypatch):
    nw.save(np.ones(9000), path := tmp_path / "file")
    windows = SimpleNamespace(**vars(os) | {"name": "nt"})
    del windows.preadv
    monkeypatch.setattr(readers, "os", windows)
    array = nw.load(path, mmap=True)
    assert array.all()
    assert str(path) not in Path("/proc/self/maps").read_text()
