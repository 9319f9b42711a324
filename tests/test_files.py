"""The atomic writer and the first look at a file, which every package relies on."""

import os
import signal
import subprocess
import sys

import pytest

from netwright._io.files import is_temporary, read_head, replacing
from netwright.errors import FileError

WRITER = """
import os, resource, signal, sys
from netwright._io.files import replacing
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


def test_a_kill_leaves_the_old_file_and_a_recognisable_temporary(old):
    assert subprocess.run([sys.executable, "-c", WRITER, old, "10"]).returncode == -signal.SIGKILL
    assert old.read_bytes() == b"old"
    assert sorted(is_temporary(path.name) for path in old.parent.iterdir()) == [False, True]


def test_a_write_that_runs_out_of_room_leaves_only_the_old_file(old):
    command = [sys.executable, "-c", WRITER, old, "5000"]
    assert (
        "Any old file is unchanged" in subprocess.run(command, capture_output=True).stderr.decode()
    )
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
