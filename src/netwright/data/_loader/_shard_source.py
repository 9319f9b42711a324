"""`Shards` as a loader's source. Its state is a position, and the epoch's stages so far."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from netwright.data._checks import check_same
from netwright.data._cursor import Bookmark, Progress
from netwright.data._loader._sampler_sources import OwnSampler
from netwright.data._loader._shard_reader import LaneId, ShardFetcher, ShardTask
from netwright.data._loader._source import OWNER, Plan, Setting
from netwright.data._order import MAX_SIZE
from netwright.data._samplers._sampler import Sampler, SequentialSampler
from netwright.data._streams._partition import Catalogue, Layout, Stage, with_useful_lanes
from netwright.data._streams._shards import Shards
from netwright.errors import StateError

logger = logging.getLogger("netwright")

_MOST_LANES = 2**24


class ShardSource(OwnSampler):
    """Deals shards. `counter` counts the samples as if they were a map-style dataset's."""

    def __init__(
        self,
        dataset: Shards[object],
        counter: Sampler[int],
        batch_size: int,
        drop_last: bool,
        shuffle: bool,
    ) -> None:
        super().__init__(counter, batch_size, drop_last)
        self._dataset = dataset
        self._catalogue = Catalogue(dataset._sizes, shuffle=shuffle)
        self._buffer = min(dataset._buffer, max(1, len(dataset))) if shuffle else 1
        self._identity = {"kind": "Shards", "shards": dataset._fingerprint, "shuffle": shuffle}

    def describe(self, setting: Setting) -> dict[str, object]:
        return dict(self._identity)

    def adopt(self, saved: Mapping[str, object], at: Progress, setting: Setting) -> Progress:
        check_same(saved, self._identity, OWNER)
        if at.position > self._catalogue.total or not _are_stages(at):
            raise StateError(
                "The DataLoader's place in its shards is damaged. Load an earlier one."
            )
        # Counted from the end and for the rank with most batches, so that all states stay equal.
        counter = SequentialSampler(self._catalogue.total, world_size=setting.world_size)
        fullest = OwnSampler(counter, self._batch_size, self._drop_last)
        done = fullest._batches(0) - fullest._batches(at.position)
        return at._replace(batch_index=done - 1) if at.position else at

    def fetcher(
        self, dataset: Shards[object], collate: Callable[[Any], object], *, batched: bool
    ) -> ShardFetcher:
        return ShardFetcher(dataset, self._catalogue, collate, batched=batched)

    def _plan(self, start: Progress, setting: Setting) -> Plan:
        counter, size = self.sampler, self._batch_size
        epoch, position, batches, index = start[:4]
        if not self._catalogue.total:
            list(self._dataset)  # checks the sizes, since no worker will open a shard
        if not (count := self._batches(position)):
            return Progress(epoch, position, batches, index)
        stages = self._stages(start, setting)
        bookmarks = (Bookmark(stages=[list(stage) for stage in stages]),)
        first = (position - stages[-1].start) // (size * setting.world_size)
        lanes, workers, turn = stages[-1].lanes, max(1, setting.num_workers), 0
        if lanes < workers:
            logger.info(
                "Epoch %d reads its shards on %d of each rank's %d workers: more would spend "
                "their time skipping to the middle of a shard. Smaller shards would use them all.",
                *(epoch, lanes, workers),
            )
        for step in range(first, first + count):
            done, lane = divmod(step, lanes)
            yield from [None] * ((lane - turn) % workers)  # worker `n` keeps lane `n` open
            turn = lane + 1
            task = ShardTask(
                LaneId(setting.seed, epoch, stages, setting.rank, lane),
                done * size,
                min(size, counter._remaining(position)),
                ("batch", setting.seed, setting.rank, epoch, position),
            )
            position, batches, index = counter._after(position, size), batches + 1, index + 1
            yield task, Progress(epoch, position, batches, index, bookmarks=bookmarks)
        return Progress(epoch, position, batches, index)

    def _stages(self, at: Progress, setting: Setting) -> tuple[Stage, ...]:
        """Return the saved stages, and a new one unless this topology continues the last."""
        layout = Layout(self._catalogue, setting.seed, at.epoch)
        shape = setting.world_size, max(1, setting.num_workers), self._batch_size, self._buffer

        def next_stage(earlier: list[Stage], start: int) -> Stage:
            return with_useful_lanes(layout, earlier, Stage(start, *shape))

        saved = at.bookmarks[0] if at.position and at.bookmarks else None
        stages = [Stage(*row) for row in saved["stages"]] if saved else [next_stage([], 0)]
        last = stages[-1]
        is_between_steps = (at.position - last.start) % (last.ranks * last.batch_size) == 0
        if not is_between_steps or (saved and last != next_stage(stages[:-1], last.start)):
            stages.append(next_stage(stages, at.position))
        return tuple(stages)


def _are_stages(at: Progress) -> bool:
    match at.bookmarks:
        case []:
            return True
        case [{"stages": [_, *_] as rows}]:
            starts = [*map(_start_of, rows), at.position]
            return starts[0] == 0 and starts == sorted(starts)
    return False


def _start_of(row: object) -> int:
    """Return where a stored stage starts, or -1 if it is none."""
    match row:
        case [int(start), int(ranks), int(lanes), int(batch_size), int(buffer)]:
            fits = ranks * lanes <= _MOST_LANES and max(lanes * batch_size, buffer) <= MAX_SIZE
            return start if fits and min(ranks, lanes, batch_size, buffer) > 0 else -1
    return -1
