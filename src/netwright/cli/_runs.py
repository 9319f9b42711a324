"""Inspect and verify a run's directory."""

from pathlib import Path

from netwright._wording import count_text, plain, size_text
from netwright.cli._terminal import note, show, show_json, show_table, shown
from netwright.errors import ArchiveError
from netwright.store._internal import Checkpoint, Directory, Survey


def inspect(run: Directory, *, as_json: bool, plot: Path | None = None) -> None:
    survey = Survey(run)
    restart = survey.restart()
    rows = survey.checkpoints
    if plot is not None:
        survey.plot(plot)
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
    elif any(run.is_resumable(row.name) for row in rows):
        show("A restart would be refused, since no checkpoint of a step is whole and finite.")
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
    survey = Survey(run)
    if not survey.checkpoints:
        raise run.emptiness()
    for cause in survey.verify():
        note(cause)
    count = count_text(len(survey.checkpoints), "checkpoint")
    if failed := sum(checkpoint.error is not None for checkpoint in survey.checkpoints):
        raise ArchiveError(f"{run.place}: {failed:,} of {count} failed.")
    show(f"{shown(run.place)}: whole, in every byte of its {count}.")
