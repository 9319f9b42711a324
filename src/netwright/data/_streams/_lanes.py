"""Read a lane of a sharded dataset from any offset, holding at most a buffer and a batch.

A shard is read under RNGs of its own, seeded from the seed, the epoch and the shard's number. So
a sample is augmented alike whoever reads it, and however often that reader was restarted.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netwright.data._order import Key
from netwright.data._seeding import Seeder
from netwright.data._streams._partition import Catalogue, Deal, Layout, Stage
from netwright.data._streams._readers import START, Mark, Reader
from netwright.data._streams._shards import Shards

Marks = tuple[list[int], ...]  # each is [shard, sample, byte]

_BLOCK = 2048  # samples that are located at a time
_MARKED = 16  # the fewest samples from one mark to the next


class LaneId(NamedTuple):
    seed: int
    epoch: int
    stages: tuple[Stage, ...]
    rank: int
    lane: int


class _Run(NamedTuple):
    """Samples that follow each other both in a lane and in a shard."""

    offset: int  # in the lane
    shard: int
    start: int
    stop: int


class Lane:
    """Hands out one window while it reads the next, so that every batch costs about the same."""

    def __init__(
        self, dataset: Shards[object], catalogue: Catalogue, id: LaneId, offset: int, marks: Marks
    ) -> None:
        self.id = id
        self.offset = offset
        *earlier, stage = id.stages
        self._deal = deal = Deal(Layout(catalogue, id.seed, id.epoch), stage, earlier)
        self.number = id.rank * stage.lanes + id.lane
        self.size = int(deal.sizes[self.number])
        self.mark: list[int] | None = None  # where the current window begins, if files can seek
        self._width = stage.buffer
        self._stride = -(-_MARKED // stage.buffer) * stage.buffer
        self._marks: deque[tuple[int, list[int]]] = deque()  # ahead, each with its offset
        self._walk = _Walk(dataset, deal.layout.key, marks)
        self.seeder = self._walk.seeder
        first = offset // stage.buffer * stage.buffer
        step = max(1, _BLOCK // stage.buffer) * stage.buffer
        starts = range(first, self.size, step)
        blocks = (deal.shuffled(self.number, start, start + step).tolist() for start in starts)
        self._order = itertools.chain.from_iterable(blocks)
        self._runs = self._located(first, [*itertools.islice(self._order, offset - first)])
        self._begun: _Run | None = None
        self._held: dict[int, object] = {}

    def take(self, count: int) -> list[object]:
        """Return the next samples. Call it through `seeder.resume`."""
        held = self._held
        stop = min(self.offset + count, self.size)
        window_end = -(-stop // self._width) * self._width
        ahead = min(self._width - len(held), 2 * count)  # after a resume, it fills up by degrees
        self._read(max(window_end - self.offset - len(held), ahead))
        samples = [*map(held.pop, itertools.islice(self._order, count))]
        if len(samples) < count:
            samples.append(self._padding())
        self.offset = stop
        while self._marks and self._marks[0][0] < stop:
            self.mark = self._marks.popleft()[1]
        return samples

    def _read(self, count: int) -> None:
        while count > 0 and (run := self._begun or next(self._runs, None)):
            offset, shard, start, stop = run
            size = min(count, stop - start)
            samples, mark = self._walk.read(shard, start, start + size)
            self._held.update(enumerate(samples, offset))
            if mark.offset and not offset % self._stride:
                self._marks.append((offset, [shard, *mark]))
            count -= size
            rest = _Run(offset + size, shard, start + size, stop)
            self._begun = rest if rest.start < stop else None

    def _located(self, first: int, gone: list[int]) -> Iterator[_Run]:
        """Yield the lane from an offset on, less those that were handed out already."""
        for block in range(first, self.size, _BLOCK):
            offsets = np.arange(block, min(block + _BLOCK, self.size), dtype=np.int64)
            if gone and block < first + self._width:
                offsets = np.setdiff1d(offsets, gone, assume_unique=True)
            shards, indices = self._deal.locate(offsets + self._deal.starts[self.number])
            is_start = offsets % self._stride == 0
            is_start[:1] = True
            is_start[1:] |= (
                (np.diff(offsets) > 1) | (np.diff(indices) != 1) | (np.diff(shards) != 0)
            )
            starts = np.flatnonzero(is_start)
            stops = indices[starts] + np.diff(starts, append=len(offsets))
            columns = offsets[starts], shards[starts], indices[starts], stops
            yield from map(_Run._make, np.stack(columns, 1).tolist())

    def _padding(self) -> object:
        """Return one of the epoch's first samples, which are the cheapest to reach."""
        layout = self._deal.layout
        stage = self._deal.stage
        total = layout.catalogue.total
        position = (self.id.rank - (total - stage.start) % stage.ranks) % total
        shards, offsets = layout.locate(np.array([position]))
        return self._walk.read(int(shards[0]), int(offsets[0]), int(offsets[0]) + 1)[0][0]


class _Walk:
    """Keeps one shard open, and goes forward in it."""

    _reader: Reader

    def __init__(self, dataset: Shards[object], key: Key, marks: Marks) -> None:
        self.seeder = Seeder()
        self._dataset = dataset
        self._key = key
        self._marks = marks
        self._shard = -1
        self._next = 0

    def read(self, shard: int, start: int, stop: int) -> tuple[list[object], Mark]:
        if (shard, start) != (self._shard, self._next):
            self._go_to(shard, start)
        self._next = stop
        samples = self._dataset._take(self._reader, shard, start, stop)
        mark = self._reader.mark
        if stop == self._dataset._counts[shard]:
            self._check_empty_shards()
        return samples, mark

    def _go_to(self, shard: int, index: int) -> None:
        marks = (Mark(*mark) for number, *mark in self._marks if number == shard)
        mark = max((mark for mark in marks if mark.sample <= index), default=START)
        if shard != self._shard or not mark.sample <= self._next <= index:
            self._reader = self._dataset._open(shard, mark=mark)  # closes the last, before the seed
            self._shard = shard
            self.seeder.seed(("shard", *self._key, shard))

    def _check_empty_shards(self) -> None:
        """Open the shards listed after this one that are said to be empty: nobody else will."""
        sizes = self._dataset._counts
        shard = (self._shard + 1) % len(sizes)
        while not sizes[shard]:
            self._go_to(shard, 0)
            self._dataset._take(self._reader, shard, 0, 0)
            shard = (shard + 1) % len(sizes)
