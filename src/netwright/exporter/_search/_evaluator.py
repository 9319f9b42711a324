"""Measure how far a candidate's outputs are from the original's, on the samples.

Large outputs are kept in a temporary file, so memory does not grow with the samples.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import adds_nan, is_float, squared_distance
from netwright._onnx.feeds import real_inputs
from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, name_of
from netwright.errors import ExportError, GraphError
from netwright.exporter._search._metrics import Batch, Metric, Outputs, Result, Rows, distances
from netwright.exporter._spill import LazyDict, Spill

Progress = Callable[[str, int, int], None]
Run = Callable[[Batch], Batch]

_PARTS = 8


class _Piece(NamedTuple):
    inputs: Batch
    sample: int
    rows: Rows | None = None


class Trial:
    """One candidate's results. A batch that failed, or changed a shape, has none."""

    def __init__(self, evaluator: "Evaluator") -> None:
        self._evaluator = evaluator
        self._metric = evaluator.metric
        self._results: dict[int, Result] = {}
        self._spill = Spill()

    def add(self, index: int, outputs: Batch) -> bool:
        expected = self._evaluator.expected[index]()
        sums = {n: (*squared_distance(a, outputs[n]), is_float(a)) for n, a in expected.items()}
        if any(apart == np.inf for apart, _, _ in sums.values()):
            return False
        kept = self._spill.keep_all({n: outputs[n] for n in sums if self._metric.keeps_outputs})
        self._results[index] = Result(
            sums,
            self._metric.tally(expected, outputs),
            self._evaluator.expected[index],
            partial(LazyDict, kept),
        )
        return True

    def _of(self, indices: Sequence[int]) -> list[Result]:
        found = [self._results[index] for index in indices if index in self._results]
        return found if len(found) == len(indices) else []

    def distances(self, indices: Sequence[int]) -> dict[str, float]:
        results = self._of(indices)
        return distances(results) if results else dict.fromkeys(self._evaluator.names, np.inf)

    def error(self, indices: Sequence[int]) -> float:
        return self._metric.error(results) if (results := self._of(indices)) else np.inf

    def worst(self, indices: Sequence[int]) -> float:
        return self._metric.worst(results) if (results := self._of(indices)) else np.inf

    def bound(self, budget: float) -> float:
        """Return the error to hold against the budget: more than measured, if that is noisy."""
        parts = self._evaluator.unseen
        if not (results := self._of([index for part in parts for index in part])):
            return np.inf
        bound = max(self._metric.bound(results, budget), self.worst(parts[-1]))
        others = max(map(self.worst, self._evaluator.others), default=-np.inf)
        return max(bound, others / (self._metric.allowance or 1))


class Evaluator:
    """Splits the samples by what they are for, and keeps the original's outputs.

    `all` numbers the samples' batches. `others` numbers batches unlike them, kind by kind.
    """

    def __init__(
        self, model: ir.Model, batches: Sequence[Batch], metric: Metric, progress: Progress
    ) -> None:
        self.metric = metric
        self._model = copy_model(model)
        self._progress = progress
        self.is_random = seed_random(self._model)
        self.names = list(metric.outputs or map(name_of, model.graph.outputs))
        session = Session(self._model)
        pieces = [_Piece(batch, number) for number, batch in enumerate(batches)]
        if metric.can_divide_batches and len(batches) < _PARTS:
            pieces = _divided(model, session, batches) or pieces
        blank = self._run(pieces, session)
        self.is_blind = len(blank) == len(pieces)
        if not self.is_blind and any(blank.issuperset(part) for part in self.parts):
            self._run([piece for n, piece in enumerate(pieces) if n not in blank], session)
        first = self.expected[0]()
        self.floats = [name for name in self.names if is_float(first[name])]

    def _run(self, pieces: Sequence[_Piece], session: Session) -> set[int]:
        """Record the original's outputs. Return the batches whose outputs have no finite value."""
        self.batches = [piece.inputs for piece in pieces]
        self.all = list(range(len(pieces)))
        self.split = self.metric.split(len(pieces))
        self.others: list[list[int]] = []
        self.expected: dict[int, Callable[[], Outputs]] = {}
        self.blank_outputs = set(self.names)
        blank = set()
        spill = Spill()
        for part in self.parts:
            session = Session(self._model) if self.is_random else session
            for index in part:
                self._progress("running the original", len(self.expected), len(pieces))
                try:
                    outputs = session.run(self.batches[index])
                except GraphError as error:
                    raise ExportError(f"the model fails on the samples. {error}") from None
                filled = {name for name in self.names if not _is_blank(outputs[name])}
                self.blank_outputs -= filled
                blank |= set() if filled else {index}
                kept = spill.keep_all({name: outputs[name] for name in self.names})
                inputs, sample, rows = pieces[index]
                self.expected[index] = partial(Outputs, kept, sample, inputs, rows)
                if filled:
                    self.metric.check(self.expected[index]())
        return blank

    def accepted(self, batches: Sequence[Batch]) -> list[Batch]:
        """Return those that the original runs."""
        return [batch for batch, _ in self._results(batches)]

    def _results(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, Batch]]:
        session = Session(self._model) if batches else None
        for number, batch in enumerate(batches):
            assert session is not None
            self._progress("running the original", number, len(batches))
            with suppress(GraphError):
                yield batch, session.run(batch)

    def add_others(self, batches: Sequence[Batch]) -> None:
        """Also validate on a kind of batches, or those of them that the original takes."""
        spill = Spill()
        first = len(self.batches)
        for batch, outputs in self._results(batches):
            kept = spill.keep_all({name: outputs[name] for name in self.names})
            self.expected[len(self.batches)] = partial(Outputs, kept, -1, batch, None)
            self.batches.append(batch)
        if added := [*range(first, len(self.batches))]:
            self.others.append(added)

    @property
    def parts(self) -> list[list[int]]:
        return [part for part in astuple(self.split) if part]

    @property
    def seen(self) -> list[list[int]]:
        return [part for part in self.parts if part != self.split.held_out]

    @property
    def unseen(self) -> list[list[int]]:
        """The parts of the samples that the search may use, and no quantiser learns from."""
        return [part for part in (self.split.probe, self.split.validation) if part] or [self.all]

    def trial(
        self, start: Callable[[], Run], parts: Sequence[Sequence[int]], stage: str | None = None
    ) -> Trial:
        """Run a candidate. A seeded operator repeats its draws only in a new session."""
        trial = Trial(self)
        run = None
        done = itertools.count()
        for part in parts:
            run = start() if run is None or self.is_random else run
            for index in part:
                if stage:
                    self._progress(stage, next(done), sum(map(len, parts)))
                try:
                    if not trial.add(index, run(self.batches[index])):
                        return trial
                except GraphError:  # quantising changed a size that the model cannot go on with
                    return trial
        return trial

    def fault(self, start: Callable[[], Run]) -> str | None:
        """Say how a candidate breaks on a batch where the original does not, if it does."""
        for part in self.parts:
            run = start()
            for index in part:
                try:
                    outputs = run(self.batches[index])
                except GraphError as error:
                    return f"fails ({str(error).rstrip('.')})"
                expected = self.expected[index]()
                if broken := [n for n in self.names if adds_nan(expected[n], outputs[n])]:
                    return f"gives NaN or infinity in {broken[0]!r}"
        return None


def _is_blank(output: object) -> bool:
    if not isinstance(output, np.ndarray):
        return not output
    return not (np.isfinite(output).any() if output.dtype.kind == "f" else output.size)


def _divided(model: ir.Model, session: Session, batches: Sequence[Batch]) -> list[_Piece]:
    """Cut a few large batches into more, if their rows run alone and give the same outputs."""
    inputs = real_inputs(model)
    if not inputs or not all(v.shape and not isinstance(v.shape[0], int) for v in inputs):
        return []
    pieces: list[_Piece] = []
    for number, batch in enumerate(batches):
        sizes = {len(array) for array in batch.values()}
        count = min(*sizes, -(-_PARTS // len(batches)))
        size = max(sizes)
        if len(sizes) > 1 or not count:
            return []
        cuts = [slice(rows[0], rows[-1] + 1) for rows in np.array_split(range(size), count)]
        own = [_Piece({n: a[cut] for n, a in batch.items()}, number, (cut, size)) for cut in cuts]
        try:
            parts = [session.run(piece.inputs) for piece in own]
            for name, whole in session.run(batch).items():
                apart, norm = squared_distance(whole, np.concatenate([p[name] for p in parts]))
                if apart > 1e-6 * norm:
                    return []
        except (GraphError, ValueError):
            return []
        pieces += own
    return pieces
