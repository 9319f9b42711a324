"""What the header of a checkpoint says about it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from netwright._io.storage import Listed, listing, split
from netwright._io.urls import redacted
from netwright.errors import ArchiveError, FileError
from netwright.store._archive import PLAIN, Archive, index_of
from netwright.store._chains._link import NOTE, Link
from netwright.store._search import UNREADABLE

RUN = f"{NOTE}run"  # JSON: the step, the metrics, whether the run finished, and its origin
NON_FINITE = f"{NOTE}non_finite"  # names a weight that holds a NaN or an infinity


@dataclass
class Checkpoint:
    """One checkpoint of a run.

    Attributes:
        base: The name in the directory of the checkpoint that it depends on.
        origin: The `path` and `step` that its run was forked from.
        error: Why its header cannot be read.
    """

    name: str
    path: str = field(repr=False)  # it may hold a password
    step: int | None
    time: datetime | None = None
    size: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    is_folder: bool = False
    base: str | None = None
    is_finite: bool = True
    finished: bool = False
    origin: dict[str, str | int] | None = None
    error: str | None = None

    @classmethod
    def read(cls, path: str, item: Listed, step: int | None = None) -> "Checkpoint":
        """Describe what a listing found. `step` is what its name says."""
        found = cls(split(path)[1], path, step, size=item.size, is_folder=item.is_folder)
        try:
            found._read_header(item.modified)
        except (*UNREADABLE, ArchiveError) as error:
            found.error = str(error)
        return found

    @property
    def is_sound(self) -> bool:
        return self.is_finite and self.error is None

    def _read_header(self, modified: float | None) -> None:
        if self.is_folder:
            files = listing(self.path).values()
            self.size = sum(file.size for file in files if not file.is_folder)
            modified = max((file.modified or 0 for file in files), default=None)
        if modified:
            self.time = datetime.fromtimestamp(modified).astimezone()
        link = (
            Link.header(index_of(self.path))
            if self.is_folder
            else Link.header(self.path, self.size)
        )
        owner, slash, _ = (link.base or "").partition("/")
        if owner and (slash or not self.is_folder):  # a Trainer's folder holds its own base
            self.base = owner
        self.is_finite = NON_FINITE not in link.metadata
        with suppress(ValueError, RecursionError):
            note = link.metadata.get(RUN)
            self._take(self._older_facts() if note is None else json.loads(note))

    def _older_facts(self) -> object:
        """Read from the node table what releases up to 0.2 did not put in the header."""
        with suppress(ArchiveError, FileError), Archive(self.path) as archive:
            keys = archive.keys()
            if "global_step" in keys:
                return {"steps": archive.load("global_step", PLAIN)}
            if "netwright" in keys:
                return archive.load("netwright", PLAIN)
        return None

    def _take(self, facts: object) -> None:
        if not isinstance(facts, dict) or type(facts.get("steps")) is not int:
            return
        self.step = facts["steps"]
        self.finished = facts.get("finished") is True
        if isinstance(metrics := facts.get("metrics"), dict):
            self.metrics = {name: value for name, value in metrics.items() if type(value) is float}
        match facts.get("origin"):
            case {"path": str(path), "step": int(step)}:
                self.origin = {"path": redacted(path), "step": step}
