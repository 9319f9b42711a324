"""What a loader needs of whatever gives its order.

A source describes its order for the saved state, and plans a pass as a `Route`. Tasks run ahead
of the caller, but a route reports progress only for what is handed out.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from netwright.data._cursor import Progress
from netwright.data._loader._fetchers import Fetcher, Reply
from netwright.data._loader._third_party import ThirdParty
from netwright.parallel._internal import share, world_size

OWNER = "DataLoader"


class Setting(NamedTuple):
    """Where a loader runs, and under which seed."""

    seed: int
    rank: int
    world_size: int
    num_workers: int
    micro_batches: int | None
    in_loop: bool = False  # whether the pass is one of `epochs` or `batches`, and so no peek
    is_by_default: bool = False  # whether the user has left `world_size` to the process group
    is_gathered: bool = False  # whether Accelerate may join the ranks' batches, to cut padding off

    @property
    def dealt(self) -> "Setting":
        """Who the order is dealt to. Micro-batches are the batches that one rank would get."""
        return self._replace(rank=0, world_size=1) if self.micro_batches else self

    def steps(self, batches: int) -> int:
        return -(-batches // (self.micro_batches or 1))


class Delivery(NamedTuple):
    """One batch, or this rank's part of a step that has `size` on all ranks."""

    batches: list[object]
    progress: Progress
    size: int = 1


class Route:
    """One pass: the tasks to run, and what their replies amount to."""

    tasks: Iterator[object]
    end: Progress  # once `advance` has returned None
    can_skip = True  # whether it can go on after a task that raised

    def advance(self, replies: Iterator[Reply]) -> Delivery | None:
        """Return what to hand out next, or None at the end of the epoch."""
        raise NotImplementedError


class Source:
    """A sampler, a stream, shards or packed rows."""

    third_party: ThirdParty | None = None  # if the order is not ours. Its position is per rank.
    pads = False  # whether the ranks' last batches can be given all their padding at the end
    has_one_size = True  # or it may grow under `amend`, and checks that itself

    def describe(self, setting: Setting) -> dict[str, object]:
        """Return what a state must know of this order."""
        raise NotImplementedError

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        """Return where a saved order continues, or raise `StateError` and change nothing."""
        raise NotImplementedError

    def merged(self, states: list[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the state for another number of ranks, from those of ranks at one position."""
        return states[0]

    def stateless(self) -> dict[str, object]:
        """Return the user's objects whose own state no resume could continue, by name."""
        return {}

    def size(self, dataset: object) -> int | None:
        """Return the dataset's length, as a state records it."""
        return length(dataset)

    def steps(self, setting: Setting) -> int | None:
        """Return the length of an epoch, or None if it is what torch would say."""
        return None

    def route(self, start: Progress, setting: Setting) -> Route:
        raise NotImplementedError

    def fetcher(
        self, dataset: Any, collate: Callable[[Any], object], *, batched: bool
    ) -> Fetcher[Any]:
        """Return what runs the route's tasks."""
        raise NotImplementedError


# Yields tasks, or None to pass a worker over. The last of a step comes with that step's delivery,
# which has no batches yet. Returns the progress at the end.
Plan = Generator[tuple[object, Delivery | None], None, Progress]
IDLE = None, None


class PlannedRoute(Route):
    """A route whose progress does not depend on what the workers find."""

    def __init__(self, plan: Plan, start: Progress) -> None:
        self._pending: deque[tuple[int, Delivery]] = deque()
        self.end = start
        self.tasks = self._tasks(plan)

    def _tasks(self, plan: Plan) -> Iterator[object]:
        for number in itertools.count():
            try:
                task, delivery = next(plan)
            except StopIteration as stop:
                self.end = stop.value
                return
            if delivery is not None:
                self._pending.append((number, delivery))
            yield task

    def advance(self, replies: Iterator[Reply]) -> Delivery | None:
        batches = []
        for reply in replies:
            if reply.items:
                batches.append(reply.batch)
            # A task that raised has no reply, and the caller may have gone on past it.
            while self._pending and self._pending[0][0] <= reply.number:
                number, delivery = self._pending.popleft()
                if number == reply.number:
                    delivery.batches.extend(batches)
                    return delivery
        return None


def in_steps(batches: Iterator[tuple[object, int]], now: Progress, setting: Setting) -> Plan:
    """Plan this rank's part of some batches, each given as its task and the position after it."""
    while step := list(itertools.islice(batches, setting.micro_batches or 1)):
        now = now.after(step[-1][1])
        own = share(len(step), setting.rank, setting.world_size) if setting.micro_batches else [0]
        *tasks, last = [step[number][0] for number in own] or [None]
        for task in tasks:
            yield task, None
        yield last, Delivery([], now, len(step))
    return now


def has_other_ranks(setting: Setting) -> bool:
    """Say whether the loader's ranks are the process group's, and can be talked to."""
    return 1 < setting.world_size == world_size() and dist.get_backend() != "fake"


def length(collection: Any) -> int | None:
    """Return a length if there is one. Wrappers often define `__len__` without having one."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None
