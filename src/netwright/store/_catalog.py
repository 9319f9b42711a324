"""A live run's own record of its checkpoints, by which it prunes them.

The directory is listed once, and a checkpoint that is kept for good is then forgotten. So a save
costs the same however many are kept.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from netwright._io import storage
from netwright.errors import FileError
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory
from netwright.store._retention import Retention
from netwright.store._search import base_of

_IN_USE = 5, 32  # the errors of Windows for a folder or a file that some process has open
_log = logging.getLogger("netwright")


class Catalog:
    """Only rank 0 uses it."""

    def __init__(self, directory: Directory, retention: Retention) -> None:
        self._directory = directory
        self.retention = retention
        self._lasting: set[str] = set()
        self._bases: set[str | None] = set()  # which a copy of some checkpoint may need

    @cached_property
    def stored(self) -> list[Checkpoint]:
        """The checkpoints that are not forgotten, the newest first."""
        directory = self._directory
        if self.retention.keep is None and self.retention.best is None:
            return [*map(directory.checkpoint, directory.names()[:1])]
        found = directory.checkpoints()[::-1]
        if directory.kind == "steps":
            self._bases.update(checkpoint.name for checkpoint in found)
        return found

    def find(self, name: str) -> Checkpoint | None:
        return next((checkpoint for checkpoint in self.stored if checkpoint.name == name), None)

    def add(self, new: Checkpoint, *, is_newest: bool = True) -> None:
        others = [checkpoint for checkpoint in self.stored if checkpoint.name != new.name]
        self.stored = [new, *others] if is_newest else [*others, new]
        self._bases.add(new.base)

    def prune(self) -> None:
        """Remove what nothing needs. A file goes before its base, so a kill breaks no chain."""
        retention = self.retention
        self._lasting |= self._with_bases(c.name for c in self.stored if retention.is_lasting(c))
        wanted = self._with_bases(retention.wanted(self.stored))
        unwanted = {checkpoint.name for checkpoint in self.stored} - wanted - self._lasting
        if unwanted & self._bases:
            wanted |= self._with_bases(self._bases_of_copies())
        for checkpoint in self.stored:
            name = checkpoint.name
            if name in unwanted and name not in wanted and not self._remove(name):
                wanted |= self._with_bases([name])
        self.stored = [checkpoint for checkpoint in self.stored if checkpoint.name in wanted]

    def _with_bases(self, names: Iterable[str | None]) -> set[str]:
        bases = {checkpoint.name: checkpoint.base for checkpoint in self.stored}
        found: set[str] = set()
        for name in names:
            while name is not None and name not in found:
                found.add(name)
                name = bases.get(name)
        return found

    def _bases_of_copies(self) -> list[str | None]:
        """Return what the other files in the directory depend on, whatever they are called."""
        known = self._lasting.union(checkpoint.name for checkpoint in self.stored)
        place = self._directory.place
        others = storage.listing(place, lambda name: name not in known)
        bases = []
        for name, item in others.items():
            with suppress(FileError):  # such as a pipe, or somebody else's file
                bases.append(base_of(place, name, is_folder=item.is_folder))
        return bases

    def _remove(self, name: str) -> bool:
        try:
            self._directory.remove(name)
        except FileError as error:
            if getattr(error.__cause__, "winerror", None) not in _IN_USE:
                raise
            return False  # the next save tries again
        _log.info("pruned %s", self._directory.path(name))
        return True
