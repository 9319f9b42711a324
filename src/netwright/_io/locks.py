"""A lock on a folder that lasts exactly as long as the process that took it.

It belongs to one open file, so the process may open, copy or archive the lock file without losing
it. Forked children, such as loader workers, let go of it, so they cannot hold it after a kill.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_BUSY = {errno.EAGAIN, errno.EACCES, errno.EDEADLK}
_LOCAL_LOCKS = re.compile(r"^fuse(?!blk)|nolock|local_lock=(all|flock)|localflock|nobrl")
_held: set[int] = set()


class BusyError(Exception):
    """Another process, or another block of this one, holds the lock."""


@contextmanager
def locked(path: str) -> Iterator[bool]:
    """Hold the lock file at `path`. Yield False if its file system has no locks."""
    process = os.getpid()
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        is_locked = True
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in _BUSY:
                raise BusyError(path) from None
            is_locked = False
        yield is_locked
    finally:
        if os.getpid() == process:
            _held.remove(descriptor)
            os.close(descriptor)


def has_local_locks(folder: str) -> bool:
    """Recognise a mount that grants a lock, and tells no other machine of it.

    The kernel does so for gcsfuse, Mountpoint and most other FUSE file systems.
    """
    import psutil

    real = Path(os.path.realpath(folder))
    mounts = (m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint))
    mount = max(reversed([*mounts]), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(mount and _LOCAL_LOCKS.search(f"{mount.fstype} {mount.opts}"))


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _let_go() -> None:
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
