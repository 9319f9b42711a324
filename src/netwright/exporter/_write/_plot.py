"""Draw an export's size, or its time, against its error."""

import math
from collections.abc import Sequence
from pathlib import Path

from netwright._extras import needs_extra
from netwright._io.files import StrPath, check_writable, replacing
from netwright.errors import ArgumentError

Point = tuple[float, float]


def check_target(path: StrPath) -> str:
    """Return the picture's format, or refuse the path."""
    with needs_extra("a plot"):
        from matplotlib.backends.backend_agg import FigureCanvasAgg
    check_writable(path)
    if (kind := Path(path).suffix[1:].lower()) not in FigureCanvasAgg.get_supported_filetypes():
        raise ArgumentError(f"{path} is not named like a picture. End it in .png, .svg or .pdf.")
    return kind


def plot(
    path: StrPath,
    model: str,
    label: str,
    tried: Sequence[Point],
    original: float,
    chosen: Point,
    budget: float | None,
) -> None:
    kind = check_target(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    if points := sorted(point for point in tried if math.isfinite(point[1])):
        axes.plot(*zip(*points, strict=True), "o", color="tab:blue", label="tried (estimates)")
    axes.plot(original, 0, "s", color="grey", label="original", clip_on=False)
    axes.plot(*chosen, "*", color="tab:red", markersize=15, label="chosen")
    if budget is not None:
        axes.axhline(budget, color="grey", linestyle="--", label="budget")
    axes.set(xlabel=label, ylabel="error", xlim=(0, None), ylim=(min(0, chosen[1]), None))
    axes.set_title(Path(model).name, parse_math=False)
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=150)
