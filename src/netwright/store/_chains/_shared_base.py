"""Incremental files for a framework that names and deletes checkpoints itself.

No checkpoint depends on another. Each holds its differences from a `base-ID.safetensors` beside
it, so any of them can be overwritten or deleted at any time.
"""

import os
from contextlib import suppress

from netwright._io.files import sync_folder
from netwright._io.storage import DamageError, is_url, join, listing, remove, split
from netwright.archive._internal import Snapshot
from netwright.errors import ArchiveError, FileError
from netwright.store._chains._chain import Chain, Headers
from netwright.store._chains._changes import Changes
from netwright.store._chains._delta import Draft
from netwright.store._chains._link import BASE, Link, content_id

_SMALLEST_ARCHIVE = 200  # bytes


class SharedBase:
    """Saves archives against a base, and writes a new base when that has become cheaper."""

    def __init__(self) -> None:
        self._base: str | None = None
        self._headers = Headers()
        self._saves = self._written = 0  # since that base, and with it

    def save(self, snapshot: Snapshot, place: str, *, after: str | None = None) -> None:
        """Write a file. A base in another folder is hard-linked into this one.

        Args:
            snapshot: What to save.
            place: The file to write.
            after: An earlier file that was saved so, whose base is used until there is a new one.
        """
        folder = split(place)[0]
        with suppress(ArchiveError, FileError):
            if self._base is None and after is not None:
                with Chain(after) as earlier:
                    self._base = earlier.links[-1].path
        if not self._save_changes(snapshot, place):
            name = f"base-{content_id(block.checksum() for block in snapshot.blocks)}.safetensors"
            self._base = join(folder, name)
            snapshot.write(self._base)
            chain = self._headers.chain(self._base)
            chain.verify()
            draft = Draft(snapshot, chain, Changes(chain.links[0].id))
            draft.write(place, 0, name)
            self._saves = 1
            self._written = draft.full
        if len(listing(folder, BASE.fullmatch)) > 1:
            self.collect(folder)

    @staticmethod
    def collect(place: str) -> None:
        """Remove the bases that no file in a folder needs. Call it after deleting a file."""
        found = listing(place)
        unused = set(filter(BASE.fullmatch, found))
        for name in found.keys() - unused:
            with suppress(DamageError):  # a file of another kind
                if unused and found[name].size > _SMALLEST_ARCHIVE and not found[name].is_folder:
                    unused.discard(Link.header(join(place, name)).base or "")
        for name in unused:
            remove(join(place, name))

    def _save_changes(self, snapshot: Snapshot, place: str) -> bool:
        try:
            if (base := self._base_in(split(place)[0])) is None:
                return False
            chain = self._headers.chain(base)
            draft = Draft(snapshot, chain)
            # Differences grow with the base's age. Once they pass the average, a new base pays.
            usual = self._written / self._saves if self._saves else draft.full
            if draft.size(0) > min(usual, 0.5 * draft.full):
                return False
            chain.verify()
        except (ArchiveError, OSError):
            return False
        draft.write(place, 0, split(base)[1])
        self._base = base
        self._written = (self._written or draft.full) + draft.size(0)
        self._saves += 1
        return True

    def _base_in(self, folder: str) -> str | None:
        found = listing(folder, BASE.fullmatch)
        name = split(self._base or "")[1]
        is_elsewhere = BASE.fullmatch(name) and name not in found and not is_url(folder)
        if is_elsewhere and self._base is not None and os.path.exists(self._base):
            os.link(self._base, join(folder, name))
            sync_folder(folder or ".")
        elif name not in found:
            name = max(found, key=lambda name: found[name].modified or 0, default="")
        return join(folder, name) if name and not os.path.islink(join(folder, name)) else None
