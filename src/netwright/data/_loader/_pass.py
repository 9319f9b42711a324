"""One pass over a loader. Nothing happens before its first batch is asked for."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from netwright._private.accelerate import LastBatch
from netwright.data._cursor import Copies, Cursor, Progress, States
from netwright.data._loader._dataset_record import DatasetRecord
from netwright.data._loader._fetchers import Reply
from netwright.data._loader._runner import Job, refuse_stop
from netwright.data._loader._source import Delivery, Route, Setting
from netwright.data._loader._workers import Workers
from netwright.data._order import derive_keys
from netwright.errors import StateError
from netwright.parallel._internal import Step

# An error leaves its pass in a reference cycle. Workers that were collected with it would be shut
# down, and yet go back to their loader.
_IN_USE: set[Workers] = set()


class Started(NamedTuple):
    """A pass whose tasks are running."""

    start: Progress
    setting: Setting
    route: Route
    replies: Iterator[Reply]
    workers: Workers | None


class Loader(Protocol):
    _dataset_record: DatasetRecord
    _before_last: tuple[Progress, States] | None
    _last_step: Step[object] | None
    _inexact: str | None

    @property
    def _cursor(self) -> Cursor: ...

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
        self._failure: Exception | None = None
        self._empty = True
        self._over = False
        self._turn = 0
        self._last_batch: LastBatch | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        loader._before_batch()
        if loader._last_step is not None:
            step = loader._last_step
            loader._last_step = None
            step._check_used()
        if self._failure is not None:
            raise self._failure
        if self._over:
            raise StopIteration
        _, setting, route, replies, _ = self._started or self._start()
        before = self._now, loader._dataset_record.state.capture(search=False)
        try:
            delivery = route.advance(map(self._note, replies))
        except Exception as error:
            # No batch may follow data that is not what was saved, or a hole that ranks share.
            if isinstance(error, StateError) or setting.micro_batches or not route.can_skip:
                self._failure = error
            raise
        if delivery is not None:
            loader._before_last = before
            return self._hand_out(delivery, setting)
        loader._cursor.end_pass(self._with_copies(route.end, 0), empty=self._empty)
        loader._dataset_record.end_pass()
        loader._before_last = None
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
        self._now = self._started.start
        self._states = list(self._now.copies.states or [None] * self._started.setting.num_workers)
        return self._started

    def _note(self, reply: Reply) -> Reply:
        if reply.dataset_state is not None:
            self._states[reply.number % len(self._states)] = reply.dataset_state
        if reply.inexact is not None:
            self._loader._inexact = reply.inexact
        self._turn = reply.number + 1
        return reply

    def _hand_out(self, delivery: Delivery, setting: Setting) -> object:
        loader = self._loader
        samples = delivery.progress.position - self._now.position
        if setting.is_gathered and samples % setting.world_size:
            self._last_batch = LastBatch(samples)
        self._now = now = self._with_copies(delivery.progress, self._turn)
        loader._cursor.record(now)
        if self._empty:
            loader._dataset_record.after_first_batch()
            self._empty = False
        if not setting.micro_batches:
            return delivery.batches[0]
        seed = derive_keys("step", setting.seed, now.epoch, now.position)[0]
        loader._last_step = Step(delivery.batches, delivery.size, seed)
        return loader._last_step

    def _with_copies(self, progress: Progress, number: int) -> Progress:
        if not any(self._states):
            return progress
        return progress._replace(copies=Copies(tuple(self._states), number % len(self._states)))

    def _release(self) -> None:
        started = self._started
        self._started = None
        self._over = True
        if self._last_batch is not None:
            self._last_batch.close()
        if started is not None and started.workers is not None:
            _IN_USE.discard(started.workers)
            self._loader._take_back(started.workers)
