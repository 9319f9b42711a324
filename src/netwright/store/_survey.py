"""Look over all of a run's checkpoints, while the run may be saving and pruning."""

import logging
from functools import partial
from pathlib import Path

from netwright._io.outputs import check_outputs
from netwright._io.storage import DamageError, look_up
from netwright.errors import ArchiveError, FileError
from netwright.store._archive import Archive
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory
from netwright.store._history import History
from netwright.store._search import retried, with_dependents

_MOST_CAUSES = 5
_log = logging.getLogger("netwright")


class Survey:
    """`checkpoints` go from the oldest, and the named ones come last."""

    def __init__(self, run: Directory) -> None:
        self._run = run
        self.checkpoints = run.checkpoints(named=True)

    def restart(self) -> str | None:
        """Name the checkpoint that a restart would use. Newer ones get their `error`."""
        for checkpoint in reversed(self.checkpoints):
            if self._run.is_resumable(checkpoint.name) and checkpoint.is_sound:
                try:
                    retried(partial(_check_restores, checkpoint.path))
                except (ArchiveError, FileError) as error:
                    if not look_up(checkpoint.path):  # it was pruned, so there is a newer one
                        self.checkpoints = self._run.checkpoints(named=True)
                        return self.restart()
                    checkpoint.error = str(error)
                else:
                    return checkpoint.name
        return None

    def verify(self) -> list[str]:
        """Check every byte, give each damaged checkpoint its `error`, and return the causes."""
        checked: set[tuple[str, str]] = set()
        causes: dict[str | None, str] = {}  # by the file at fault

        def check(checkpoint: Checkpoint) -> None:
            try:
                retried(partial(_verify, checkpoint.path, checked))
            except (ArchiveError, FileError) as error:
                if not look_up(checkpoint.path):
                    return
                checkpoint.error = str(error)
                culprit = error.path if isinstance(error, DamageError) else checkpoint.path
                if culprit not in causes and len(causes) < _MOST_CAUSES:
                    causes[culprit] = str(with_dependents(error, checkpoint.path))

        for checkpoint in self.checkpoints[::-1]:  # the newest vouches for those that it needs
            if checkpoint.base:
                check(checkpoint)
        self._run.map(check, [c for c in self.checkpoints[::-1] if not c.base])
        return [*causes.values()]

    def plot(self, path: Path) -> None:
        check_outputs([path], [checkpoint.path for checkpoint in self.checkpoints])
        History.read(self._run).plot(path, self.checkpoints)


def _check_restores(path: str) -> None:
    with Archive(path) as archive:
        archive.check_restores()


def _verify(path: str, checked: set[tuple[str, str]]) -> None:
    with Archive(path) as archive:
        archive.verify(checked)
    _log.info("read %s (an archive)", path)
