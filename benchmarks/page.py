"""Render the tables in results/ as docs/benchmarks.md, with their plots."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, format_cell, markdown_table
from benchmarks.picture import picture

DOCS = Path(__file__).parent.parent / "docs"

SECTIONS = {
    "archive": "Archives",
    "store": "Operating a run",
    "data": "Samplers and loader",
    "streams": "Streams and packing",
    "checkpoint": "Checkpointer",
    "incremental": "Incremental checkpoints",
    "trainers": "The Trainer and Lightning",
    "accumulate": "Any number of ranks",
    "first_call": "Resuming on Intel processors",
    "embedding": "Embeddings",
    "sharding": "Sharded embeddings",
    "graph": "Graph surgery",
    "exporter": "Export",
    "targets": "Encoders and browsers",
    "language_model": "Language models",
    "from_torch": "Export from PyTorch",
    "caffe2": "Caffe2",
}

INTRODUCTION = """\
# Benchmarks

`make bench` measures everything here and rewrites this page; `make bench ARGS=archive` does one
part. Rivals run in turns within one run, and times are medians. A heading that ends in × is a
ratio to the peer, where more is better. Each table names its processor.
Nothing here ran on a GPU.

No export sees the "other" text or photos. But the exporter's margins were chosen with them in view,
for MiniLM, e5, SmolLM2 and ResNet-18, so the remaining models are the stricter test.
"""


def page_text() -> str:
    """Return the page as Markdown."""
    parts = [INTRODUCTION]
    for name, heading in SECTIONS.items():
        parts.append(f"## {heading}\n\nCommand: `python -m benchmarks {name}`\n")
        for stem, table in _tables(name).items():
            versions = ", ".join(f"{package} {v}" for package, v in table["versions"].items())
            parts += [f"### {table['title']}\n", f"{table['method']}\n"]
            parts.append(f"{markdown_table(table['rows'])}\n")
            if table["plot"]:
                parts.append(f"![{table['title']}](plots/{stem}.png)\n")
            parts.append(f"<sub>{table['hardware']}. {versions}</sub>\n")
    return "\n".join(parts)


def write_page() -> None:
    """Write the page and its plots."""
    (DOCS / "plots").mkdir(exist_ok=True)
    for old in (DOCS / "plots").glob("*.png"):
        old.unlink()
    for name in SECTIONS:
        for stem, table in _tables(name).items():
            if table["plot"]:
                _plot(table).savefig(DOCS / "plots" / f"{stem}.png", dpi=90)
    picture().savefig(DOCS / "plots/size-and-error.png", dpi=110)
    (DOCS / "benchmarks.md").write_text(page_text(), encoding="utf-8")


def _tables(name: str) -> dict[str, dict]:
    paths = sorted(RESULTS.glob(f"{name}-*.json"))
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths}


def _plot(table: dict) -> Figure:
    rows, columns = table["rows"], table["plot"]
    figure = Figure(figsize=(9, 1.3 + 0.22 * len(rows) * (len(columns) + 0.5)), layout="tight")
    axes = figure.subplots()
    height = 0.8 / len(columns)
    for place, column in enumerate(columns):
        cells = [row.get(column, "") for row in rows]
        values = [np.nan if isinstance(cell, str) else cell for cell in cells]
        bars = axes.barh(np.arange(len(rows)) + place * height, values, height, label=column)
        axes.bar_label(bars, [format_cell(cell) for cell in cells], padding=2, fontsize=8)
    if all(column.endswith("×") for column in columns):
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    lengths = [bar.get_width() for bar in axes.patches if bar.get_width() > 0]
    if max(lengths) > 50 * min(lengths):
        axes.set_xscale("log")
    labels = [format_cell(next(iter(row.values()))).replace("`", "") for row in rows]
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, labels)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=9)
    return figure
