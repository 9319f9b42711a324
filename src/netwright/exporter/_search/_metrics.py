"""What "error" means: one class for each metric. The search asks it, and knows none by name.

A metric's `bound` is what the error may be on other samples like these. That, and not the measured
error, is held against the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netwright._onnx.distance import from_sums
from netwright.errors import ExportError
from netwright.exporter._spill import LazyDict

Batch = Mapping[str, Any]
Rows = tuple[slice, int]  # a piece of a batch that was divided, and how many rows the whole has
MetricFunction = Callable[[list[Any], list[Any]], float]

# On other samples like these, the error is to stay within the budget, at three standard errors.
# Two are too few: of the dozen plans tried, the one that was measured luckiest wins.
_DOUBT = 3
# A budget that allows this many changed answers among the samples can be measured by counting.
COUNTABLE = 16
_FEWEST_BATCHES = 3  # for a standard error
_UNSEEN = 0.375  # of the samples


class Outputs(LazyDict):
    """The original's outputs for `samples[index]`, whose arrays are `inputs`."""

    def __init__(self, outputs: Batch, index: int, inputs: Batch, rows: Rows | None) -> None:
        super().__init__(outputs)
        self.index = index
        self.inputs = inputs
        self.rows = rows


@dataclass
class Result:
    """What is kept of a candidate's run on one batch."""

    sums: dict[str, tuple[float, float, bool]]  # of `squared_distance`, and whether of floats
    tally: np.ndarray
    expected: Callable[[], Outputs]
    actual: Callable[[], Batch]  # empty unless the metric keeps outputs


def distances(results: Sequence[Result]) -> dict[str, float]:
    """Return each output's relative L2 distance, or the share of elements that differ."""
    found = {}
    for name, (_, _, of_floats) in results[0].sums.items():
        apart, whole = (sum(result.sums[name][n] for result in results) for n in (0, 1))
        found[name] = from_sums(apart, whole, of_floats=of_floats)
    return found


@dataclass(frozen=True)
class Split:
    """What each batch of the samples is for, by its number."""

    calibration: list[int]  # quantisers learn from these
    probe: list[int]  # they measure each layer's sensitivity
    validation: list[int]  # the search accepts or rejects a plan by them
    held_out: list[int]  # they are only reported

    @classmethod
    def of(cls, count: int, probe: Iterable[int], validation: Iterable[int]) -> Split:
        held_out = [*range(2, count, 8)] if count > 4 else []
        searched = [[n for n in part if n not in held_out] for part in (probe, validation)]
        rest = set(range(count)).difference(held_out, *searched)
        return cls(sorted(rest), searched[0], searched[1], held_out)


class Metric:
    """The worst output's relative L2 distance. Other metrics change what they need."""

    name = "relative L2 distance"
    power = 2  # the errors of several layers add up when raised to this
    aim, close_enough = 0.993, 0.985  # shares of the budget, for a search
    outputs: Sequence[str] | None = None  # those that are measured; None for all
    keeps_outputs = False
    can_divide_batches = True
    # The budgets that the error may reach on inputs unlike the samples; None if it cannot tell.
    allowance: float | None = 1.08

    def split(self, count: int) -> Split:
        every = range(count)
        return Split.of(count, every[1::8] if count > 2 else [], every[3::4] or every[1:][-1:])

    def enough(self, batches: Sequence[Batch]) -> int:
        """Return how many of these batches show one layer's sensitivity."""
        return len(batches)

    def guides(self, floats: int, others: int) -> list[bool]:
        """Return what sensitivity is measured by: False for the float outputs, True for `error`.

        A search is made for each.
        """
        return [False] * bool(floats) + [True] * bool(others)

    def check(self, expected: Outputs) -> None:
        """Refuse a batch that cannot be measured."""

    def tally(self, expected: Outputs, actual: Batch) -> np.ndarray:
        """Return what the metric needs to remember of one batch."""
        return np.empty(0)

    def error(self, results: Sequence[Result]) -> float:
        return max(distances(results).values())

    def worst(self, results: Sequence[Result]) -> float:
        """Return the largest of all that the budget bounds, which may be more than `error`."""
        return self.error(results)

    def bound(self, results: Sequence[Result], budget: float) -> float:
        return self.error(results) + _DOUBT * self.standard_error(results)

    def standard_error(self, results: Sequence[Result]) -> float:
        """Estimate how much the error would vary with other samples, from that of each batch."""
        errors = [error for result in results if np.isfinite(error := self.error([result]))]
        is_enough = len(errors) >= _FEWEST_BATCHES
        return float(np.std(errors, ddof=1) / len(errors) ** 0.5) if is_enough else 0.0

    def doubts(self, budget: float) -> list[str]:
        """Return warnings on what the samples could not show."""
        return []

    def remarks(self, unseen: Sequence[Outputs], budget: float) -> list[str]:
        """Return a note if the samples are too few to tell the sampling error."""
        if len(unseen) < _FEWEST_BATCHES:
            return ["too few batches to tell how much the error varies on other inputs. Give 16"]
        counts = {
            name: sum(outputs[name].size for outputs in unseen)
            for name, first in unseen[0].items()
            if isinstance(first, np.ndarray) and first.dtype.kind in "biu"
        }
        return [
            f"{count:,} validation elements of {name!r} are too few to count a share of "
            f"{budget:g}. Give samples with {math.ceil(COUNTABLE / budget / _UNSEEN):,} or more"
            for name, count in counts.items()
            if 0 < count * budget < COUNTABLE / 2
        ][:1]


@dataclass
class Custom(Metric):
    """The user's function.

    One that counts answers, as accuracy does, reads 0 whenever the few samples near a decision
    boundary are missing. If the samples are too few for the budget, it is also called with each
    output's change magnified, which brings more answers within reach, and scaled back.
    """

    function: MetricFunction
    outputs: Sequence[str] | None = None
    _too_few: int = field(default=0, init=False)
    _is_smooth: bool = field(default=False, init=False)

    name = "your metric"
    keeps_outputs = True
    can_divide_batches = False
    allowance = None

    def guides(self, floats: int, others: int) -> list[bool]:
        return [False] * bool(floats) + [True]

    def error(self, results: Sequence[Result]) -> float:
        ordered = sorted(((r.expected(), r.actual()) for r in results), key=lambda p: p[0].index)
        value = self.function([pair[0] for pair in ordered], [pair[1] for pair in ordered])
        try:
            return np.inf if np.isnan(error := float(value)) else error
        except (TypeError, ValueError):
            raise ExportError(
                f"metric returned {type(value).__name__}. Return one number; lower is better."
            ) from None

    def bound(self, results: Sequence[Result], budget: float) -> float:
        bound = super().bound(results, budget)
        answers = sum(_answers(result.expected()) for result in results)
        if not answers or answers * budget >= COUNTABLE or not self._counts(results):
            return bound
        self._too_few = answers
        factor = magnification(answers, budget)
        return max(bound, super().bound([_magnified(r, factor) for r in results], budget) / factor)

    def _counts(self, results: Sequence[Result]) -> bool:
        """Tell a metric that moves in steps: it misses a small move of most batches' outputs."""
        if not self._is_smooth:
            some = results[:8]
            moved = sum(self.error([r]) != self.error([_magnified(r, 0.99)]) for r in some)
            self._is_smooth = 2 * moved > len(some)
        return not self._is_smooth and any(s[0] and s[2] for r in results for s in r.sums.values())

    def doubts(self, budget: float) -> list[str]:
        if not self._too_few or self._is_smooth:
            return []
        return [too_few(self._too_few, budget, math.ceil(COUNTABLE / (budget or 1) / _UNSEEN))]


def magnification(answers: int, budget: float) -> float:
    """Return by how much to magnify changes, so that the budget allows a countable number."""
    return max(1.0, COUNTABLE / (answers * budget)) if budget else 32.0


def too_few(answers: int, budget: float, needed: int) -> str:
    if not budget:
        return f"{answers:,} examples cannot show that no answer changes; only a lossless file can"
    return (
        f"{answers:,} validation examples are too few to count a loss of {budget:g}, so it was "
        f"extrapolated, with a margin. Give {needed:,} samples or more to have it counted"
    )


def _answers(outputs: Batch) -> int:
    """Return how many vectors of scores the float outputs have, at the least."""
    arrays = [a for a in outputs.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
    return min((math.prod(a.shape[: max(1, a.ndim - 1)]) for a in arrays), default=0)


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def as_logits(shares: np.ndarray) -> np.ndarray:
    """Undo a sigmoid. Near 0 and 1 it hides how large a change is."""
    clipped = shares.astype(np.float64).clip(1e-30, 1 - 1e-7)
    logits: np.ndarray = np.log(clipped / (1 - clipped))
    return logits


def _moved(before: np.ndarray, after: np.ndarray, factor: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        if factor > 1 and are_probabilities(before) and are_probabilities(after):
            old = as_logits(before)
            new = as_logits(after)
            moved = (1 / (1 + np.exp(-old - factor * (new - old)))).astype(after.dtype)
        else:
            moved = before + factor * (after - before)
    return np.where(np.isfinite(moved), moved, after)


def _magnified(result: Result, factor: float) -> Result:
    def actual() -> Batch:
        expected = result.expected()
        found = dict(result.actual())
        for name, array in found.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                found[name] = _moved(expected[name], array, factor)
        return found

    return Result(result.sums, result.tally, result.expected, actual)


@dataclass
class NextTokenKL(Metric):
    """The mean KL divergence of the next token's distribution, in nats, over real tokens."""

    logits: str = "logits"
    mask: str = "attention_mask"  # its last columns belong to the new tokens; it may be absent

    name = "KL divergence of the next token"
    power = 1
    # A model's own texts are easier for it: on other kinds the error is half as high again.
    allowance: float | None = 0.66
    aim, close_enough = 0.96, 0.9  # a tenth of it is worth under a tenth of a bit for each weight

    def __post_init__(self) -> None:
        self.outputs = [self.logits]

    def enough(self, batches: Sequence[Batch]) -> int:
        tokens = np.cumsum([np.sum(batch.get(self.mask, 32)) for batch in batches])
        return int(np.searchsorted(tokens, 128)) + 1

    def guides(self, floats: int, others: int) -> list[bool]:
        return [True]

    def tally(self, expected: Outputs, actual: Batch) -> np.ndarray:
        nats = kl(expected[self.logits], actual[self.logits])
        if (mask := expected.inputs.get(self.mask)) is not None:
            nats = nats[mask[:, mask.shape[1] - nats.shape[1] :] != 0]
        return np.array([nats.sum(), nats.size])

    def error(self, results: Sequence[Result]) -> float:
        nats, tokens = np.sum([result.tally for result in results], axis=0)
        return max(0.0, float(nats / max(tokens, 1))) if np.isfinite(nats) else np.inf


def kl(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the KL divergence in nats between the softmaxes of logits, along the last axis."""
    shape = expected.shape[:-1]
    width = expected.shape[-1]
    expected = expected.reshape(-1, width)
    actual = actual.reshape(-1, width)
    nats = np.empty(len(expected))
    step = max(1, (1 << 17) // width)
    for start in range(0, len(nats), step):  # in pieces that stay in the cache
        rows = slice(start, start + step)
        with np.errstate(invalid="ignore", over="ignore"):
            p, q = (a[rows].astype(np.float32) for a in (expected, actual))
            for logits in p, q:
                logits -= logits.max(1, keepdims=True)
                np.maximum(logits, -80, out=logits)  # no infinities, and no slow denormals
            shares = np.exp(p)
            total = shares.sum(1, dtype=np.float64)
            other = np.exp(q).sum(1, dtype=np.float64)
            p -= q
            p *= shares
            nats[rows] = p.sum(1, dtype=np.float64) / total + np.log(other / total)
    return nats.reshape(shape)
