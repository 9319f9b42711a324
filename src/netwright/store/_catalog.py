"""A live run's own record of its checkpoints, by which it prunes them.

The headers are read once. A save then looks only at the few checkpoints whose fate is still open,
and for links before it removes one. So it costs nearly the same however many are kept.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

from netwright._io import storage
from netwright.errors import FileError
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory
from netwright.store._retention import Retention
from netwright.store._search import bases_in

_IN_USE = 5, 32  # the errors of Windows for a folder or a file that some process has open
_log = logging.getLogger("netwright")


class Catalog:
    """Only rank 0 has one.

    Attributes:
        stored: The checkpoints by name, from the oldest. Those that stay for good leave it.
        best: The best of them.
    """

    def __init__(self, directory: Directory, retention: Retention) -> None:
        self._directory = directory
        if retention.keep is None and retention.best is None:
            found = [*map(directory.checkpoint, directory.names()[:1])]
        else:
            found = directory.checkpoints()
        self.stored = {checkpoint.name: checkpoint for checkpoint in found}
        self.best = retention.best_of(found)
        self._lasting: set[str | None] = set()
        # It has a key for each base that was ever seen, since a copy may still depend on it.
        self._dependents = Counter(checkpoint.base for checkpoint in found)
        if directory.kind == "steps" and retention.keep is not None:
            self._dependents.update(dict.fromkeys(self._bases_of_copies(), 0))

    def newest(self) -> Iterator[Checkpoint]:
        return reversed(self.stored.values())

    def add(self, new: Checkpoint, retention: Retention, *, is_newest: bool = True) -> None:
        """Note a checkpoint that was written, or written again."""
        old = self.stored.pop(new.name, None)
        if is_newest:
            self.stored[new.name] = new
        else:
            self.stored = {new.name: new} | self.stored
        self._dependents[new.base] += 1
        if old is not None:
            self._dependents[old.base] -= 1
        is_appended = is_newest and old not in self.best
        self.best = retention.best_of([*self.best, new] if is_appended else self.stored.values())

    def note_standalone(self, name: str) -> None:
        """Note that a checkpoint was rewritten in full."""
        if checkpoint := self.stored.get(name):
            self._dependents[checkpoint.base] -= 1
            checkpoint.base = None

    def prune(self, retention: Retention) -> None:
        """Remove what nothing needs. A file goes before its base, so a kill breaks no chain."""
        sound = islice((checkpoint for checkpoint in self.newest() if checkpoint.is_sound), 1)
        wanted = {checkpoint.name for checkpoint in (*self.best, *sound)}.union(retention.spared)
        older = [*islice(self.stored.values(), max(0, len(self.stored) - (retention.keep or 1)))]
        copies_need = cache(self._bases_of_copies)
        linked = cache(partial(storage.linked, self._directory.place))
        for checkpoint in reversed(older):
            name = checkpoint.name
            if name in wanted:
                continue
            if retention.is_lasting(checkpoint) or name in self._lasting:
                self._lasting |= {name, checkpoint.base}
                del self.stored[name]
                continue
            is_needed = name in self._dependents and (
                self._dependents[name] or name in copies_need()
            )
            if not is_needed and name not in linked() and self._remove(name):
                self._dependents[checkpoint.base] -= 1
                del self.stored[name]

    def _bases_of_copies(self) -> set[str]:
        """Return what the other files in the directory depend on, whatever they are called."""

        def is_other(name: str) -> bool:
            return name not in self.stored and name not in self._lasting

        return {*bases_in(self._directory.place, is_other).values()}

    def _remove(self, name: str) -> bool:
        try:
            self._directory.remove(name)
        except FileError as error:
            if getattr(error.__cause__, "winerror", None) not in _IN_USE:
                raise
            return False  # the next save tries again
        _log.info("pruned %s", self._directory.path(name))
        return True
