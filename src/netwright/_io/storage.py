"""Where an archive's bytes are: in a local file, or behind an fsspec URL."""

import mmap
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netwright._extras import needs_extra
from netwright._io.files import StrPath, read_head, replacing, temporary_name
from netwright.errors import FileError, MissingFileError, NetwrightError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
# These show an object only once its upload is complete; elsewhere it is renamed into place.
_ATOMIC = {"s3", "s3a", "gs", "gcs", "az", "abfs"}


def locate(path: StrPath) -> str:
    """Return a path or URL as text, with `file://` taken off."""
    return os.fspath(path).removeprefix("file://")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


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


def is_folder(path: str) -> bool:
    if not is_url(path):
        return os.path.isdir(path)
    with remote(path, "read") as (filesystem, key):
        return bool(filesystem.info(key)["type"] == "directory")


@contextmanager
def writing(path: str) -> Iterator[Path]:
    """Yield a local file that takes the place of `path`, whole, if the block succeeds."""
    if not is_url(path):
        with replacing(path) as temporary:
            yield temporary
        return
    with remote(path, "written") as (filesystem, key), tempfile.TemporaryDirectory() as folder:
        local = Path(folder, "upload")
        yield local
        if path.partition(":")[0] in _ATOMIC:
            filesystem.put_file(str(local), key)
        else:
            parent, _, name = key.rpartition("/")
            staged = f"{parent}/{temporary_name(name)}"
            filesystem.makedirs(parent, exist_ok=True)
            filesystem.put_file(str(local), staged)
            filesystem.mv(staged, key)


class LocalFile:
    """An open file that threads can read at once."""

    step = 1 << 20  # read at a time: the bytes are still in the cache when they are hashed

    def __init__(self, path: str) -> None:
        read_head(path)
        self._path, self._lock = path, threading.Lock()
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            while buffer:
                if not (count := self._read_some(offset, buffer)):
                    raise FileError(f"{self._path} shrank while it was read. Load it again.")
                offset, buffer = offset + count, buffer[count:]
        except FileError:
            raise
        except OSError as error:
            raise FileError(f"{self._path} cannot be read: {error}. Check the disk.") from error

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def map(self) -> memoryview | None:
        """Map the file. Writes to the mapping stay private."""
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))

    def close(self) -> None:
        self._file.close()


class RemoteFile:
    """An object that is read by ranges."""

    step = 32 << 20

    def __init__(self, url: str) -> None:
        self._url = url
        with remote(url, "read") as (filesystem, key):
            self.size: int = filesystem.size(key)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            with remote(self._url, "read") as (filesystem, key):
                buffer[:] = filesystem.cat_file(key, start=offset, end=offset + len(buffer))

    def map(self) -> memoryview | None:
        return None

    def close(self) -> None:
        """Nothing is held open."""
