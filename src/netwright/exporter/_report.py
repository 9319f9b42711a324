"""What an export measured."""

from dataclasses import asdict, dataclass, field
from typing import Any

from netwright._extras import needs_extra
from netwright._io.files import StrPath
from netwright._wording import plain, size_text


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """How one weight is stored.

    `bits` is its width, and `block` how many elements share a scale (None for floats). `size` is
    in bytes. `coverage` is the share of a table's rows that the samples look up, or None.
    """

    name: str
    shape: tuple[int, ...]
    bits: int
    block: int | None
    precision: str
    size: int
    coverage: float | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `nw.export` measured on the file. `print(report)` shows it.

    - `size`, `original_size`: bytes.
    - `error`: over all samples. `held_out_error`: over those that tuning never saw.
      `estimated_error`: on generated inputs, when there were no samples. Each may be None.
    - `latency`, `original_latency`: seconds for one batch on this machine, or None.
    - `memory`, `original_memory`: the most bytes that loading and one batch add to a new process.
      None except on Linux.
    - `tensors`: a `TensorReport` for each weight that could be rounded. `operators`: counts.
    - `trials`: the size and error of each plan that a search tried. `notes`: what else to know.
    """

    path: str
    size: int
    original_size: int
    max_error: float | None = None
    error: float | None = None
    held_out_error: float | None = None
    estimated_error: float | None = None
    latency: float | None = None
    original_latency: float | None = None
    memory: int | None = None
    original_memory: int | None = None
    tensors: list[TensorReport] = field(default_factory=list)
    operators: dict[str, int] = field(default_factory=dict)
    trials: list[tuple[int, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain data."""
        return asdict(self)

    def plot(self, path: StrPath) -> None:
        """Draw size against error, with the chosen point marked. Needs the extra `plot`."""
        with needs_extra("a plot"):
            from netwright.exporter._plot import plot
        plot(self, path)

    def __str__(self) -> str:
        lines = [
            f"{plain(self.path)}",
            f"  size     {size_text(self.size)}, from {size_text(self.original_size)} "
            f"({self.size / self.original_size:.1%})",
            f"  error    {self._error_text()}",
        ]
        if self.latency and self.original_latency:
            ratio = self.latency / self.original_latency
            lines.append(f"  latency  {self.latency * 1e3:.3g} ms a batch ({ratio:.2f}x)")
        if self.memory and self.original_memory:
            peaks = size_text(self.memory), size_text(self.original_memory)
            lines.append("  memory   {} at its peak, from {}".format(*peaks))
        lines += [f"  note     {plain(note)}" for note in self.notes]
        rows = [
            (plain(t.name), str(list(t.shape)), t.precision, size_text(t.size), t.coverage)
            for t in self.tensors
        ]
        widths = [max((len(str(row[n])) for row in rows), default=0) for n in range(4)]
        for number, (*cells, coverage) in enumerate(rows):
            text = "  ".join(f"{cell:{width}}" for cell, width in zip(cells, widths, strict=True))
            seen = "" if coverage is None else f"  samples read {coverage:.0%} of its rows"
            lines += [*([] if number else [""]), f"  {text}{seen}".rstrip()]
        return "\n".join(lines)

    def _error_text(self) -> str:
        if self.error is None:
            if self.estimated_error is None:
                return "not measured: there were no samples"
            return f"about {self.estimated_error:.3g}: an estimate, on generated inputs"
        held_out = "" if self.held_out_error is None else f", {self.held_out_error:.3g} held out"
        budget = "" if self.max_error is None else f" (budget {self.max_error:g})"
        return f"{self.error:.3g} on the samples{held_out}{budget}"
