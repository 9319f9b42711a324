"""Write checkpoints in a background thread, one at a time, and prune once each is durable.

Every rank makes the same calls. An error on any rank is raised on all, by the next `wait`.
"""

import logging
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from netwright._io.kinds import INDEX, step_of
from netwright._state import _finite
from netwright._state._entries import Holdings
from netwright.archive._internal import NON_FINITE, Staging, base_of, header_of, shard_name
from netwright.checkpoint._contents import Contents
from netwright.parallel._internal import Group
from netwright.store._directory import Directory
from netwright.store._increments import UNREADABLE, Headers, Increment, Part
from netwright.store._retention import Retention, Stored, newest_finite

_log = logging.getLogger("netwright")


@dataclass
class _Save:
    name: str
    token: str
    is_sharded: bool
    parts: dict[str, Part] = field(default_factory=dict)
    weights: dict[str, _finite.Weights] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)

    @property
    def is_step(self) -> bool:
        return step_of(self.name) is not None


class Writer:
    """Owns the background thread, its process group, and the copy of the state that it writes."""

    def __init__(self, directory: Directory, retention: Retention, *, incremental: bool) -> None:
        self._directory, self._retention, self._incremental = directory, retention, incremental
        self._group = Group()  # for the background thread alone
        self._thread = ThreadPoolExecutor(1, "netwright-checkpoint")
        self._writing: Future[None] | None = None
        self._staging = {"archive": Staging(), "shard": Staging()}
        self._headers = {"archive": Headers(), "shard": Headers()}
        self._stored: dict[str, Stored] = {}  # what pruning has read of each checkpoint
        self._masks: set[str] = set()
        self._was_finite: bool | None = None
        self._warnings: list[str] = []

    def close(self) -> None:
        self._thread.shutdown()
        self._group.close()
        self._staging.clear()

    def note_masks(self, contents: Contents, held: Holdings) -> None:
        """Learn, from the state as the script made it, which weights hold infinities by design."""
        known = _finite.addresses(held)
        for snapshot in contents.parts.values():
            self._masks |= _finite.masks_in(snapshot, _finite.weights_in(snapshot, known, ()))

    def begin(self, name: str, contents: Contents, held: Holdings, *, meanwhile: bool) -> None:
        """Start a write. If training goes on `meanwhile`, it is of a copy of the tensors."""
        save = _Save(name, contents.token, "shard" in contents.parts)
        known = _finite.addresses(held)
        for role, snapshot in contents.parts.items():
            save.weights[role] = _finite.weights_in(snapshot, known, self._masks)
            staging = self._staging[role]
            is_staged = meanwhile or (self._incremental and save.is_step and staging)
            save.parts[role] = Part(
                snapshot, staging.take(snapshot) if is_staged else None, self._headers[role]
            )
            snapshot.owners.clear()  # or the write would keep the last step's gradients alive
        self._writing = self._thread.submit(self._write, save)

    def failure(self, *, wait: bool) -> BaseException | None:
        """Return the error of the last write, without raising it."""
        writing = self._writing
        return writing.exception() if writing is not None and (wait or writing.done()) else None

    def wait(self) -> None:
        """Return once the last write is durable, or raise its error."""
        failure, self._writing = self.failure(wait=True), None
        if failure is not None:
            raise failure
        self.warn()

    def warn(self) -> None:
        """Give the background thread's warnings in the caller's, where its filters apply."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=4)

    def _write(self, save: _Save) -> None:
        group, directory = self._group, self._directory
        culprit = next(filter(None, group.each(lambda: self._first_non_finite(save))), None)
        if culprit is not None and "archive" in save.parts:
            save.parts["archive"].snapshot.notes[NON_FINITE] = culprit[:200]
        increment = None
        if self._incremental and save.is_step:
            try:
                increment = Increment(
                    directory,
                    group,
                    save.name,
                    save.parts,
                    is_sharded=save.is_sharded,
                    keep=self._retention.keep,
                )
            except UNREADABLE as error:
                self._warn(f"{error} {save.name} is written in full, and does not need it.")
        archive = self._store(save, increment)
        if increment is not None:
            try:
                self._stored.pop(increment.rebase() or "", None)
            except UNREADABLE as error:
                self._warn(f"{error} {save.name} is written again in full, and does not need it.")
                archive = self._store(save, increment := None)
        if (step := step_of(save.name)) is not None:
            new = Stored(save.name, step, increment.base if increment else None, culprit is None)
            group.own(lambda: self._note_written(save, archive))
            group.first(lambda: self._prune(new, culprit))
            self._was_finite = culprit is None

    def _first_non_finite(self, save: _Save) -> str | None:
        for role, (snapshot, changes, _) in save.parts.items():
            weights = save.weights[role]
            if self._was_finite and changes is not None and changes.since is not None:
                weights = {name: weights[name] for name in weights.keys() & changes.rows.keys()}
            if (name := _finite.first_non_finite(snapshot, weights)) is not None:
                return name
        return None

    def _store(self, save: _Save, increment: Increment | None) -> str:
        """Write all ranks' files and commit them. Return the file of the archive or the index."""
        group, directory, name = self._group, self._directory, save.name

        def write(role: str, file: str) -> int:
            path, part = directory.path(file), save.parts[role]
            part.headers.forget(path)
            return increment.write(role, path) if increment else part.snapshot.write(path)

        folder = group.first(lambda: directory.stage(name, sharded=save.is_sharded))
        shards = [shard_name(rank, save.token) for rank in range(group.size * save.is_sharded)]
        self._stored.pop(name, None)  # in case the write fails half-way
        size = (
            sum(group.each(lambda: write("shard", f"{folder}/{shards[group.rank]}")))
            if shards
            else 0
        )

        def commit() -> None:
            total = size + write("archive", f"{folder}/{INDEX}" if folder else name)
            if folder:
                directory.commit(folder, name, shards)
            base = (
                f", as the changes since {increment.base}" if increment and increment.base else ""
            )
            seconds = time.monotonic() - save.began
            _log.info(
                "saved %s (%d bytes, %.2f seconds)%s", directory.path(name), total, seconds, base
            )

        group.first(commit)
        return f"{name}/{INDEX}" if folder else name

    def _note_written(self, save: _Save, archive: str) -> None:
        """Let each staged copy know which file it equals, so that the next can be compared."""
        shard = f"{save.name}/{shard_name(self._group.rank, save.token)}"
        for role, part in save.parts.items():
            if self._incremental and part.changes is not None:
                path = self._directory.path(shard if role == "shard" else archive)
                with suppress(*UNREADABLE):  # the next save will meet it again, and say so
                    self._staging[role].written(part.headers.chain(path))

    def _prune(self, new: Stored, culprit: str | None) -> None:
        is_news = culprit is not None and self._was_finite is not False
        if self._retention.keep is None and not is_news:
            return
        self._stored[new.name] = new
        self._stored = {
            other: self._stored.get(other) or self._describe(other, is_folder=item.is_folder)
            for other, item in self._directory.checkpoints().items()
        }
        stored = [*self._stored.values()]
        if is_news:
            good = newest_finite(stored)
            self._warn(
                f"{self._directory.path(new.name)}: the weights are not finite, first in "
                f"{culprit!r}. "
                + (
                    f"{good} is the newest checkpoint whose weights are, and is kept. To go back "
                    "to it, pass it as start_from with a new directory."
                    if good
                    else "No checkpoint in the directory has finite weights."
                )
            )
        for doomed in self._retention.prunable(stored):
            self._directory.remove(doomed)
            _log.info("pruned %s", self._directory.path(doomed))

    def _describe(self, name: str, *, is_folder: bool) -> Stored:
        step = step_of(name) or 0
        try:
            link = header_of(self._directory.place, name, is_folder=is_folder)
        except UNREADABLE:
            return Stored(name, step, None, is_finite=False)
        return Stored(name, step, base_of(link), NON_FINITE not in link.metadata)

    def _warn(self, message: str) -> None:
        if not self._group.rank:
            self._warnings.append(message)
