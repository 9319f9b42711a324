"""Read files with clear errors, and write them so that a crash never leaves half of one.

Mounts that lack chmod or cannot sync a folder, as many FUSE and network ones do, still work.
"""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from netwright.errors import FileError, MissingFileError, NetwrightError

StrPath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{12}\.nw-tmp", re.DOTALL)
_STALE_SECONDS = 24 * 3600  # no live save, on any machine, leaves its file untouched for so long
# What mounts answer that cannot sync a folder.
_NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_NO_SYNC |= {errno.EBADF, errno.EACCES, errno.EPERM}


class EmptyFileError(FileError):
    """A file has no bytes, as after a crash or on a full disk."""


@contextmanager
def local(path: StrPath, action: str) -> Iterator[None]:
    """Turn what the system refuses to do to a local path into a `FileError`."""
    try:
        yield
    except NetwrightError:
        raise
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action == "read":
            raise MissingFileError(f"{path} does not exist. Check the path.") from None
        remedy = "Check the path and its permissions."
        if action == "written":
            remedy = "Any old file is unchanged; free some space or choose another path."
        raise FileError(
            f"{path} cannot be {action}: {error.strerror or error}. {remedy}"
        ) from error


def read_head(path: StrPath) -> bytes:
    """Return a file's first bytes, refusing what cannot be a file of any format of ours."""
    with local(path, "read"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(f"{path} is {_no_file(path)}, not a file. Give the path of a file.")
        with open(path, "rb") as file:
            head = file.read(64)
    if not head:
        raise EmptyFileError(f"{path} is empty. Save or copy it again.")
    if head.startswith(_LFS_POINTER):
        raise FileError(
            f"{path} is a Git LFS pointer, not the file it stands for. Run `git lfs pull`."
        )
    return head


def _no_file(path: StrPath) -> str:
    return "a folder" if os.path.isdir(path) else "a pipe or device"


def check_writable(path: StrPath) -> None:
    """Refuse a target that `replacing` could not write. Call it before long work."""
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):
        if re.match(r"[a-z][a-z0-9+]+:/", os.fspath(path)):
            raise FileError(f"{path} is a URL. Write to a local path, and then upload that.")
        raise MissingFileError(
            f"{path} cannot be written: the folder {target.parent} does not exist. Create it first."
        )
    if os.path.exists(target) and not target.is_file():
        raise FileError(
            f"{path} cannot be written: it is {_no_file(path)}. Give the path of a file."
        )
    # A rename would replace a read-only file without complaint, so ask about the file too.
    for place in filter(os.path.exists, (target.parent, target)):
        if not os.access(place, os.W_OK):
            raise FileError(
                f"{path} cannot be written: {place} is read-only. "
                "Change its permissions or choose another path."
            )


@contextmanager
def replacing(path: StrPath, like: Iterable[StrPath] = ()) -> Iterator[Path]:
    """Yield an empty temporary file that durably takes the name `path` if the block succeeds.

    Until then any old file stays whole. A replaced file keeps its permissions. A new one gets the
    umask's, and is as private as the files in `like`. A symbolic link is written through.
    Temporary files that killed writes left in the folder a day ago or more are removed.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(temporary_name(target.name))
    _remove_stale_temporaries(target.parent, hour=time.time() // 3600)
    try:
        with local(path, "written"):
            temporary.touch(shared_mode([target, *like]), exist_ok=False)
            copy_permissions(target, temporary)
            yield temporary
            sync_file(temporary)
            os.replace(temporary, target)
            sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


def shared_mode(files: Iterable[StrPath]) -> int:
    """Return the mode that lets others read a new file only if they may read all of `files`."""
    mode = 0o666
    for file in files:
        with suppress(OSError):
            own = os.stat(file).st_mode
            if not own & stat.S_IRGRP:
                mode &= ~stat.S_IRWXG
            if not own & stat.S_IROTH:
                mode &= ~stat.S_IRWXO
    return mode


def copy_permissions(old: Path, new: Path) -> None:
    """Give a file the mode and the group of the one that it replaces, if there is one."""
    with suppress(OSError):  # there is no old file, or the mount has no modes
        shutil.copymode(old, new)
        if old.stat().st_gid != new.stat().st_gid:
            shutil.chown(new, group=old.stat().st_gid)


def temporary_name(name: str) -> str:
    return f".{name[:48]}.{secrets.token_hex(6)}.nw-tmp"


def is_temporary(name: str) -> bool:
    """Say whether a file name is one that `replacing` leaves behind when it is killed."""
    return _TEMPORARY.fullmatch(name) is not None


@lru_cache
def _remove_stale_temporaries(folder: Path, hour: float) -> None:
    """Look once an hour, or filling a folder with many files would take quadratic time."""
    with suppress(OSError):
        for name in filter(is_temporary, os.listdir(folder)):
            with suppress(OSError):
                if time.time() - (folder / name).lstat().st_mtime > _STALE_SECONDS:
                    (folder / name).unlink()


def sync_file(path: StrPath) -> None:
    """Return once a file's bytes would survive a power loss."""
    _sync(path, os.O_RDWR)


def sync_folder(folder: StrPath) -> None:
    """Make the names in a folder durable, where the system has a way to."""
    if os.name != "posix":  # Windows cannot open a folder, and journals renames
        return
    try:
        _sync(folder, os.O_RDONLY)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def _sync(path: StrPath, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in _NO_SYNC:
                    raise
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
