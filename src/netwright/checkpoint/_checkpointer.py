"""Save a run as it goes, and continue it where it stopped."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self, SupportsFloat

from netwright._io.files import StrPath
from netwright._state._internal import checked, tree
from netwright.checkpoint import _arguments
from netwright.checkpoint._fork import Fork
from netwright.checkpoint._lifecycle import TEN_MINUTES, Lifecycle
from netwright.checkpoint._open_step import OpenStep
from netwright.checkpoint._signals import is_clean_exit
from netwright.checkpoint._tail import Tail
from netwright.errors import CheckpointError
from netwright.store._internal import Retention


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
            a clean exit and when asked. A save takes as much host memory as the state.
        exact: Refuse a run that is known not to resume bit for bit. False accepts it.
        amend: Names in `state` whose settings, such as a learning rate, are the script's and not
            the checkpoint's. Their running state continues, and a new schedule is taken to the
            same step. It can stay in the script.
        keep: How many of the newest checkpoints to keep, or None for all. The newest one whose
            weights are finite is always kept, and so is one that a symbolic link beside it names.
        keep_every: Never prune a checkpoint whose step is a multiple of this.
        keep_best: Never prune the best by a metric: `("loss", "min", 3)`. NaN is never best.
        start_from: A checkpoint, or another run's directory, to restore while `directory` has no
            checkpoint of its own. It is never written to.
        reset: Names in `state` that are left as the script made them when `start_from` is used.
        take: In place of `reset`, the only names that `start_from` fills, such as `["model"]`.
            Steps then start at 0, and `start_from` may also be a checkpoint or run of Lightning or
            the Trainer, or a plain safetensors file.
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
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: tuple[str, Literal["min", "max"], int] | None = None,
        start_from: StrPath | None = None,
        reset: Iterable[str] = (),
        take: Iterable[str] | None = None,
        incremental: bool = False,
    ) -> None:
        self._entries = checked(state)
        self._life = Lifecycle(
            directory,
            every=every,
            exact=exact,
            amend=amend,
            retention=Retention(keep, keep_every, keep_best),
            incremental=incremental,
            take_over=True,
        )
        self._fork = None if start_from is None else Fork(self._life, start_from, reset, take)
        self._metrics: dict[str, float] = {}  # of the last step
        self._awaited = keep_best and keep_best[0]  # until the first metrics come
        self._written: set[str] = set()
        self._origin: dict[str, object] = {}
        self._stack: ExitStack | None = None
        self.steps = 0
        self.resumed = self.forked = self.finished = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            life = stack.enter_context(self._life)
            life.refuse_separate_directories()
            parts = life.track(self._entries).inventory().by_path.items()
            self._loaders = {tree.dotted(*p): x for p, x in parts if hasattr(type(x), "_has_loop")}
            life.rehearse()
            self._resume()
            tail = Tail(life.state, self._note_skipped, self._save_again)
            self._tail = stack.enter_context(closing(tail))
            open_step = OpenStep(life.state.inventory(), self._tail.backward)
            self._open_step = stack.enter_context(closing(open_step))
            self._first_step = self.steps + 1
            life.begin(self.steps)
            stack.push(self._finish)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        assert self._stack is not None
        try:
            self._stack.__exit__(*failure)
        finally:
            self._stack = None

    def step(self, *, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Count a step, and save in the background if a checkpoint is due.

        Call it last in the loop's body. After a SIGTERM, or a SIGUSR1 that the program does not
        handle, it saves, and exits with status 143. A failed write is raised by the next call.

        Args:
            metrics: Save a checkpoint that holds these numbers. Of several ranks, the first's.
        """
        self._check_open("step")
        self._metrics = {} if metrics is None else self._checked(metrics)
        self._tail.step()
        self.steps += 1
        self._open_step.end()
        self._life.step(self._save_step, steps=self.steps, due=bool(self._metrics))
        if self._life.is_strict and (self._metrics or self.steps == self._first_step):
            self._tail.begin("step")

    def save(
        self, name: str | None = None, *, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> str:
        """Save now, and return the checkpoint's path once it is durable.

        Called between a step's training and its `step()`, it counts that step. A resume skips
        the rest of the loop's body, so without a name, call it after all that changes the state.

        Args:
            name: Write `NAME.safetensors`, which is never pruned or resumed from. While steps are
                run again after a kill, a file that a later one of them had written stays.
            metrics: As for `step`. Give them here after a validation between two epochs.
        """
        self._check_open("save")
        file = None if name is None else self._life.directory.named(name)
        return self._save(file, self._checked(metrics or {}))

    def _check_open(self, method: str) -> None:
        if self._stack is None:
            raise CheckpointError(
                f"{method}() was called outside the with block, where nothing has been restored. "
                "Write: with nw.Checkpointer(directory, state) as checkpoints:"
            )

    def _resume(self) -> None:
        life = self._life
        saved = life.find(life.read)
        self.forked = saved is None and self._fork is not None
        self.resumed = saved is not None or self.forked
        if saved is not None:
            about: Mapping[str, Any] = saved.about
            self.steps = about["steps"]
            self.finished = about["finished"]
            life.restore(saved, self.steps)
            self._await_loops(about)
            if "origin" in about:
                self._origin = {"origin": about["origin"]}
            elif self._fork is not None:
                self._fork.warn_if_own()
        elif self._fork is not None:
            self.steps, origin = self._fork.restore()
            self._origin = {"origin": origin}
            self._await_loops(self._fork.about)
        # A killed run may have gone on to save a named checkpoint within its last saved step.
        self._first_lost = self.steps + (saved is None or self.finished)

    def _await_loops(self, about: Mapping[str, Any]) -> None:
        for name in self._loaders.keys() & about.get("looped", ()):
            self._loaders[name]._await_loop()

    def _finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or is_clean_exit(error):
            self._life.finish(partial(self._save, None, {}, finished=True))

    def _save_step(self) -> None:
        self._life.save(about=self._about(finished=False), metrics=self._metrics, meanwhile=True)

    def _save(self, name: str | None, metrics: dict[str, float], *, finished: bool = False) -> str:
        """Save wherever the script is, which may be within a step."""
        life = self._life
        is_trained = life.group.any(self._open_step.is_trained(at_exit=finished))[0]
        steps = self.steps + is_trained
        if name is not None and not self._may_replace(name, steps):
            return life.directory.path(name)
        about = self._about(finished=finished)
        with nullcontext() if is_trained else self._open_step.unread():
            path = life.save(name, steps=steps, about=about, metrics=metrics, in_step=False)
        if name is None and not finished and life.is_strict:
            if is_trained or not self._open_step.gives_back_a_batch():
                self._tail.begin("save", is_within_step=is_trained)
            if life.observer is not None and not is_trained:
                life.observer.saved()
        return path

    def _about(self, *, finished: bool) -> dict[str, object]:
        looped = [name for name, loader in self._loaders.items() if loader._has_loop]
        return {"finished": finished, **self._origin} | ({"looped": looped} if looped else {})

    def _save_again(self) -> None:
        """Replace a checkpoint that came too early. Several ranks agree only at the next step."""
        if self._life.group.size == 1 and self._life.observer is None:
            self._save(None, {})

    def _note_skipped(self, what: str, call: str) -> None:
        cause = (
            f"Code after {call}() changes {what}, and a resume from that checkpoint skips it. "
            f"Call {call}() after that code, last in the loop's body."
        )
        # If that code follows every step, a checkpoint at the next one would lack it too.
        can_save = call == "save" or self.steps > self._first_step + 1
        self._life.note_skipped(what, cause, can_save=can_save)

    def _checked(self, given: Mapping[str, SupportsFloat]) -> dict[str, float]:
        metrics = _arguments.metrics(given)
        if metrics and self._awaited:
            if self._awaited not in metrics:
                warnings.warn(
                    f"keep_best ranks by {self._awaited!r}, but the first metrics are "
                    f"{[*metrics]}. A checkpoint without it is pruned like any other.",
                    stacklevel=3,
                )
            self._awaited = None
        return metrics

    def _may_replace(self, name: str, steps: int) -> bool:
        """Protect a named checkpoint from a replay of earlier steps, and from NaN weights."""
        life = self._life
        old = life.group.first(partial(life.directory.checkpoint, name))
        if old.error is None and old.step is not None:
            if name not in self._written and old.step >= max(steps, self._first_lost):
                life.say(f"kept {old.path}, which was saved at step {old.step} before the restart")
                return False
            if old.is_finite:
                life.check_finite()
        self._written.add(name)
        return True
