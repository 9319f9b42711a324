"""Write the rows that later files hold over an entry, one window of it at a time.

A window has just been read and is still in the processor's cache, so its rows are replaced several
times faster than if each file were applied to the whole entry in turn.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash

from netwright.archive._internal import Entry
from netwright.store._chains._link import Link, as_rows

_SMALLEST_READ = 48 << 10  # bytes from each file for a window, on average
_LARGEST_WINDOW = 8 << 20

RowNumbers = dict[tuple[Link, int, int, int], np.ndarray]  # tensors often share theirs


class Source(NamedTuple):
    """An entry is entry `number` of `link`, with the rows of the `later` ones written over it."""

    link: Link
    number: int
    later: list[Link]  # from the oldest


def patched(
    source: Source,
    known: RowNumbers,
    into: memoryview | None = None,
    *,
    is_mapped: bool = False,
    multiple: int = 1,
    verify: bool = True,
) -> Iterator[memoryview]:
    """Yield an entry's bytes as `Link.windows` does, with the later rows in place.

    Row numbers that are read are added to `known`. A window's length is a multiple of `multiple`.
    The checksums of rows are compared even without `verify`.
    """
    holder, number, later = source
    entry = holder.entries[number]
    patches = [link.patches[entry.name] for link in later]
    total = sum(patch.values.size for patch in patches)
    size = min(entry.size, _SMALLEST_READ * entry.size * len(later) // max(1, total))
    size = max(holder.file.step, min(size, _LARGEST_WINDOW) if into is None else size)
    unit = math.lcm(multiple, *(patch.width for patch in patches))
    size = max(1, size // unit) * unit
    cursors = [_Cursor(link, entry, size, known) for link in later]
    by_width = [(width, [*alike]) for width, alike in groupby(cursors, lambda c: c.patch.width)]
    scratch = np.empty(min(size, total), np.uint8).data
    windows = holder.windows(entry, size, into, verify=verify, is_mapped=is_mapped)
    for number, window in enumerate(windows):
        for width, alike in by_width:
            _apply(alike, number, as_rows(window, width), number * size // width, scratch)
        yield window
    for cursor in cursors:
        cursor.link.compare(cursor.patch.values, cursor.digest)


class _Cursor:
    """One file's rows of an entry. `bounds` says how many of them lie before each window."""

    def __init__(self, link: Link, entry: Entry, window: int, known: RowNumbers) -> None:
        self.link = link
        self.patch = link.patches[entry.name]
        self.digest = xxhash.xxh3_64()
        if (key := (link, self.patch.rows.start, entry.size, self.patch.width)) not in known:
            known[key] = link.rows(self.patch, entry.size)
        self.rows = known[key]
        starts = np.arange(0, entry.size + window, window) // self.patch.width
        self.bounds: list[int] = self.rows.searchsorted(starts).tolist()


def _apply(
    cursors: list[_Cursor], number: int, table: np.ndarray, first: int, scratch: memoryview
) -> None:
    """Gather a window's rows from several files, and put them in place by one call."""
    width = table.itemsize
    used = 0
    rows: list[np.ndarray] = []

    def flush() -> None:
        # Of several values for one row, NumPy keeps the last, which is the newest.
        table.put(np.concatenate(rows, dtype=np.intp) - first, as_rows(scratch[:used], width))

    for cursor in cursors:
        start = cursor.bounds[number]
        stop = cursor.bounds[number + 1]
        if not (size := (stop - start) * width):
            continue
        if used + size > len(scratch):
            flush()
            rows = []
            used = 0
        values = scratch[used : used + size]
        cursor.link.file.read_into(cursor.patch.values.start + start * width, values)
        cursor.digest.update(values)
        rows.append(cursor.rows[start:stop])
        used += size
    if rows:
        flush()
