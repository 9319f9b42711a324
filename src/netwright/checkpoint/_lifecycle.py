"""The one life cycle of a run: claim, verify, restore, listen, decide, save, prune and log.

The Checkpointer, Lightning's callback and the Trainer only say which hook calls which method.
Every rank makes the same calls, and an error on one rank is raised on all.
"""

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self, TypeVar

from netwright._io.files import StrPath, temporary_name
from netwright._io.kinds import INDEX
from netwright._io.storage import is_folder, join, touch
from netwright._state._internal import RunState, Saved
from netwright.checkpoint import _arguments, _contents, _search
from netwright.checkpoint._observer import observer_of
from netwright.checkpoint._omissions import Omissions, ddp_wrappers
from netwright.checkpoint._review import DivergedError
from netwright.checkpoint._signals import Termination
from netwright.errors import CheckpointError
from netwright.parallel._internal import Group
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
        writes: If each node keeps a copy of the directory, whether this rank writes its node's.
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        kind: Literal["steps", "trainer", "lightning"] = "steps",
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
        retention: Retention | None = None,
        incremental: bool = False,
        saves: bool = True,
        take_over: bool = False,
        writes: bool | None = None,
    ) -> None:
        place = _arguments.place("directory", directory)
        self._every_steps, self._every_seconds = _arguments.interval(every)
        self.exact = _arguments.flag("exact", exact)
        self.amend = _arguments.names("amend", amend)
        self.retention = retention or Retention(None, None)
        self._incremental = _arguments.flag("incremental", incremental)
        self._take_over = take_over
        self._writes = writes
        self.observer = observer_of(place)
        self.saves = saves or self.observer is not None
        self.directory = Directory(self.observer.directory if self.observer else place, kind)
        if self.observer is not None or not saves:
            self._every_steps = self._every_seconds = math.inf
        self.is_strict = self.exact or self.observer is not None  # so mistakes are looked for
        self.steps = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.group = stack.enter_context(closing(Group()))
            if self.saves:
                self.group.first(lambda: stack.enter_context(self.directory.claimed()))
            ranks = stack.enter_context(closing(Group()))
            writer = Writer(self.directory, self.retention, ranks, incremental=self._incremental)
            self._was_finite = self._has_warned = self._is_late = False
            self._writer = stack.enter_context(closing(writer))
            self.termination = Termination(take_over=self._take_over)
            if self._take_over:
                stack.enter_context(self.termination)
            self._passed_over: list[str] = []
            self._omissions: Omissions | None = None
            self._skipped: tuple[str, bool] | None = None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if error is None:
                self.wait()
            elif failure := self._writer.failure(wait=True):
                error.add_note(f"The last checkpoint was not written either: {failure}")

    def find(
        self,
        read: Callable[[str], T],
        path: str | None = None,
        *,
        within: Directory | None = None,
        names: _search.Names | None = None,
    ) -> T | None:
        """Return what `read` gives for the newest checkpoint that every rank finds whole.

        Args:
            read: Reads and verifies this rank's part of a checkpoint, and changes nothing.
            path: The only checkpoint to try.
            within: Another run's directory to look in, which is never written to.
            names: Lists those to try, if not all from the newest.
        """
        directory = within or self.directory

        def verified(candidate: str) -> T:
            if self._writes or not self.group.rank:
                _search.verify(directory, candidate, finite=self.exact and path is None)
            return read(candidate)

        def read_everywhere(candidate: str) -> T:
            other_run = [within.place] if within else []
            self._writer.like = [candidate, join(candidate, INDEX), *other_run]
            return self.group.own(partial(retried, partial(verified, candidate)))

        if path is not None:
            return read_everywhere(path)
        if not (self.saves or self.group.first(partial(is_folder, directory.place))):
            return None
        found, passed_over = _search.newest_whole(directory, self.group, read_everywhere, names)
        self._passed_over = [] if within else passed_over
        return found

    def refuse_earlier_run(self, remedy: str) -> None:
        """Keep a run that starts afresh from mixing its checkpoints with another's."""
        directory = self.directory
        if self.saves and self.group.first(lambda: directory.names() or directory.foreign()):
            raise CheckpointError(
                f"{directory.place} holds the checkpoints of an earlier run, which this one would "
                f"replace. {remedy}, or choose another directory."
            )

    def refuse_separate_directories(self) -> None:
        """Find out now that some rank could neither write its shard nor resume."""
        if self.group.size == 1 or self.directory.is_remote:
            return
        name = self.group.first(partial(temporary_name, "probe"))
        path = self.directory.path(name)
        self.group.first(partial(touch, path))
        seen = self.group.each(partial(os.path.exists, path))
        self.group.first(partial(self.directory.remove, name))
        if not all(seen):
            raise CheckpointError(
                f"{self.directory.place} is not the same directory on ranks 0 and "
                f"{seen.index(False)}. Give all ranks one path, on a disk or in a store that they "
                "share."
            )

    def track(self, entries: Mapping[str, object]) -> RunState:
        """Note the entries as the script has built them, before anything is restored."""
        self.state = self._stack.enter_context(closing(RunState(entries, ddp_wrappers())))
        return self.state

    def read(self, path: str, skip: Collection[str] = ()) -> Saved:
        """Return this rank's part of a checkpoint, verified. The run is untouched."""
        return _contents.read(path, self.state, self.group, skip, self.amend)

    def restore(
        self, saved: Saved, steps: int, *, reset: Collection[str] = (), forked: bool = False
    ) -> None:
        """Put a run back, and only then set aside the checkpoints that `find` passed over."""
        restore = partial(self.state.restore, saved, self.group, reset=reset, forked=forked)
        self.group.own(partial(restore, exact=self.exact, amend=self.amend))
        self.group.first(lambda: list(map(self.directory.set_aside, self._passed_over)))
        self._passed_over = []
        self._writer.resumed_at = steps
        purpose = ", to fork a run from it" if forked else ""
        self.say(f"restored {saved.source} (step {steps}){purpose}")

    def begin(
        self,
        steps: int,
        others: Mapping[str, object] | None = None,
        skip: Collection[str] = (),
        *,
        omissions: bool = True,
    ) -> None:
        """Start training.

        Args:
            steps: How many the run has taken.
            others: The driver's objects, for the observer to search.
            skip: Entries that the observer is not to compare.
            omissions: Whether to look for what the run uses and its state leaves out.
        """
        self.steps = steps
        if self.saves and not self._take_over:
            self._stack.enter_context(self.termination)
        if self.observer is not None:
            self.observer.start(self.state, self.group, steps, others, skip=skip)
        elif self.exact and self.saves and omissions:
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
        failed = bool(self._writer.failure(wait=False) or self._writer.non_finite)
        omission = None if self._omissions is None else self._omissions.found
        flags = due, failed, stop, self.termination.requested, bool(omission or self._skipped)
        due, failed, stop, signalled, is_inexact = self.group.any(*flags)
        if is_inexact:
            self._refuse(omission, save)
            self._refuse_skipped(save)
        if signalled:
            self._save_durably(save)
            raise SystemExit(Termination.STATUS)
        if failed:
            self.wait()
        if due or self._is_late:
            save()
            self._due_at = time.monotonic() + self._every_seconds
            if self._omissions is not None:
                self._omissions.look_again()
        self._writer.warn()
        return stop

    def save(
        self,
        name: str | None = None,
        *,
        steps: int | None = None,
        about: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        fill: Callable[[], Mapping[str, object] | None] | None = None,
        skip: Collection[str] = (),
        in_step: bool = True,
        meanwhile: bool = False,
    ) -> str:
        """Write a checkpoint and prune, and return its path.

        Args:
            name: By default that of the step.
            steps: The step, if that is not `self.steps`.
            about: The driver's facts about the run, to store under "netwright".
            metrics: For the header. Those of the first rank that has some count.
            fill: Has a framework write its files in the checkpoint's folder. It may return more
                keys for the archive.
            skip: Entries whose state dicts the framework stores.
            in_step: Whether a training step has just ended, with no validation since.
            meanwhile: Whether training goes on while a copy of the state is written.
        """
        self.wait()
        self._is_late = False
        steps = self.steps if steps is None else steps
        file = name or self.directory.name_of(steps)

        def filled() -> Mapping[str, object]:
            if fill is None:
                return {}
            self.on_writers(partial(self.directory.clear, file))
            return fill() or {}

        everywhere = self._writes is not None
        is_kept = not steps % (self.retention.every or math.inf)
        contents = _contents.take(
            self.state,
            self.group,
            partial(self.state.capture, skip=skip, in_step=in_step),
            {"steps": steps, **(about or {})},
            metrics=metrics,
            extra=filled,
            everywhere=everywhere,
            presume=meanwhile and not is_kept,
            was_finite=self._was_finite,
        )
        self._writer.retention = self.retention
        self._writer.begin(file, contents, meanwhile=meanwhile)
        self._was_finite = True
        if name is None:
            self._due_at = time.monotonic() + self._every_seconds
        if not meanwhile:
            self._writer.wait()
            if everywhere:
                self.on_writers(partial(self._copy_to_node, file, contents))
            if name is not None:  # the user may well want to look into such weights
                self._writer.non_finite = None
                self._was_finite = False
            self.wait()
        return self.directory.path(file)

    def rehearse(self) -> None:
        """Refuse a state that cannot be saved now, and not at the first save."""
        _contents.take(self.state, self.group, self.state.capture, {"steps": 0})

    def wait(self) -> None:
        """Return once the last write is durable. Raise its error, or that it was not finite."""
        try:
            self._writer.wait()
        except DivergedError as error:
            self.say(f"{error} The checkpoint is taken again.")
            self._was_finite = False
            self._is_late = True
        message = self._writer.non_finite
        self._writer.non_finite = None
        if message is not None:
            self._was_finite = False
            self._report_non_finite(message)

    def check_finite(self) -> None:
        """Call this before a write that would replace a checkpoint whose weights are finite."""
        names = self.group.each(self.state.first_non_finite)
        if name := next(filter(None, names), None):
            self._report_non_finite(
                f"At step {self.steps} the weights are not finite, first in {name!r}."
            )

    def finish(self, save: Save | None = None) -> None:
        """End the run. A signal that came too late for the last step still ends the process."""
        if self.observer is not None:
            self.observer.finish(self.steps)
        if save is not None:
            self._save_durably(save)
        if self.group.any(self.termination.requested)[0]:
            raise SystemExit(Termination.STATUS)

    def refuse(self, reason: str) -> None:
        """Stop a run that is known not to resume exactly, unless the user has accepted that."""
        if self.exact and self.observer is None:
            raise CheckpointError(f"{reason}, or pass exact=False to accept that.")

    def note_skipped(self, what: str, cause: str, *, can_save: bool) -> None:
        """Have the next step refuse the run, since a resume would skip some of its work."""
        if self.observer is not None:
            self.observer.skipped(what, cause)
        else:
            self._skipped = self._skipped or (cause, can_save)

    def on_writers(self, work: Callable[[], object]) -> None:
        """Run `work` on rank 0, and then on the other nodes, which may share its disk."""
        self.group.first(work)
        if self._writes is not None:
            self.group.own(lambda: self._writes and self.group.rank and work())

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

    def _refuse_skipped(self, save: Save) -> None:
        cause, can_save = next(filter(None, self.group.each(lambda: self._skipped)))
        if can_save:
            self._save_durably(save)
            cause += f" Step {self.steps} was saved, and the run can go on from it."
        raise CheckpointError(f"{cause} To accept a resume that is not exact, pass exact=False.")

    def _save_durably(self, save: Save) -> None:
        save()
        self.wait()
        if self._is_late:
            self._save_durably(save)

    def _report_non_finite(self, message: str) -> None:
        if self.exact:
            raise CheckpointError(
                f"{message} A restart goes back to the newest checkpoint with finite weights. To "
                "change a setting there, such as the learning rate, name its entry in amend."
            )
        if not (self._has_warned or self.group.rank):
            warnings.warn(message, stacklevel=5)
        self._has_warned = True

    def _copy_to_node(self, name: str, contents: Contents) -> None:
        if name not in self.directory.names():
            contents.review = None
            with closing(Writer(self.directory, self.retention)) as writer:
                writer.begin(name, contents, meanwhile=False)
                writer.wait()
