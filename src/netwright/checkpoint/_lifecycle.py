"""The one life cycle of a run: claim, verify, restore, listen, decide, save, prune and log.

The Checkpointer, Lightning's callback and the Trainer only say which hook calls which method.
Every rank makes the same calls, and an error on one rank is raised on all.
"""

import logging
import math
import secrets
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import Self, TypeVar

from netwright._io.files import StrPath
from netwright._io.kinds import step_name
from netwright._state._run_state import RunState, Saved
from netwright.checkpoint import _arguments, _contents
from netwright.checkpoint._observer import observer_of
from netwright.checkpoint._omissions import Omissions
from netwright.checkpoint._signals import Termination
from netwright.errors import CheckpointError
from netwright.parallel._internal import Group, keep_threads
from netwright.store._internal import Contents, Directory, Retention, Writer, retried

T = TypeVar("T")
Save = Callable[[], object]

TEN_MINUTES = timedelta(minutes=10)
log = logging.getLogger("netwright")


class Lifecycle:
    """A run in its directory. Enter it, `find`, `track`, `restore` and `begin`, and then `step`.

    Args:
        directory: The run's. `every`, `exact`, `amend` and `incremental` are the Checkpointer's.
        kind: How the checkpoints are named and laid out.
        retention: Which of them stay. By default all do.
        saves: Whether the run writes to its directory at all.
        take_over: Whether the program's own handler of SIGTERM is put aside. If it is not,
            signals are heard from `begin` on, when a framework has set its handlers.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        kind: str = "steps",
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
        retention: Retention | None = None,
        incremental: bool = False,
        saves: bool = True,
        take_over: bool = False,
    ) -> None:
        place = _arguments.place("directory", directory)
        self._every_steps, self._every_seconds = _arguments.interval(every)
        self.exact = _arguments.flag("exact", exact)
        self.amend = _arguments.names("amend", amend)
        self.retention = retention or Retention(None, None)
        self._incremental = _arguments.flag("incremental", incremental)
        self._saves = saves
        self._take_over = take_over
        self.observer = observer_of(place)
        self.directory = Directory(place if self.observer is None else self.observer.directory)
        if self.observer is not None or not saves:
            self._every_steps = self._every_seconds = math.inf
        self.steps = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.group = stack.enter_context(closing(Group()))
            if self._saves:
                self.group.first(lambda: stack.enter_context(self.directory.claimed()))
            ranks = stack.enter_context(closing(Group()))
            writer = Writer(self.directory, self.retention, ranks, incremental=self._incremental)
            self._is_writing = False
            self._masks: set[str] = set()
            self._was_finite: bool | None = None
            self._writer = stack.enter_context(closing(writer))
            self.termination = Termination(take_over=self._take_over)
            if self._take_over:
                stack.enter_context(self.termination)
            self._passed_over: list[str] = []
            self._omissions: Omissions | None = None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if error is None:
                self.wait()
            elif failure := self._writer.failure(wait=True):
                error.add_note(f"The last checkpoint was not written either: {failure}")

    def find(
        self, read: Callable[[str], T], path: str | None = None, *, within: Directory | None = None
    ) -> T | None:
        """Return what `read` gives for the newest checkpoint that every rank finds whole.

        Only damage makes a run fall back on an older one. Any other error is raised, and leaves
        the directory as it was.

        Args:
            read: Reads and verifies this rank's part of a checkpoint, and changes nothing.
            path: The only checkpoint to try.
            within: Another run's directory to look in, which is never written to.
        """

        def read_everywhere(path: str) -> T:
            return self.group.own(partial(retried, partial(read, path)))

        if path is not None:
            return read_everywhere(path)
        place = (within or self.directory).place
        found, damaged, causes = (within or self.directory).search(
            read_everywhere, self.group.first
        )
        if found is None and damaged:
            raise CheckpointError(
                f"Every checkpoint in {place} is damaged. Restore one from a copy, or move them "
                "away to start afresh.\n" + "\n".join(causes)
            )
        if found is None:
            return None
        name, result = found
        if damaged:
            warnings.warn(f"{' '.join(causes)} Resuming from {name} instead.", stacklevel=5)
        if within is None:
            self._passed_over = damaged
        return result

    def refuse_earlier_run(self, remedy: str) -> None:
        """Keep a run that starts afresh from mixing its checkpoints with another's."""
        if self._saves and self.group.first(lambda: bool(self.directory.names())):
            raise CheckpointError(
                f"{self.directory.place} holds the checkpoints of an earlier run, which this one "
                f"would replace. {remedy}, or choose another directory."
            )

    def track(self, entries: Mapping[str, object]) -> RunState:
        """Note the entries as the script has built them, before anything is restored."""
        self.state = RunState(entries)
        return self.state

    def read(self, path: str, skip: Collection[str] = ()) -> Saved:
        """Return this rank's part of a checkpoint, verified. The run is untouched."""
        return _contents.read(path, self.state, self.group, skip)[0]

    def restore(
        self, saved: Saved, steps: int, *, reset: Collection[str] = (), forked: bool = False
    ) -> None:
        """Put a run back, and only then set aside the checkpoints that `find` passed over."""
        threads = saved.about.get("environment", {}).get("threads")
        if self.exact and threads and not reset:
            keep_threads(int(threads))
        self.group.own(partial(self.state.restore, saved, self.group, reset=reset, forked=forked))
        self.group.first(lambda: list(map(self.directory.set_aside, self._passed_over)))
        self._passed_over = []
        purpose = ", to fork a run from it" if forked else ""
        self.say(f"restored {saved.source} (step {steps}){purpose}")

    def begin(
        self, steps: int, others: Mapping[str, object] | None = None, skip: Collection[str] = ()
    ) -> None:
        """Start training. The observer also searches `others`, and ignores entries in `skip`."""
        self.steps = steps
        if self._saves and not self._take_over:
            self._stack.enter_context(self.termination)
        if self.observer is not None:
            self.observer.start(self.state, self.group, steps, others, skip=skip)
        elif self.exact and self._saves:
            self._omissions = self._stack.enter_context(closing(Omissions(self.state)))
            self._refuse(self._omissions.at_entry())
        self._due_at = time.monotonic() + self._every_seconds

    def step(
        self,
        save: Save,
        *,
        steps: int | None = None,
        due: bool = False,
        stop: bool = False,
        epoch: int | None = None,
    ) -> bool:
        """Count a step, or take the driver's count, and `poll`."""
        self.steps = self.steps + 1 if steps is None else steps
        if self._omissions is not None:
            self._omissions.step()
        if self.observer is not None:
            self.observer.step(self.steps, partial(self._save_durably, save), epoch)
        due = due or not self.steps % self._every_steps or time.monotonic() >= self._due_at
        return self.poll(save, due=due, stop=stop)

    def poll(self, save: Save, *, due: bool = False, stop: bool = False) -> bool:
        """Call `save` on all ranks if it is due on any, and exit after a signal.

        Returns:
            Whether any rank has asked to `stop`.
        """
        failed = self._writer.failure(wait=False) is not None
        omission = self._omissions and self._omissions.found
        flags = due, failed, stop, self.termination.requested, omission is not None
        due, failed, stop, signalled, is_inexact = self.group.any(*flags)
        if is_inexact:
            self._refuse(omission, save)
        if signalled:
            self._save_durably(save)
            raise SystemExit(Termination.STATUS)
        if due:
            save()
            self._due_at = time.monotonic() + self._every_seconds
            if self._omissions is not None:
                self._omissions.look_again()
        elif failed:
            self.wait()
        self._writer.warn()
        return stop

    def save(
        self,
        name: str | None = None,
        *,
        steps: int | None = None,
        about: Mapping[str, object] | None = None,
        in_step: bool = True,
        meanwhile: bool = False,
    ) -> str:
        """Write a checkpoint and prune, and return its path.

        Args:
            name: By default that of the step.
            steps: The step, if that is not `self.steps`.
            about: The driver's facts about the run, to store under "netwright".
            in_step: Whether a training step has just ended, with no validation since.
            meanwhile: Whether training goes on while a copy of the state is written.
        """
        self.wait()
        steps = self.steps if steps is None else steps
        if name is None:
            name = step_name(steps)
            self._due_at = time.monotonic() + self._every_seconds
        contents = self._take({"steps": steps, **(about or {})}, in_step=in_step)
        _contents.watch_finite(contents, self.state.holdings(), self._masks, bool(self._was_finite))
        self._writer.begin(name, contents, meanwhile=meanwhile)
        self._is_writing = True
        if not meanwhile:
            self.wait()
        return self.directory.path(name)

    def rehearse(self) -> None:
        """Refuse a state that cannot be saved now, and not at the first save."""
        self._masks = _contents.masks(self._take({}, in_step=False), self.state.holdings())

    def wait(self) -> None:
        """Return once the last write is durable, or raise its error."""
        self._writer.wait()
        if self._is_writing:
            message = self._writer.non_finite
            if message and self._was_finite is not False and not self.group.rank:
                warnings.warn(message, stacklevel=4)
            self._was_finite = message is None
            self._is_writing = False

    def finish(self, save: Save | None = None) -> None:
        """End the run. A signal that came too late for the last step still ends the process."""
        if self.observer is not None:
            self.observer.finish(self.steps)
        if save is not None:
            self._save_durably(save)
        if self.group.any(self.termination.requested)[0]:
            raise SystemExit(Termination.STATUS)

    def say(self, message: str) -> None:
        """Log once for all ranks."""
        if not self.group.rank:
            log.info("%s", message)

    def _refuse(self, omission: str | None, save: Save | None = None) -> None:
        """Raise if any rank has found an omission. After the first step, `save` the work first."""
        found = next(filter(None, self.group.each(lambda: omission)), None)
        if found is None:
            return
        if save is not None and self._omissions is not None and self._omissions.steps > 1:
            self._save_durably(save)
            found += f" Step {self.steps} was saved: to go on from it, name the new entry in amend."
        raise CheckpointError(f"{found} To accept a resume that is not exact, pass exact=False.")

    def _save_durably(self, save: Save) -> None:
        save()
        self.wait()

    def _take(self, about: Mapping[str, object], *, in_step: bool) -> Contents:
        token = self.group.first(lambda: secrets.token_hex(4))
        return _contents.take(self.state, about, token, self.group, in_step=in_step)
