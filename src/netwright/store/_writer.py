"""Write checkpoints in a background thread, one at a time, and prune once each is durable.

Every rank makes the same calls. An error on any rank is raised on all, by the next `wait`.
"""

import json
import logging
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from netwright._io.kinds import ARCHIVE_SUFFIX, TRAINER_INDEX
from netwright._io.urls import redacted
from netwright.archive._internal import Piece, Snapshot
from netwright.errors import CheckpointError
from netwright.store._archive import FILES, Archive
from netwright.store._catalog import Catalog
from netwright.store._chains._chain import Headers
from netwright.store._chains._changes import Staging
from netwright.store._chains._increment import Earlier, Increment, Part
from netwright.store._chains._shared_base import SharedBase
from netwright.store._checkpoint import NON_FINITE, RUN, Checkpoint
from netwright.store._contents import Alone, Contents, Ranks
from netwright.store._directory import BEST_SUFFIX, Directory
from netwright.store._history import Recorder
from netwright.store._retention import Retention
from netwright.store._search import UNREADABLE
from netwright.store._shards import seal

_log = logging.getLogger("netwright")


@dataclass
class _Save:
    name: str
    contents: Contents
    is_pruned: bool  # retention covers it
    is_chained: bool  # it may depend on the checkpoint before it, and the next on it
    parts: dict[str, Part] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)


class Writer:
    """Owns the background thread, and the copy of the state that it writes.

    Args:
        directory: The run's directory, which rank 0 has claimed.
        retention: What to keep.
        ranks: For the background thread alone. None stands for a lone process.
        incremental: Whether to write only what changed.
        resumed_at: The step that this process continues from.

    Attributes:
        non_finite: A message if the weights in the last checkpoint were not finite.
        like: New checkpoints are as private as these files, and then as the one before.
    """

    def __init__(
        self,
        directory: Directory,
        retention: Retention,
        ranks: Ranks | None = None,
        *,
        incremental: bool = False,
        resumed_at: int | None = None,
    ) -> None:
        self.retention = retention
        self.resumed_at = resumed_at
        self.non_finite: str | None = None
        self.like: list[str] = []
        self._directory = directory
        self._ranks = ranks or Alone()
        self._is_chained = incremental and directory.kind == "steps"
        self._shared_base = SharedBase() if incremental and not self._is_chained else None
        self._thread = ThreadPoolExecutor(1, "netwright-checkpoint")
        self._writing: Future[None] | None = None
        self._staging = {"archive": Staging(), "shard": Staging()}
        self._headers = {"archive": Headers(), "shard": Headers()}
        self._warnings: list[str] = []

    def close(self) -> None:
        self._thread.shutdown()
        self._staging.clear()

    def begin(self, name: str, contents: Contents, *, meanwhile: bool = True) -> None:
        """Start a write. If training goes on `meanwhile`, it is of a copy of the tensors."""
        self.wait()
        is_pruned = self._directory.kind != "lightning" and self._directory.is_own(name)
        save = _Save(name, contents, is_pruned, is_pruned and self._is_chained)
        for role, snapshot in contents.parts.items():
            staging = self._staging[role]
            changes = staging.take(snapshot) if meanwhile or (save.is_chained and staging) else None
            if changes is not None and changes.since is not None:
                contents.changed[role] = changes.rows.keys()
            save.parts[role] = Part(snapshot, changes, self._headers[role])
            snapshot.owners.clear()  # or the write would keep the last step's gradients alive
        self._writing = self._thread.submit(self._write, save)

    def failure(self, *, wait: bool) -> BaseException | None:
        """Return the error of the last write, without raising it."""
        writing = self._writing
        return writing.exception() if writing is not None and (wait or writing.done()) else None

    def wait(self) -> None:
        """Return once the last write is durable, or raise its error."""
        failure = self.failure(wait=True)
        self._writing = None
        if failure is not None:
            raise failure
        self.warn()

    def warn(self) -> None:
        """Give the background thread's warnings in the caller's, where its filters apply."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=4)

    def remove(self, name: str) -> None:
        """Remove a checkpoint for a framework that prunes by itself."""
        self.wait()
        self._directory.remove(name)
        SharedBase.collect(self._directory.place)
        _log.info("pruned %s", self._directory.path(name))

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self._directory, self.retention)

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self._directory, self.resumed_at)

    def _write(self, save: _Save) -> None:
        ranks = self._ranks
        contents = save.contents
        if contents.review is not None:
            contents.review(contents, ranks)
        save.parts = {role: save.parts[role] for role in contents.parts}
        earlier = ranks.first(partial(self._prepare, save))
        if earlier is None or not self._store_changes(save, earlier):
            self._store(save, None)
        self.non_finite = ranks.first(partial(self._finish, save))

    def _prepare(self, save: _Save) -> Earlier | None:
        """Put the facts in the header, and find what the checkpoint may be written against."""
        contents = save.contents
        snapshot = save.parts["archive"].snapshot
        self._check_claim(save)
        metrics = {name: float(value) for name, value in contents.metrics.items()}
        if save.is_pruned and (old := self._catalog.stored.get(save.name)):
            metrics = self._replacing(old, snapshot, metrics)
        contents.metrics = metrics
        facts = {"steps": contents.step, "metrics": metrics, "finished": contents.finished}
        snapshot.notes[RUN] = json.dumps(facts | {"origin": contents.origin})
        if contents.non_finite is not None:
            snapshot.notes[NON_FINITE] = contents.non_finite[:200]
        if self._directory.kind == "trainer":
            snapshot.notes[FILES] = json.dumps(seal(self._directory.path(save.name)))
        if not save.is_chained:
            return None
        shards = self._ranks.size if "shard" in save.parts else 0
        return Earlier.find(self._catalog.newest(), save.name, shards, self.retention.keep)

    def _replacing(
        self, old: Checkpoint, snapshot: Snapshot, metrics: dict[str, float]
    ) -> dict[str, float]:
        """Return the metrics of a step that is saved again. A better checkpoint of it is kept."""
        score = self.retention.score
        is_worse = old in self._catalog.best and score(metrics) > score(old.metrics)
        if not is_worse or self._directory.kind != "steps":
            return metrics or old.metrics
        aside = old.name.removesuffix(ARCHIVE_SUFFIX) + BEST_SUFFIX
        kept = self._catalog.stored.get(aside)
        with suppress(*UNREADABLE), Archive(old.path) as archive:
            if not metrics and _same_tensors(archive, snapshot):
                return old.metrics
            if kept is None or score(old.metrics) < score(kept.metrics):
                archive.write(self._directory.path(aside))
                kept = self._directory.checkpoint(aside)
                self._catalog.add(kept, self.retention, is_newest=False)
        return metrics

    def _store_changes(self, save: _Save, earlier: Earlier) -> bool:
        try:
            increment = Increment(self._directory, self._ranks, save.name, save.parts, earlier)
            self._store(save, increment)
            rebased = increment.rebase()
        except UNREADABLE as error:
            if not self._ranks.rank:
                self._warnings.append(f"{error} {save.name} is written in full, without it.")
            return False
        if rebased and not self._ranks.rank:
            self._catalog.note_standalone(rebased)
            _log.info("rewrote %s in full, to shorten its chain", self._directory.path(rebased))
        return True

    def _store(self, save: _Save, increment: Increment | None) -> None:
        """Write all ranks' files and commit them."""
        ranks = self._ranks
        directory = self._directory
        name = save.name
        count = ranks.size if "shard" in save.parts else 0
        shards = [Piece.file_of(rank, save.contents.token) for rank in range(count)]
        staged, index = ranks.first(partial(directory.stage, name, sharded=bool(shards)))
        files = {"archive": index, "shard": shards[ranks.rank] if shards else None}

        def path_of(role: str, owner: str) -> str:
            return directory.path(f"{owner}/{files[role]}" if index else owner)

        def write(role: str) -> None:
            path = path_of(role, staged)
            part = save.parts[role]
            part.headers.forget(path)
            if increment is not None:
                increment.write(role, path, self.like)
            elif self._shared_base is not None and role == "archive":
                self._shared_base.save(part.snapshot, path, after=self._last_index())
            else:
                part.snapshot.write(path, self.like)

        def commit() -> None:
            write("archive")
            directory.commit(staged, name, index, shards)

        def read_back() -> None:
            for role, part in save.parts.items():
                chain = part.headers.chain(path_of(role, name))
                if part.changes is not None:
                    self._staging[role].written(chain)

        if shards:
            ranks.each(partial(write, "shard"))
        ranks.first(commit)
        if save.is_pruned:
            self.like = [path_of("archive", name)]
        if save.is_chained:
            ranks.each(read_back)

    def _last_index(self) -> str | None:
        """Return the newest archive in another folder, whose base a Trainer's can share."""
        newest = next(self._catalog.newest(), None) if self._directory.kind == "trainer" else None
        return self._directory.path(f"{newest.name}/{TRAINER_INDEX}") if newest else None

    def _finish(self, save: _Save) -> str | None:
        """Log, record and prune. Return a message if the weights are not finite."""
        directory = self._directory
        contents = save.contents
        new = directory.checkpoint(save.name)
        if new.error is not None:
            raise CheckpointError(f"A checkpoint cannot be read back: {new.error}")
        base = f", as the changes since {new.base}" if new.base else ""
        seconds = time.monotonic() - save.began
        _log.info("saved %s (%d bytes, %.2f seconds)%s", new.path, new.size, seconds, base)
        if contents.metrics:
            self._recorder.add(contents.step, dict(contents.metrics))
        if save.is_pruned:
            self._check_claim(save)
            self._catalog.add(new, self.retention)
            self._catalog.prune(self.retention)
        if contents.non_finite is None:
            return None
        others = map(directory.checkpoint, directory.names())
        good = next((other.name for other in others if other.is_sound), None)
        remedy = (
            f"{good} is the newest checkpoint whose weights are, and is kept."
            if good
            else "No checkpoint in the directory has finite weights."
        )
        return redacted(
            f"{new.path}: the weights are not finite, first in {contents.non_finite!r}. {remedy}"
        )

    def _check_claim(self, save: _Save) -> None:
        if not self._directory.is_held():
            raise CheckpointError(
                f"{self._directory.place} was taken over by another run while this one gave no "
                f"sign of life, so this one stops at {save.name}. Run only one there."
            )


def _same_tensors(archive: Archive, snapshot: Snapshot) -> bool:
    """Compare the entries of the user's state, and not those of its random number generators."""
    stored = {entry.name: entry.checksum for entry in archive.chain.entries}
    own = (block for block in snapshot.blocks if not block.name.startswith("netwright."))
    return all(stored.get(block.name, block.checksum()) == block.checksum() for block in own)
