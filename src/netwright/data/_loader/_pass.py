"""One pass over a loader. Nothing happens before its first batch is asked for."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from netwright.data._cursor import Copies, Cursor, Progress
from netwright.data._loader._dataset_record import DatasetRecord
from netwright.data._loader._fetchers import Reply
from netwright.data._loader._runner import Job, refuse_stop
from netwright.data._loader._source import Route
from netwright.data._loader._workers import Workers
from netwright.errors import StateError

# An error leaves its pass in a reference cycle. Workers that were collected with it would be shut
# down, and yet go back to their loader.
_IN_USE: set[Workers] = set()


class Started(NamedTuple):
    """A pass whose tasks are running."""

    start: Progress
    cursor: Cursor
    route: Route
    replies: Iterator[Reply]
    workers: Workers | None


class Loader(Protocol):
    num_workers: int
    _dataset_record: DatasetRecord

    def __len__(self) -> int: ...

    def _before_batch(self) -> None: ...

    def _start_pass(self) -> Started: ...

    def _take_back(self, workers: Workers) -> None: ...


def jobs(route: Route, copies: Copies, num_workers: int) -> Iterator[Job]:
    """Number a route's tasks, and send each worker the state that it starts from."""
    states = copies.states or (None,) * num_workers
    first = (
        Job(n, task, True, state) for n, state, task in zip(itertools.count(), states, route.tasks)
    )
    rest = map(Job, itertools.count(num_workers), route.tasks)
    return itertools.chain(first, rest)


class Pass:
    """Hands out batches and records each. As in torch, it can go on after a batch that raised."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._started: Started | None = None
        self._refusal: str | None = None
        self._empty, self._over = True, False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._loader._before_batch()
        if self._refusal is not None:
            raise StateError(self._refusal)
        if self._over:
            raise StopIteration
        try:
            _, cursor, route, replies, _ = self._started or self._start()
            for reply in replies:
                if reply.dataset_state is not None:
                    self._states[reply.number % len(self._states)] = reply.dataset_state
                if (progress := route.receive(reply)) is not None:
                    cursor.record(self._with_copies(progress, reply.number + 1))
                    if self._empty:
                        self._loader._dataset_record.after_first_batch()
                    self._empty = False
                    return reply.batch
        except StateError as error:  # the data is not what was saved, so no batch may follow
            self._refusal = str(error)
            raise
        cursor.end_pass(self._with_copies(route.end(), 0), empty=self._empty)
        self._loader._dataset_record.end_pass()
        self._release()
        raise StopIteration

    def __del__(self) -> None:
        self._release()

    def _start(self) -> Started:
        try:
            self._started = self._loader._start_pass()
        except StopIteration as stop:
            refuse_stop(stop)
        if self._started.workers is not None:
            _IN_USE.add(self._started.workers)
        self._states = list(self._started.start.copies.states or [None] * self._loader.num_workers)
        return self._started

    def _with_copies(self, progress: Progress, number: int) -> Progress:
        if not any(self._states):
            return progress
        return progress._replace(copies=Copies(tuple(self._states), number % len(self._states)))

    def _release(self) -> None:
        started, self._started, self._over = self._started, None, True
        if started is not None and started.workers is not None:
            _IN_USE.discard(started.workers)
            self._loader._take_back(started.workers)
