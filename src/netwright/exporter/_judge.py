"""Measure how far a candidate's outputs are from the original's, on the samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import is_float, squared_distance
from netwright._onnx.feeds import real_inputs
from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, seed_random
from netwright.errors import ExportError, GraphError

Batch = Mapping[str, Any]
Metric = Callable[[list[Any], list[Any]], float]
Run = Callable[[Batch], dict[str, Any]]

_PARTS = 8


class Outputs(dict[str, Any]):
    """The original's outputs for `samples[index]`, whose arrays are `inputs`."""

    def __init__(self, outputs: Batch, index: int, inputs: Batch) -> None:
        super().__init__(outputs)
        self.index, self.inputs = index, inputs


class Trial:
    """One candidate's results on some batches."""

    def __init__(self, judge: "Judge") -> None:
        self._judge = judge
        self._sums: dict[int, dict[str, tuple[float, float]]] = {}
        self._outputs: dict[int, Batch] = {}

    def add(self, index: int, outputs: Batch) -> None:
        expected = self._judge.expected[index]
        self._sums[index] = {n: squared_distance(expected[n], outputs[n]) for n in expected}
        if self._judge.metric is not None:
            self._outputs[index] = outputs

    def distances(self, indices: Sequence[int]) -> dict[str, float]:
        """Return each output's relative L2 distance, or the share of elements that differ."""
        found = {}
        for name, output in self._judge.expected[0].items():
            if any(index not in self._sums for index in indices):
                return dict.fromkeys(self._judge.expected[0], np.inf)
            apart, whole = map(sum, zip(*(self._sums[i][name] for i in indices), strict=True))
            ratio = apart / whole if apart and whole else np.inf if apart else 0.0
            found[name] = float(ratio**0.5 if is_float(output) else ratio)
        return found

    def error(self, indices: Sequence[int]) -> float:
        worst, metric = max(self.distances(indices).values()), self._judge.metric
        if metric is None or worst == np.inf:
            return worst
        ordered = sorted(indices)
        result = metric(
            [self._judge.expected[i] for i in ordered], [self._outputs[i] for i in ordered]
        )
        try:
            return np.inf if np.isnan(error := float(result)) else error
        except (TypeError, ValueError):
            raise ExportError(
                f"metric returned {type(result).__name__}. Return one number; lower is better."
            ) from None

    def standard_error(self, indices: Sequence[int]) -> float:
        """Estimate how much the error would vary with other samples, from that of each batch."""
        errors = [error for index in indices if np.isfinite(error := self.error([index]))]
        return float(np.std(errors, ddof=1) / len(errors) ** 0.5) if len(errors) > 2 else 0.0


class Judge:
    """Deals the samples into three parts, and keeps the original's outputs.

    Rounding learns from `calibration`, and `probe` shows what each weight matters. `held_out` only
    ever accepts or rejects a whole plan.
    """

    def __init__(self, model: ir.Model, batches: Sequence[Batch], metric: Metric | None) -> None:
        self.metric = metric
        self.is_random = seed_random(seeded := copy_model(model))
        self.batches = list(batches)
        session = Session(seeded)
        if metric is None and len(batches) < _PARTS:
            self.batches = _divided(model, session, batches)
        self.all = list(range(len(self.batches)))
        self.held_out = self.all[3::4] or self.all[1:][-1:]
        self.probe = self.all[1::8] if len(self.all) > 2 else []
        self.calibration = [i for i in self.all if i not in self.held_out and i not in self.probe]
        self.expected: dict[int, Outputs] = {}
        for part in self.parts:
            session = Session(seeded) if self.is_random else session
            for index in part:
                try:
                    outputs = session.run(self.batches[index])
                except GraphError as error:
                    raise ExportError(f"the model fails on the samples. {error}") from None
                self.expected[index] = Outputs(outputs, index, self.batches[index])

    @property
    def parts(self) -> list[list[int]]:
        return [part for part in (self.calibration, self.probe, self.held_out) if part]

    def trial(self, start: Callable[[], Run], parts: Sequence[Sequence[int]]) -> Trial:
        """Run a candidate. A seeded operator repeats its draws only in a new session."""
        trial, run = Trial(self), None
        for part in parts:
            run = start() if run is None or self.is_random else run
            for index in part:
                try:
                    trial.add(index, run(self.batches[index]))
                except GraphError:  # rounding changed a size that the model cannot go on with
                    return trial
        return trial


def _divided(model: ir.Model, session: Session, batches: Sequence[Batch]) -> list[Batch]:
    """Cut a few large batches into more, if their rows run alone and give the same outputs."""
    inputs = real_inputs(model)
    if not inputs or not all(v.shape and not isinstance(v.shape[0], int) for v in inputs):
        return list(batches)
    pieces: list[Batch] = []
    for batch in batches:
        sizes = {len(array) for array in batch.values()}
        count = min(*sizes, -(-_PARTS // len(batches)))
        if len(sizes) > 1 or not count:
            return list(batches)
        split = {name: np.array_split(array, count) for name, array in batch.items()}
        own = [{name: arrays[n] for name, arrays in split.items()} for n in range(count)]
        try:
            parts = [session.run(piece) for piece in own]
            for name, whole in session.run(batch).items():
                apart, norm = squared_distance(whole, np.concatenate([p[name] for p in parts]))
                if apart > 1e-6 * norm:
                    return list(batches)
        except (GraphError, ValueError):
            return list(batches)
        pieces += own
    return pieces
