"""Write the rows that later files hold over an entry, one window of it at a time.

A window has just been read and is still in the processor's cache, so its rows are replaced several
times faster than if each file were applied to the whole entry in turn.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import xxhash

from netwright.archive._internal import Entry
from netwright.store._chains._link import Link, as_rows

_SMALLEST_READ = 48 << 10  # bytes from each file for a window, on average
_LARGEST_WINDOW = 8 << 20

RowNumbers = dict[tuple[Link, int, int, int], np.ndarray]  # tensors often share theirs


def patched(
    entry: Entry,
    root: tuple[Link, Entry],
    links: Sequence[Link],
    known: RowNumbers,
    *,
    into: memoryview | None = None,
    is_mapped: bool = False,
    multiple: int = 1,
    verify: bool = True,
) -> Iterator[memoryview]:
    """Yield an entry's bytes in windows. The checksums are compared after the last.

    Args:
        entry: The entry.
        root: The file that holds it whole, and its entry there.
        links: The files that hold rows of it, from the oldest.
        known: Row numbers that have been read already. More are added.
        into: Memory for all of it. Without that, a window is valid only until the next.
        is_mapped: Whether `into` has the root's bytes already.
        multiple: What each window's length must be a multiple of.
        verify: Whether to compare the root's checksum. Those of rows always are.
    """
    holder, stored = root
    patches = [link.patches[entry.name] for link in links]
    unit = math.lcm(multiple, *(patch.width for patch in patches))
    step = holder.file.step
    total = sum(patch.values.size for patch in patches)
    size = min(entry.size, _SMALLEST_READ * entry.size * len(links) // max(1, total))
    size = max(step, min(size, _LARGEST_WINDOW) if into is None else size)
    size = max(1, size // unit) * unit
    buffer = np.empty(min(size, entry.size), np.uint8).data if into is None else into
    starts = np.arange(0, entry.size + size, size)
    cursors = [_Cursor(link, entry, starts, known) for link in links]
    by_width = [(width, [*alike]) for width, alike in groupby(cursors, lambda c: c.patch.width)]
    digest = xxhash.xxh3_64()
    scratch = np.empty(min(size, total), np.uint8).data
    for number, start in enumerate(range(0, entry.size, size)):
        window = buffer[: entry.size - start] if into is None else into[start : start + size]
        for at in range(0, len(window), step):
            if not is_mapped:
                holder.file.read_into(stored.start + start + at, window[at : at + step])
            if verify:
                digest.update(window[at : at + step])
        for width, alike in by_width:
            _apply(alike, number, as_rows(window, width), start // width, scratch)
        yield window
    if verify:
        holder.compare(stored, digest)
    for cursor in cursors:
        cursor.link.compare(cursor.patch.values, cursor.digest)


class _Cursor:
    """One file's rows of an entry. `bounds` says how many of them lie before each window."""

    def __init__(self, link: Link, entry: Entry, starts: np.ndarray, known: RowNumbers) -> None:
        self.link = link
        self.patch = link.patches[entry.name]
        self.digest = xxhash.xxh3_64()
        if (key := (link, self.patch.rows.start, entry.size, self.patch.width)) not in known:
            known[key] = link.rows(self.patch, entry.size)
        self.rows = known[key]
        self.bounds: list[int] = self.rows.searchsorted(starts // self.patch.width).tolist()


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
