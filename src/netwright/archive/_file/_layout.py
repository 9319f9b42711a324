"""Write a safetensors file with checksums, hashing each byte as it passes."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from netwright._io.storage import store
from netwright.errors import ArchiveError

HEADER_LIMIT = 100_000_000  # the safetensors library's
BLANK = "0" * 16
_LARGEST_TABLE_IN_HEADER = 32 << 20
_STEP = 1 << 20


@dataclass(slots=True)
class Block:
    """An entry to write."""

    name: str
    code: str
    shape: tuple[int, ...]
    size: int
    chunks: Callable[[], Iterable[memoryview]]
    is_at_hand: bool = True  # `chunks` gives one piece of the host's memory, and copies nothing
    known_checksum: str | None = None

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> "Block":
        return cls(name, "U8", (len(data),), len(data), [memoryview(data)].copy)

    def checksum(self) -> str:
        """Return the XXH3-64 of all its bytes. They are read only once."""
        if self.known_checksum is None:
            digest = xxhash.xxh3_64()
            for chunk in self.chunks():
                digest.update(chunk)
            self.known_checksum = digest.hexdigest()
        return self.known_checksum


class Layout:
    """A file to write: the header but for its checksums, and the order of the blocks.

    Of blocks with one name, the first keeps it.
    """

    @classmethod
    def standalone(cls, table: str, blocks: Sequence[Block], notes: Mapping[str, str]) -> "Layout":
        """Lay out a file of version 1, which needs no other. `notes` is further metadata."""
        if len(table) <= _LARGEST_TABLE_IN_HEADER:
            return cls(1, blocks, {**notes, "netwright.table": table})
        return cls(1, [*blocks, Block.of_bytes("netwright.table", table.encode())], notes)

    def __init__(self, version: int, blocks: Sequence[Block], metadata: Mapping[str, str]) -> None:
        self._blocks = blocks
        # The library allows no padding, so alignment comes from the order alone.
        sizes = [block.size for block in blocks]
        self._order = sorted(range(len(sizes)), key=lambda i: -math.gcd(sizes[i], 64))
        spans = {}
        end = 0
        for index in self._order:
            spans[index] = end, end + sizes[index]
            end += sizes[index]
        own = {
            "format": "pt",
            "netwright.version": str(version),
            "netwright.header": BLANK,
            "netwright.checksums": BLANK * len(sizes),
        }
        header: dict[str, object] = {"__metadata__": {**own, **metadata}}
        for index, block in enumerate(blocks):
            name = block.name
            while name in header:
                name += "~"
            header[name] = {"dtype": block.code, "shape": block.shape, "data_offsets": spans[index]}
        text = msgspec.json.encode(header)
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > HEADER_LIMIT:
            raise ArchiveError(
                f"{len(sizes):,} tensors need a header of {len(text):,} bytes, and safetensors "
                f"allows {HEADER_LIMIT:,}. Stack small tensors, or save several files."
            )
        self._header = len(text).to_bytes(8, "little") + text

    def digest(self) -> int:
        checksums = "".join(block.checksum() for block in self._blocks)
        return xxhash.xxh3_64_intdigest(self._header + checksums.encode())

    def store(self, path: str, like: Iterable[str] = ()) -> None:
        """Write it so that it takes the place of `path` whole."""
        store(path, self.write, like)

    def write(self, path: Path) -> None:
        checksums = [BLANK] * len(self._blocks)
        with open(path, "wb", buffering=_STEP) as file:
            flushed = file.seek(len(self._header))
            for index in self._order:
                digest = xxhash.xxh3_64()
                for chunk in self._blocks[index].chunks():
                    while len(chunk) > _STEP:
                        piece = chunk[:_STEP]
                        chunk = chunk[_STEP:]
                        digest.update(piece)
                        file.write(piece)
                        flushed = _start_writeback(file, flushed)
                    digest.update(chunk)
                    file.write(chunk)
                checksums[index] = digest.hexdigest()
            header = bytearray(self._header)
            _overwrite(header, b'"netwright.checksums":"', "".join(checksums))
            _overwrite(header, b'"netwright.header":"', xxhash.xxh3_64_hexdigest(header))
            file.seek(0)
            file.write(header)


def _start_writeback(file: BinaryIO, flushed: int) -> int:
    """Keep the disk busy while we write, so that the final fsync finds little to do."""
    position = file.tell()
    if position - flushed < 16 * _STEP or not hasattr(os, "posix_fadvise"):
        return flushed
    os.posix_fadvise(file.fileno(), flushed, position - flushed, os.POSIX_FADV_DONTNEED)
    return position


def _overwrite(header: bytearray, after: bytes, text: str) -> None:
    start = header.index(after) + len(after)
    header[start : start + len(text)] = text.encode()
