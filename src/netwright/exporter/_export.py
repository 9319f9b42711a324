"""`export`: shrink a model, measure the file, and only then give it its name."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from netwright._io.files import StrPath
from netwright._onnx import storage
from netwright._onnx.runtime import Session
from netwright._onnx.tensors import constants, dtype_name
from netwright._onnx.walk import all_graphs, copy_model, name_of, seed_random
from netwright.errors import ArgumentError, ExportError, GraphError, NetwrightError
from netwright.exporter import _calibration, _lossless, _source, _weights
from netwright.exporter._costs import costs
from netwright.exporter._judge import Judge, Metric, Trial
from netwright.exporter._report import Report, TensorReport
from netwright.exporter._rounding import HALF, Rounded, round_matrix
from netwright.exporter._search import Progress, Search
from netwright.exporter._target import Target
from netwright.exporter._weights import Weight


def export(
    source: Any,
    path: StrPath,
    *,
    samples: Iterable[Any] | None = None,
    max_error: float | None = None,
    bits: int | None = None,
    metric: Metric | None = None,
    exclude: Iterable[str] = (),
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a module, a `Net` or a model's path as a small file that stock ONNX Runtime runs.

    - With neither `max_error` nor `bits` (2 to 8, or 16) the export is lossless. `max_error`
      chooses a precision for each weight; if it cannot be met, any old file stays.
    - `samples` is an iterable of batches: dicts by input name, or tuples.
    - The error is the worst output's relative L2 distance from the original, or for an output that
      is not floating point the share of elements that differ. `metric(expected, actual)` replaces
      it. It gets lists of output dicts, for all batches or some, and lower is better;
      `expected[i].inputs` is that batch, and `expected[i].index` its place in `samples`.
    - `exclude` names weights to keep exact, and takes `*` as a wildcard.
    - `dynamic_shapes`, `input_names` and `output_names` are for a module. It is exported in eval
      mode, and its first axes, and those that vary among the samples, are dynamic.
    - `shapes` gives inputs' shapes where there are no samples: to convert a Caffe2 net, and to
      generate inputs for an estimate of the error.
    - `progress(stage, done, total)` is called as the work goes on.

    A Caffe2 net stays Caffe2 unless `path` ends in `.onnx`.
    """
    _check_options(samples, max_error, bits, metric)
    path, shapes = Path(path), shapes or {}
    if path.suffix == ".onnx":
        Target.check(path)
    for_torch = {"dynamic_shapes": dynamic_shapes, "input_names": input_names}
    origin = _source.open_source(
        source, samples, shapes, opset, output_names=output_names, **for_torch
    )
    kind = Target
    if origin.caffe2 is not None and path.suffix != ".onnx":
        from netwright.exporter._for_caffe2 import Caffe2Target

        kind = Caffe2Target
    kind.check(path)
    with contextlib.closing(kind(path, origin)) as target:
        job = _Job(target, [exclude] if isinstance(exclude, str) else list(exclude), progress)
        if origin.batches:
            job.judge = Judge(origin.model, origin.batches, metric)
        if max_error is not None:
            job.within(max_error)
        else:
            job.at(bits, shapes)
        report = job.report(max_error)
        target.commit()
    return report


def _check_options(samples: object, max_error: object, bits: object, metric: object) -> None:
    if max_error is not None and bits is not None:
        raise ArgumentError(
            "both max_error and bits are given. Give a budget or a width, not both."
        )
    if bits is not None and (
        not isinstance(bits, numbers.Integral) or bits not in (*range(2, 9), 16)
    ):
        raise ArgumentError(f"bits is {bits!r}. Choose from 2 to 8, or 16.")
    if max_error is not None and not (
        isinstance(max_error, numbers.Real) and 0 <= float(max_error) < math.inf
    ):
        raise ArgumentError(f"max_error is {max_error!r}. Give a number from 0 up, such as 0.02.")
    if samples is None and (max_error is not None or metric is not None):
        what = "max_error" if max_error is not None else "metric"
        raise ArgumentError(f"{what} needs samples to measure on. Give some real inputs.")


class _Job:
    def __init__(self, target: Target, exclude: list[str], progress: Progress | None) -> None:
        self.target, self.source = target, target.source
        self.progress: Progress = progress or (lambda stage, done, total: None)
        self.judge: Judge | None = None
        self.is_estimate = False
        self.notes = list(self.source.notes)
        self.model = copy_model(self.source.model)
        names = [name_of(value) for value in constants(all_graphs(self.model))]
        excluded = _weights.matching(exclude, names)
        merged = _lossless.shrink(self.model)
        excluded |= {kept for name, kept in merged.items() if name in excluded}
        self.exact = copy_model(self.model)
        self.weights = target.usable(_weights.find(self.model, excluded))
        self.chosen: Mapping[Weight, Rounded] = {}
        self.trials: list[tuple[int, float]] = []
        self.trial: Trial | None = None
        self.size = 0

    def at(self, bits: int | None, shapes: _source.Shapes) -> None:
        if bits is None:
            self._stage({})
            return
        formats = {weight: self.target.format(weight, bits) for weight in self.weights}
        formats = {w: format for w, format in formats.items() if w.size(format) < w.size(None)}
        if self.judge is None:
            with contextlib.suppress(NetwrightError):  # made-up inputs may not suit the model
                if batches := _source.generated_batches(self.source.model, shapes):
                    self.judge, self.is_estimate = Judge(self.source.model, batches, None), True
        else:
            self._calibrate([weight for weight, format in formats.items() if format != HALF])
        chosen = {}
        for number, (weight, format) in enumerate(formats.items()):
            self.progress("rounding", number, len(formats))
            chosen[weight] = round_matrix(weight.matrix(), format, weight.feedback)
        self._stage(chosen)
        if not chosen:
            self.notes.append("no weight gets smaller by rounding, so the export is lossless")

    def within(self, budget: float) -> None:
        judge = self.judge
        assert judge is not None
        seeded = copy_model(self.source.model)
        seed_random(seeded)
        part = judge.parts[-1]
        floor = judge.trial(lambda: Session(seeded).run, [part]).error(part)
        if floor > budget:
            raise _unmet(budget, floor, "the original has that error against itself")
        self._calibrate(self.weights)
        formats = {weight: self.target.formats(weight) for weight in self.weights}
        search = Search(self.model, formats, judge, budget, self.progress)
        best = math.inf
        plans = search.plans() if budget else []
        plans.append({})  # lossless
        for plan in plans:
            self._stage(search.rounded(plan))
            assert self.trial is not None
            errors = [self.trial.error(part) for part in (judge.all, judge.held_out) if part]
            best = min(best, max(errors))
            if best <= budget and (not plan or self.size < self.source.size):
                rest = self.size - search.size(plan)
                self.trials = [(rest + search.size(p), error) for p, error in search.tried]
                if not plan and self.weights:
                    self.notes.append("no rounding met the budget, so the export is lossless")
                return
        raise _unmet(budget, best, "even a lossless file measures that")

    def _calibrate(self, weights: list[Weight]) -> None:
        assert self.judge is not None
        _calibration.measure_coverage(self.model, self.weights, self.judge.batches)
        if not self.judge.held_out:
            self.notes.append("one batch is too few to hold any out, so rounding was not tuned")
            return
        batches = [self.judge.batches[index] for index in self.judge.calibration]
        _calibration.measure_moments(self.model, weights, batches, self.progress)

    def _stage(self, chosen: Mapping[Weight, Rounded]) -> None:
        """Write a candidate, load that file, and measure it if there are samples."""
        self.progress("checking the file", 0, 1)
        self.chosen, file = chosen, self.target.staged
        self.size = self.target.stage(self.model if chosen else self.exact, chosen)
        loaded: ir.Model | Path = file
        if self.judge is not None and self.judge.is_random:
            seed_random(loaded := storage.read(file))
        try:
            if self.judge is None:
                Session(loaded)
            else:
                self.trial = self.judge.trial(lambda: Session(loaded).run, self.judge.parts)
        except GraphError as error:
            raise ExportError(f"nothing was written. {error}") from None

    def report(self, budget: float | None) -> Report:
        measured: dict[str, Any] = {}
        if (judge := self.judge) is not None and self.trial is not None:
            error = self.trial.error(judge.all)
            measured["estimated_error" if self.is_estimate else "error"] = error
            if judge.held_out and self.chosen and not self.is_estimate:
                measured["held_out_error"] = self.trial.error(judge.held_out)
            if judge.is_random:
                self.notes.append("random operators were seeded for measuring, not in the file")
            if error == math.inf:
                self.notes.append("an output changed its shape or became NaN; try max_error")
            else:
                if (original := self.source.file) is None:
                    storage.write(self.source.model, original := self.target.folder / "old.onnx")
                first = self.source.batches[0] if self.source.batches else judge.batches[0]
                measured |= costs(self.target.staged, original, first)
        return Report(
            path=str(self.target.path),
            size=self.size,
            original_size=self.source.size,
            max_error=budget,
            tensors=[_describe(weight, self.chosen.get(weight)) for weight in self.weights],
            operators=self.target.operators,
            trials=self.trials,
            notes=self.notes,
            **measured,
        )


def _describe(weight: Weight, rounded: Rounded | None) -> TensorReport:
    bits, block, size = weight.tensor.dtype.bitwidth, 0, weight.tensor.nbytes
    precision = dtype_name(weight.tensor)
    if rounded is not None:
        bits, block = rounded.format
        size = weight.tensor.size * bits // 8 + rounded.scales.nbytes
        scope = "per channel" if block == weight.columns else f"in blocks of {block}"
        precision = f"int{bits} {scope}" if block else "float16"
    return TensorReport(
        name=weight.name,
        shape=tuple(weight.tensor.shape.numpy()),
        bits=bits,
        block=block or None,
        precision=precision,
        size=size,
        coverage=weight.coverage,
    )


def _unmet(budget: float, best: float, cause: str) -> ExportError:
    return ExportError(
        f"max_error {budget:g} cannot be met: the best error reached is {best:.3g}, and {cause}. "
        "Nothing was written. Raise max_error, or check the metric."
    )
