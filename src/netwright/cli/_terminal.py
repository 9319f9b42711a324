"""Everything the command prints. Text from a file stays text: never markup or escape codes."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from netwright._io.urls import redacted
from netwright._wording import plain


def show(text: str = "") -> None:
    """Print a result. Line breaks are kept, so pass names from a file through `plain` or `!r`."""
    print(*map(plain, text.split("\n")), sep="\n")


def note(text: str) -> None:
    """Print a warning or an error on standard error."""
    print(*map(shown, text.split("\n")), sep="\n", file=sys.stderr)


class LogHandler(logging.Handler):
    """Print log records as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show_json(document: object) -> None:
    """Print strict JSON, in which NaN and the infinities are strings."""
    strict = json.loads(json.dumps(document), parse_constant=str)
    print(json.dumps(strict, indent=2))


def show_table(rows: Iterable[Sequence[object]], *, align: str, indent: int = 0) -> None:
    """Print rows in columns; `align` has a `<` or `>` for each. No cell is cut or wrapped."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{c:{side}{width}}" for c, side, width in zip(row, align, widths, strict=True))
        print((" " * indent + "  ".join(padded)).rstrip())


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `update(stage, done, total)`: a bar on a terminal, and a line a stage in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def update(stage: str, done: int, total: int) -> None:
            if not console.is_terminal and plain(stage) != bar.tasks[0].description:
                note(stage)
            bar.update(task, description=plain(stage), completed=done, total=total)

        yield update


def shown(path: object) -> str:
    """Return a path or URL as it is to be printed."""
    return plain(redacted(str(path)))
