"""`Shards` as a loader's source. Its state is a position, and the epoch's stages so far."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from netwright.data._checks import check_same
from netwright.data._cursor import Bookmark, Progress
from netwright.data._loader._fetchers import Fetcher, Reply
from netwright.data._loader._sampler_sources import Batching
from netwright.data._loader._source import (
    IDLE,
    OWNER,
    Delivery,
    Plan,
    PlannedRoute,
    Route,
    Setting,
    Source,
    in_steps,
)
from netwright.data._order import MAX_SIZE, Key
from netwright.data._samplers._sampler import SequentialSampler
from netwright.data._streams import _listing
from netwright.data._streams._lanes import Lane, LaneId, Marks
from netwright.data._streams._partition import Catalogue, Layout, Stage, first_useful
from netwright.data._streams._shards import UNKNOWN, Shards
from netwright.errors import StateError
from netwright.parallel._internal import share

logger = logging.getLogger("netwright")

_MOST_LANES = 2**24
_LANES_OF_A_MICRO_BATCH = 4  # so that a rank with one micro-batch has work for several workers


class ShardTask(NamedTuple):
    lane: LaneId
    offset: int
    size: int
    key: Key | None  # None for samples that `drop_last` leaves out, which are only checked
    marks: Marks = ()  # in a lane's first task


class ShardFetcher(Fetcher[ShardTask]):
    """Makes batches from shards. A task that follows the last one finds its lane still open."""

    def __init__(
        self,
        dataset: object,
        collate: Callable[[Any], object],
        source: "ShardSource",
        batched: bool,
    ) -> None:
        super().__init__(dataset, collate, batched=batched)
        self._source = source
        self._lanes: dict[int, Lane] = {}

    def fetch(self, task: ShardTask) -> Reply:
        lane = self._lanes.pop(task.lane.lane, None)  # one that raises is not used again
        if lane is None or (lane.id, lane.offset) != (task.lane, task.offset):
            del lane  # frees its buffer first
            catalogue = self._source.catalogue(task.lane.stages)
            lane = Lane(self._source.shards, catalogue, task.lane, task.offset, task.marks)
        samples = lane.take(task.size)
        if lane.offset < lane.size:
            self._lanes[task.lane.lane] = lane
        if task.key is None:
            return Reply()
        marks = None if lane.mark is None else Bookmark(marks={str(lane.number): lane.mark})
        return Reply(self.seeder.call(task.key, self.collate, samples), 1, marks)


class _ShardRoute(PlannedRoute):
    """Adds the epoch's stages to the progress, and where this rank's lanes are in their files."""

    def __init__(self, plan: Plan, start: Progress, stages: tuple[Stage, ...]) -> None:
        super().__init__(plan, start)
        self._stages = Bookmark(stages=[stage.row() for stage in stages])
        self._marks = _saved(start).get("marks", {})

    def advance(self, replies: Iterator[Reply]) -> Delivery | None:
        delivery = super().advance(map(self._note, replies))
        if delivery is None:
            return None
        bookmark = self._stages | {"marks": self._marks} if self._marks else self._stages
        return delivery._replace(progress=delivery.progress._replace(bookmarks=(bookmark,)))

    def _note(self, reply: Reply) -> Reply:
        if reply.bookmark is not None:
            self._marks = self._marks | reply.bookmark["marks"]
        return reply


class ShardSource(Source):
    """Deals shards. Their samples are counted as if they were a map-style dataset's."""

    has_one_size = False

    def __init__(self, shards: Shards[Any], batching: Batching, shuffle: bool, pad: bool) -> None:
        self._listed = self.shards = shards  # the second has them in the order of the state
        self._batching = batching
        self._shuffle = shuffle
        self._pad = pad
        self._is_moved = False
        self._catalogues: dict[tuple[int, ...], Catalogue] = {}

    def describe(self, setting: Setting) -> dict[str, object]:
        # Until they are counted no sample has been read, and a state need not wait for that.
        order = {"kind": "Shards", "shuffle": self._shuffle}
        return order if UNKNOWN in self.shards._counts else order | self._identity

    def stateless(self) -> dict[str, object]:
        return self.shards._functions("read")

    def size(self, dataset: object) -> int | None:
        return None if self.shards._is_counted else len(self.shards)

    @cached_property
    def _identity(self) -> dict[str, object]:
        shards = self.shards
        found = _listing.identity(shards, shards._sizes())
        if shards._is_counted:
            found["sizes"] = shards._sizes().tolist()
        is_named = shards._is_counted or None in shards._reads
        if self._is_moved or (is_named and len(shards._shards) <= _listing.MOST_NAMES):
            found["names"] = "".join(_listing.short_names(shards))
        return found

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        check_same(saved, {"kind": "Shards"}, OWNER)
        if at.position or not amend:
            check_same(saved, {"shuffle": self._shuffle}, OWNER)
        if "shards" not in saved:
            return at
        numbers, known = arrangement = _listing.arrange(saved, self._listed)
        old = self._listed._selected(numbers[:known])
        if old._is_counted and "sizes" in saved:
            old._counts[:] = saved["sizes"][:known]
        added = len(numbers) - known
        _listing.check_fits(saved, _listing.identity(old, old._sizes()), added, OWNER, amend)
        if at.position > len(old) or not _are_stages(at, known):
            raise StateError(
                "The DataLoader's place in its shards is damaged. Load an earlier one."
            )
        if added and at.position:
            stages = [Stage(*row) for row in _saved(at)["stages"]]
            rows = [stage._replace(shards=stage.shards or known).row() for stage in stages]
            at = at._replace(bookmarks=(_saved(at) | {"stages": rows},))
        self._listed._counts[numbers[:known]] = old._counts
        self._listed._file_sizes[numbers[:known]] = old._file_sizes
        self._listed._sizes()
        self.shards = self._listed._selected(numbers)
        self._is_moved = arrangement.is_moved
        self._catalogues = {}
        vars(self).pop("_identity", None)
        # For the rank with most batches, so that all states stay equal.
        return self._batching.resumed(self._counter(setting._replace(rank=0)), at, setting)

    def merged(self, states: list[Mapping[str, Any]]) -> Mapping[str, Any]:
        bookmarks = [bookmark for state in states for bookmark in state["bookmarks"]]
        marks = {lane: mark for it in bookmarks for lane, mark in it.get("marks", {}).items()}
        if not (marks and states[0]["bookmarks"]):
            return states[0]
        return {**states[0], "bookmarks": [bookmarks[0] | {"marks": marks}]}

    def steps(self, setting: Setting) -> int:
        return setting.steps(self._batching.batches(self._counter(setting), 0))

    def fetcher(
        self, dataset: object, collate: Callable[[Any], object], *, batched: bool
    ) -> ShardFetcher:
        return ShardFetcher(dataset, collate, self, batched)

    def catalogue(self, stages: tuple[Stage, ...]) -> Catalogue:
        parts = tuple(sorted({stage.shards for stage in stages} - {0}))
        if parts not in self._catalogues:
            self._catalogues[parts] = Catalogue(self.shards._sizes(), parts, shuffle=self._shuffle)
        return self._catalogues[parts]

    def route(self, start: Progress, setting: Setting) -> Route:
        self.shards._bytes()  # for the state, which is to fit the files as they were read
        if not len(self.shards):
            list(self.shards)  # checks the sizes, since no worker will open a shard
        stages = self._stages(start, setting)
        return _ShardRoute(self._plan(start, setting, stages), start, stages)

    def _counter(self, setting: Setting) -> SequentialSampler:
        _, rank, world_size, *_ = setting.dealt
        return SequentialSampler(len(self.shards), rank=rank, world_size=world_size, pad=self._pad)

    def _plan(self, start: Progress, setting: Setting, stages: tuple[Stage, ...]) -> Plan:
        """Send all tasks of a lane to one worker, which keeps it open."""
        workers = max(1, setting.num_workers)
        if stages[-1].lanes < workers:
            logger.info(
                "Epoch %d reads its shards on %d of each rank's %d workers: more would spend "
                "their time skipping to the middle of a shard. Smaller shards would use them all.",
                *(start.epoch, stages[-1].lanes, workers),
            )
        marks = tuple(_saved(start).get("marks", {}).values())
        worker_of: dict[int, int] = {}
        turn = 0
        end = start
        task: Any
        for task, delivery in self._own_tasks(start, setting, stages):
            if task is not None:
                lane = task.lane.lane
                if lane not in worker_of:
                    worker_of[lane] = len(worker_of) if setting.micro_batches else lane
                    task = task._replace(marks=marks)
                yield from [IDLE] * ((worker_of[lane] - turn) % workers)
                turn = worker_of[lane]
            turn += 1
            end = end if delivery is None else delivery.progress
            yield task, delivery
        return end._replace(bookmarks=())

    def _own_tasks(
        self, start: Progress, setting: Setting, stages: tuple[Stage, ...]
    ) -> Iterator[tuple[object, Delivery | None]]:
        counter = self._counter(setting)
        count = self._batching.batches(counter, start.position)
        tasks = self._tasks(start, setting, stages)
        yield from in_steps(itertools.islice(tasks, count), start, setting)
        # A shard's size is checked with its last sample, which `drop_last` may leave out.
        slots = setting.micro_batches
        if not slots or count % slots in share(slots, setting.rank, setting.world_size):
            yield from ((task._replace(key=None), None) for task, _ in tasks)

    def _tasks(
        self, start: Progress, setting: Setting, stages: tuple[Stage, ...]
    ) -> Iterator[tuple[ShardTask, int]]:
        counter = self._counter(setting)
        stage = stages[-1]
        position = start.position
        rank = setting.dealt.rank
        while left := counter._remaining(position):
            batch = (position - stage.start) // (stage.batch_size * stage.ranks)
            done, lane = divmod(batch, stage.lanes)
            task = ShardTask(
                LaneId(setting.seed, start.epoch, stages, rank, lane),
                done * stage.batch_size,
                min(stage.batch_size, left),
                ("batch", setting.seed, rank, start.epoch, position),
            )
            position = counter._after(position, stage.batch_size)
            yield task, position

    def _stages(self, at: Progress, setting: Setting) -> tuple[Stage, ...]:
        """Return the saved stages, and a new one unless this topology continues the last."""
        saved = tuple(Stage(*row) for row in _saved(at).get("stages", ()))
        layout = Layout(self.catalogue(saved), setting.seed, at.epoch)
        stages = saved or (self._next_stage(layout, (), 0, setting),)
        last = stages[-1]
        is_between_steps = (at.position - last.start) % (last.ranks * last.batch_size) == 0
        if is_between_steps and (
            not saved or last == self._next_stage(layout, saved[:-1], last.start, setting)
        ):
            return stages
        return (*stages, self._next_stage(layout, stages, at.position, setting))

    def _next_stage(
        self, layout: Layout, earlier: tuple[Stage, ...], start: int, setting: Setting
    ) -> Stage:
        """Return the stage with the most lanes that do not mostly skip through shards."""
        buffer = min(self.shards._buffer, max(1, len(self.shards))) if self._shuffle else 1
        stage = Stage(start, setting.dealt.world_size, 1, self._batching.size, buffer)
        if slots := setting.micro_batches:
            choices = [
                stage._replace(lanes=slots * each, buffer=-(-buffer // each))
                for each in range(_LANES_OF_A_MICRO_BATCH, 0, -1)
            ]
            return first_useful(layout, earlier, choices, skipped=0.1)
        choices = [stage._replace(lanes=n) for n in range(max(1, setting.num_workers), 0, -1)]
        # Built-in readers skip without decoding.
        return first_useful(layout, earlier, choices, skipped=0.5 if any(self.shards._reads) else 4)


def _saved(at: Progress) -> Bookmark:
    return (at.position and at.bookmarks and at.bookmarks[0]) or {}


def _are_stages(at: Progress, shards: int) -> bool:
    match at.bookmarks:
        case []:
            return True
        case [{"stages": [_, *_] as rows}]:
            starts = [*(_start_of(row, shards) for row in rows), at.position]
            return starts[0] == 0 and starts == sorted(starts)
    return False


def _start_of(row: object, shards: int) -> int:
    """Return where a stored stage starts, or -1 if it is none."""
    match row:
        case [int(start), int(ranks), int(lanes), int(batch_size), int(buffer), *part]:
            fits = ranks * lanes <= _MOST_LANES and max(lanes * batch_size, buffer) <= MAX_SIZE
            if fits and min(ranks, lanes, batch_size, buffer) > 0 and part <= [shards]:
                return start
    return -1
