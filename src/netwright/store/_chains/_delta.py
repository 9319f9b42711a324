"""Write an archive as its differences from an earlier one, and make such a file stand alone."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, starmap
from typing import cast

import msgspec
import numpy as np

from netwright._io.storage import is_url
from netwright.archive._internal import Block, Layout, Snapshot
from netwright.store._chains._chain import Chain
from netwright.store._chains._changes import (
    Changes,
    changes_since,
    is_worth_patching,
    row_width,
    whole_rows,
)
from netwright.store._chains._link import Link, as_rows, content_id

_GATHERED = 4 << 20  # bytes of rows at a time


class _Rows:
    """A growing set of row numbers."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._first = numbers
        self.count = len(numbers)
        self._mask: np.ndarray | None = None

    def add(self, numbers: np.ndarray, total: int) -> None:
        if self._mask is None:
            self._mask = np.zeros(total, bool)
            self._mask[self._first] = True
        self.count += len(numbers) - int(np.count_nonzero(self._mask[numbers]))
        self._mask[numbers] = True

    def numbers(self) -> np.ndarray:
        return self._first if self._mask is None else np.flatnonzero(self._mask)


_Union = dict[str, _Rows | None]  # what differs in each entry: some rows, or None for all


class Draft:
    """A snapshot, and what it would take to write it against each file of an earlier chain.

    A `depth` counts along that chain: 0 is the earlier archive itself, and 1 its base. Unless the
    `changes` since that archive are given, its files are read to find them.
    """

    def __init__(self, snapshot: Snapshot, earlier: Chain, changes: Changes | None = None) -> None:
        if changes is None or changes.since != earlier.links[0].id:
            changes = changes_since(snapshot, earlier)
        self.earlier = earlier
        self.full = sum(block.size for block in snapshot.blocks)
        self._snapshot = snapshot
        self._blocks = {block.name: block for block in snapshot.blocks}
        self._changes = changes
        self._sizes: list[int] = []
        self._unions = self._walk()

    def size(self, depth: int) -> int:
        """Return the bytes of data that it takes against the file at a depth."""
        if depth >= len(self.earlier.links):
            return self.full
        while len(self._sizes) <= depth:
            self._sizes.append(sum(starmap(self._size_of, next(self._unions).items())))
        return self._sizes[depth]

    def write(self, path: str, depth: int, base: str, like: Iterable[str] = ()) -> None:
        """Write it against the file at a depth, which is called `base`."""
        snapshot = self._snapshot
        known = {entry.name: entry.checksum for entry in self.earlier.entries}
        manifest = [
            (name, b.code, b.shape, b.checksum() if name in self._changes.rows else known[name])
            for name, b in self._blocks.items()
        ]
        table = zlib.compress(msgspec.json.encode(manifest) + f"\n{snapshot.table}".encode(), 3)
        stored, patches = self._stored(next(islice(self._walk(), depth, None)))
        stored.append(Block.of_bytes("netwright.table", table))
        metadata = {
            "netwright.id": content_id(checksum for *_, checksum in manifest),
            "netwright.base": base,
            "netwright.base_id": self.earlier.links[depth].id,
            "netwright.patches": msgspec.json.encode(patches).decode(),
        }
        Layout(2, stored, metadata | snapshot.notes).store(path, like)

    def _stored(self, changed: _Union) -> tuple[list[Block], list[object]]:
        """Return the entries to write, and which of them are the rows and values of a patch."""
        stored = [b for name, b in self._blocks.items() if name in changed and not changed[name]]
        patches: list[object] = []
        numberings: dict[object, int] = {}  # a table and its optimizer's state share theirs
        for name, block in self._blocks.items():
            if not (union := changed.get(name)):
                continue
            rows = union.numbers()
            width = row_width(block)
            count = len(rows)
            code, dtype = ("U32", "<u4") if rows[-1] < 1 << 32 else ("U64", "<u8")
            numbers = rows.astype(dtype).tobytes()
            if (code, numbers) not in numberings:
                numberings[code, numbers] = len(stored)
                block_of_rows = Block.of_bytes(f"netwright.rows.{len(stored)}", numbers)
                stored.append(replace(block_of_rows, code=code, shape=(count,)))
            patches.append([name, numberings[code, numbers], len(stored)])
            chunks = partial(_gathered, block, rows)
            values = f"netwright.values.{len(stored)}"
            stored.append(Block(values, "U8", (count, width), count * width, chunks))
        return stored, patches

    def _size_of(self, name: str, rows: _Rows | None) -> int:
        block = self._blocks[name]
        return block.size if rows is None else rows.count * (row_width(block) + 4)

    def _walk(self) -> Iterator[_Union]:
        """Yield what differs from the file at each depth: its own changes, and those on the way."""
        changed = self._changes.rows
        union = {name: rows if rows is None else _Rows(rows) for name, rows in changed.items()}
        for link in self.earlier.links:
            yield union
            union.update(dict.fromkeys(link.whole.keys() & self._blocks.keys()))
            self._add_patches(union, link)

    def _add_patches(self, union: _Union, link: Link) -> None:
        read: dict[str, np.ndarray] = {}
        for name in link.patches.keys() & self._blocks.keys():
            block = self._blocks[name]
            patch = link.patches[name]
            if (rows := union.setdefault(name, _Rows(np.empty(0, np.intp)))) is None:
                continue
            if patch.width == row_width(block):
                if patch.rows.name not in read:
                    read[patch.rows.name] = link.rows(patch, block.size)
                rows.add(read[patch.rows.name], block.size // patch.width)
            if patch.width != row_width(block) or not is_worth_patching(block, rows.count):
                union[name] = None


def _gathered(block: Block, rows: np.ndarray) -> Iterator[memoryview]:
    width = row_width(block)
    first = 0
    step = max(1, _GATHERED // width)
    for chunk in whole_rows(block.chunks(), width):
        table = as_rows(chunk, width)
        start, stop = rows.searchsorted([first, first + len(table)])
        for at in range(start, stop, step):
            yield table[rows[at : min(stop, at + step)] - first].view(np.uint8).data
        first += len(table)


def make_standalone(path: str) -> None:
    """Replace an incremental file by the full one with the same contents, name and time.

    Files that depend on it stay valid, and it no longer needs its own base.
    """
    status = None if is_url(path) else os.stat(path)
    with Chain(path) as archive:  # closed before it is replaced, as Windows requires
        table = cast(bytes, archive.table).decode()
    Layout.standalone(table, archive.blocks(), archive.links[0].notes).store(path)
    if status is not None:
        with suppress(OSError):
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
