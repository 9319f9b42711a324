"""Run a pass's tasks on one process's copy of the dataset.

A worker reports its copy's state with every batch, so that the loader knows it as of the batch
last handed out, however far the worker has run ahead.
"""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from netwright.data._cursor import States
from netwright.data._dataset_state import DatasetState
from netwright.data._digest import digest
from netwright.data._loader._source import Fetcher, Reply
from netwright.errors import ArgumentError

T = TypeVar("T")

_USE_GLOBAL = "Draw from torch's, NumPy's or Python's global generator, which the loader seeds."


# A job is its number, a task or None, and in a worker's first job of a pass the state to start
# from. That is empty for what the worker began with. Torch gives job `n` to worker `n % workers`.
Job = tuple[int, object, States | None]


def refuse_stop(stop: StopIteration) -> NoReturn:
    """Raise what Python does for a generator, since the caller's loop would end in silence."""
    raise RuntimeError(
        "The dataset, collate_fn or worker_init_fn raised StopIteration, which would have ended "
        "the epoch early. Look for a next() on an empty iterator in the traceback above."
    ) from stop


class Watch:
    """Notices that a task changes state which no resume could continue.

    Args:
        state: What must stay as it is.
        is_fatal: Whether a change would make the batches depend on ranks and workers.
    """

    def __init__(self, state: DatasetState, *, is_fatal: bool) -> None:
        self._state = state
        self._is_fatal = is_fatal
        self._is_first = True
        self.is_idle = not state.roots
        state.capture()  # workers then find long lists looked through

    def run(self, fetch: Callable[[T], Reply], task: T) -> Reply:
        before = self._state.capture(search=self._is_first)
        reply = fetch(task)
        after = self._state.capture(search=self._is_first)
        self._is_first = False
        self.is_idle = not after
        for path, value in after.items():
            if digest(value) == digest(before.get(path)):
                continue
            if self._is_fatal:
                raise ArgumentError(
                    f"{path} changes as samples are read, so batches would depend on the number "
                    f"of ranks and workers. Keep no such state. {_USE_GLOBAL}"
                )
            reply.inexact = (
                f"{path} is a random number generator or other state that a resume cannot "
                f"continue, since it reads some samples again. {_USE_GLOBAL}"
            )
        return reply


class Runner:
    """The dataset that torch's workers see: indexing it with a job runs the job."""

    def __init__(self, fetcher: Fetcher, state: DatasetState, fixed: DatasetState) -> None:
        setting = fetcher.setting
        self.dataset = setting.dataset
        self._fetcher = fetcher
        self._state = state
        self._watch = Watch(fixed, is_fatal=bool(setting.micro_batches))
        self._reports = setting.num_workers and not setting.micro_batches
        self._initial: States | None = None
        self._last: States = {}
        self._has_fetched = False

    def __getitem__(self, job: Job) -> Reply:
        number, task, start = job
        try:
            if start is not None:
                self._begin(start)
            if task is None:
                reply = Reply()
            elif self._watch.is_idle and not self._state.missing:
                reply = self._fetcher.fetch(task)
            else:
                reply = self._watch.run(self._fetch, task)
            reply.number = number
            if self._reports:
                self._last = self._state.capture(search=bool(self._last) or not self._has_fetched)
                self._has_fetched |= task is not None
                reply.dataset_state = self._last or None
        except StopIteration as stop:
            refuse_stop(stop)
        return reply

    def _begin(self, state: States) -> None:
        self._last = self._state.capture()
        self._has_fetched = False
        if self._initial is None:
            self._initial = self._last
        wanted = state or self._initial
        if wanted is not self._last and digest(wanted) != digest(self._last):
            self._state.restore(wanted)

    def _fetch(self, task: object) -> Reply:
        missing = self._state.missing
        if not missing:
            return self._fetcher.fetch(task)
        # An RNG that is made on first use can be restored only after that use.
        before = self._state.capture()
        self._fetcher.may_repeat = True
        reply = self._fetcher.fetch(task)
        self._fetcher.may_repeat = False
        self._state.forget_what_exists()
        if missing.keys() == self._state.missing.keys():
            return reply
        repeated = self._fetcher.repeated
        self._state.restore({path: before[path] for path in before if path.startswith(repeated)})
        return self._fetcher.repeat(task)
