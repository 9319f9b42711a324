"""Find which entries, and which rows of them, differ from an earlier archive.

Only bytes are looked at, so a change counts however it was made. Rows are compared directly; an
entry as a whole may be taken as unchanged by its 64-bit checksum.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from netwright._collector import collector_paused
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
        self._spare: dict[int, list[memoryview]] = {}  # as of gradients, which come and go
        self.holds: str | None = None

    def __bool__(self) -> bool:
        return bool(self._copies)

    @collector_paused()
    def take(self, snapshot: Snapshot) -> Changes:
        """Copy a snapshot's bytes, and make it refer to the copy. Compare if `holds` is set."""
        changes = Changes(self.holds)
        self.holds = None
        blocks = snapshot.blocks
        copied = []
        compared = []
        fresh = self._allocate(blocks)
        for number, block in enumerate(blocks):
            copy = self._copies[block.name]
            blocks[number] = Block(
                block.name, block.code, block.shape, block.size, [copy.memory].copy
            )
            if changes.since is None or block.name in fresh:
                if block.is_at_hand and block.size < _SMALLEST_THREADED:
                    (copy.memory[:],) = block.chunks()
                else:
                    copied.append(((copy.memory, block.chunks), block.size * block.is_at_hand))
                copy.is_at_rest = False
                changes.rows[block.name] = None
            elif block.size >= _SMALLEST_PATCHED:
                compared.append(block)
            elif (new := b"".join(block.chunks())) != bytes(copy.memory):
                copy.memory[:] = new
                changes.rows[block.name] = None
        in_threads(lambda job: _fill(job[0], job[1]()), copied)
        self._compare(compared, changes)
        return changes

    def _allocate(self, blocks: list[Block]) -> set[str]:
        """Give each block a copy, and return the names of those that are new."""
        old = self._copies
        self._copies = {}
        missing = []
        for block in blocks:
            if block.name in old and old[block.name].form == (block.code, block.shape):
                self._copies[block.name] = old.pop(block.name)
            else:
                missing.append(block)
        while old:
            memory = old.popitem()[1].memory
            self._spare.setdefault(len(memory), []).append(memory)
            del memory
        reused = [self._spare[b.size].pop() if self._spare.get(b.size) else None for b in missing]
        wanted = sum(b.size for b, found in zip(missing, reused, strict=True) if found is None)
        for size in sorted(self._spare):  # so the total never exceeds the largest snapshot's
            while self._spare[size] and (wanted > 0 or size < _SMALLEST_THREADED):
                wanted -= len(self._spare[size].pop())
            if not self._spare[size]:
                del self._spare[size]
        for block, found in zip(missing, reused, strict=True):
            found = np.empty(block.size, np.uint8).data if found is None else found
            self._copies[block.name] = _Copy((block.code, block.shape), found)
        return {block.name for block in missing}

    def _compare(self, blocks: list[Block], changes: Changes) -> None:
        """Bring the copies of some blocks up to date, and note the rows that differed."""
        resting: set[str] = set()

        def try_checksum(block: Block) -> None:  # it reads half the bytes that comparing does
            if block.checksum() == self._copies[block.name].checksum:
                resting.add(block.name)

        likely = (b for b in blocks if b.is_at_hand and self._copies[b.name].is_at_rest)
        in_threads(try_checksum, [(block, block.size) for block in likely])
        found: list[tuple[Block, list[_Slab]]] = []
        later: list[tuple[_Slab, int]] = []
        for block in blocks:
            if block.name not in resting:
                slabs: list[_Slab] = []
                found.append((block, slabs))
                for slab in _slabs(block, self._copies[block.name].memory):
                    slabs.append(slab)
                    if block.is_at_hand:
                        later.append((slab, len(slab.new)))
                    else:  # a chunk that was made for the occasion must go before the next is made
                        slab.update()
        in_threads(_Slab.update, later)
        for block, slabs in found:
            if rows := [slab.rows for slab in slabs if len(slab.rows)]:
                changes.rows[block.name] = _joined(block, rows)
            self._copies[block.name].is_at_rest = not rows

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
    """Some rows of a block, from number `first` on, and their place in its copy."""

    new: memoryview
    own: memoryview
    first: int
    width: int
    rows: Rows = range(0)

    def update(self) -> None:
        """Bring the copy up to date, and set `rows` to the numbers of those that differed."""
        new = self.new
        own = self.own
        width = self.width
        self.new = _NO_BYTES
        if _all_differ(new, own, width):
            _fill(own, [new])
            self.rows = range(self.first, self.first + len(new) // width)
        else:
            rows = _differing(new, own, width)
            as_rows(own, width)[rows] = as_rows(new, width)[rows]
            self.rows = rows + self.first


def _slabs(block: Block, own: memoryview) -> Iterator[_Slab]:
    width = row_width(block)
    done = 0
    step = max(1, _SLAB // width) * width
    for chunk in block.chunks() if block.is_at_hand else whole_rows(block.chunks(), width):
        for start in range(0, len(chunk), step):
            new = chunk[start : start + step]
            yield _Slab(new, own[done : done + len(new)], done // width, width)
            done += len(new)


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


def _joined(block: Block, slabs: list[Rows]) -> np.ndarray | None:
    if not is_worth_patching(block, sum(map(len, slabs))):
        return None
    return np.concatenate([np.arange(s.start, s.stop) if type(s) is range else s for s in slabs])


def changes_since(snapshot: Snapshot, earlier: Chain) -> Changes:
    """Compare a snapshot with an archive's files, in bounded memory."""
    changes = Changes(earlier.links[0].id)
    numbers = {entry.name: number for number, entry in enumerate(earlier.entries)}
    matched: list[tuple[Block, int]] = []
    for block in snapshot.blocks:
        number = numbers.get(block.name)
        if number is not None and earlier.entries[number][1:3] == (block.code, block.shape):
            matched.append((block, number))
        else:
            changes.rows[block.name] = None
    if _is_all_new(matched, earlier):
        return Changes(changes.since, dict.fromkeys(block.name for block in snapshot.blocks))
    for block, number in matched:
        is_sampled = block.size >= _SMALLEST_THREADED and earlier.links[0].file.is_near
        if is_sampled and all(_differs_at(block, earlier, number, at) for at in _SPREAD):
            changes.rows[block.name] = None
        elif block.checksum() != earlier.entries[number].checksum:
            is_small = block.size < _SMALLEST_PATCHED
            changes.rows[block.name] = None if is_small else _rows_since(block, earlier, number)
    return changes


def _is_all_new(matched: list[tuple[Block, int]], earlier: Chain) -> bool:
    """Guess from a few rows that nearly everything changed, which saves reading the rest."""
    ends = np.cumsum([0, *(block.size for block, _ in matched)])
    for place in np.multiply(_SPREAD, ends[-1]) if ends[-1] else ():
        which = int(ends.searchsorted(place, "right")) - 1
        block, number = matched[which]
        if not _differs_at(block, earlier, number, (place - ends[which]) / block.size):
            return False
    return True


def _differs_at(block: Block, earlier: Chain, number: int, fraction: float) -> bool:
    """Say whether the row that far into an entry is seen to differ, by one small read."""
    link, own, patched = earlier.source(number)
    if patched or not block.is_at_hand:
        return False
    width = row_width(block)
    start = min(int(fraction * block.size), block.size - 1) // width * width
    (new,) = block.chunks()
    old = bytearray(min(width, 4096))
    link.file.read_into(link.entries[own].start + start, memoryview(old))
    return old != bytes(new[start : start + len(old)])


def _rows_since(block: Block, earlier: Chain, number: int) -> np.ndarray | None:
    width = row_width(block)
    start = 0
    chunks = whole_rows(block.chunks(), width)
    chunk = _NO_BYTES
    found: list[Rows] = []
    for window in earlier.windows(number, width):
        while window:
            chunk = chunk or next(chunks)
            size = min(len(chunk), len(window), max(1, _SLAB // width) * width)
            found.append(_differing(chunk[:size], window[:size], width) + start // width)
            chunk = chunk[size:]
            window = window[size:]
            start += size
    return _joined(block, found) if any(map(len, found)) else None
