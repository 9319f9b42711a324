"""Look over all of a run's checkpoints, while the run may be saving and pruning."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from netwright._io.outputs import check_outputs
from netwright._io.storage import look_up
from netwright.errors import ArchiveError, FileError
from netwright.store._archive import Archive
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory
from netwright.store._history import History
from netwright.store._search import causes, retried

_log = logging.getLogger("netwright")


class Survey:
    """`checkpoints` go from the oldest, and the named ones come last."""

    def __init__(self, run: Directory) -> None:
        self._run = run
        self.checkpoints = run.checkpoints(named=True)
        self._errors: dict[str, Exception] = {}

    def restart(self) -> str | None:
        """Name the checkpoint that a restart would use. Newer ones get their `error`."""
        for checkpoint in reversed(self.checkpoints):
            if self._run.is_resumable(checkpoint.name) and checkpoint.is_sound:
                if self._passes(checkpoint, Archive.check_restores):
                    return checkpoint.name
                if checkpoint.error is None:  # it was pruned, so there is a newer one
                    self.checkpoints = self._run.checkpoints(named=True)
                    return self.restart()
        return None

    def verify(self) -> list[str]:
        """Check every byte, give each damaged checkpoint its `error`, and return the causes."""
        passes = partial(self._passes, check=partial(_verify, checked=set()))
        for checkpoint in self.checkpoints[::-1]:  # the newest vouches for those that it needs
            if checkpoint.base:
                passes(checkpoint)
        self._run.map(passes, [c for c in self.checkpoints[::-1] if not c.base])
        return causes(self._run.place, self._errors)

    def plot(self, path: Path) -> None:
        check_outputs([path], [checkpoint.path for checkpoint in self.checkpoints])
        History.read(self._run).plot(path, self.checkpoints)

    def _passes(self, checkpoint: Checkpoint, check: Callable[[Archive], None]) -> bool:
        """Check one. If it fails and is still there, it gets its `error`."""

        def attempt() -> None:
            with Archive(checkpoint.path) as archive:
                check(archive)

        try:
            retried(attempt)
        except (ArchiveError, FileError) as error:
            if look_up(checkpoint.path):
                checkpoint.error = str(error)
                self._errors[checkpoint.name] = error.with_traceback(None)
            return False
        return True


def _verify(archive: Archive, checked: set[tuple[str, str]]) -> None:
    archive.verify(checked)
    _log.info("read %s (an archive)", archive.path)
