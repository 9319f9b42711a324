"""Read files with clear errors, and write them so that a crash never leaves half of one."""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netwright.errors import FileError, MissingFileError, NetwrightError

StrPath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{12}\.nw-tmp", re.DOTALL)


class EmptyFileError(FileError):
    """A file has no bytes, as after a crash or on a full disk."""


def read_head(path: StrPath, size: int = 64) -> bytes:
    """Return a file's first bytes, refusing what cannot be a file of any format of ours."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or device"
            raise FileError(f"{path} is {kind}, not a file. Give the path of a file.")
        with open(path, "rb") as file:
            head = file.read(max(size, len(_LFS_POINTER)))
    except NetwrightError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise FileError(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from error
    if not head:
        raise EmptyFileError(f"{path} is empty. Save or copy it again.")
    if head.startswith(_LFS_POINTER):
        raise FileError(
            f"{path} is a Git LFS pointer, not the file it stands for. Run `git lfs pull`."
        )
    return head[:size]


def check_writable(path: StrPath) -> None:
    """Refuse a target that `replacing` could not write. Call it before long work."""
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):
        raise MissingFileError(
            f"{path} cannot be written: the folder {target.parent} does not exist. Create it first."
        )
    exists = os.path.exists(target)
    if exists and not target.is_file():
        kind = "a folder" if target.is_dir() else "a pipe or device"
        raise FileError(f"{path} cannot be written: it is {kind}. Give the path of a file.")
    # A rename would replace a read-only file without complaint, so ask about the file too.
    for place in (target.parent, target) if exists else (target.parent,):
        if not os.access(place, os.W_OK):
            raise FileError(
                f"{path} cannot be written: {place} is read-only. "
                "Change its permissions or choose another path."
            )


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield an empty temporary file that durably takes the name `path` if the block succeeds.

    Until then any old file stays whole. A new file gets the umask's permissions, a replaced
    one keeps its own, and a symbolic link is written through.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(temporary_name(target.name))
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        sync_file(temporary)
        os.replace(temporary, target)
        sync_folder(target.parent)
    except NetwrightError:
        raise
    except OSError as error:
        refusal = FileError(
            f"{path} cannot be written: {error.strerror or error}. Any old file is unchanged; "
            "free some space or choose another path."
        )
        refusal.errno = error.errno
        raise refusal from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def making_folder(folder: StrPath, *files: StrPath) -> Iterator[None]:
    """Create a folder for `files` if need be. If the block fails, a new folder goes again."""
    is_new = not os.path.exists(folder)
    if not is_new and not os.path.isdir(folder):
        raise FileError(f"{folder} is a file, but a folder is to be written. Choose another path.")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"{folder} cannot be created: {error.strerror}. Choose another path."
        ) from error
    try:
        for file in files:
            check_writable(file)
        yield
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def temporary_name(name: str) -> str:
    return f".{name[:48]}.{secrets.token_hex(6)}.nw-tmp"


def is_temporary(name: str) -> bool:
    """Say whether a file name is one that `replacing` leaves behind when it is killed."""
    return _TEMPORARY.fullmatch(name) is not None


def sync_file(path: StrPath) -> None:
    _sync(path, os.O_RDWR)


def sync_folder(folder: StrPath) -> None:
    """Make the names in a folder durable. Windows cannot open a folder, and journals renames."""
    if os.name == "posix":
        _sync(folder, os.O_RDONLY)


def _sync(path: StrPath, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
