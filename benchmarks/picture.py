"""Draw the README's picture from stored results: size against error on other text."""

import json

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import RESULTS

PANELS = [
    ("language_model-1-error", "SmolLM2-135M, 538 MB as float32", "KL, other text", "KL, nats"),
    ("exporter-1-minilm", "MiniLM, 90 MB as float32", "Error, other text", "relative L2 distance"),
]


def picture() -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (name, title, column, unit) in zip(figure.subplots(1, 2), PANELS, strict=True):
        rows = json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))["rows"]
        for row in rows:
            if column in row:
                _point(axes, row["File"], row["MB"], row[column])
        axes.set(title=title, xlabel="size, MB", ylabel=f"error on other text ({unit})")
        axes.margins(x=0.6, y=0.15)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Blue is netwright, with its options. Lower and further left is better.", size=9
    )
    return figure


def _point(axes: Axes, label: str, size: float, error: float) -> None:
    is_ours = label.startswith("netwright")
    colour = "tab:blue" if is_ours else "dimgrey"
    text = (
        label.removeprefix("netwright, ").replace("`", "").replace(', optimize="speed"', ", speed")
    )
    axes.plot(size, error, "o" if is_ours else "s", color=colour)
    if not is_ours:
        text = text.replace(", ", "\n")
        side = {"xytext": (6, 3)}
    elif text.endswith("speed"):
        side = {"xytext": (6, -5)}
    else:
        side = {"xytext": (-6, 0), "ha": "right"}
    axes.annotate(
        text, (size, error), textcoords="offset points", va="center", size=8, color=colour, **side
    )
