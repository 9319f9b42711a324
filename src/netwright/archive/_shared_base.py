"""Incremental files for a framework that names and deletes checkpoints itself.

No checkpoint depends on another. Each holds its differences from a `base-ID.safetensors` beside
it, so any of them can be overwritten or deleted at any time.
"""

import os
import re
from contextlib import suppress

from netwright._io.files import StrPath, sync_folder
from netwright._io.storage import is_url, join, listing, locate, remove, split
from netwright.archive._chain import Chain
from netwright.archive._changes import Changes, checksum
from netwright.archive._container import DamageError
from netwright.archive._delta import Draft
from netwright.archive._encode import Snapshot
from netwright.archive._link import content_id
from netwright.archive._run import SHARED_BASE, header_of
from netwright.errors import ArchiveError, FileError

_BASE = re.compile(rf"{SHARED_BASE}[0-9a-f]{{32}}\.safetensors")


class SharedBase:
    """Saves archives against a base, and writes a new base when that has become cheaper."""

    def __init__(self) -> None:
        self._base: str | None = None
        self._saves, self._written = 0, 0  # since that base, and with it

    def save(self, obj: object, path: StrPath, *, after: StrPath | None = None) -> None:
        """Save as `nw.save` does. A base in another folder is hard-linked into this one.

        Args:
            obj: What to save.
            path: The file to write.
            after: An earlier file that was saved so, whose base is used until there is a new one.
        """
        snapshot, folder = Snapshot(obj), split(place := locate(path))[0]
        with suppress(ArchiveError, FileError):
            if self._base is None and after is not None:
                with Chain(locate(after)) as earlier:
                    self._base = earlier.links[-1].path
        if not self._save_changes(snapshot, place):
            name = f"{SHARED_BASE}{content_id(map(checksum, snapshot.blocks))}.safetensors"
            snapshot.write(base := join(folder, name))
            with Chain(base) as chain:
                draft = Draft(snapshot, chain, Changes(chain.links[0].id))
                draft.write(place, 0, name)
            self._base, self._saves, self._written = base, 1, draft.full
        self.collect(folder)

    def collect(self, folder: StrPath) -> None:
        """Remove the bases that no file in a folder needs. Call it after deleting a file."""
        found = listing(place := locate(folder))
        unused = set(filter(_BASE.fullmatch, found))
        for name in found.keys() - unused if unused else ():
            with suppress(DamageError):  # a file of another kind
                if found[name].size > 200 and not found[name].is_folder:
                    unused.discard(header_of(place, name, is_folder=False).base or "")
        for name in unused:
            remove(join(place, name))

    def _save_changes(self, snapshot: Snapshot, place: str) -> bool:
        try:
            if (base := self._base_in(split(place)[0])) is None:
                return False
            with Chain(base) as chain:
                draft = Draft(snapshot, chain)
        except (ArchiveError, OSError):
            return False
        # Differences grow with the base's age. Once they pass the average, a new base pays.
        usual = self._written / self._saves if self._saves else draft.full
        if draft.size(0) > min(usual, 0.5 * draft.full):
            return False
        draft.write(place, 0, split(base)[1])
        self._base, self._written = base, (self._written or draft.full) + draft.size(0)
        self._saves += 1
        return True

    def _base_in(self, folder: str) -> str | None:
        found = {name: item for name, item in listing(folder).items() if _BASE.fullmatch(name)}
        name = split(self._base or "")[1]
        is_elsewhere = _BASE.fullmatch(name) and name not in found and not is_url(folder)
        if is_elsewhere and self._base is not None and os.path.exists(self._base):
            os.link(self._base, join(folder, name))
            sync_folder(folder or ".")
            return join(folder, name)
        if name not in found:
            name = max(found, key=lambda name: found[name].modified or 0, default="")
        return join(folder, name) if name else None
