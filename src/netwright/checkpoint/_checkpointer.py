"""Save a run as it goes, and continue it where it stopped."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Self

from netwright._io.files import StrPath
from netwright._state._entries import checked
from netwright.checkpoint._fork import Fork
from netwright.checkpoint._lifecycle import TEN_MINUTES, Lifecycle
from netwright.checkpoint._open_step import OpenStep
from netwright.checkpoint._signals import is_clean_exit
from netwright.errors import ArgumentError, CheckpointError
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
            a clean exit and when asked.
        exact: Refuse a run that is known not to resume bit for bit. False accepts it.
        amend: Names in `state` whose settings, such as a learning rate, are the script's and not
            the checkpoint's. Their running state continues. Without it, a change is refused.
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
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
        keep: int | None = 3,
        keep_every: int | None = None,
        start_from: StrPath | None = None,
        reset: Iterable[str] = (),
        incremental: bool = False,
    ) -> None:
        for name, count in ("keep", keep), ("keep_every", keep_every):
            if count is not None and (count is True or not isinstance(count, int) or count < 1):
                raise ArgumentError(f"{name} is {count!r}. Give 1 or more, or None.")
        self._entries = checked(state)
        self._life = Lifecycle(
            directory,
            every=every,
            exact=exact,
            amend=amend,
            retention=Retention(keep, keep_every),
            incremental=incremental,
            take_over=True,
        )
        self._fork = None if start_from is None else Fork(self._life, start_from, reset)
        self._origin: dict[str, object] = {}
        self._stack: ExitStack | None = None
        self.steps = 0
        self.resumed = self.forked = self.finished = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            life = stack.enter_context(self._life)
            life.track(self._entries)
            life.rehearse()
            self._resume()
            self._open_step = stack.enter_context(closing(OpenStep(life.state.holdings())))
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

    def step(self) -> None:
        """Count a step, and save in the background if a checkpoint is due.

        Call it last in the loop's body. After a SIGTERM, or a SIGUSR1 that the program does not
        handle, it saves, and exits with status 143.
        """
        self._check_open("step")
        self.steps += 1
        self._open_step.end()
        self._life.step(self._save_step, steps=self.steps)

    def save(self, name: str | None = None) -> str:
        """Save now, and return the checkpoint's path once it is durable.

        Called between a step's training and its `step()`, it counts that step.

        Args:
            name: Write `NAME.safetensors`, which is never pruned or resumed from.
        """
        self._check_open("save")
        return self._save(None if name is None else self._life.directory.named(name))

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
            if "origin" in about:
                self._origin = {"origin": about["origin"]}
            elif self._fork is not None:
                self._fork.warn_if_own()
        elif self._fork is not None:
            self.steps, origin = self._fork.restore()
            self._origin = {"origin": origin}

    def _finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or is_clean_exit(error):
            self._life.finish(partial(self._save, None, finished=True))

    def _save_step(self) -> None:
        self._life.save(about={"finished": False, **self._origin}, meanwhile=True)

    def _save(self, name: str | None, *, finished: bool = False) -> str:
        """Save wherever the script is, which may be within a step."""
        life = self._life
        is_trained = life.group.any(self._open_step.is_trained(at_exit=finished))[0]
        steps = self.steps + is_trained
        with nullcontext() if is_trained else self._open_step.unread():
            about = {"finished": finished, **self._origin}
            return life.save(name, steps=steps, about=about, in_step=False)
