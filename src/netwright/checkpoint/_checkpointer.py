"""Save a run as it goes, and continue it where it stopped."""

import secrets
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from numbers import Integral
from types import TracebackType
from typing import Self

from netwright._io.files import StrPath
from netwright._io.kinds import step_name, step_of
from netwright._io.storage import locate, split
from netwright._state import _entries
from netwright._state._run_state import RunState
from netwright.check._probe import Probe
from netwright.checkpoint import _contents, _restart
from netwright.checkpoint._omissions import Advisor
from netwright.checkpoint._signals import Termination
from netwright.errors import ArgumentError, CheckpointError
from netwright.parallel._internal import Group
from netwright.store._directory import Directory, absolute, named_file
from netwright.store._retention import Retention
from netwright.store._writer import Writer


class Checkpointer:
    """A context manager that restores a run on entry, and saves it as it goes and on a clean exit.

    Every rank's global RNG state is always included, and so are gradients and `requires_grad`.
    Under `torch.distributed`, every rank makes the same calls, and all see the same directory.

    Args:
        directory: A folder or an fsspec URL. The folder is made if it is missing.
        state: Names for objects with `state_dict` and `load_state_dict`, or for tensors, arrays,
            random number generators, and dicts, lists, tuples and namespaces that hold any of
            these and plain values. All are restored in place.
        every: Save after this many steps, or this much time. None saves only on SIGTERM, on
            a clean exit and when asked.
        keep: How many of the newest checkpoints to keep, or None for all. The newest one whose
            weights are finite is always kept.
        keep_every: Never prune a checkpoint whose step is a multiple of this.
        start_from: A checkpoint, or another run's directory, to restore while `directory` has no
            checkpoint of its own. It is never written to.
        reset: Names in `state` that are left as the script made them when `start_from` is used.
        incremental: Write only the tensors and rows that changed since an earlier checkpoint.
            The files that a kept checkpoint needs are kept too. A named one always stands alone.

    Attributes:
        steps: How often `step` was called, over all restarts and in the run forked from.
        resumed: Whether a checkpoint was restored, from `directory` or from `start_from`.
        forked: Whether this process restored from `start_from`. A change made under
            `if checkpoints.forked:` happens once in the run's history, however often it is killed.
        finished: Whether the checkpoint came from a clean exit of this run.

    >>> model = torch.nn.Linear(2, 2)
    >>> for _ in range(2):  # the second time, it continues
    ...     with nw.Checkpointer("runs/demo", {"model": model}, every=100) as checkpoints:
    ...         checkpoints.step()
    >>> checkpoints.resumed, checkpoints.steps
    (True, 2)
    """

    def __init__(
        self,
        directory: StrPath,
        state: Mapping[str, object],
        *,
        every: int | timedelta | None = None,
        keep: int | None = 3,
        keep_every: int | None = None,
        start_from: StrPath | None = None,
        reset: Iterable[str] = (),
        incremental: bool = False,
    ) -> None:
        if not (_is_count(every) or (isinstance(every, timedelta) and every > timedelta(0))):
            raise ArgumentError(f"every is {every!r}. Give steps, a timedelta above 0, or None.")
        if not _is_count(keep):
            raise ArgumentError(f"keep is {keep!r}. Give 1 or more, or None to keep all.")
        if not _is_count(keep_every):
            raise ArgumentError(f"keep_every is {keep_every!r}. Give 1 or more steps, or None.")
        if incremental not in (True, False):
            raise ArgumentError(f"incremental is {incremental!r}. Give True or False.")
        self._entries, self._retention = _entries.checked(state), Retention(keep, keep_every)
        self._reset, self._incremental = _checked_reset(reset), incremental
        self._directory = Directory(_place("directory", directory))
        self._source = None if start_from is None else absolute(_place("start_from", start_from))
        self._check_source()
        self._probe = Probe.attach(directory)  # under `netwright check`, which says when and where
        if self._probe is not None:
            self._directory, every = Directory(self._probe.directory), None
        self._every = every
        self.steps, self.resumed, self.forked, self.finished = 0, False, False, False
        self._origin: _contents.Origin | None = None
        self._open: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._group = Group()
            stack.callback(self._group.close)
            self._group.first(lambda: stack.enter_context(self._directory.claimed()))
            self._state = RunState(self._entries)
            self._writer = Writer(self._directory, self._retention, incremental=self._incremental)
            stack.callback(self._writer.close)
            self._termination = stack.enter_context(Termination())
            # This also refuses an unsavable state now, and not at the first save.
            self._writer.note_masks(self._take(finished=False), self._state.holdings())
            self._advisor = Advisor(self._state, self._group.rank)
            self._resume()
            if self._probe is not None:
                advice = self._advisor.omissions
                self._probe.start(self._state, self._group, self.steps, advice=advice)
            self._saved_at = time.monotonic()
            self._open = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stack, self._open = self._open, None
        assert stack is not None
        with stack:
            has_ended = error is None or (isinstance(error, SystemExit) and not error.code)
            if self._probe is not None and has_ended:
                self._probe.finish(self.steps)
            if error is None:
                self._save(step_name(self.steps), finished=True)
                self._exit_if(*self._group.any(self._termination.requested))
            elif failure := self._writer.failure(wait=True):
                error.add_note(f"The last checkpoint was not written either: {failure}")
            else:
                self._writer.warn()

    def step(self) -> None:
        """Count a step, and save in the background if a checkpoint is due.

        Call it last in the loop's body. After a SIGTERM, or a SIGUSR1 that the program does not
        handle, it saves, and exits with status 143.
        """
        self._check_open("step")
        self.steps += 1
        self._advisor.step()
        if self._probe is not None:
            self._probe.step(self.steps, self._save_step_now)
        if isinstance(self._every, timedelta):
            due = time.monotonic() - self._saved_at >= self._every.total_seconds()
        else:
            due = self._every is not None and self.steps % self._every == 0
        failed = self._writer.failure(wait=False) is not None
        due, failed, terminated = self._group.any(due, failed, self._termination.requested)
        if due or terminated:
            self._save(step_name(self.steps), meanwhile=not terminated, in_step=True)
        elif failed:
            self._writer.wait()
        self._writer.warn()
        self._exit_if(terminated)

    def save(self, name: str | None = None) -> str:
        """Save now, and return the checkpoint's path once it is durable.

        Args:
            name: Write `NAME.safetensors`, which is never pruned or resumed from.
        """
        self._check_open("save")
        self._save(file := step_name(self.steps) if name is None else named_file(name))
        return self._directory.path(file)

    def _check_open(self, method: str) -> None:
        if self._open is None:
            raise CheckpointError(
                f"{method}() was called outside the with block, where nothing has been restored. "
                "Write: with nw.Checkpointer(directory, state) as checkpoints:"
            )

    def _save_step_now(self) -> None:
        self._save(step_name(self.steps), in_step=True)

    def _exit_if(self, terminated: bool) -> None:
        if terminated:
            raise SystemExit(Termination.STATUS)

    def _check_source(self) -> None:
        if self._source is None:
            return
        folder, name = split(self._source)
        is_own = self._directory.is_at(folder) and step_of(name) is not None
        if is_own or self._directory.is_at(self._source):
            raise ArgumentError(
                f"start_from is {self._source}, which the run in {self._directory.place} would "
                "resume past and prune. To go back to it, choose a new directory for the run."
            )

    def _resume(self) -> None:
        run = _restart.resume(self._directory, self._state, self._group)
        self.forked = run is None and self._source is not None
        if self._source is not None:
            if run is None:
                run = _restart.fork(self._source, self._reset, self._state, self._group)
            elif "origin" not in run and self._directory.is_at(split(self._source)[0]):
                warnings.warn(
                    f"start_from is not used, since {self._directory.place} has checkpoints of "
                    f"its own. To go back to {self._source}, choose a new directory for the run.",
                    stacklevel=3,
                )
        if run is not None:
            self.steps, self.resumed, self.finished = run["steps"], True, run["finished"]
            self._origin = run.get("origin")

    def _take(self, *, finished: bool, in_step: bool = False) -> _contents.Contents:
        run: _contents.Run = {"steps": self.steps, "finished": finished}
        if self._origin is not None:
            run["origin"] = self._origin
        token = self._group.first(lambda: secrets.token_hex(4))
        return _contents.take(self._state, run, token, self._group, in_step=in_step)

    def _save(
        self, name: str, *, finished: bool = False, meanwhile: bool = False, in_step: bool = False
    ) -> None:
        """Write a checkpoint, and wait for it unless training is to go on `meanwhile`."""
        self._writer.wait()
        contents = self._take(finished=finished, in_step=in_step)
        self._writer.begin(name, contents, self._state.holdings(), meanwhile=meanwhile)
        if step_of(name) is not None:
            self._saved_at = time.monotonic()
        if not meanwhile:
            self._writer.wait()


def _place(argument: str, path: StrPath) -> str:
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise ArgumentError(f"{argument} is a {type(path).__name__}. Give a path or a URL.")
    return locate(path)


def _checked_reset(reset: Iterable[str]) -> frozenset[str]:
    if isinstance(reset, str) or not isinstance(reset, Iterable):
        raise ArgumentError(f"reset is {reset!r}. Give a list of names, such as ['optimizer'].")
    names = list(reset)
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"reset holds a {type(name).__name__}. Give names from state.")
    return frozenset(names)


def _is_count(value: object) -> bool:
    return value is None or (value is not True and isinstance(value, Integral) and int(value) > 0)
