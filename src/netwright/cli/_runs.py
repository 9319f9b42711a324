"""Inspect and verify a run's directory, while its run may be saving and pruning in it."""

from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial

from netwright._io.kinds import ARCHIVE_SUFFIX, step_of
from netwright._io.storage import ChangedError, Listed, join, listing
from netwright._wording import count_text, plain, size_text
from netwright.archive._internal import (
    NON_FINITE,
    SHARED_BASE,
    DamageError,
    Inspector,
    Options,
    base_of,
    checkpoints_in,
    retried,
    with_dependents,
)
from netwright.cli._paths import log_read
from netwright.cli._terminal import note, show, show_json, show_table
from netwright.errors import ArchiveError, FileError

_MOST_ERRORS = 5


def _checkpoints(folder: str) -> dict[str, Listed]:
    """Return the steps' checkpoints from the oldest, and then the named ones."""
    named = {
        name: item
        for name, item in sorted(listing(folder).items())
        if name.endswith(ARCHIVE_SUFFIX)
        and step_of(name) is None
        and not name.startswith((".", SHARED_BASE))
    }
    return dict(reversed(checkpoints_in(folder).items())) | named


@dataclass
class _Row:
    """One checkpoint. `origin` has the `path` and `step` that its run was forked from."""

    name: str
    step: int | None
    time: str | None
    size: int
    origin: dict[str, str | int] | None = None
    base: str | None = None
    finite: bool = True
    finished: bool = False
    error: str | None = None

    def read(self, path: str, *, checks: bool) -> None:
        with Inspector(path) as archive:
            own = archive.reader.links[0]
            self.base, self.finite = base_of(own), NON_FINITE not in own.metadata
            self.size = sum(part.links[0].file.size for part in archive.parts())
            if any(key == "netwright" for key, _ in archive.reader.top_level() or ()):
                self._note(archive.load("netwright", Options(as_numpy=True, keep_unknown=True)))
            if checks:
                archive.check_restores()

    def _note(self, about: object) -> None:
        if isinstance(about, dict) and type(about.get("steps")) is int:
            self.step, self.finished = about["steps"], about.get("finished") is True
            match about.get("origin"):
                case {"path": str(path), "step": int(step)}:
                    self.origin = {"path": path, "step": step}

    def cells(self, restart: str | None) -> tuple[str, ...]:
        notes = {
            "damaged": self.error,
            f"needs {self.base}": self.base,
            "weights are not finite": not self.finite,
            "finished": self.finished,
            "<- restart": self.name == restart,
        }
        return (
            self.name,
            "" if self.step is None else str(self.step),
            (self.time or "")[:19].replace("T", " "),
            size_text(self.size),
            f"{self.origin['path']} (step {self.origin['step']})" if self.origin else "",
            ", ".join(text for text, applies in notes.items() if applies),
        )


def _rows(folder: str) -> tuple[list[_Row], str | None]:
    """Describe each checkpoint, and name the newest whole one. Only that far is data checked."""
    rows, restart = list[_Row](), None
    for name, item in reversed(_checkpoints(folder).items()):
        time = datetime.fromtimestamp(item.modified).astimezone() if item.modified else None
        row = _Row(name, step_of(name), time.isoformat("T", "seconds") if time else None, item.size)
        is_candidate = restart is None and row.step is not None
        try:
            retried(partial(row.read, join(folder, name), checks=is_candidate))
            restart = name if is_candidate else restart
        except (ArchiveError, FileError) as error:
            if name not in listing(folder):
                if is_candidate:
                    raise ChangedError(f"{name} was pruned while {folder} was read.") from error
                continue
            row.error = str(error)
        rows.append(row)
    return rows[::-1], restart


def inspect(folder: str, *, as_json: bool) -> None:
    rows, restart = retried(partial(_rows, folder))
    if as_json:
        show_json({"kind": "run", "restart": restart, "checkpoints": [*map(asdict, rows)]})
        return
    size = size_text(sum(row.size for row in rows))
    show(f"{plain(folder)}: a run with {count_text(len(rows), 'checkpoint')}, {size}")
    heading = "checkpoint", "step", "time", "size", "origin", ""
    show_table([heading, *(row.cells(restart) for row in rows)], align="<><><<")
    if restart is not None:
        show(f"A restart would use {restart}.")
    elif any(step_of(row.name) is not None for row in rows):
        show("A restart would be refused, since no checkpoint of a step is whole.")
    else:
        show("A restart would begin anew.")


def verify(folder: str) -> None:
    checked: set[tuple[str, str]] = set()

    def check(path: str) -> None:
        with Inspector(path) as archive:
            archive.verify(checked)
        log_read(path, "archive")

    whole, failed = 0, 0
    causes: dict[str | None, str] = {}  # by the file at fault
    while not whole + failed and (names := _checkpoints(folder)):
        for name in reversed(names):  # the newest vouches for the files that it depends on
            path = join(folder, name)
            try:
                retried(partial(check, path))
                whole += 1
            except (ArchiveError, FileError) as error:
                if name in listing(folder):
                    failed += 1
                    culprit = error.path if isinstance(error, DamageError) else path
                    if culprit not in causes:
                        causes[culprit] = str(with_dependents(error, path))
    if failed:
        for cause in list(causes.values())[:_MOST_ERRORS]:
            note(cause)
        raise ArchiveError(
            f"{folder}: {failed:,} of {count_text(whole + failed, 'checkpoint')} failed."
        )
    if not whole:
        raise FileError(f"{folder} has no checkpoint in it. Check the path.")
    show(f"{plain(folder)}: whole, in every byte of its {count_text(whole, 'checkpoint')}.")
