"""What a loader needs of whatever gives its order.

A `Source` describes its order for the saved state, and starts a `Route` for each pass. The route's
tasks run ahead of the caller in a `Fetcher`, but its progress counts only what is handed out.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch.distributed as dist

from netwright._private.torch.loaders import pinned
from netwright.data._cursor import Bookmark, Progress, States
from netwright.data._loader._third_party import ThirdParty
from netwright.data._samplers._sampler import Sampler
from netwright.data._seeding import Seeder
from netwright.parallel._internal import share, world_size

OWNER = "DataLoader"


class Setting(NamedTuple):
    """How a loader is set up at one moment."""

    dataset: Any
    collate_fn: Callable[[Any], object]
    is_batched: bool
    batch_size: int  # 1 if the sampler yields whole batches
    drop_last: bool
    seed: int
    rank: int
    world_size: int
    num_workers: int
    persistent_workers: bool
    pin_memory: bool
    micro_batches: int | None
    in_loop: bool  # whether a pass is one of `epochs` or `batches`, and so no peek
    is_by_default: bool  # whether the user has left `world_size` to the process group
    is_gathered: bool  # whether Accelerate may join the ranks' batches, to cut padding off

    @property
    def dealt(self) -> tuple[int, int]:
        """The rank and world size that the order is dealt to. Micro-batches are one rank's."""
        return (0, 1) if self.micro_batches else (self.rank, self.world_size)

    @property
    def workers(self) -> int:
        """How many processes run tasks."""
        return max(1, self.num_workers)

    @property
    def has_other_ranks(self) -> bool:
        """Whether the loader's ranks are the process group's, and can be talked to."""
        return 1 < self.world_size == world_size() and dist.get_backend() != "fake"

    def collate(self, samples: list[Any]) -> object:
        return self.collate_fn(samples if self.is_batched else samples[0])

    def batches(self, sampler: Sampler[Any], position: int = 0) -> int:
        """Return how many batches a sampler's rank gets from a position on."""
        whole, rest = divmod(sampler._remaining(position), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def steps(self, sampler: Sampler[Any], position: int = 0) -> int:
        return -(-self.batches(sampler, position) // (self.micro_batches or 1))

    def resumed(self, sampler: Sampler[Any], at: Progress) -> Progress:
        """Count from the end, so that the last batch has the last index at any batch size."""
        done = self.steps(sampler) - self.steps(sampler, at.position)
        return at._replace(batch_index=done - 1) if at.position else at


@dataclass(slots=True)
class Reply:
    """A batch, and which job it answers. From a stream, also where that now stands."""

    batch: Any = None
    items: int = 0  # 0 if there is no batch
    bookmark: Bookmark | None = None
    number: int = 0
    dataset_state: States | None = None  # of the worker's copy, after this batch
    opening: int | None = None  # a hash of a stream's first items
    inexact: str | None = None  # why no resume could continue exactly

    def pin_memory(self) -> "Reply":
        return replace(self, batch=pinned(self.batch)) if self.items else self


@dataclass
class Fetcher:
    """Runs tasks under RNGs seeded from each, so it does not matter which process does."""

    setting: Setting
    may_repeat = False  # whether `repeat` can follow the next `fetch`
    repeated = ""  # how the paths begin whose state `repeat` uses again

    def fetch(self, task: Any) -> Reply:
        raise NotImplementedError

    def repeat(self, task: Any) -> Reply:
        """Run the last task again."""
        return self.fetch(task)

    @cached_property
    def seeder(self) -> Seeder:
        """Made on first use, so that a spawned worker seeds its own RNGs and not copies of ours."""
        return Seeder()


class Route:
    """One pass: the tasks to run, and what their replies amount to."""

    tasks: Iterator[object]  # None passes a worker over
    fetcher: Fetcher
    now: Progress
    step_size = 1  # how many batches the last step has on all ranks
    can_skip = True  # whether it can go on after a task that raised

    def advance(self, replies: Iterator[Reply]) -> list[object] | None:
        """Return the next batch, or this rank's part of a step, or None at the epoch's end."""
        raise NotImplementedError


class Source:
    """A sampler, a stream, shards or packed rows."""

    third_party: ThirdParty | None = None  # if the order is not ours. Its position is per rank.
    sampler: Sampler[Any] | None = None  # one of ours, whose cursor the loader shares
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

    def route(self, start: Progress, setting: Setting) -> Route:
        raise NotImplementedError

    def samples(self, epoch: int, positions: range) -> int:
        """Return how many samples all ranks have at some positions, without padding."""
        return len(positions)

    def stateless(self) -> dict[str, object]:
        """Return the user's objects whose own state no resume could continue, by name."""
        return {}

    def size(self, dataset: object) -> int | None:
        """Return the dataset's length, as a state records it."""
        return length(dataset)

    def counter(self, setting: Setting) -> Sampler[Any] | None:
        """Return a sampler that is as long as an epoch, or None if torch knows that length."""
        return self.sampler


# Tasks. The last of a step comes with the progress after that step, and its `step_size`.
Plan = Iterator[tuple[Any, tuple[Progress, int] | None]]
IDLE = None, None


class PlannedRoute(Route):
    """A route whose progress does not depend on what the workers find."""

    def __init__(self, plan: Plan, start: Progress, fetcher: Fetcher) -> None:
        self.tasks = self._tasks(plan)
        self.now = start
        self.fetcher = fetcher
        self._steps: dict[int, tuple[Progress, int]] = {}  # by the number of their last task

    def _tasks(self, plan: Plan) -> Iterator[object]:
        for number, (task, step) in enumerate(plan):
            if step:
                self._steps[number] = step
            yield task

    def advance(self, replies: Iterator[Reply]) -> list[object] | None:
        batches = []
        for reply in replies:
            if reply.items:
                batches.append(reply.batch)
            if step := self._steps.pop(reply.number, None):
                self.now, self.step_size = step
                if self.step_size:
                    return batches
        return None


def in_steps(batches: Iterator[tuple[object, int]], now: Progress, setting: Setting) -> Plan:
    """Plan this rank's part of some batches, each given as its task and the position after it."""
    if not setting.micro_batches:
        for task, position in batches:
            now = now.after(position)
            yield task, (now, 1)
    while step := list(itertools.islice(batches, setting.micro_batches)):
        now = now.after(step[-1][1])
        own = share(len(step), setting.rank, setting.world_size)
        *tasks, last = [step[number][0] for number in own] or [None]
        for task in tasks:
            yield task, None
        yield last, (now, len(step))


def length(collection: Any) -> int | None:
    """Return a length if there is one. Wrappers often define `__len__` without having one."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None
