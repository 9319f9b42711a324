"""Read ranges of a local file or of an object in a store, and notice when it changes."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import FileIO

import numpy as np

from netwright._io.files import local, read_head
from netwright._io.storage import ChangedError, is_url, modified, remote
from netwright.errors import FileError


class LocalFile:
    """A file that threads can read at once while it is open. Later, each read opens it anew."""

    step = 1 << 20  # read at a time: the bytes are still in the cache when they are hashed

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._file = self._open()
        self._status = os.fstat(self._file.fileno())
        self.size = self._status.st_size

    def is_current(self) -> bool:
        """Say whether the path still leads to the file that was opened, as it was then."""
        try:
            status = os.stat(self._path)
        except OSError:
            return False
        # An edit can put the time of modification back, but not this one.
        return self._is_same(status) and status.st_ctime_ns == self._status.st_ctime_ns

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep it open for the block. One that was closed must not have changed since."""
        if not self._file.closed:
            yield
            return
        with self._open() as self._file:
            if not self._is_same(os.fstat(self._file.fileno())):
                raise ChangedError(f"{self._path} changed while it was read. Load it again.")
            yield

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._file.closed:
            with self.held():
                return self.read_into(offset, buffer)
        while buffer:
            count = self._read_some(offset, buffer)
            if not count:
                raise ChangedError(f"{self._path} shrank while it was read. Load it again.")
            offset += count
            buffer = buffer[count:]

    def map(self) -> memoryview | None:
        """Map the file, if it is open and the system can. Writes to the mapping stay private."""
        if os.name == "nt":  # where a mapped file can be neither replaced nor removed
            return None
        try:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):
            return None

    def close(self) -> None:
        self._file.close()

    def _open(self) -> FileIO:
        if not os.path.isfile(self._path):  # opening a pipe would block
            read_head(self._path)  # which explains what it is
        with local(self._path, "read"):
            return FileIO(self._path)

    def _is_same(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) == (self.size, self._status.st_mtime_ns)

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self._file.fileno(), [buffer], offset)
            with self._lock:
                self._file.seek(offset)
                return self._file.readinto(buffer)
        except OSError as error:
            raise FileError(f"{self._path} cannot be read: {error}. Check the disk.") from error


class RemoteFile:
    """An object that is read by ranges. A listing may have told its size already."""

    step = 32 << 20

    def __init__(self, url: str, size: int | None = None) -> None:
        self._url = url
        self._version = self._ask() if size is None else (size, None, None)
        self.size: int = self._version[0]

    def is_current(self) -> bool:
        try:
            return self._ask() == self._version
        except FileError:
            return False

    def held(self) -> AbstractContextManager[None]:
        return nullcontext()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            with remote(self._url, "read") as (filesystem, key):
                data = filesystem.cat_file(key, start=offset, end=offset + len(buffer))
            if len(data) != len(buffer):
                raise ChangedError(f"{self._url} shrank while it was read. Load it again.")
            buffer[:] = data

    def map(self) -> memoryview | None:
        return None

    def close(self) -> None:
        """Nothing is held open."""

    def _ask(self) -> tuple[int, object, object]:
        with remote(self._url, "read") as (filesystem, key):
            info = filesystem.info(key)
        return info["size"], modified(info), info.get("ETag") or info.get("etag")


def open_file(path: str, size: int | None = None) -> LocalFile | RemoteFile:
    return RemoteFile(path, size) if is_url(path) else LocalFile(path)


def read_range(file: LocalFile | RemoteFile, start: int, stop: int) -> memoryview:
    """Return some bytes of a file, or fewer if it ends before `stop`."""
    buffer = np.empty(min(stop, file.size) - start, np.uint8).data
    file.read_into(start, buffer)
    return buffer
