"""Inspect, verify and average a run's directory, while its run may be saving and pruning in it."""

from functools import partial
from pathlib import Path

from netwright._io.outputs import check_outputs
from netwright._io.storage import DamageError, locate, look_up
from netwright._wording import count_text, plain, size_text
from netwright.cli._paths import log_read, logged_write
from netwright.cli._terminal import note, show, show_json, show_table, shown
from netwright.errors import ArchiveError, FileError
from netwright.store import _internal as store
from netwright.store._internal import Archive, Checkpoint, Directory, History, retried

_MOST_ERRORS = 5


def inspect(run: Directory, *, as_json: bool, plot: Path | None = None) -> None:
    errors: dict[str, str] = {}

    def check(path: str) -> None:
        try:
            with Archive(path) as archive:
                archive.check_restores()
        except (ArchiveError, FileError) as error:
            errors[path] = str(error)
            raise DamageError(str(error)) from error

    rows = run.checkpoints(named=True)
    names = [row.name for row in reversed(rows) if run.is_resumable(row.name)]
    found = run.search(lambda path: retried(partial(check, path)), names=lambda: names).found
    restart = found and found[0]
    for row in rows:
        row.error = row.error or errors.get(row.path)
    if plot is not None:
        check_outputs([plot], [row.path for row in rows])
        History.read(run).plot(plot, rows)
    if as_json:
        show_json({"kind": "run", "restart": restart, "checkpoints": [*map(_document, rows)]})
        return
    size = size_text(sum(row.size for row in rows))
    show(f"{shown(run.place)}: a run with {count_text(len(rows), 'checkpoint')}, {size}")
    metrics = [*dict.fromkeys(name for row in rows for name in row.metrics)]
    heading = "checkpoint", "step", "time", "size", *metrics, "origin", ""
    table = [heading, *(_cells(row, metrics, restart) for row in rows)]
    show_table(table, align=f"<><>{'>' * len(metrics)}<<")
    if restart is not None:
        show(f"A restart would use {plain(restart)}.")
    elif names:
        show("A restart would be refused, since no checkpoint of a step is whole.")
    elif run.foreign():
        show("It has only checkpoints that the framework wrote. `netwright adopt` takes them over.")
    else:
        show("A restart would begin anew.")


def _document(row: Checkpoint) -> dict[str, object]:
    fields = "name", "step", "size", "metrics", "origin", "base", "finished", "error"
    time = row.time and row.time.isoformat("T", "seconds")
    return {name: getattr(row, name) for name in fields} | {"time": time, "finite": row.is_finite}


def _cells(row: Checkpoint, metrics: list[str], restart: str | None) -> tuple[str, ...]:
    notes = {
        "damaged": row.error,
        f"needs {row.base}": row.base,
        "weights are not finite": not row.is_finite,
        "finished": row.finished,
        "<- restart": row.name == restart,
    }
    return (
        row.name,
        "" if row.step is None else str(row.step),
        f"{row.time:%Y-%m-%d %H:%M:%S}" if row.time else "",
        size_text(row.size),
        *(f"{row.metrics[name]:.6g}" if name in row.metrics else "" for name in metrics),
        f"{row.origin['path']} (step {row.origin['step']})" if row.origin else "",
        ", ".join(text for text, applies in notes.items() if applies),
    )


def verify(run: Directory) -> None:
    checked: set[tuple[str, str]] = set()

    def check(path: str) -> None:
        with Archive(path) as archive:
            archive.verify(checked)
        log_read(path, "archive")

    whole = failed = 0
    causes: dict[str | None, str] = {}  # by the file at fault
    while not whole + failed and (rows := run.checkpoints(named=True)):
        for row in reversed(rows):  # the newest vouches for the files that it depends on
            try:
                retried(partial(check, row.path))
                whole += 1
            except (ArchiveError, FileError) as error:
                if look_up(row.path):
                    failed += 1
                    culprit = error.path if isinstance(error, DamageError) else row.path
                    if culprit not in causes and len(causes) < _MOST_ERRORS:
                        causes[culprit] = str(store.with_dependents(error, row.path))
    for cause in causes.values():
        note(cause)
    if failed:
        raise ArchiveError(
            f"{run.place}: {failed:,} of {count_text(whole + failed, 'checkpoint')} failed."
        )
    if not whole:
        raise run.emptiness()
    show(f"{shown(run.place)}: whole, in every byte of its {count_text(whole, 'checkpoint')}.")


def average(path: str, output: Path, *, last: int, key: str) -> None:
    if (run := Directory.at(locate(path))) is None:
        raise FileError(
            f"{path} is not the directory of a run. Give the folder of its checkpoints."
        )
    with logged_write(output):
        chosen = retried(partial(store.average, run, last, key, str(output)))
    steps = ", ".join(str(checkpoint.step) for checkpoint in chosen)
    show(f"wrote {plain(output)} ({size_text(output.stat().st_size)}), the mean of steps {steps}")
