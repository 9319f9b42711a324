"""One file of a chain: which entries it holds whole, which rows of others, and its base.

A file of version 1 holds everything whole and has no base. A reference to a base never leads out
of the directory, whatever the file says.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX
from netwright._io.storage import is_url, join, split
from netwright.archive._container import Container, DamageError, Entry

NOTE = "netwright.note."  # starts the keys of metadata that stays with a file's contents
SHARD = re.compile(r"rank-(\d+)-\w+\.safetensors")
_NAME = re.compile(r"[\w-][\w.=+ -]*", re.ASCII)
_READ_AT_ONCE = 4 << 20


def content_id(checksums: Iterable[str | None]) -> str:
    """Name an archive's entries by their bytes, however they are spread over files."""
    return xxhash.xxh3_128_hexdigest("".join(map(str, checksums)).encode())


class Patch(NamedTuple):
    """Some rows of an entry: `rows` has their ascending numbers, and `values` their bytes."""

    rows: Entry
    values: Entry

    @property
    def width(self) -> int:
        return self.values.size // self.rows.shape[0]


class Link(Container):
    """An open file, as far as its header tells.

    Attributes:
        base: The name of the file that it depends on, or None.
        id: What a file that depends on this one calls its contents.
        whole: The numbers of the entries that it holds in full, by name.
        patches: The rows that it holds of other entries, by name.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        own = self.entries
        if self.version is not None and "netwright.table" not in self.metadata:
            own = own[:-1]  # the last is the table
        self.base: str | None = None
        self.patches: dict[str, Patch] = {}
        self.whole = {entry.name: index for index, entry in enumerate(own)}
        try:
            if self.version == "2":
                self._read_references()
            else:
                self.id = content_id(entry.checksum for entry in own)
        except BaseException:
            self.file.close()
            raise

    @property
    def notes(self) -> dict[str, str]:
        return {key: text for key, text in self.metadata.items() if key.startswith(NOTE)}

    def base_path(self) -> str:
        """Return where the base is. The parts of a sharded checkpoint name another's parts."""
        assert self.base is not None
        folder, name = split(self.path if is_url(self.path) else _without_links(self.path))
        *owner, file = self.base.split("/")
        is_allowed = all(map(_NAME.fullmatch, (*owner, file)))
        if owner:
            is_allowed &= len(owner) == 1 and owner[0].endswith(ARCHIVE_SUFFIX)
            is_allowed &= all(n == INDEX or bool(SHARD.fullmatch(n)) for n in (name, file))
            is_allowed &= split(folder)[1].endswith(ARCHIVE_SUFFIX)
            folder = split(folder)[0]
        path = join(folder, self.base)
        if is_allowed and not is_url(path):
            links = [path, *(join(folder, name) for name in owner)]
            is_allowed = not any(map(os.path.islink, links))
        if not is_allowed:
            raise DamageError(
                f"{self.path} depends on {self.base!r:.200}, which is not a file in its own "
                "directory. Put a copy of the whole directory in one place, with no links in it.",
                self.path,
            )
        return path

    def rows(self, patch: Patch, size: int, data: memoryview | None = None) -> np.ndarray:
        """Return a patch's row numbers, checked against an entry of `size` bytes."""
        if data is None:
            (data,) = self.windows(patch.rows, memoryview(bytearray(patch.rows.size)))
        rows = np.frombuffer(data, "<u4" if patch.rows.code == "U32" else "<u8")
        if size % patch.width or rows[-1] >= size // patch.width or (rows[1:] <= rows[:-1]).any():
            raise self.damaged(f"{patch.rows.name!r} numbers rows that its tensor does not have")
        return rows

    def apply(self, targets: dict[str, memoryview]) -> None:
        """Write this file's rows into the entries of those names."""
        patches = [self.patches[name] for name in targets]
        entries = {entry for patch in patches for entry in patch}
        start, stop = min(e.start for e in entries), max(e.stop for e in entries)
        fetched = {}
        if stop - start <= _READ_AT_ONCE:
            span = np.empty(stop - start, np.uint8).data
            self.file.read_into(start, span)
            for entry in entries:
                fetched[entry] = span[entry.start - start : entry.stop - start]
                self.compare(entry, xxhash.xxh3_64(fetched[entry]))
        checked: dict[tuple[Entry, int, int], np.ndarray] = {}  # tensors often share their rows
        for patch, memory in zip(patches, targets.values(), strict=True):
            if (key := (patch.rows, len(memory), patch.width)) not in checked:
                rows = self.rows(patch, len(memory), fetched.get(patch.rows))
                checked[key] = rows.astype(np.intp)
            rows, table = checked[key], as_rows(memory, patch.width)
            for window in [fetched[patch.values]] if fetched else self._values(patch):
                values = as_rows(window, patch.width)
                table[rows[: len(values)]] = values
                rows = rows[len(values) :]

    def _values(self, patch: Patch) -> Iterator[memoryview]:
        size = min(patch.values.size, max(1, self.file.step // patch.width) * patch.width)
        return self.windows(patch.values, np.empty(size, np.uint8).data)

    def _read_references(self) -> None:
        try:
            self.base, self.id = self.metadata["netwright.base"], self.metadata["netwright.id"]
            self.base_id = self.metadata["netwright.base_id"]
            for name, rows, values in json.loads(self.metadata["netwright.patches"]):
                patch = self.patches[name] = Patch(self.entries[rows], self.entries[values])
                (count,) = patch.rows.shape
                is_valid = patch.rows.code in ("U32", "U64") and count and type(name) is str
                if not is_valid or patch.values.size % count or not 0 < patch.width < 1 << 31:
                    raise ValueError(f"{name!r:.60} has rows of no whole size")
                self.whole.pop(patch.rows.name, None)
                self.whole.pop(patch.values.name, None)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise self.damaged(
                f"its header is not what format version 2 needs ({error!r:.100})"
            ) from error


def as_rows(memory: memoryview, width: int) -> np.ndarray:
    """View bytes as an array with one opaque element for each row."""
    return np.frombuffer(memory, f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def _without_links(path: str) -> str:
    """Follow a link such as `latest`, whether to the file or to a sharded checkpoint's folder."""
    if os.path.islink(path) or not split(path)[0] or os.path.islink(split(path)[0]):
        return os.path.realpath(path)
    return os.path.abspath(path) if split(split(path)[0])[1] in (".", "..") else path
