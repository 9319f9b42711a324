"""Find which entries, and which rows of them, differ from an earlier archive.

Only bytes are looked at, so a change counts however it was made. Rows are compared directly; an
entry as a whole may be taken as unchanged by its 64-bit checksum.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from netwright._collector import collector_paused
from netwright._io.readers import read_range
from netwright._io.storage import is_url
from netwright._io.threads import in_threads
from netwright.archive._internal import Block, Snapshot
from netwright.store._chains._chain import Chain
from netwright.store._chains._link import as_rows

_SMALLEST_PATCHED = 4096  # bytes; a smaller entry is written whole
_SMALLEST_THREADED = 1 << 18
_NARROWEST_ROW = 32  # bytes, where a tensor has axes to join
_SLAB = 8 << 20  # compared at a time
_SAMPLED = 32  # rows
# Places from 0 to 1 that are in step with no regular pattern.
_SPREAD = [(n + 1) * (math.sqrt(5) - 1) / 2 % 1 for n in range(_SAMPLED)]
_NO_BYTES = memoryview(b"")

Rows = np.ndarray | range


@dataclass
class Changes:
    """How a snapshot differs from the archive whose id is `since`.

    `rows` has the ascending row numbers that changed in each entry, or None for all of it. An
    entry that it does not name is unchanged.
    """

    since: str | None
    rows: dict[str, np.ndarray | None] = field(default_factory=dict)

    def add(self, block: Block, parts: list[Rows]) -> int:
        """Note the rows that differ in each part of a block, and return how many they are."""
        count = sum(map(len, parts))
        if count and is_worth_patching(block, count):
            arrays = (np.arange(p.start, p.stop) if type(p) is range else p for p in parts)
            self.rows[block.name] = np.concatenate([*arrays])
        elif count:
            self.rows[block.name] = None
        return count


def row_width(block: Block) -> int:
    """Return the bytes in a row: the last axis, joined with those before it if it is short."""
    width = block.size // math.prod(block.shape)
    if len(block.shape) < 2:
        return math.gcd(block.size, 16) if block.code == "U8" else width
    for size in reversed(block.shape[1:]):
        if (width := width * size) >= _NARROWEST_ROW:
            break
    return width


def is_worth_patching(block: Block, count: int) -> bool:
    width = row_width(block)
    return width < 1 << 30 and count * (width + 4) < 0.8 * block.size


@dataclass
class _Copy:
    form: tuple[str, tuple[int, ...]]  # its dtype and shape
    memory: memoryview
    is_current: bool = False  # the last snapshot had it
    is_at_rest: bool = False  # it did not change last time, so its checksum is tried first
    checksum: str | None = None


class Staging:
    """A copy of a snapshot's bytes, so that they can be written while training changes them.

    The last copy is also what the next snapshot is compared with, which takes no more memory.

    Attributes:
        holds: The id of the archive that the copy equals, once the writer has set it.
    """

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self.holds: str | None = None

    def __bool__(self) -> bool:
        return bool(self._copies)

    @collector_paused()
    def take(self, snapshot: Snapshot) -> Changes:
        """Copy a snapshot's bytes, and make it refer to the copy. Compare if `holds` is set."""
        changes = Changes(self.holds)
        self.holds = None
        copied = []
        compared = []
        self._allocate(snapshot.blocks)
        for number, block in enumerate(snapshot.blocks):
            copy = self._copies[block.name]
            chunks = [copy.memory].copy
            snapshot.blocks[number] = Block(block.name, block.code, block.shape, block.size, chunks)
            if changes.since is None or not copy.is_current:
                if block.is_at_hand and block.size < _SMALLEST_THREADED:
                    (copy.memory[:],) = block.chunks()
                else:
                    copied.append((block, block.size * block.is_at_hand))
                copy.is_current = True
                copy.is_at_rest = False
                changes.rows[block.name] = None
            elif block.size >= _SMALLEST_PATCHED:
                compared.append(block)
            elif (new := b"".join(block.chunks())) != bytes(copy.memory):
                copy.memory[:] = new
                changes.rows[block.name] = None
        in_threads(lambda block: _fill(self._copies[block.name].memory, block.chunks()), copied)
        self._compare(compared, changes)
        return changes

    def _allocate(self, blocks: list[Block]) -> None:
        """Give each block a copy. The total hardly exceeds the size of the largest snapshot.

        A large copy outlasts its block, as gradients come and go, until its room is needed.
        """
        copies = self._copies
        new = [
            b for b in blocks if b.name not in copies or copies[b.name].form != (b.code, b.shape)
        ]
        needs_room = sum(block.size for block in new) >= _SMALLEST_THREADED
        for name in copies.keys() - {block.name for block in blocks}:
            copies[name].is_current = False
            if needs_room or len(copies[name].memory) < _SMALLEST_THREADED:
                del copies[name]
        for block in new:
            copies[block.name] = _Copy((block.code, block.shape), np.empty(block.size, "u1").data)

    def _compare(self, blocks: list[Block], changes: Changes) -> None:
        """Bring the copies of some blocks up to date, and note the rows that differed."""
        copies = self._copies
        # Hashing reads half the bytes that comparing does.
        likely = {b.name: b for b in blocks if b.is_at_hand and copies[b.name].is_at_rest}
        in_threads(Block.checksum, [(block, block.size) for block in likely.values()])
        found: list[tuple[Block, list[_Slab]]] = []
        later: list[tuple[_Slab, int]] = []
        for block in blocks:
            if block.name in likely and block.checksum() == copies[block.name].checksum:
                continue
            slabs: list[_Slab] = []
            found.append((block, slabs))
            for slab in _slabs(block, [copies[block.name].memory]):
                slabs.append(slab)
                if block.is_at_hand:
                    later.append((slab, len(slab.new)))
                else:  # a chunk that was made for the occasion must go before the next is made
                    slab.update()
        in_threads(_Slab.update, later)
        for block, slabs in found:
            copies[block.name].is_at_rest = not changes.add(block, [slab.rows for slab in slabs])

    def written(self, archive: Chain) -> None:
        """Note that the copy is now in a file."""
        self.holds = archive.links[0].id
        for entry in archive.entries:
            self._copies[entry.name].checksum = entry.checksum


def _fill(memory: memoryview, chunks: Iterable[memoryview]) -> None:
    for chunk in chunks:
        if len(chunk) < _SMALLEST_THREADED:
            memory[: len(chunk)] = chunk
        else:  # NumPy lets other threads run meanwhile
            np.frombuffer(memory, np.uint8)[: len(chunk)] = np.frombuffer(chunk, np.uint8)
        memory = memory[len(chunk) :]


def whole_rows(chunks: Iterable[memoryview], width: int) -> Iterator[memoryview]:
    """Yield the same bytes, in pieces that split no row."""
    rest = b""
    for chunk in chunks:
        chunk = memoryview(rest + chunk) if rest else chunk
        end = len(chunk) // width * width
        rest = bytes(chunk[end:])
        if end:
            yield chunk[:end]


@dataclass(slots=True)
class _Slab:
    """Some rows of a block, from number `first` on, and what they were before."""

    new: memoryview
    old: memoryview
    first: int
    width: int
    rows: Rows = range(0)

    def update(self) -> None:
        """Bring the old bytes up to date, and set `rows` to the numbers of those that differed."""
        new = self.new
        self.new = _NO_BYTES
        if _all_differ(new, self.old, self.width):
            _fill(self.old, [new])
            self.rows = range(self.first, self.first + len(new) // self.width)
        else:
            rows = _differing(new, self.old, self.width)
            as_rows(self.old, self.width)[rows] = as_rows(new, self.width)[rows]
            self.rows = rows + self.first


def _slabs(block: Block, windows: Iterable[memoryview]) -> Iterator[_Slab]:
    """Pair a block's bytes with the old ones, which come in windows of whole rows."""
    width = row_width(block)
    chunks = whole_rows(block.chunks(), width)
    chunk = _NO_BYTES
    first = 0
    for window in windows:
        while window:
            chunk = chunk or next(chunks)
            size = min(len(chunk), len(window), max(1, _SLAB // width) * width)
            yield _Slab(chunk[:size], window[:size], first, width)
            chunk = chunk[size:]
            window = window[size:]
            first += size // width


def _all_differ(a: memoryview, b: memoryview, width: int) -> bool:
    """Guess from a sample. A wrong guess only costs bytes, since unchanged rows are written."""
    count = len(a) // width
    size = min(width, 512)
    for row in range(count) if count <= _SAMPLED else (int(at * count) for at in _SPREAD):
        start = row * width
        if a[start : start + size] == b[start : start + size]:
            return False
    return True


def _differing(a: memoryview, b: memoryview, width: int) -> np.ndarray:
    word = math.gcd(width, 8)
    differs = np.frombuffer(a, f"u{word}") != np.frombuffer(b, f"u{word}")
    joined = math.gcd(width // word, 8)  # flags of one row, which are then searched as one number
    if joined > 1:
        differs = differs.view(f"u{joined}") != 0
    per_row = width // word // joined
    if np.count_nonzero(differs) > differs.size // 16:
        return np.flatnonzero(differs.reshape(-1, per_row).any(1))
    rows = np.flatnonzero(differs) // per_row
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])


def changes_since(snapshot: Snapshot, earlier: Chain) -> Changes:
    """Compare a snapshot with an archive's files, in bounded memory."""
    changes = Changes(earlier.links[0].id, dict.fromkeys(block.name for block in snapshot.blocks))
    numbers = {entry[:3]: number for number, entry in enumerate(earlier.entries)}
    found = ((b, numbers.get((b.name, b.code, b.shape))) for b in snapshot.blocks)
    matched = [(block, number) for block, number in found if number is not None]
    if _looks_new(matched, earlier):
        return changes
    for block, number in matched:
        is_sampled = block.size >= _SMALLEST_THREADED and not is_url(earlier.path)
        if is_sampled and _looks_new([(block, number)], earlier):
            continue
        if block.checksum() == earlier.entries[number].checksum:
            del changes.rows[block.name]
        elif block.size >= _SMALLEST_PATCHED:
            slabs = _slabs(block, earlier.windows(number, row_width(block)))
            changes.add(block, [_differing(s.new, s.old, s.width) + s.first for s in slabs])
    return changes


def _looks_new(matched: list[tuple[Block, int]], earlier: Chain) -> bool:
    """Guess from a few rows that nearly everything changed, which saves reading the rest."""
    ends = [0, *accumulate(block.size for block, _ in matched)]
    for fraction in _SPREAD if ends[-1] else ():
        place = int(fraction * ends[-1])
        which = bisect(ends, place) - 1
        block, number = matched[which]
        link, own, later = earlier.source(number)
        if later or not block.is_at_hand:
            return False
        width = row_width(block)
        start = (place - ends[which]) // width * width
        stored = link.entries[own].start + start
        old = read_range(link.file, stored, stored + min(width, 4096))
        (new,) = block.chunks()
        if bytes(old) == bytes(new[start : start + len(old)]):
            return False
    return True
