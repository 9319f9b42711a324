"""What an export measured."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from netwright._io.files import StrPath
from netwright._io.outputs import check_outputs
from netwright._wording import count_text, plain, size_text
from netwright.errors import ArgumentError
from netwright.exporter._write._plot import plot

_MOST_ROWS = 16
_WIDEST_NAME = 34


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """How one weight is stored.

    `bits` is its width, and `block` how many elements share a scale (None for floats). `size` is
    in bytes. `coverage` is the share of a table's rows that the samples look up, or None.
    `computes_in` is the type that its layer multiplies in. `error_share` is its estimated part of
    the error, from 0 to 1, or None.

    >>> report = nw.export(torch.nn.Linear(64, 64), "a.onnx", samples=[torch.randn(8, 64)], bits=8)
    >>> report.tensors[0].precision, report.tensors[0].computes_in
    ('int8 per channel', 'float32')
    """

    name: str
    shape: tuple[int, ...]
    bits: int
    block: int | None
    precision: str
    size: int
    coverage: float | None = None
    computes_in: str = "float32"
    error_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `nw.export` measured on the file. `print(report)` shows it.

    - `size`, `original_size`: bytes. `gzipped_size`: the download, if `target` is `"web"`.
    - `error`: over all samples. `held_out_error`: over those that neither tuning nor the search
      saw. `estimated_error`: on generated inputs, when there were no samples. Each may be None.
      `metric` says what they measure. `output_errors`: each output's relative L2 distance.
    - `latency`, `original_latency`: seconds for one batch on this machine, or None.
    - `memory`, `original_memory`: the most bytes that loading and one batch add to a new process.
      None except on Linux.
    - `tensors`: a `TensorReport` for each weight that could be quantised. `kept_exact`: why each
      matrix that is not quantised was left, by name. `operators`: counts.
    - `trials`: the size and error of each plan that a search tried. `timed_trials`: their modelled
      seconds and error, if `optimize` is `"speed"`. `notes`: what else to know.

    >>> report = nw.export(torch.nn.Linear(64, 64), "a.onnx", samples=[torch.randn(8, 64)], bits=8)
    >>> report.error < 0.01
    True
    """

    path: str
    size: int
    original_size: int
    gzipped_size: int | None = None
    target: str = "cpu"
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
    optimize: str = "size"
    metric: str = "relative L2 distance"
    output_errors: dict[str, float] = field(default_factory=dict)
    kept_exact: dict[str, str] = field(default_factory=dict)
    timed_trials: list[tuple[float, float]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain data."""
        return asdict(self)

    def plot(self, path: StrPath) -> None:
        """Draw size, or time for `"speed"`, against error. Needs the extra `plot`."""
        errors = self.held_out_error, self.error, self.estimated_error
        if (error := next((error for error in errors if error is not None), None)) is None:
            raise ArgumentError("no error was measured, so there is none to plot. Give samples.")
        if self.optimize == "speed" and self.latency and self.original_latency:
            tried = [(seconds * 1e3, error) for seconds, error in self.timed_trials]
            label = "time, ms"
            old = self.original_latency * 1e3
            new = self.latency * 1e3
        else:
            tried = [(size / 1e6, error) for size, error in self.trials]
            label = "size, MB"
            old = self.original_size / 1e6
            new = self.size / 1e6
        check_outputs([path], [self.path])
        plot(path, self.path, label, tried, old, (new, error), self.max_error)

    def __str__(self) -> str:
        lines = [
            f"{plain(self.path)}",
            f"  size     {size_text(self.size)}, from {size_text(self.original_size)} "
            f"({self.size / self.original_size:.1%})",
            f"  error    {self._error_text()}",
        ]
        if self.gzipped_size:
            lines.insert(2, f"  gzipped  {size_text(self.gzipped_size)}")
        if len(self.output_errors) > 1:
            worst = sorted(self.output_errors.items(), key=lambda item: -item[1])
            texts = [f"{_short(name)} {error:.3g}" for name, error in worst[:4]]
            more = f", and {len(worst) - 4:,} with less" if len(worst) > 4 else ""
            lines.append(f"  outputs  {', '.join(texts)}{more}")
        if self.latency and self.original_latency:
            ratio = self.latency / self.original_latency
            lines.append(f"  latency  {self.latency * 1e3:.3g} ms a batch ({ratio:.2f}x)")
        if self.memory and self.original_memory:
            peaks = size_text(self.memory), size_text(self.original_memory)
            lines.append("  memory   {} at its peak, from {}".format(*peaks))
        for note in self.notes:
            lines += textwrap.wrap(
                plain(note), 100, initial_indent="  note     ", subsequent_indent=" " * 11
            )
        for block in self._precision_lines(), self._weight_lines(), self._exact_lines():
            lines += ["", *block] if block else []
        return "\n".join(lines)

    def _precision_lines(self) -> list[str]:
        """Sum up many weights by their width."""
        if len(self.tensors) <= _MOST_ROWS:
            return []
        groups: dict[tuple[str, str], list[TensorReport]] = {}
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.bits):
            groups.setdefault((tensor.precision.split()[0], tensor.computes_in), []).append(tensor)
        rows = [
            [*key, str(len(own)), size_text(sum(t.size for t in own)), _share(own)]
            for key, own in groups.items()
        ]
        return _table([["stored as", "computes in", "weights", "size", "error"], *rows])

    def _weight_lines(self) -> list[str]:
        """List all of a few weights; of many, those with the most bytes and the most error."""
        shown = self.tensors
        title = "weight"
        if len(shown) > _MOST_ROWS:
            largest = sorted(shown, key=lambda tensor: -tensor.size)[:5]
            worst = sorted(shown, key=lambda tensor: -(tensor.error_share or 0))[:5]
            shown = list(dict.fromkeys([*largest, *(t for t in worst if t.error_share)]))
            title = "most bytes, then most error"
        rows = [
            [
                *(_short(t.name), "x".join(map(str, t.shape)), t.precision, t.computes_in),
                *(size_text(t.size), _share([t])),
            ]
            for t in shown
        ]
        heading = [title, "shape", "stored as", "computes", "size", "error"]
        lines = _table([heading, *rows]) if rows else []
        if hidden := len(self.tensors) - len(shown):
            lines.append(f"  and {hidden:,} more, in report.tensors or with --json")
        return (
            lines
            + [
                f"  samples read {t.coverage:.0%} of the rows of {_short(t.name)}"
                for t in sorted(shown, key=lambda tensor: -tensor.size)
                if t.coverage is not None
            ][:4]
        )

    def _exact_lines(self) -> list[str]:
        lines = []
        for why, count in Counter(self.kept_exact.values()).most_common(6):
            first = next(name for name, own in self.kept_exact.items() if own == why)
            others = f" and {count_text(count - 1, 'other')}" if count > 1 else ""
            text = f"{_short(first)}{others}: {plain(why)}"
            lines += textwrap.wrap(
                text, 100, initial_indent="  exact    ", subsequent_indent=" " * 11
            )
        return lines

    def _error_text(self) -> str:
        if self.error is None:
            if self.estimated_error is None:
                return "not measured"
            return f"about {self.estimated_error:.3g}: an estimate, on generated inputs"
        held_out = "" if self.held_out_error is None else f", {self.held_out_error:.3g} held out"
        text = f"{self.error:.3g} on the samples{held_out} ({self.metric})"
        if not self.max_error:
            return text
        left = 1 - max(self.error, self.held_out_error or 0, 0) / self.max_error
        return f"{text}\n  budget   {self.max_error:g}, of which {left:.0%} is left"


def _short(name: str) -> str:
    text = plain(name)
    return text if len(text) <= _WIDEST_NAME else f"...{text[3 - _WIDEST_NAME :]}"


def _share(tensors: Sequence[TensorReport]) -> str:
    shares = [tensor.error_share for tensor in tensors if tensor.error_share is not None]
    return f"{sum(shares):.0%}" if shares else ""


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out rows under their heading, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True)]
