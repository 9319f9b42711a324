"""A lock on a folder that lasts exactly as long as the process that took it.

It belongs to one open file, so the process may open, copy or archive the lock file without losing
it. Forked children, such as loader workers, let go of it, so they cannot hold it after a kill.
"""

import errno
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_BUSY = {errno.EAGAIN, errno.EACCES, errno.EDEADLK}
_held: set[int] = set()


class BusyError(Exception):
    """Another process, or another block of this one, holds the lock."""


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold the lock file at `path`. Where the file system has no locks, warn and go on."""
    descriptor, process = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), os.getpid()
    _held.add(descriptor)
    try:
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in _BUSY:
                raise BusyError(path) from None
            warnings.warn(
                f"{os.path.dirname(path)} cannot be locked ({error.strerror}), so a second "
                "process in it would go unnoticed. Start only one run there at a time.",
                stacklevel=3,
            )
        yield
    finally:
        if os.getpid() == process:
            _held.remove(descriptor)
            os.close(descriptor)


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
