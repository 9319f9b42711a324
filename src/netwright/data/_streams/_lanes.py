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
from netwright.data._streams._partition import Catalogue, History, Layout, Stage
from netwright.data._streams._readers import END, START, Mark, Reader
from netwright.data._streams._shards import Shards

Marks = tuple[list[int], ...]  # each is [shard, sample, byte]

_BLOCK = 2048  # samples that are located at a time


class LaneId(NamedTuple):
    seed: int
    epoch: int
    stages: tuple[Stage, ...]
    rank: int
    lane: int


class Lane:
    """Hands out one window while it reads the next, so that every batch costs about the same."""

    def __init__(
        self, dataset: Shards[object], catalogue: Catalogue, id: LaneId, offset: int, marks: Marks
    ) -> None:
        self.id = id
        self.offset = offset
        self._history = history = History(Layout(catalogue, id.seed, id.epoch), id.stages)
        stage = history.deal.stage
        self.number = id.rank * stage.lanes + id.lane
        self.size = int(history.deal.sizes[self.number])
        self.mark: list[int] | None = None  # where the current window begins, if files can seek
        self._width = stage.buffer
        self._walk = _Walk(dataset, history.layout.key, marks, stage.buffer)
        first = offset // stage.buffer * stage.buffer
        self._order = _shuffled(history, self.number, first)
        gone = set(itertools.islice(self._order, offset - first))
        located = _located(history, self.number, first)
        self._wanted = (item for item in located if item[0] not in gone)
        self._held: dict[int, object] = {}

    def take(self, count: int) -> list[object]:
        held = self._held
        stop = min(self.offset + count, self.size)
        window_end = -(-stop // self._width) * self._width
        to_read = max(window_end - self.offset, self._width) - len(held)
        with self._walk.seeder.resumed():
            self._walk.read(itertools.islice(self._wanted, to_read), held)
            samples = [held.pop(item) for item in itertools.islice(self._order, count)]
            if len(samples) < count:
                samples.append(self._padding())
        self.offset = stop
        windows = self._walk.windows
        while windows and windows[0][0] < stop:
            self.mark = windows.popleft()[1]
        return samples

    def _padding(self) -> object:
        """Return one of the epoch's first samples, which are the cheapest to reach."""
        layout = self._history.layout
        stage = self._history.deal.stage
        total = layout.catalogue.total
        position = (self.id.rank - (total - stage.start) % stage.ranks) % total
        shards, offsets = layout.locate(np.array([position]))
        found: dict[int, object] = {}
        self._walk.read(iter([(total, int(shards[0]), int(offsets[0]))]), found)
        return found[total]


def _shuffled(history: History, lane: int, first: int) -> Iterator[int]:
    deal = history.deal
    step = max(1, _BLOCK // deal.stage.buffer) * deal.stage.buffer
    for start in range(first, int(deal.sizes[lane]), step):
        yield from deal.shuffled(lane, start, start + step).tolist()


def _located(history: History, lane: int, first: int) -> Iterator[tuple[int, int, int]]:
    """Yield a lane's offsets in ascending order, each with its shard and its index in that."""
    size = int(history.deal.sizes[lane])
    for start in range(first, size, _BLOCK):
        offsets = np.arange(start, min(start + _BLOCK, size), dtype=np.int64)
        shards, indices = history.locate(offsets + history.deal.starts[lane])
        yield from zip(offsets.tolist(), shards.tolist(), indices.tolist(), strict=True)


class _Walk:
    """Keeps one shard open, and goes forward in it."""

    _reader: Reader

    def __init__(self, dataset: Shards[object], key: Key, marks: Marks, width: int) -> None:
        self.seeder = Seeder()
        self.windows: deque[tuple[int, list[int]]] = deque()  # where each begins, and its mark
        self._dataset = dataset
        self._key = key
        self._marks = marks
        self._width = width
        self._shard = -1
        self._next = self._size = 0

    def read(self, wanted: Iterator[tuple[int, int, int]], into: dict[int, object]) -> None:
        for name, shard, index in wanted:
            if index != self._next or shard != self._shard:
                self._go_to(shard, index)
            self._next = index + 1
            if self._next == self._size or (sample := self._reader.get(index)) is END:
                sample = self._dataset._sample(self._reader, shard, index)
            into[name] = sample
            if not name % self._width and self._reader.mark.offset:
                self.windows.append((name, [shard, *self._reader.mark]))
            if self._next == self._size:
                self._check_empty_shards()

    def _go_to(self, shard: int, index: int) -> None:
        marks = (Mark(*mark) for number, *mark in self._marks if number == shard)
        mark = max((mark for mark in marks if mark.sample <= index), default=START)
        if shard != self._shard or not mark.sample <= self._next <= index:
            self._reader = self._dataset._open(shard, mark=mark)  # closes the last, before the seed
            self._shard = shard
            self._size = int(self._dataset._counts[shard])
            self.seeder.seed(("shard", *self._key, shard))

    def _check_empty_shards(self) -> None:
        """Open the shards listed after this one that are said to be empty: nobody else will."""
        sizes = self._dataset._counts
        shard = (self._shard + 1) % len(sizes)
        while not sizes[shard]:
            self._go_to(shard, 0)
            self._dataset._sample(self._reader, shard, 0)
            shard = (shard + 1) % len(sizes)
