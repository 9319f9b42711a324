"""What a loader needs of whatever gives its order.

A source describes its order for the saved state, and plans a pass as a `Route`. Tasks run ahead
of the caller, but a route reports progress only for replies that are handed out.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from netwright.data._cursor import Progress
from netwright.data._loader._fetchers import Fetcher, Reply
from netwright.data._loader._third_party import ThirdParty

OWNER = "DataLoader"

# Yields each task with the progress after it, or None to pass a worker over. Returns the progress
# at the end.
Plan = Generator[tuple[object, Progress] | None, None, Progress]


class Setting(NamedTuple):
    """Where a loader runs, and under which seed."""

    seed: int
    rank: int
    world_size: int
    num_workers: int


class Route(Protocol):
    """One pass: the tasks to run, and what their replies amount to."""

    tasks: Iterator[object]

    def receive(self, reply: Reply) -> Progress | None:
        """Return the progress once this reply is handed out, or None if it holds no batch."""

    def end(self) -> Progress:
        """Return the progress once all replies are received."""


class Source(Protocol):
    """A sampler, a stream or shards."""

    @property
    def third_party(self) -> ThirdParty | None:
        """The iterable that gives the order, if it is not ours. Its position is per rank."""

    def describe(self, setting: Setting) -> dict[str, object]:
        """Return what a state must know of this order."""

    def adopt(self, saved: Mapping[str, object], at: Progress, setting: Setting) -> Progress:
        """Return where a saved order continues, or raise `StateError` and change nothing."""

    def route(self, start: Progress, setting: Setting) -> Route: ...

    def fetcher(
        self, dataset: Any, collate: Callable[[Any], object], *, batched: bool
    ) -> Fetcher[Any]:
        """Return what runs the route's tasks."""


class PlannedRoute:
    """A route whose progress does not depend on what the workers find."""

    def __init__(self, plan: Plan, start: Progress) -> None:
        self._pending: deque[tuple[int, Progress]] = deque()
        self._end = start
        self.tasks: Iterator[object] = self._tasks(plan)

    def _tasks(self, plan: Plan) -> Iterator[object]:
        for number in itertools.count():
            try:
                step = next(plan)
            except StopIteration as stop:
                self._end = stop.value
                return
            if step is not None:
                self._pending.append((number, step[1]))
            yield step and step[0]

    def receive(self, reply: Reply) -> Progress | None:
        # A task that raised has no reply, and the caller may have gone on past it.
        while self._pending and self._pending[0][0] <= reply.number:
            number, progress = self._pending.popleft()
            if number == reply.number:
                return progress
        return None

    def end(self) -> Progress:
        return self._end


def length(collection: Any) -> int | None:
    """Return a length if there is one. Wrappers often define `__len__` without having one."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None
