"""Inspect and verify a run's directory, while its run may be saving and pruning in it."""

from contextlib import suppress
from datetime import datetime
from functools import partial

from netwright._io.kinds import ARCHIVE_SUFFIX, step_of
from netwright._io.storage import Listed, join, listing, split
from netwright._wording import count_text, plain, size_text
from netwright.archive._internal import (
    NON_FINITE,
    SHARED_BASE,
    DamageError,
    Inspector,
    Options,
    base_of,
    checkpoints_in,
    newest_whole,
    retried,
    with_dependents,
)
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


def inspect(folder: str, *, as_json: bool) -> None:
    restart = None
    with suppress(ArchiveError, FileError):  # each row says what is wrong
        restart = newest_whole(folder, _restorable, warn=False)
    rows = []
    for name, item in _checkpoints(folder).items():
        when = item.modified and datetime.fromtimestamp(item.modified).astimezone()
        row: dict[str, object] = {"name": name, "step": step_of(name), "size": item.size}
        row["time"] = when.isoformat(timespec="seconds") if when else None
        row |= dict.fromkeys(["origin", "base", "finite", "finished", "error"])
        try:
            row |= retried(partial(_facts, join(folder, name)))
        except (ArchiveError, FileError) as error:
            if name not in listing(folder):
                continue
            row["error"] = str(error)
        rows.append(row)
    steps = [row for row in rows if step_of(str(row["name"])) is not None]
    if steps and all(row["name"] != restart for row in steps) and restart is not None:
        restart = next((str(row["name"]) for row in steps[::-1] if not row["error"]), None)
    if as_json:
        show_json({"kind": "run", "restart": restart, "checkpoints": rows})
        return
    size = size_text(sum(int(str(row["size"])) for row in rows))
    show(f"{plain(folder)}: a run with {count_text(len(rows), 'checkpoint')}, {size}")
    table = [("checkpoint", "step", "time", "size", "origin", "")]
    show_table([*table, *(_cells(row, restart) for row in rows)], align="<><><<")
    if restart is not None:
        show(f"A restart would use {restart}.")
    else:
        show(
            "A restart would be refused: none is whole." if steps else "A restart would begin anew."
        )


def _restorable(path: str) -> str:
    with Inspector(path) as archive:
        archive.check_restores()
    return split(path)[1]


def _facts(path: str) -> dict[str, object]:
    with Inspector(path) as archive:
        own = archive.reader.links[0]
        facts: dict[str, object] = {"base": base_of(own), "finite": NON_FINITE not in own.metadata}
        facts["size"] = sum(part.links[0].file.size for part in archive.parts())
        if any(key == "netwright" for key, _ in archive.reader.top_level() or ()):
            about = archive.load("netwright", Options(as_numpy=True, keep_unknown=True))
            if isinstance(about, dict) and type(about.get("steps")) is int:
                facts |= {"step": about["steps"], "finished": about.get("finished") is True}
                if isinstance(origin := about.get("origin"), dict):
                    path, step = origin.get("path"), origin.get("step")
                    if type(path) is str and type(step) is int:
                        facts["origin"] = {"path": path, "step": step}
    return facts


def _cells(row: dict[str, object], restart: str | None) -> tuple[str, ...]:
    origin = row["origin"]
    notes = {
        "damaged": row["error"],
        f"needs {row['base']}": row["base"],
        "weights are not finite": row["finite"] is False,
        "finished": row["finished"],
        "<- restart": row["name"] == restart,
    }
    return (
        str(row["name"]),
        "" if row["step"] is None else str(row["step"]),
        str(row["time"] or "")[:19].replace("T", " "),
        size_text(int(str(row["size"]))),
        f"{origin['path']} (step {origin['step']})" if isinstance(origin, dict) else "",
        ", ".join(text for text, applies in notes.items() if applies),
    )


def verify(folder: str) -> None:
    checked: set[tuple[str, str]] = set()

    def check(path: str) -> None:
        with Inspector(path) as archive:
            archive.verify(checked)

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
