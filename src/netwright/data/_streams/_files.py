"""Find and open the files of a dataset, local or remote, plain or compressed."""

import bz2
import glob
import gzip
import io
import lzma
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from netwright._extras import needs_extra
from netwright._io.files import local
from netwright._io.storage import is_url, locate, remote
from netwright._io.urls import without_secrets_of
from netwright.data._order import MAX_SIZE
from netwright.data._streams._formats import FORMATS, File, Format, RecordError
from netwright.errors import ArgumentError, FileError, MissingFileError, NetwrightError

T = TypeVar("T")


def _zstd(file: File) -> File:
    with needs_extra("Reading zstd"):
        import pyarrow
    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_CODECS: dict[str, Callable[[File], Any]] = {
    ".gz": gzip.open,
    ".zst": _zstd,
    ".zstd": _zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def matching(pattern: str) -> list[str]:
    """Return the files that a glob matches, sorted."""
    if not is_url(pattern):
        found = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
        found = [*filter(os.path.isfile, found)]
    elif "*" not in pattern:  # a URL's `?` begins its query
        found = [pattern]
    else:
        first, separator, outer = pattern.partition("::")
        with remote(pattern, "listed") as (filesystem, key):
            entries = filesystem.glob(key, detail=True)
        start = len(_folder(key).lstrip("/"))
        names = [name.lstrip("/") for name, entry in entries.items() if entry["type"] == "file"]
        found = [_folder(first) + name[start:] + separator + outer for name in names]
    if not found:
        raise MissingFileError(
            f"No file matches {pattern}. Give a list, or a glob such as 'data/**/*.jsonl'."
        )
    return sorted(found)


def _folder(pattern: str) -> str:
    """Return the part of a glob before the first name that has a wildcard."""
    return re.sub(r"[^/]*[*\[].*", "", pattern)


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map a function that mostly waits for a disk or a server."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


class DataFile:
    """A file whose suffixes say how it is read."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"A shard is a {type(path).__name__}. Give paths, or pass read.")
        self.path = locate(path)
        name = re.sub(r"(\?|::).*", "", self.path) if is_url(self.path) else self.path
        stem, suffix = posixpath.splitext(re.sub(r"\.tgz$", ".tar.gz", name.lower()))
        self.codec = _CODECS.get(suffix)
        if self.codec is not None:
            suffix = posixpath.splitext(stem)[1]
        if suffix not in FORMATS:
            raise ArgumentError(
                f"There is no reader for {self.path}. The suffixes are {', '.join(FORMATS)}, "
                f"also followed by {', '.join(_CODECS)}. For any other format, pass read."
            )
        self.format: Format = FORMATS[suffix]

    def size(self) -> int:
        if not is_url(self.path):
            with local(self.path, "read"):
                return os.path.getsize(self.path)
        with remote(self.path, "read") as (filesystem, key):
            return int(filesystem.size(key))

    @contextmanager
    def opened(self, ahead: int = MAX_SIZE) -> Iterator[File]:
        """Yield the decompressed bytes, of which about `ahead` will be read in one go.

        Whatever fails meanwhile is put down to the file.
        """
        file: File
        with ExitStack() as stack:
            if is_url(self.path):
                filesystem, key = stack.enter_context(remote(self.path, "read"))
                raw = stack.enter_context(
                    filesystem.open(key, "rb", block_size=min(ahead + 2**14, 2**20))
                )
                file = io.BufferedReader(raw)  # fsspec's own `readline` takes no limit
            else:
                with local(self.path, "read"):
                    file = stack.enter_context(open(self.path, "rb"))
            with self.blamed():
                yield file if self.codec is None else stack.enter_context(self.codec(file))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except NetwrightError:
            raise
        except RecordError as error:
            line = self._line_at(error.offset) + error.lines
            raise FileError(f"{self.path}, line {line:,}: {error}.") from None
        except Exception as error:  # each codec and format has exceptions of its own
            cause = without_secrets_of(self.path, str(error)).rstrip(".")
            raise FileError(
                f"{self.path} cannot be read: {cause}. If the file is damaged, copy it again."
            ) from (None if is_url(self.path) else error)  # a client's error may show the URL

    def _line_at(self, offset: int) -> int:
        line = 1
        with self.opened() as file:
            while data := file.read(min(offset, 2**20)):
                line += data.count(b"\n")
                offset -= len(data)
        return line
