"""Start a run from another's checkpoint, which is only ever read."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from netwright._io.files import StrPath
from netwright._io.kinds import step_of
from netwright._io.storage import split
from netwright._io.urls import redacted
from netwright.checkpoint import _arguments
from netwright.checkpoint._lifecycle import Lifecycle
from netwright.errors import ArgumentError, CheckpointError, MissingFileError
from netwright.store._internal import Directory


class Fork:
    """A Checkpointer's `start_from`, and what it takes from there."""

    def __init__(self, life: Lifecycle, source: StrPath, reset: Iterable[str]) -> None:
        self._life = life
        self._source = Directory(_arguments.place("start_from", source)).place
        self._reset = _arguments.names("reset", reset)
        folder, name = split(self._source)
        self._is_own = life.directory.is_at(folder)
        if (self._is_own and step_of(name) is not None) or life.directory.is_at(self._source):
            raise ArgumentError(
                f"start_from is {self._source}, which the run in {life.directory.place} would "
                "resume past and prune. To go back to it, choose a new directory for the run."
            )

    def restore(self) -> tuple[int, dict[str, object]]:
        """Return the step to go on from, and the origin that each checkpoint is to record."""
        life = self._life
        read = partial(life.read, skip=self._reset)
        try:
            if life.group.first(lambda: Directory.at(self._source) is not None):
                saved = life.find(read, within=Directory(self._source))
            else:
                saved = life.find(read, self._source)
        except MissingFileError as error:
            raise MissingFileError(f"start_from: {error}") from None
        if saved is None:
            raise CheckpointError(
                f"start_from is {self._source}, which has no checkpoint of a step in it. Give the "
                "directory of a run, or the path of one checkpoint."
            )
        about: Mapping[str, Any] = saved.about
        steps = about["steps"]
        life.restore(saved, steps, reset=self._reset, forked=True)
        return steps, {"path": redacted(saved.source), "step": steps, "reset": sorted(self._reset)}

    def warn_if_own(self) -> None:
        """Tell a user who meant to go back to a named checkpoint that the run goes on instead."""
        if self._is_own:
            warnings.warn(
                f"start_from is not used, since {self._life.directory.place} has checkpoints of "
                f"its own. To go back to {self._source}, choose a new directory for the run.",
                stacklevel=4,
            )
