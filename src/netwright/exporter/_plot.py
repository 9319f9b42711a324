"""Draw an export's size against its error."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from netwright._io.files import StrPath, check_writable, replacing
from netwright.errors import ArgumentError

if TYPE_CHECKING:
    from netwright.exporter._report import Report


def check_target(path: StrPath) -> str:
    """Return the picture's format, or refuse the path."""
    check_writable(path)
    if (kind := Path(path).suffix[1:].lower()) not in FigureCanvasAgg.get_supported_filetypes():
        raise ArgumentError(f"{path} is not named like a picture. End it in .png, .svg or .pdf.")
    return kind


def plot(report: "Report", path: StrPath) -> None:
    kind = check_target(path)
    errors = report.held_out_error, report.error, report.estimated_error
    if (error := next((error for error in errors if error is not None), None)) is None:
        raise ArgumentError("no error was measured, so there is none to plot. Give samples.")
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    points = sorted((size / 1e6, e) for size, e in report.trials if math.isfinite(e))
    if points:
        axes.plot(*zip(*points, strict=True), "o", color="tab:blue", label="tried")
    axes.plot(report.original_size / 1e6, 0, "s", color="grey", label="original", clip_on=False)
    axes.plot(report.size / 1e6, error, "*", color="tab:red", markersize=15, label="chosen")
    if report.max_error is not None:
        axes.axhline(report.max_error, color="grey", linestyle="--", label="budget")
    axes.set(xlabel="size, MB", ylabel="error", xlim=(0, None), ylim=(0, None))
    axes.set_title(Path(report.path).name, parse_math=False)
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=150)
