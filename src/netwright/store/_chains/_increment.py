"""Write a step's checkpoint as what changed since the one before, on all ranks alike.

The files of a sharded checkpoint follow one plan, so the checkpoint as a whole has one base, which
its index names. Every file that it is to depend on is read back first.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import islice, zip_longest
from typing import NamedTuple

from netwright._io import storage
from netwright._io.kinds import INDEX, step_of
from netwright.archive._internal import Snapshot
from netwright.store._chains._chain import Chain, Headers
from netwright.store._chains._changes import Changes
from netwright.store._chains._delta import Draft, make_standalone
from netwright.store._chains._link import SHARD
from netwright.store._chains._plan import MOST_FILES, Plan, plan
from netwright.store._checkpoint import Checkpoint
from netwright.store._contents import Ranks
from netwright.store._directory import Directory

# What opening a file and patching a tensor from it cost, in bytes that could be read meanwhile.
_OPENING = 130_000
_OPENING_REMOTE = 8_000_000
_PATCHING = 35_000
_log = logging.getLogger("netwright")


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


class Increment:
    """One save's plan, and this rank's drafts for it. Every rank makes one, and the same calls.

    Args:
        directory: The run's directory.
        ranks: The ranks.
        name: The checkpoint to write.
        parts: This rank's files: under "archive" the single file or the index, and its "shard".
        earlier: What to compare them with.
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
        self._chains: list[Chain] = []
        self._drafts: dict[str, Draft] = {}
        self._files: dict[str, list[str]] = {}  # by role, this rank's files in the earlier chain
        found = ranks.each(partial(self._draft, earlier))
        self._names = [file.partition("/")[0] for file in found[0].files]
        by_depth = zip_longest(*(sizes for each in found for sizes in each.sizes), fillvalue=0)
        kept = (depth for depth, own in enumerate(self._names) if own in earlier.recent)
        self._plan: Plan = plan(
            [*map(sum, by_depth)][: len(self._names)],
            cache(self._size),
            full=sum(each.full for each in found),
            opening=sum(each.opening for each in found),
            nearest=int(self._names[0] == name),
            oldest_kept=max(kept, default=None),
        )
        if (depth := self._plan.base) is not None:
            ranks.each(partial(self._verify, depth))

    @property
    def base(self) -> str | None:
        return None if self._plan.base is None else self._names[self._plan.base]

    def write(self, role: str, path: str) -> int:
        """Write one of this rank's files, and return its size."""
        depth = self._plan.base
        files = self._files[role]
        base = files[depth] if depth is not None and depth < len(files) else ""
        return self._drafts[role].write(path, depth, base)

    def rebase(self) -> str | None:
        """Rewrite an earlier checkpoint in full if the plan says so, and return its name."""
        if (depth := self._plan.rebase) is None:
            return None

        def rewrite(role: str) -> int:
            if depth + 1 >= len(self._files.get(role, [])):  # it stands alone already
                return 0
            path = self._directory.path(self._files[role][depth])
            self._parts[role].headers.forget(path)
            return make_standalone(path)

        # The index comes last, since pruning goes by what it names.
        size = sum(sum(self._ranks.each(partial(rewrite, role))) for role in ("shard", "archive"))
        if not self._ranks.rank:
            path = self._directory.path(self._names[depth])
            _log.info("rewrote %s in full (%d bytes), to shorten its chain", path, size)
        return self._names[depth]

    def _draft(self, earlier: Earlier) -> "_Found":
        for role, (snapshot, changes, headers) in self._parts.items():
            file = earlier.files[1 + self._ranks.rank if role == "shard" else 0]
            chain = headers.chain(self._directory.path(file))
            self._chains.append(chain)
            self._drafts[role] = Draft(snapshot, chain, changes)
            self._files[role] = [file, *(link.base for link in chain.links if link.base)]
        opening = _OPENING_REMOTE if self._directory.is_remote else _OPENING
        return _Found(
            self._files.get("archive", []),
            [[link.file.size for link in chain.links] for chain in self._chains],
            sum(draft.full for draft in self._drafts.values()),
            sum(opening + _PATCHING * len(chain.links[0].patches) for chain in self._chains),
        )

    def _verify(self, depth: int) -> None:
        for chain in self._chains:
            chain.verify(depth)

    def _size(self, depth: int) -> int:
        drafts = self._drafts.values()
        return sum(self._ranks.each(lambda: sum(draft.size(depth) for draft in drafts)))


class _Found(NamedTuple):
    """What one rank has found out about the earlier chain."""

    files: list[str]  # of the archive or the index, from the newest
    sizes: list[list[int]]  # for each of its parts, likewise
    full: int
    opening: int
