"""Run a pass's tasks on one process's copy of the dataset.

A worker reports its copy's state with every batch, so that the loader knows it as of the batch
last handed out, however far the worker has run ahead.
"""

import warnings
from typing import Any, NamedTuple, NoReturn

from netwright.data._cursor import States
from netwright.data._dataset_state import DatasetState
from netwright.data._digest import digest
from netwright.data._loader._fetchers import Fetcher, Reply


class Job(NamedTuple):
    """A task, or None to pass a worker over. Torch gives job `n` to worker `n % num_workers`."""

    number: int
    task: object
    is_first: bool = False  # of this worker in this pass
    state: States | None = None  # what the first starts from; None for what the worker began with


def refuse_stop(stop: StopIteration) -> NoReturn:
    """Raise what Python does for a generator, since the caller's loop would end in silence."""
    raise RuntimeError(
        "The dataset, collate_fn or worker_init_fn raised StopIteration, which would have ended "
        "the epoch early. Look for a next() on an empty iterator in the traceback above."
    ) from stop


class Runner:
    """The dataset that torch's workers see: indexing it with a job runs the job."""

    def __init__(self, fetcher: Fetcher[Any], state: DatasetState, *, in_worker: bool) -> None:
        self.dataset = fetcher.dataset
        self._fetcher, self._state, self._in_worker = fetcher, state, in_worker
        self._initial: States | None = None
        self._last: States = {}
        self._has_fetched = False

    def __getitem__(self, job: Job) -> Reply:
        try:
            if job.is_first:
                self._begin(job.state)
            reply = Reply() if job.task is None else self._fetch(job.task)
            reply.number = job.number
            if self._in_worker:
                self._last = self._state.capture(search=bool(self._last) or not self._has_fetched)
                self._has_fetched |= job.task is not None
                reply.dataset_state = self._last or None
        except StopIteration as stop:
            refuse_stop(stop)
        return reply

    def _begin(self, state: States | None) -> None:
        self._last, self._has_fetched = self._state.capture(), False
        if self._initial is None:
            self._initial = self._last
        wanted = self._initial if state is None else state
        if wanted is not self._last and digest(wanted) != digest(self._last):
            self._state.restore(wanted)

    def _fetch(self, task: object) -> Reply:
        if not (missing := self._state.missing):
            return self._fetcher.fetch(task)
        # An RNG that is made on first use can be restored only after that use.
        before = self._state.capture()
        reply = self._fetcher.fetch(task)
        self._state.forget_what_exists()
        made = missing.keys() - self._state.missing.keys()
        if made and self._fetcher.repeatable:
            self._state.restore(before)
            return self._fetcher.fetch(task)
        if lost := sorted(path for path in made if path.startswith("collate_fn")):
            warnings.warn(
                f"{lost[0]} is a random number generator that is made on first use, so it starts "
                "over after this resume. Make it in __init__, or draw from a global generator.",
                stacklevel=1,
            )
        return reply
