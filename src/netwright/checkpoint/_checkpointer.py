"""Save a run as it goes, and continue it where it stopped."""

import secrets
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from numbers import Integral
from types import TracebackType
from typing import Self

import numpy as np

from netwright._io.files import EmptyFileError, StrPath
from netwright._io.storage import locate
from netwright.archive._internal import INDEX, DamageError, shard_name
from netwright.checkpoint import _contents, _entries
from netwright.checkpoint._advice import Advisor
from netwright.checkpoint._directory import Directory, file_name
from netwright.checkpoint._group import Group
from netwright.checkpoint._probe import Probe
from netwright.checkpoint._run_state import RunState
from netwright.checkpoint._signals import Termination
from netwright.errors import ArgumentError, CheckpointError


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
        keep: How many of the newest checkpoints to keep, or None for all.

    Attributes:
        steps: How often `step` was called, over all restarts of the run.
        resumed: Whether a checkpoint was restored.
        finished: Whether that checkpoint came from a clean exit.
    """

    def __init__(
        self,
        directory: StrPath,
        state: Mapping[str, object],
        *,
        every: int | timedelta | None = None,
        keep: int | None = 3,
    ) -> None:
        if not (_is_count(every) or (isinstance(every, timedelta) and every > timedelta(0))):
            raise ArgumentError(f"every is {every!r}. Give steps, a timedelta above 0, or None.")
        if not _is_count(keep):
            raise ArgumentError(f"keep is {keep!r}. Give 1 or more, or None to keep all.")
        self._probe = Probe.attach(directory)  # under `netwright check`, which says when and where
        if self._probe is not None:
            directory, every = self._probe.directory, None
        self._directory = Directory(locate(directory))
        self._entries, self._every, self._keep = _entries.checked(state), every, keep
        self.steps, self.resumed, self.finished = 0, False, False
        self._open: ExitStack | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._group = Group()
            stack.callback(self._group.close)
            self._group.first(lambda: stack.enter_context(self._directory.claimed()))
            self._state = RunState(self._entries)
            self._writers = Group()  # for the background thread alone
            stack.callback(self._writers.close)
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "netwright-checkpoint"))
            self._writing: Future[None] | None = None
            self._buffers: dict[int, np.ndarray] = {}
            stack.callback(self._buffers.clear)
            self._termination = stack.enter_context(Termination())
            self._take(token="0", finished=False)  # refuse an unsavable state now
            self._advisor = Advisor(self._state, self._group.rank)
            self._resume()
            if self._probe is not None:
                self._probe.start(self._state, self._group, self.steps)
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
            if error is None:
                if self._probe is not None:
                    self._probe.finish(self.steps)
                self._begin_save(file_name(self.steps, None), finished=True)
                self._wait()
                self._exit_if(*self._group.any(self._termination.requested))
            elif self._writing is not None and (failure := self._writing.exception()):
                error.add_note(f"The last checkpoint was not written either: {failure}")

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
        writing = self._writing
        failed = writing is not None and writing.done() and writing.exception() is not None
        due, failed, terminated = self._group.any(due, failed, self._termination.requested)
        if due or terminated:
            self._begin_save(file_name(self.steps, None), meanwhile=not terminated, in_step=True)
        if failed or terminated:
            self._wait()
        self._exit_if(terminated)

    def save(self, name: str | None = None) -> str:
        """Save now, and return the checkpoint's path once it is durable.

        Args:
            name: Write `NAME.safetensors`, which is never pruned or resumed from.
        """
        self._check_open("save")
        self._begin_save(file := file_name(self.steps, name), is_step=name is None)
        self._wait()
        return self._directory.path(file)

    def _check_open(self, method: str) -> None:
        if self._open is None:
            raise CheckpointError(
                f"{method}() was called outside the with block, where nothing has been restored. "
                "Write: with nw.Checkpointer(directory, state) as checkpoints:"
            )

    def _save_step_now(self) -> None:
        self._begin_save(file_name(self.steps, None), in_step=True)
        self._wait()

    def _exit_if(self, terminated: bool) -> None:
        if terminated:
            raise SystemExit(Termination.STATUS)

    def _resume(self) -> None:
        group, directory, damaged = self._group, self._directory, {}
        for name in group.first(directory.checkpoints):
            try:
                saved, run = group.own(
                    partial(_contents.read, directory.path(name), self._state, group)
                )
            except (DamageError, EmptyFileError) as error:
                damaged[name] = str(error)
                continue
            group.own(partial(self._state.restore, saved, group))
            self.steps, self.resumed, self.finished = run["steps"], True, run["finished"]
            for cause in damaged.values():
                warnings.warn(f"{cause} Resuming from {name} instead.", stacklevel=3)
            group.first(lambda: list(map(directory.set_aside, damaged)))
            return
        if damaged:
            raise CheckpointError(
                f"Every checkpoint in {directory.place} is damaged. Restore one from a copy, or "
                "move them away to start afresh.\n" + "\n".join(damaged.values())
            )

    def _take(self, *, token: str, finished: bool, in_step: bool = False) -> _contents.Contents:
        run: _contents.Run = {"steps": self.steps, "finished": finished}
        return _contents.take(self._state, run, token, self._group, in_step=in_step)

    def _begin_save(
        self,
        name: str,
        *,
        finished: bool = False,
        is_step: bool = True,
        meanwhile: bool = False,
        in_step: bool = False,
    ) -> None:
        """Start a write. If training goes on `meanwhile`, it is of a copy of the tensors."""
        self._wait()
        token = self._group.first(lambda: secrets.token_hex(4))
        contents = self._take(token=token, finished=finished, in_step=in_step)
        for slot, snapshot in enumerate((contents.archive, contents.shard)):
            if snapshot is not None and meanwhile:
                self._buffers[slot] = snapshot.detach(self._buffers.get(slot))
        self._writing = self._thread.submit(self._write, contents, name, token, is_step)
        if is_step:
            self._saved_at = time.monotonic()

    def _wait(self) -> None:
        if self._writing is not None:
            failure, self._writing = self._writing.exception(), None
            if failure is not None:
                raise failure

    def _write(self, contents: _contents.Contents, name: str, token: str, is_step: bool) -> None:
        group, directory, shard = self._writers, self._directory, contents.shard
        folder = group.first(lambda: directory.stage(name, sharded=shard is not None))
        if shard is not None:
            group.own(
                lambda: shard.write(directory.path(f"{folder}/{shard_name(group.rank, token)}"))
            )

        def commit() -> None:
            assert contents.archive is not None
            contents.archive.write(directory.path(f"{folder}/{INDEX}" if folder else name))
            if folder:
                directory.commit(folder, name, [shard_name(r, token) for r in range(group.size)])
            if is_step:
                directory.prune(self._keep)

        group.first(commit)


def _is_count(value: object) -> bool:
    return value is None or (value is not True and isinstance(value, Integral) and int(value) > 0)
