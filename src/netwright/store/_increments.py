"""Write a step's checkpoint as what changed since the one before, on all ranks alike.

The files of a sharded checkpoint follow one plan, so the checkpoint as a whole has one base, which
its index names. If the earlier files cannot be read, the new checkpoint stands alone.
"""

import logging
from collections.abc import Mapping
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

from netwright._io.files import EmptyFileError
from netwright._io.kinds import INDEX, step_of
from netwright._io.storage import ChangedError
from netwright.archive._internal import (
    SHARD,
    Chain,
    Changes,
    DamageError,
    Draft,
    Link,
    Snapshot,
    make_standalone,
)
from netwright.errors import MissingFileError
from netwright.parallel._internal import Group
from netwright.store._chains import Plan, plan
from netwright.store._directory import Directory

UNREADABLE = (DamageError, EmptyFileError, MissingFileError, ChangedError)

# What opening a file and patching a tensor from it cost, in bytes that could be read meanwhile.
_OPENING, _OPENING_REMOTE, _PATCHING = 130_000, 8_000_000, 35_000
_log = logging.getLogger("netwright")


class Part(NamedTuple):
    """A file that this rank writes. `changes` are known if the snapshot was staged."""

    snapshot: Snapshot
    changes: Changes | None
    headers: "Headers"


class Headers:
    """The headers of the newest chain's files, each read once. No file is held open."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}

    def chain(self, path: str) -> Chain:
        """Open a chain, and forget whatever is not in it."""
        chain = Chain(path, self._link)
        self._links = {link.path: link for link in chain.links}
        return chain

    def forget(self, path: str) -> None:
        """Call it when a file is rewritten, which a store would not tell."""
        self._links.pop(path, None)

    def _link(self, path: str) -> Link:
        link = self._links.get(path)
        if link is None or not link.file.is_current():
            (link := Link(path)).file.close()
        return link


class Increment:
    """One save's plan, and this rank's drafts for it. Every rank makes one, and the same calls.

    Args:
        directory: The run's directory.
        group: The ranks.
        name: The checkpoint to write.
        parts: This rank's files: under "archive" the single file or the index, and its "shard".
        is_sharded: Whether the checkpoint is a folder.
        keep: How many checkpoints are kept for being the newest.
    """

    def __init__(
        self,
        directory: Directory,
        group: Group,
        name: str,
        parts: Mapping[str, Part],
        *,
        is_sharded: bool,
        keep: int | None,
    ) -> None:
        self._directory, self._parts, self._group = directory, parts, group
        self._names: list[str] = []  # of the checkpoints in the earlier chain
        self._drafts = {role: Draft(part.snapshot, None) for role, part in parts.items()}
        self._files: dict[str, list[str]] = {}  # by role, this rank's files in that chain
        self._plan = Plan(None)
        kept, shards = group.first(partial(self._earlier, name, is_sharded))
        if not kept:
            return
        files = {"archive": f"{kept[0]}/{INDEX}" if is_sharded else kept[0]}
        files |= {"shard": f"{kept[0]}/{shards[group.rank]}"} if shards else {}
        found = group.each(partial(self._draft, files))
        self._names = [
            file.partition("/")[0] for file in group.first(lambda: self._files["archive"])
        ]
        if missing := set(self._names) - set(kept):
            raise DamageError(f"{directory.path(min(missing))} is missing.")
        recent = [name, *(other for other in kept if other != name)][: keep or 1]
        by_depth = zip_longest(*(sizes for each in found for sizes in each.sizes), fillvalue=0)
        self._plan = plan(
            [*map(sum, by_depth)][: len(self._names)],
            cache(self._size),
            full=sum(each.full for each in found),
            opening=sum(each.opening for each in found),
            nearest=int(self._names[0] == name),
            oldest_kept=max((d for d, n in enumerate(self._names) if n in recent), default=None),
        )

    @property
    def base(self) -> str | None:
        return None if self._plan.base is None else self._names[self._plan.base]

    def write(self, role: str, path: str) -> int:
        """Write one of this rank's files, and return its size."""
        depth, files = self._plan.base, self._files.get(role, [])
        base = files[depth] if depth is not None and depth < len(files) else ""
        return self._drafts[role].write(path, depth, base)

    def rebase(self) -> str | None:
        """Rewrite an earlier checkpoint in full if the plan says so, and return its name."""
        if (depth := self._plan.rebase) is None:
            return None

        def rewrite(role: str) -> int:
            if depth + 1 >= len(self._files.get(role, [])):  # it stands alone already
                return 0
            self._parts[role].headers.forget(path := self._directory.path(self._files[role][depth]))
            return make_standalone(path)

        # The index comes last, since pruning goes by what it names.
        size = sum(sum(self._group.each(partial(rewrite, role))) for role in ("shard", "archive"))
        if not self._group.rank:
            path = self._directory.path(self._names[depth])
            _log.info("rewrote %s in full (%d bytes), to shorten its chain", path, size)
        return self._names[depth]

    def _earlier(self, name: str, is_sharded: bool) -> tuple[list[str], list[str]]:
        """Return the checkpoints and the newest one's shards, if that has the same parts."""
        stored = self._directory.checkpoints()
        newest = next(iter(stored), None)
        if newest is None or stored[newest].is_folder != is_sharded:
            return [], []
        shards = self._directory.shards(newest) if is_sharded else []
        ranks = [int(match[1]) for match in map(SHARD.fullmatch, shards) if match]
        is_earlier = (step_of(newest) or 0) <= (step_of(name) or 0)
        if not is_earlier or (is_sharded and ranks != [*range(self._group.size)]):
            return [], []
        return [*stored], shards

    def _draft(self, files: Mapping[str, str]) -> "_Found":
        for role, (snapshot, changes, headers) in self._parts.items():
            chain = headers.chain(self._directory.path(files[role]))
            self._drafts[role] = Draft(snapshot, chain, changes)
            self._files[role] = [files[role], *(link.base for link in chain.links if link.base)]
        drafts = self._drafts.values()
        opening = _OPENING_REMOTE if self._directory.is_remote else _OPENING
        return _Found(
            [[link.file.size for link in draft.links] for draft in drafts],
            sum(draft.full for draft in drafts),
            sum(opening + _PATCHING * len(draft.links[0].patches) for draft in drafts),
        )

    def _size(self, depth: int) -> int:
        drafts = self._drafts.values()
        return sum(self._group.each(lambda: sum(draft.size(depth) for draft in drafts)))


class _Found(NamedTuple):
    """What one rank has found out about the earlier chain."""

    sizes: list[list[int]]  # for each of its parts, from the newest file
    full: int
    opening: int
