"""Atomic writes, locks, literal paths and kinds of file, which every package relies on."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import sys
import time

import pytest

import netwright as nw
from netwright._io.files import is_temporary, read_head, replacing, sync_file
from netwright._io.kinds import kind_of
from netwright._io.locks import BusyError, locked
from netwright.errors import ArgumentError, FileError
from tests.checkpoint.test_checkpointer import count_to
from tests.processes import finish, run, started, wait_for

WRITER = """
import os, resource, signal, sys
from netwright._io.files import replacing
sys.stderr = sys.stdout  # a pipe, which the limit below does not cut short
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with replacing(sys.argv[1]) as temporary:
    temporary.write_bytes(bytes(int(sys.argv[2])))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old é.bin"
    path.write_bytes(b"old")
    return path


def test_a_kill_leaves_the_old_file_and_a_temporary_that_goes_once_it_is_stale(old):
    run("-c", WRITER, old, "10", status=-signal.SIGKILL, preload="base")
    assert old.read_bytes() == b"old"
    (temporary,) = (path for path in old.parent.iterdir() if is_temporary(path.name))
    for age, stays in (3600, True), (2 * 86400, False):
        os.utime(temporary, (time.time() - age,) * 2)
        finish("-c", "import netwright as nw; nw.save(1, 'other')", cwd=old.parent, preload="base")
        assert temporary.exists() == stays


def test_a_write_that_runs_out_of_room_leaves_only_the_old_file(old):
    refusal = run("-c", WRITER, old, "5000", status=1, preload="base").stdout
    assert "Any old file is unchanged" in refusal
    assert [path.read_bytes() for path in old.parent.iterdir()] == [b"old"]


def test_a_link_is_written_through_and_permissions_are_kept(old):
    link = old.with_name("link")
    link.symlink_to(old)
    old.chmod(0o640)
    with replacing(link) as temporary:
        temporary.write_bytes(b"new")
    assert link.is_symlink()
    assert (old.read_bytes(), old.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="pipe or device"):
        read_head(tmp_path / "pipe")


def refusing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def test_a_run_works_on_a_mount_without_locks_modes_or_folder_syncs(tmp_path, monkeypatch):
    fsync, unsupported = os.fsync, refusing(errno.ENOTSUP)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "chmod", unsupported)
    monkeypatch.setattr(
        os, "fsync", lambda fd: unsupported() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd)
    )
    for stop in 2, 4:
        assert count_to(tmp_path, stop, keep=1).resumed == (stop == 4)
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(FileError, match="Input/output error"):
        nw.save(1, tmp_path / "file")


def test_on_macos_the_drives_cache_is_flushed(old, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(os, "fsync", lambda _: calls.append("fsync"))
        for control in lambda _, request: calls.append(request), refusing(errno.ENOTSUP):
            patch.setattr(fcntl, "fcntl", control)
            sync_file(old)
    assert calls == [51, "fsync"]


HOLDER = """
import os, shutil, sys, time
from netwright._io.locks import locked
with locked(sys.argv[1]):
    shutil.copy(sys.argv[1], sys.argv[1] + ".copy")
    if not os.fork():
        print("child", os.getpid(), flush=True)
    time.sleep(600)
"""


def test_a_lock_outlives_a_copy_of_its_file_and_not_its_process(tmp_path):
    with started("-c", HOLDER, lock := str(tmp_path / "lock"), preload="base") as holder:
        child = int(wait_for(holder, "child").split()[1])
        try:
            with pytest.raises(BusyError), locked(lock):
                pass
            holder.kill()
            holder.wait()
            with locked(lock):
                os.kill(child, 0)  # it lives on, as a loader's worker does for a while
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("scheme", ["", "memory://", "simplecache::memory://", "local://"])
def test_no_character_of_a_path_is_a_pattern(tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    nw.save(0, f"{scheme}{tmp_path}/first")
    folders = [f"{scheme}{tmp_path}/{name}" for name in ("a1", "a[12]", "a?", "*")]
    for number, folder in enumerate(folders):
        count_to(folder, 4 + number, keep=1)
    for number, folder in enumerate(folders):
        assert nw.load(folder, key="log") == {"n": 4 + number}
    assert len(os.listdir(tmp_path)) == (0 if "memory" in scheme else 5)


def test_a_chained_url_reaches_into_a_zip_file(tmp_path):
    count_to(tmp_path / "run", 3)
    shutil.make_archive(tmp_path / "all", "zip", tmp_path, "run")
    assert nw.load(f"zip://run::file://{tmp_path}/all.zip", key="log") == {"n": 3}
    with pytest.raises(FileError, match="can only be read"):
        nw.save(1, f"zip://new::file://{tmp_path}/all.zip")


def test_usage_errors_do_not_blame_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nw.save({"a": 1}, "file")
    with pytest.raises(ArgumentError, match="key is a list"):
        nw.load("file", key=["a"])
    with pytest.raises(ArgumentError, match="Pass the URL as a string"):
        nw.Checkpointer(tmp_path / "s3://bucket/run", {})


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.onnx", b"\x08\0\0\0\0\0\0\0{}", "archive"),
        ("model.pb", b"\x08\x09", "onnx"),
        ("net.prototxt", b"name: 'a'", "caffe2"),
        ("cut.safetensors", b"\x08\0", "archive"),
        ("last.ckpt", b"PK\x03\x04", "pickle"),
        ("batch.npz", b"PK\x03\x04", "npz"),
        ("notes", b"text", "unknown"),
        ("net/predict_net.pbtxt", b"", "caffe2"),
        ("a.safetensors/step-000000001.safetensors", b"", "run"),
        ("shards/index.safetensors", b"", "archive"),
        ("photos/a.png", b"", "folder"),
    ],
)
def test_kinds(tmp_path, name, content, kind):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert kind_of(tmp_path / name.partition("/")[0]) == kind
