"""One pass over a loader. Nothing happens before its first batch is asked for."""

import itertools
from collections.abc import Iterator
from typing import Any, Self

from netwright._private.accelerate import LastBatch
from netwright.data._cursor import Copies, Progress
from netwright.data._loader._base import BaseLoader
from netwright.data._loader._dataset_record import copies_at
from netwright.data._loader._dispatch import check_sharded
from netwright.data._loader._runner import Runner, refuse_stop
from netwright.data._loader._source import Reply, Route
from netwright.data._loader._workers import Workers
from netwright.data._order import derive_keys
from netwright.errors import StateError
from netwright.parallel._internal import Step

# An error leaves its pass in a reference cycle. Workers that were collected with it would be shut
# down, and yet go back to their loader.
_IN_USE: set[Workers] = set()


class Pass:
    """Hands out batches and records each. As in torch, it can go on after a batch that raised."""

    _route: Route | None = None
    _replies: Iterator[Reply]
    _workers: Workers | None = None
    _failure: Exception | None = None  # which every further `next` raises
    _last_batch: LastBatch | None = None
    _is_empty = True
    _is_over = False
    _turn = 0

    def __init__(self, loader: BaseLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        loader._before_batch()
        if (step := loader._last_step) is not None:
            loader._last_step = None
            step._check_used()
        if self._failure is not None:
            raise self._failure
        if self._is_over:
            raise StopIteration
        if self._route is not None and self._setting.in_loop and loader._on_turn is not None:
            loader._on_turn()
        route = self._route or self._start()
        record = loader._dataset_record
        before = self._now, record.state.capture(search=False)
        try:
            batches = route.advance(map(self._note, self._replies))
        except Exception as error:
            # No batch may follow data that is not what was saved, or a hole that ranks share.
            if isinstance(error, StateError) or self._setting.micro_batches or not route.can_skip:
                self._failure = error
            raise
        if batches is not None:
            record.before_last = before
            return self._hand_out(batches, route)
        self._cursor.end_pass(self._with_copies(route.now, 0), empty=self._is_empty)
        record.end_pass()
        self._release()
        if self._is_empty and self._now.position and loader._restored is not None:
            # A resumed epoch has no batch left, so a peek gets the first of the next.
            loader._has_peeked_ahead = True
            self._is_over = False
            return next(self)
        raise StopIteration

    def _start(self) -> Route:
        loader = self._loader
        self._setting = setting = loader._setting()
        if loader._given[1] != 1:
            check_sharded(loader._source, setting.world_size)
        try:
            self._now = self._begin()
            route = loader._source.route(self._now, setting)
            self._run(route)
        except StopIteration as stop:
            refuse_stop(stop)
        self._route = route
        return route

    def _begin(self) -> Progress:
        """Return where this pass starts, and put the dataset's own state there."""
        loader = self._loader
        third_party = loader._source.third_party
        chosen = None if third_party is None else third_party.chosen_epoch()
        self._cursor = loader._select()
        if chosen is not None and not self._setting.in_loop:
            self._cursor.set_epoch(chosen)
        start = self._cursor.begin_pass()
        if not start.position:
            start = start._replace(batch_index=-1)
        loader._dataset_record.begin_pass(start)
        return start._replace(copies=copies_at(start, self._setting))

    def _run(self, route: Route) -> None:
        """Set the route's tasks going, and send each worker the state that it starts from."""
        loader = self._loader
        setting = self._setting
        self._states = list(self._now.copies.states or [None] * setting.num_workers)
        starts = itertools.chain([state or {} for state in self._states], itertools.repeat(None))
        jobs = zip(itertools.count(), route.tasks, starts)
        runner = Runner(route.fetcher, loader._dataset_record.state, loader._fixed)
        if not (setting.num_workers or setting.pin_memory):
            self._replies = map(runner.__getitem__, jobs)
            return
        # A pass borrows the persistent workers, so one that overlaps it starts its own.
        workers = loader._idle_workers.pop() if loader._idle_workers else Workers(loader, runner)
        seed = derive_keys("workers", setting.seed, self._now.epoch, setting.rank)[0]
        self._replies = workers.run(jobs, seed)
        self._workers = workers
        _IN_USE.add(workers)

    def _note(self, reply: Reply) -> Reply:
        if reply.dataset_state is not None:
            self._states[reply.number % len(self._states)] = reply.dataset_state
        if reply.inexact is not None:
            self._loader._inexact = reply.inexact
        self._turn = reply.number + 1
        return reply

    def _hand_out(self, batches: list[object], route: Route) -> object:
        setting = self._setting
        now = self._with_copies(route.now, self._turn) if self._states else route.now
        if setting.is_gathered and (now.position - self._now.position) % setting.world_size:
            positions = range(self._now.position, now.position)
            self._last_batch = LastBatch(self._loader._source.samples(now.epoch, positions))
        self._now = now
        self._cursor.record(now)
        if self._is_empty:
            self._loader._dataset_record.after_first_batch()
            self._is_empty = False
        if not setting.micro_batches:
            return batches[0]
        seed = derive_keys("step", setting.seed, now.epoch, now.position)[0]
        self._loader._last_step = step = Step(batches, route.step_size, seed)
        return step

    def _with_copies(self, progress: Progress, number: int) -> Progress:
        if not any(self._states):
            return progress
        return progress._replace(copies=Copies(tuple(self._states), number % len(self._states)))

    def _release(self) -> None:
        workers = self._workers
        self._route = self._workers = None
        self._replies = iter(())
        self._is_over = True
        if (step := self._loader._last_step) is not None:
            step._end_loop()
        if self._last_batch is not None:
            self._last_batch.close()
            self._last_batch = None
        if workers is None:
            return
        _IN_USE.discard(workers)
        if self._setting.persistent_workers and not self._loader._idle_workers:
            self._loader._idle_workers.append(workers)
        else:
            workers.close()

    __del__ = _release
