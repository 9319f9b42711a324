"""Write a step's checkpoint as what changed since the one before, on all ranks alike.

The files of a sharded checkpoint follow one plan, so the checkpoint as a whole has one base, which
its index names. Every file that it is to depend on is read back first.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, zip_longest
from typing import NamedTuple

from netwright._io import storage
from netwright._io.kinds import INDEX, step_of
from netwright.archive._internal import Snapshot
from netwright.store._chains._chain import Headers
from netwright.store._chains._changes import Changes
from netwright.store._chains._delta import Draft, make_standalone
from netwright.store._chains._link import SHARD
from netwright.store._chains._plan import MOST_FILES, plan
from netwright.store._checkpoint import Checkpoint
from netwright.store._contents import Ranks
from netwright.store._directory import Directory

# What opening a file and patching a tensor from it cost, in bytes that could be read meanwhile.
_OPENING = 130_000
_OPENING_REMOTE = 8_000_000
_PATCHING = 35_000


class Part(NamedTuple):
    """A file that this rank writes. `changes` are known if the snapshot was staged."""

    snapshot: Snapshot
    changes: Changes | None
    headers: Headers


class Earlier(NamedTuple):
    """What a new checkpoint may be written against."""

    files: list[str]  # the newest checkpoint's archive or index, and then its shards
    recent: list[str]  # the checkpoints that will be kept for being the newest

    @classmethod
    def find(
        cls, stored: Iterator[Checkpoint], name: str, shards: int, keep: int | None
    ) -> "Earlier | None":
        """Return None unless the first of `stored` is older, and has as many shards."""
        newest = next(stored, None)
        if newest is None or newest.is_folder != bool(shards) or os.path.islink(newest.path):
            return None
        files = sorted(filter(SHARD.fullmatch, storage.names(newest.path))) if shards else []
        ranks = [int(file.split("-")[1]) for file in files]
        step = step_of(newest.name)
        if step is None or step > (step_of(name) or 0) or ranks != [*range(shards)]:
            return None
        recent = dict.fromkeys([name, newest.name, *(c.name for c in islice(stored, MOST_FILES))])
        files = [f"{newest.name}/{file}" for file in (INDEX, *files)] if shards else [newest.name]
        return cls(files, [*recent][: keep or 1])


@dataclass
class _Found:
    """What one rank has found out about the earlier chain."""

    files: dict[str, list[str]]  # by role, from the newest
    sizes: list[list[int]]  # of those files
    full: int = 0
    opening: int = 0


class Increment:
    """The plan for the checkpoint `name`, and this rank's drafts. Every rank makes the same calls.

    Among `parts`, "archive" is the single file or the index, and "shard" is this rank's own.
    """

    def __init__(
        self,
        directory: Directory,
        ranks: Ranks,
        name: str,
        parts: Mapping[str, Part],
        earlier: Earlier,
    ) -> None:
        self._directory = directory
        self._parts = parts
        self._ranks = ranks
        self._drafts: dict[str, Draft] = {}
        self._files: dict[str, list[str]] = {}  # by role, this rank's files in the earlier chain
        found = ranks.each(partial(self._draft, earlier))
        self._names = [file.partition("/")[0] for file in found[0].files["archive"]]
        by_depth = zip_longest(*(sizes for each in found for sizes in each.sizes), fillvalue=0)
        kept = (depth for depth, own in enumerate(self._names) if own in earlier.recent)
        self._plan = plan(
            [*map(sum, by_depth)][: len(self._names)],
            cache(self._size),
            full=sum(each.full for each in found),
            opening=sum(each.opening for each in found),
            nearest=int(self._names[0] == name),
            oldest_kept=max(kept, default=-1),
        )
        if (depth := self._plan.base) is not None:
            ranks.each(partial(self._verify, depth))

    def write(self, role: str, path: str, like: list[str]) -> None:
        """Write one of this rank's files, as private as those in `like`."""
        depth = self._plan.base
        if depth is not None and depth < len(self._files[role]):
            self._drafts[role].write(path, depth, self._files[role][depth], like)
        else:
            self._parts[role].snapshot.write(path, like)

    def rebase(self) -> str | None:
        """Rewrite an earlier checkpoint in full if the plan says so, and return its name."""
        if (depth := self._plan.rebase) is None:
            return None

        def rewrite(role: str) -> None:
            if depth + 1 < len(self._files.get(role, [])):  # or it stands alone already
                path = self._directory.path(self._files[role][depth])
                self._parts[role].headers.forget(path)
                make_standalone(path)

        for role in "shard", "archive":  # the index comes last, since pruning goes by what it names
            self._ranks.each(partial(rewrite, role))
        return self._names[depth]

    def _draft(self, earlier: Earlier) -> _Found:
        found = _Found(self._files, [])
        for role, (snapshot, changes, headers) in self._parts.items():
            file = earlier.files[1 + self._ranks.rank if role == "shard" else 0]
            chain = headers.chain(self._directory.path(file))
            self._drafts[role] = Draft(snapshot, chain, changes)
            self._files[role] = [file, *(link.base for link in chain.links if link.base)]
            found.sizes.append([link.file.size for link in chain.links])
            found.full += self._drafts[role].full
            found.opening += _OPENING_REMOTE if self._directory.is_remote else _OPENING
            found.opening += _PATCHING * len(chain.links[0].patches)
        return found

    def _verify(self, depth: int) -> None:
        for draft in self._drafts.values():
            draft.earlier.verify(depth)

    def _size(self, depth: int) -> int:
        drafts = self._drafts.values()
        return sum(self._ranks.each(lambda: sum(draft.size(depth) for draft in drafts)))
