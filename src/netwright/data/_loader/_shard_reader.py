"""Read a lane of a sharded dataset from any offset, holding at most a buffer and a batch.

A shard is read under RNGs of its own, seeded from the seed, the epoch and the shard's number. So
a sample is augmented alike whoever reads it, and however often that reader was restarted.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from netwright.data._loader._fetchers import Reply
from netwright.data._order import Key
from netwright.data._seeding import Seeder
from netwright.data._streams._partition import Catalogue, History, Layout, Stage
from netwright.data._streams._shards import Shards

_BLOCK = 2048  # samples that are located at a time


class LaneId(NamedTuple):
    seed: int
    epoch: int
    stages: tuple[Stage, ...]
    rank: int
    lane: int


class ShardTask(NamedTuple):
    lane: LaneId
    offset: int
    size: int
    key: Key


class ShardFetcher:
    """Makes batches from shards. A task that follows the last one finds its lane still open."""

    repeatable = True

    def __init__(
        self,
        dataset: Shards[object],
        catalogue: Catalogue,
        collate: Callable[[Any], object],
        *,
        batched: bool,
    ) -> None:
        self.dataset, self._catalogue = dataset, catalogue
        self._collate, self._batched = collate, batched
        self._lane: _Lane | None = None
        self._seeder: Seeder | None = None

    def fetch(self, task: ShardTask) -> Reply:
        lane, self._lane = self._lane, None  # one that raises is not used again
        if lane is None or (lane.id, lane.offset) != (task.lane, task.offset):
            del lane  # frees its buffer first
            lane = _Lane(self.dataset, self._catalogue, task.lane, task.offset)
        samples = lane.take(task.size)
        self._lane = lane if lane.offset < lane.size else None
        self._seeder = self._seeder or Seeder()
        batch = self._seeder.call(task.key, self._collate, samples if self._batched else samples[0])
        return Reply(batch)


class _Lane:
    """Hands out one window while it reads the next, so that every batch costs about the same."""

    def __init__(self, dataset: Shards[object], catalogue: Catalogue, id: LaneId, offset: int):
        self.id, self.offset = id, offset
        self._history = history = History(Layout(catalogue, id.seed, id.epoch), id.stages)
        self._reader = _Reader(dataset, history.layout.key)
        stage = history.deal.stage
        lane = id.rank * stage.lanes + id.lane
        self.size, self._width = int(history.deal.sizes[lane]), stage.buffer
        first = offset // stage.buffer * stage.buffer
        self._order = _shuffled(history, lane, first)
        gone = set(itertools.islice(self._order, offset - first))
        self._wanted = (item for item in _located(history, lane, first) if item[0] not in gone)
        self._held: dict[int, object] = {}

    def take(self, count: int) -> list[object]:
        held, stop = self._held, min(self.offset + count, self.size)
        window_end = -(-stop // self._width) * self._width
        to_read = max(window_end - self.offset, self._width) - len(held)
        with self._reader.seeder.resumed():
            self._reader.read(itertools.islice(self._wanted, to_read), held)
            samples = [held.pop(item) for item in itertools.islice(self._order, count)]
            if len(samples) < count:
                samples.append(self._padding())
        self.offset = stop
        return samples

    def _padding(self) -> object:
        """Return one of the epoch's first samples, which are the cheapest to reach."""
        layout, stage = self._history.layout, self._history.deal.stage
        total = layout.catalogue.total
        position = (self.id.rank - (total - stage.start) % stage.ranks) % total
        shards, offsets = layout.locate(np.array([position]))
        found: dict[int, object] = {}
        self._reader.read(iter([(0, int(shards[0]), int(offsets[0]))]), found)
        return found[0]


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


class _Reader:
    """Keeps one shard open, and goes forward in it."""

    def __init__(self, dataset: Shards[object], key: Key) -> None:
        self._dataset, self._key, self.seeder = dataset, key, Seeder()
        self._samples: Iterator[object] = iter(())
        self._shard, self._next, self._size = -1, 0, 0

    def read(self, wanted: Iterator[tuple[int, int, int]], into: dict[int, object]) -> None:
        for name, shard, index in wanted:
            if shard != self._shard or index < self._next:
                self._open(shard)
            if skipped := index - self._next:
                next(itertools.islice(self._samples, skipped, skipped), None)
            into[name], self._next = next(self._samples), index + 1
            if self._next == self._size:
                self._check_empty_shards()

    def _open(self, shard: int) -> None:
        self._samples = self._dataset._samples(shard)  # closes the last, before the new seed
        self._shard, self._next, self._size = shard, 0, int(self._dataset._sizes[shard])
        self.seeder.seed(("shard", *self._key, shard))

    def _check_empty_shards(self) -> None:
        """Open the shards listed after this one that are said to be empty: nobody else will."""
        sizes, shard = self._dataset._sizes, self._shard
        while not sizes[shard := (shard + 1) % len(sizes)]:
            self._open(shard)
            next(self._samples, None)
