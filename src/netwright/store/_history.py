"""The metrics of a run at every step that had some, and its restarts. They outlive pruning.

Each process begins a new small archive, and so does every hundredth record.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from netwright._extras import needs_extra
from netwright._io import storage
from netwright._io.files import replacing
from netwright._wording import plain
from netwright.archive import save
from netwright.errors import ArchiveError, ArgumentError
from netwright.store._archive import Archive
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory

_FILE = re.compile(r"\.history-([0-9]{6,30})")
_RECORDS_IN_A_FILE = 100


@dataclass
class History:
    """`metrics` are by step, and `restarts` are the steps that the run resumed from."""

    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    restarts: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Directory) -> "History":
        """Join the files. A step that was run again counts as it went the last time."""
        whole = cls()
        for _, name in _files(directory):
            with suppress(ArchiveError, OSError), Archive(directory.path(name)) as archive:
                whole.metrics |= archive.load("metrics")
                whole.restarts += archive.load("restarts")
        return whole

    def plot(self, path: Path, kept: Sequence[Checkpoint]) -> None:
        """Draw each metric over steps, and mark the kept checkpoints and the restarts."""
        with needs_extra("A plot"):
            from matplotlib.figure import Figure
        marked = {c.step: c.metrics for c in kept if c.step is not None}
        metrics = self.metrics | {step: own for step, own in marked.items() if own}
        names = sorted({name for own in metrics.values() for name in own})
        if not names:
            raise ArgumentError("The run has no metrics to plot. Pass some to step(metrics=...).")
        figure = Figure(figsize=(8, 1 + 2 * len(names)), layout="constrained")
        suffix = path.suffix.lower()[1:]
        if suffix not in figure.canvas.get_supported_filetypes():
            raise ArgumentError(f"{path} is no kind of image. End its name in .png, .svg or .pdf.")
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for name, panel in zip(names, panels, strict=True):
            values = {step: own[name] for step, own in sorted(metrics.items()) if name in own}
            panel.plot(values.keys(), values.values())
            steps = [step for step in marked if step in values]
            panel.plot(steps, [values[step] for step in steps], "o", label="kept checkpoint")
            edge = panel.get_xaxis_transform()
            steps = [step for step in marked if step not in values]
            panel.plot(steps, [0.03] * len(steps), "^", color="C1", transform=edge)
            if self.restarts:
                panel.vlines(self.restarts, 0, 1, "gray", "dotted", label="restart", transform=edge)
            panel.set_ylabel(plain(name), parse_math=False)
        panels[0].legend()
        panels[-1].set_xlabel("step")
        with replacing(path) as temporary:
            figure.savefig(temporary, format=suffix)


class Recorder:
    """Adds to the history of a run that this process has resumed at a step, or has begun."""

    def __init__(self, directory: Directory, resumed_at: int | None) -> None:
        self._directory = directory
        self._part = History(restarts=[] if resumed_at is None else [resumed_at])
        self._number = 0

    def add(self, step: int, metrics: dict[str, float]) -> None:
        if not self._number:
            self._number = 1 + max((number for number, _ in _files(self._directory)), default=0)
        elif len(self._part.metrics) >= _RECORDS_IN_A_FILE:
            self._number += 1
            self._part = History()
        self._part.metrics[step] = metrics
        save(vars(self._part), self._directory.path(f".history-{self._number:06d}"))


def _files(directory: Directory) -> list[tuple[int, str]]:
    matches = map(_FILE.fullmatch, storage.names(directory.place))
    return sorted((int(match[1]), match[0]) for match in matches if match)
