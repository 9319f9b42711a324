"""One file of a chain: which entries it holds whole, which rows of others, and its base.

A file of version 1 holds everything whole and has no base. A reference to a base never leads out
of the directory, whatever the file says.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX
from netwright._io.readers import read_range
from netwright._io.storage import DamageError, is_url, join, split
from netwright.archive._internal import Container, Entry

NOTE = "netwright.note."  # starts the keys of metadata that stays with a file's contents
SHARD = re.compile(r"rank-(\d+)-\w+\.safetensors")
BASE = re.compile(r"base-[0-9a-f]{32}\.safetensors")  # a file that only others depend on
_NAME = re.compile(r"[\w-][\w.=+ -]*", re.ASCII)
_parse_patches = msgspec.json.Decoder(list[tuple[str, int, int]]).decode


def content_id(checksums: Iterable[str | None]) -> str:
    """Name an archive's entries by their bytes, however they are spread over files."""
    return xxhash.xxh3_128_hexdigest("".join(map(str, checksums)).encode())


class Patch(NamedTuple):
    """Some rows of an entry: `rows` has their ascending numbers, and `values` their bytes."""

    rows: Entry
    values: Entry
    width: int


class Link(Container):
    """An open file, as far as its header tells.

    Attributes:
        base: The name of the file that it depends on, or None.
        id: What a file that depends on this one calls its contents.
        whole: The numbers of the entries that it holds in full, by name.
        patches: The rows that it holds of other entries, by name.
    """

    def __init__(self, path: str, size: int | None = None) -> None:
        super().__init__(path, size)
        self.is_verified = False  # a writer has read all of it back
        own = self.entries
        if self.version is not None and "netwright.table" not in self.metadata:
            own = own[:-1]  # the last is the table
        self.base: str | None = None
        self.patches: dict[str, Patch] = {}
        self.whole = {entry.name: index for index, entry in enumerate(own)}
        if self.version == "2":
            self._read_references()
        else:
            self.id = content_id(entry.checksum for entry in own)

    @classmethod
    def header(cls, path: str, size: int | None = None) -> "Link":
        """Read a file's header, and hold nothing open."""
        link = cls(path, size)
        link.file.close()
        return link

    @property
    def notes(self) -> dict[str, str]:
        return {key: text for key, text in self.metadata.items() if key.startswith(NOTE)}

    def rows(self, patch: Patch, size: int) -> np.ndarray:
        """Return a patch's row numbers, checked against an entry of `size` bytes."""
        data = read_range(self.file, patch.rows.start, patch.rows.stop)
        self.compare(patch.rows, xxhash.xxh3_64(data))
        rows = np.frombuffer(data, "<u4" if patch.rows.code == "U32" else "<i8")
        is_inside = not size % patch.width and 0 <= rows[0] <= rows[-1] < size // patch.width
        if not is_inside or np.count_nonzero(rows[1:] <= rows[:-1]):
            raise self.damaged(f"{patch.rows.name!r} numbers rows that its tensor does not have")
        return rows

    def _read_references(self) -> None:
        try:
            self.base = self.metadata["netwright.base"]
            self.id = self.metadata["netwright.id"]
            self.base_id = self.metadata["netwright.base_id"]
            for name, rows, values in _parse_patches(self.metadata["netwright.patches"]):
                count, width = self.entries[values].shape
                patch = self.patches[name] = Patch(self.entries[rows], self.entries[values], width)
                is_typed = patch.rows.code in ("U32", "U64") and patch.values.code == "U8"
                is_sized = patch.rows.shape == (count,) and count and 0 < width < 1 << 31
                if not (is_typed and is_sized):
                    raise ValueError(f"{name!r:.60} has rows of no whole size")
                self.whole.pop(patch.rows.name, None)
                self.whole.pop(patch.values.name, None)
        except (LookupError, ValueError) as error:
            self.file.close()
            raise self.damaged(
                f"its header is not what format version 2 needs ({error!r:.100})"
            ) from error


def as_rows(memory: memoryview, width: int) -> np.ndarray:
    """View bytes as an array with one opaque element for each row."""
    return np.frombuffer(memory, f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


class Neighbours:
    """The files that an archive at `path` may depend on: those of its own directory.

    A part of a sharded checkpoint may also name a part of another such checkpoint there.
    """

    def __init__(self, path: str) -> None:
        self._folder, name = split(path)
        # A link such as `latest` may lead to the file, or to a sharded checkpoint's folder.
        if os.path.islink(path) or (_is_part(name) and not is_url(path)):
            self._folder, name = split(os.path.realpath(path))
        self._is_part = _is_part(name) and self._folder.endswith(ARCHIVE_SUFFIX)

    def path_of(self, base: str, link: Link) -> str:
        """Return the path of a link's base, which is where the next reference starts from."""
        owner, slash, name = base.rpartition("/")
        is_allowed = True
        if slash:
            self._folder = join(split(self._folder)[0], owner)
            is_allowed = self._is_part and _is_part(name) and owner.endswith(ARCHIVE_SUFFIX)
            is_allowed = is_allowed and _is_plain(self._folder, owner)
        path = join(self._folder, name)
        if not (is_allowed and _is_plain(path, name)):
            raise DamageError(
                f"{link.path} depends on {base!r:.200}, which is not a file in its own "
                "directory. Put a copy of the whole directory in one place, with no links in it.",
                link.path,
            )
        return path


def _is_plain(path: str, name: str) -> bool:
    return _NAME.fullmatch(name) is not None and not os.path.islink(path)


def _is_part(name: str) -> bool:
    return name == INDEX or SHARD.fullmatch(name) is not None
