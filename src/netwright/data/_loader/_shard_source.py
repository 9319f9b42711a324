"""`Shards` as a loader's source. Its state is a position, and the epoch's stages so far."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from netwright.data._checks import check_same, parsed
from netwright.data._cursor import Bookmark, Progress
from netwright.data._loader._source import (
    IDLE,
    OWNER,
    Fetcher,
    Plan,
    PlannedRoute,
    Reply,
    Route,
    Setting,
    Source,
    in_steps,
)
from netwright.data._order import Key
from netwright.data._samplers._sampler import SequentialSampler
from netwright.data._streams import _listing
from netwright.data._streams._lanes import Lane, LaneId, Marks
from netwright.data._streams._partition import Catalogue, Layout, Stage, first_useful
from netwright.data._streams._shards import UNKNOWN, Shards
from netwright.errors import StateError
from netwright.parallel._internal import share

logger = logging.getLogger("netwright")

_LANES_OF_A_MICRO_BATCH = 4  # so that a rank with one micro-batch has work for several workers


class _Task(NamedTuple):
    lane: LaneId
    offset: int
    size: int
    key: Key | None  # None for samples that `drop_last` leaves out, which are only checked
    marks: Marks = ()  # in a lane's first task
    parts: tuple["_Task", ...] = ()  # to read instead, if the samples lie in several ranks' lanes


@dataclass
class _ShardFetcher(Fetcher):
    """Makes batches from shards. A task that follows the last one finds its lane still open."""

    source: "ShardSource"
    lanes: dict[int, Lane] = field(default_factory=dict)

    def fetch(self, task: _Task) -> Reply:
        return self.seeder.call(None, self._fetch, task)

    def _fetch(self, task: _Task) -> Reply:
        samples = []
        for part in task.parts or [task]:
            lane = self._lane(part)
            samples += lane.seeder.resume(lane.take, part.size)
            if lane.offset < lane.size:
                self.lanes[task.lane.lane] = lane
        if task.key is None:
            return Reply()
        marks = None if lane.mark is None else Bookmark(marks={str(lane.number): lane.mark})
        self.seeder.seed(task.key)
        return Reply(self.setting.collate(samples), 1, marks)

    def _lane(self, task: _Task) -> Lane:
        lane = self.lanes.pop(task.lane.lane, None)  # one that raises is not used again
        if lane is None or (lane.id, lane.offset) != (task.lane, task.offset):
            del lane  # frees its buffer first
            catalogue = self.source.catalogue(task.lane.stages)
            lane = Lane(self.source.shards, catalogue, task.lane, task.offset, task.marks)
        return lane


class _ShardRoute(PlannedRoute):
    """Adds the epoch's stages to the progress, and where this rank's lanes are in their files."""

    bookmark: Bookmark

    def advance(self, replies: Iterator[Reply]) -> list[object] | None:
        batches = super().advance(map(self._note, replies))
        self.now = self.now._replace(bookmarks=() if batches is None else (self.bookmark,))
        return batches

    def _note(self, reply: Reply) -> Reply:
        if reply.bookmark is not None:
            self.bookmark = with_marks(self.bookmark, reply.bookmark)
        return reply


def with_marks(bookmark: Bookmark, other: Bookmark) -> Bookmark:
    """Return a bookmark that also has the marks of another."""
    return bookmark | {"marks": bookmark.get("marks", {}) | other["marks"]}


class ShardSource(Source):
    """Deals shards. Their samples are counted as if they were a map-style dataset's."""

    has_one_size = False

    def __init__(self, shards: Shards[Any], shuffle: bool, pad: bool) -> None:
        self._listed = self.shards = shards  # the second has them in the order of the state
        self._shuffle = shuffle
        self.pads = pad
        self._catalogues: dict[tuple[int, ...], Catalogue] = {}

    def describe(self, setting: Setting) -> dict[str, object]:
        # Until they are counted no sample has been read, and a state need not wait for that.
        order = {"kind": "Shards", "shuffle": self._shuffle}
        return order if UNKNOWN in self.shards._counts else order | self._identity

    @cached_property
    def _identity(self) -> dict[str, object]:
        shards = self.shards
        found = _listing.identity(shards, with_sizes=True)
        if shards._is_counted:
            found["sizes"] = shards._sizes().tolist()
        is_named = shards._is_counted or None in shards._reads
        return found | _listing.short_names(shards, _listing.MOST_NAMES * is_named)

    def stateless(self) -> dict[str, object]:
        return self.shards._functions("read")

    def size(self, dataset: object) -> int | None:
        return None if self.shards._is_counted else len(self.shards)

    def counter(self, setting: Setting) -> SequentialSampler:
        rank, world_size = setting.dealt
        return SequentialSampler(len(self.shards), rank=rank, world_size=world_size, pad=self.pads)

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        check_same(saved, {"kind": "Shards"}, OWNER)
        if at.position or not amend:
            check_same(saved, {"shuffle": self._shuffle}, OWNER)
        if "shards" not in saved:
            return at
        shards, known = _listing.fitted(saved, self._listed, OWNER, amend, with_sizes=True)
        stages = parsed(_saved(at).get("stages", []), list[Stage], OWNER)
        starts = [*(stage.start for stage in stages), at.position, shards._counts[:known].sum()]
        if starts != sorted(starts) or (_saved(at) and starts[0]):
            raise StateError(
                "The DataLoader's place in its shards is damaged. Load an earlier one."
            )
        if stages and known < len(shards._shards):
            rows = [stage._replace(shards=stage.shards or known).row() for stage in stages]
            at = at._replace(bookmarks=(_saved(at) | {"stages": rows},))
        self.shards = shards
        self._catalogues = {}
        vars(self).pop("_identity", None)
        # For the rank with most batches, so that all states stay equal.
        return setting.resumed(self.counter(setting._replace(rank=0)), at)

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
        if stages[-1].lanes < setting.workers:
            logger.info(
                "Epoch %d reads its shards on %d of each rank's %d workers: more would spend "
                "their time skipping to the middle of a shard. Smaller shards would use them all.",
                *(start.epoch, stages[-1].lanes, setting.workers),
            )
        marks = tuple(_saved(start).get("marks", {}).values())
        plan = _by_worker(self._plan(start, setting, stages), setting, marks)
        route = _ShardRoute(plan, start, _ShardFetcher(setting, self))
        route.bookmark = _saved(start) | {"stages": [stage.row() for stage in stages]}
        return route

    def _plan(self, start: Progress, setting: Setting, stages: tuple[Stage, ...]) -> Plan:
        count = setting.batches(self.counter(setting), start.position)
        tasks = self._tasks(start, setting, stages)
        yield from in_steps(itertools.islice(tasks, count), start, setting)
        # A shard's size is checked with its last sample, which `drop_last` may leave out.
        slots = setting.micro_batches
        if not slots or count % slots in share(slots, setting.rank, setting.world_size):
            yield from ((task._replace(key=None), None) for task, _ in tasks)

    def _tasks(
        self, start: Progress, setting: Setting, stages: tuple[Stage, ...]
    ) -> Iterator[tuple[_Task, int]]:
        counter = self.counter(setting)
        size = setting.batch_size
        position = start.position
        rank, ranks = setting.dealt
        while left := counter._remaining(position):
            batch = (position - stages[-1].start) // (size * ranks)
            done, number = divmod(batch, stages[-1].lanes)
            lane = LaneId(setting.seed, start.epoch, stages, rank, number)
            key = "batch", setting.seed, rank, start.epoch, position
            task = _Task(lane, done * size, min(size, left), key)
            after = counter._after(position, size)
            if setting.is_gathered and (whole := (after - position) % ranks):
                task = _with_padding_last(task, whole, ranks)
            position = after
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
        stage = Stage(start, setting.dealt[1], 1, setting.batch_size, buffer)
        if slots := setting.micro_batches:
            choices = [
                stage._replace(lanes=slots * each, buffer=-(-buffer // each))
                for each in range(_LANES_OF_A_MICRO_BATCH, 0, -1)
            ]
            return first_useful(layout, earlier, choices, skipped=0.1)
        choices = [stage._replace(lanes=n) for n in range(setting.workers, 0, -1)]
        # Built-in readers skip without decoding.
        return first_useful(layout, earlier, choices, skipped=0.5 if any(self.shards._reads) else 4)


def _with_padding_last(task: _Task, whole: int, ranks: int) -> _Task:
    """Deal the ranks' last batches anew. All but the first `whole` of them end in padding."""
    last = task.offset + task.size - 1
    places = [*itertools.product(range(ranks), range(task.offset, last + 1))]
    places.sort(key=lambda place: place[0] >= whole and place[1] == last)
    own = places[task.lane.rank * task.size :][: task.size]
    parts = (_Task(task.lane._replace(rank=rank), offset, 1, None) for rank, offset in own)
    return task._replace(parts=tuple(parts))


def _by_worker(plan: Plan, setting: Setting, marks: Marks) -> Plan:
    """Send all tasks of a lane to one worker, which keeps it open."""
    workers = setting.workers
    worker_of: dict[int, int] = {}
    turn = 0
    for task, step in plan:
        if task is not None:
            lane = task.lane.lane
            if lane not in worker_of:
                worker_of[lane] = len(worker_of) if setting.micro_batches else lane
                task = task._replace(marks=marks)
            yield from [IDLE] * ((worker_of[lane] - turn) % workers)
            turn = worker_of[lane]
        turn += 1
        yield task, step


def _saved(at: Progress) -> Bookmark:
    return (at.position and at.bookmarks and at.bookmarks[0]) or {}
