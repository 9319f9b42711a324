"""The same few operations on local paths and on fsspec URLs.

Every path is literal: no character in one is a pattern. That rules out fsspec's `rm`, `copy` and
`glob`, and its default `mv`. Whatever fails is a `FileError`.
"""

import mmap
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from netwright._extras import needs_extra
from netwright._io.files import StrPath, read_head, replacing, sync_folder, temporary_name
from netwright._io.kinds import INDEX
from netwright.errors import FileError, MissingFileError, NetwrightError

_URL = re.compile(r"([a-z][a-z0-9_]+::)*[a-z][a-z0-9+]+://")
# A cache would go on serving a file after it was replaced, so we go to the store behind it.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
# These show an object only once its upload is complete; elsewhere it is renamed into place.
_ATOMIC = {"s3", "s3a", "gs", "gcs", "az", "abfs"}


class ChangedError(FileError):
    """A file was replaced or cut short while it was read."""


class Listed(NamedTuple):
    """A name in a folder. `modified` is in seconds since 1970, if the store tells."""

    is_folder: bool
    size: int
    modified: float | None


def locate(path: StrPath) -> str:
    """Return a path or URL as text, with `file://` and fsspec's caches taken off."""
    place = _CACHES.sub("", os.fspath(path)).removeprefix("file://")
    scheme, _, rest = place.partition(":/")
    if scheme in _ATOMIC and rest and not is_url(place):
        warnings.warn(
            f"{place} is a local path: pathlib turns '://' into ':/'. To reach the store, pass "
            "the URL as a string.",
            stacklevel=3,
        )
    return place


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def join(folder: str, name: str) -> str:
    """Return the path of a name in a folder. In a chained URL, the path is in the first link."""
    if not is_url(folder):
        return os.path.join(folder, name)
    first, rest = _first_link(folder)
    return f"{first.removesuffix('/')}/{name}{rest}"


def split(path: str) -> tuple[str, str]:
    """Undo `join`."""
    if not is_url(path):
        return os.path.split(path.rstrip("/") or path)
    first, rest = _first_link(path)
    folder, _, name = first.rstrip("/").rpartition("/")
    return folder + "/" * folder.endswith(":/") + rest, name


def _first_link(url: str) -> tuple[str, str]:
    end = url.find("::", url.index("://"))
    return (url, "") if end < 0 else (url[:end], url[end:])


@contextmanager
def remote(url: str, action: str) -> Iterator[tuple[Any, str]]:
    """Yield a URL's file system and its path there. Whatever fails becomes a `FileError`."""
    with needs_extra(url):
        import fsspec

        if url.startswith("s3"):
            import s3fs  # noqa: F401
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache()
        yield filesystem, path
    except NetwrightError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{url} does not exist ({error}). Check the URL.") from error
    except Exception as error:  # each store's client has exceptions of its own
        raise FileError(
            f"{url} cannot be {action}: {type(error).__name__}: {error}. "
            "Check the URL, the credentials and the connection."
        ) from error


@contextmanager
def local(path: str, action: str) -> Iterator[None]:
    """Turn what the system refuses to do to a local path into a `FileError`."""
    try:
        yield
    except NetwrightError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(
            f"{path} cannot be {action}: {error.strerror}. "
            "Check the path, its permissions and the free space."
        ) from error


def is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    with remote(path, "read") as (filesystem, key):
        return bool(filesystem.info(key)["type"] == "directory")


def listing(folder: str) -> dict[str, Listed]:
    """Return what a folder holds, by name. A name that vanishes meanwhile is left out."""
    found = {}
    if not is_url(folder):
        with local(folder, "read"), os.scandir(folder or ".") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    is_followed = entry.is_symlink() and os.path.exists(entry)
                    status = entry.stat(follow_symlinks=is_followed)
                    found[entry.name] = Listed(entry.is_dir(), status.st_size, status.st_mtime)
        return found
    with remote(folder, "read") as (filesystem, key):
        try:
            items = filesystem.ls(key, detail=True)
        except FileNotFoundError:
            # A prefix has no existence of its own, but a mistyped bucket is no empty folder.
            filesystem.ls(key.partition("/")[0] or "/")
            return {}
    for item in items:
        if (path := item["name"].strip("/")) != key.strip("/"):
            time = item.get("LastModified") or item.get("mtime") or item.get("created")
            time = time.timestamp() if isinstance(time, datetime) else time
            found[path.rpartition("/")[2]] = Listed(
                item["type"] == "directory",
                item.get("size") or 0,
                time if isinstance(time, int | float) else None,
            )
    return found


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it exists. No half of a sharded checkpoint is left."""
    if not is_url(path):
        with local(path, "removed"), suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                rename(path, doomed := join(split(path)[0], temporary_name("removed")))
                shutil.rmtree(doomed)
            else:
                os.unlink(path)
        return
    with remote(path, "removed") as (filesystem, key):
        for file in sorted(filesystem.find(key), key=lambda file: not file.endswith(f"/{INDEX}")):
            filesystem.rm_file(file)
        _remove_empty(filesystem, key)


def rename(old: str, new: str) -> None:
    """Give a file or a folder another name beside its own. On a disk this is durable."""
    if not is_url(old):
        with local(old, "renamed"):
            os.rename(old, new)
            sync_folder(split(new)[0] or ".")
        return
    with remote(old, "renamed") as (filesystem, key), remote(new, "written") as (_, target):
        for file in filesystem.find(key):
            _move(filesystem, file, target + file.lstrip("/").removeprefix(key.lstrip("/")))
        _remove_empty(filesystem, key)


def _move(filesystem: Any, old: str, new: str) -> None:
    import fsspec

    filesystem.makedirs(new.rpartition("/")[0], exist_ok=True)
    if type(filesystem).mv is fsspec.AbstractFileSystem.mv:
        filesystem.cp_file(old, new)
        filesystem.rm_file(old)
    else:  # the store has a rename of its own
        filesystem.mv(old, new)


def _remove_empty(filesystem: Any, key: str) -> None:
    filesystem.invalidate_cache()
    if filesystem.isdir(key):  # in a store with real folders
        filesystem.rmdir(key)


@contextmanager
def writing(path: str) -> Iterator[Path]:
    """Yield a local file that takes the place of `path`, whole, if the block succeeds."""
    if not is_url(path):
        with replacing(path) as temporary:
            yield temporary
        return
    with remote(path, "written") as (filesystem, key), tempfile.TemporaryDirectory() as folder:
        upload = Path(folder, "upload")
        yield upload
        if path.partition(":")[0] in _ATOMIC:
            filesystem.put_file(str(upload), key)
            return
        parent, slash, name = key.rpartition("/")
        staged = parent + slash + temporary_name(name)
        filesystem.makedirs(parent, exist_ok=True)
        try:
            filesystem.put_file(str(upload), staged)
            _move(filesystem, staged, key)
        except BaseException:
            with suppress(Exception):
                filesystem.rm_file(staged)
            raise


class LocalFile:
    """A file that threads can read at once while it is open. Later, each read opens it anew."""

    step = 1 << 20  # read at a time: the bytes are still in the cache when they are hashed
    is_near = True  # a small read costs little

    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            if not os.path.isfile(path):  # opening a pipe would block
                read_head(path)
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError:
            read_head(path)  # which explains why
            raise
        self._version = _version(os.fstat(self._file.fileno()))
        self.size = self._version[0]

    def is_current(self) -> bool:
        """Say whether the path still leads to the file that was opened, as it was then."""
        try:
            return _version(os.stat(self._path)) == self._version
        except OSError:
            return False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep it open for the block. One that was closed must not have changed since."""
        if not self._file.closed:
            yield
            return
        try:
            self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115
        except OSError:
            read_head(self._path)
            raise
        with self._file:
            if _version(os.fstat(self._file.fileno())) != self._version:
                raise ChangedError(f"{self._path} changed while it was read. Load it again.")
            yield

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._file.closed:
            with self.held():
                return self.read_into(offset, buffer)
        while buffer:
            try:
                count = self._read_some(offset, buffer)
            except OSError as error:
                raise FileError(f"{self._path} cannot be read: {error}. Check the disk.") from error
            if not count:
                raise ChangedError(f"{self._path} shrank while it was read. Load it again.")
            if count == len(buffer):
                break
            offset, buffer = offset + count, buffer[count:]

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def map(self) -> memoryview | None:
        """Map the file, if it is open and the system can. Writes to the mapping stay private."""
        try:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):
            return None

    def close(self) -> None:
        self._file.close()


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class RemoteFile:
    """An object that is read by ranges."""

    step = 32 << 20
    is_near = False

    def __init__(self, url: str) -> None:
        self._url = url
        with remote(url, "read") as (filesystem, key):
            self.size: int = filesystem.size(key)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            with remote(self._url, "read") as (filesystem, key):
                data = filesystem.cat_file(key, start=offset, end=offset + len(buffer))
            if len(data) != len(buffer):
                raise ChangedError(f"{self._url} shrank while it was read. Load it again.")
            buffer[:] = data

    def held(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_current(self) -> bool:
        """Take it to be so, since asking would cost a request."""
        return True

    def map(self) -> memoryview | None:
        return None

    def close(self) -> None:
        """Nothing is held open."""
