"""The loss of top-1 accuracy, bounded for unseen data by its sampling error."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netwright.errors import ArgumentError
from netwright.exporter._search._metrics import (
    Batch,
    Metric,
    Outputs,
    Result,
    Split,
    are_probabilities,
    as_logits,
    magnification,
    too_few,
)

_Z = 2.33  # standard errors; 99%, one-sided
_VALIDATING = 0.625
_IGNORED = -100  # PyTorch's ignore_index


class Accuracy(Metric):
    """Top-1 accuracy of the first output. A tally has a row for each labelled example.

    The other outputs have no labels, so the budget bounds their relative L2 distance.
    """

    name = "loss of top-1 accuracy"
    aim, close_enough = 0.95, 0.85  # counts are too coarse to come closer

    allowance = None

    def __init__(self, labels: Sequence[np.ndarray]) -> None:
        self._labels = labels
        self._validated = 0
        self._are_probabilities = True

    def split(self, count: int) -> Split:
        """Counting answers takes many more samples than calibrating does."""
        if count < 4:
            return super().split(count)
        return Split.of(
            count, range(1, count, 8), [n for n in range(count) if n % 4 and n % 8 != 1]
        )

    def enough(self, batches: Sequence[Batch]) -> int:
        rows = np.cumsum([max(map(len, map(np.atleast_1d, batch.values()))) for batch in batches])
        return int(np.searchsorted(rows, 64)) + 1

    def guides(self, floats: int, others: int) -> list[bool]:
        return [not floats]

    def check(self, expected: Outputs) -> None:
        name, scores = next(iter(expected.items()))
        labels = self._labels[expected.index]
        where = f"labels[{expected.index}]"
        if not isinstance(scores, np.ndarray) or not scores.ndim or not labels.ndim:
            raise ArgumentError(
                f"accuracy needs a row of {name!r} and of {where} for each example. Put the "
                "classes' scores first in outputs, and give one array of labels for each batch."
            )
        own = self._own(expected)
        scores = _class_scores(scores, own)
        if scores is None:
            raise ArgumentError(
                f"{where} has shape {list(labels.shape)}, which does not fit the first output, "
                f"{name!r}, of shape {list(expected[name].shape)}. Give one class number for each "
                "row of scores, or put the scores first in outputs."
            )
        if scores.dtype.kind != "f":
            return
        self._are_probabilities &= are_probabilities(scores)
        real = own[own != _IGNORED]
        classes = max(2, scores.shape[-1])
        if ((real < 0) | (real >= classes)).any():
            raise ArgumentError(
                f"{where} has classes {real.min()} to {real.max()}, but {name!r} scores "
                f"{classes}. Number them from 0; {_IGNORED} marks what to ignore."
            )

    def _own(self, expected: Outputs) -> np.ndarray:
        labels = self._labels[expected.index]
        if expected.rows is None:
            return labels
        return labels[expected.rows[0]] if len(labels) == expected.rows[1] else labels

    def tally(self, expected: Outputs, actual: Batch) -> np.ndarray:
        """Return by example: answers lost, and the magnification at which the answer changes."""
        name = next(iter(expected))
        labels = self._own(expected)
        real = labels != _IGNORED
        before, after = (_class_scores(outputs[name], labels) for outputs in (expected, actual))
        assert before is not None
        assert after is not None
        before = before[real]
        after = after[real]
        labels = labels[real]
        if before.dtype.kind != "f":
            old = before[:, 0]
            new = after[:, 0]
            reach = np.where(old != new, 1, np.inf)
        else:
            if self._are_probabilities:
                before = as_logits(before)
                after = as_logits(after)
            if before.shape[1] == 1:  # one score, for two classes
                before, after = (np.pad(a, [(0, 0), (1, 0)]) for a in (before, after))
            old = before.argmax(1)
            new = after.argmax(1)
            margins, now = (
                np.take_along_axis(a, old[:, None], 1) - a.astype(np.float64)
                for a in (before, after)
            )
            with np.errstate(all="ignore"):
                reach = np.where(now < margins, margins / (margins - now), np.inf).min(1)
        return np.stack([(old == labels).astype(float) - (new == labels), reach], axis=1)

    def error(self, results: Sequence[Result]) -> float:
        lost = np.concatenate([result.tally for result in results])[:, 0]
        return float(lost.mean()) if lost.size else 0.0

    def worst(self, results: Sequence[Result]) -> float:
        others = _other_outputs(results)
        return max(self.error(results), Metric().error(others)) if others else self.error(results)

    def bound(self, results: Sequence[Result], budget: float) -> float:
        others = _other_outputs(results)
        return max(
            self._loss_bound(results, budget), Metric().bound(others, budget) if others else 0
        )

    def _loss_bound(self, results: Sequence[Result], budget: float) -> float:
        """Bound the loss by the labels, or by the answers that change, whichever shows less."""
        lost, reach = np.concatenate([result.tally for result in results]).T
        if not (count := len(lost)):
            return np.inf
        self._validated = count
        # Lucky gains prove nothing: a model is not expected to improve.
        counted = (max(lost.sum(), 0) + _margin(np.count_nonzero(lost))) / count
        if not all(next(iter(result.sums.values()))[2] for result in results):
            return float(counted)  # class numbers cannot be magnified
        factor = magnification(count, budget)
        near = np.count_nonzero(reach <= factor)
        changed = (near + (_margin(near) if budget else 0)) / (count * factor)
        return max(float(lost.mean()), float(min(counted, changed)))

    def doubts(self, budget: float) -> list[str]:
        if not self._validated or self._validated * budget >= _margin(0):
            return []
        needed = math.ceil(_margin(0) / (budget or 1) / _VALIDATING)
        return [too_few(self._validated, budget, needed)]

    def remarks(self, unseen: Sequence[Outputs], budget: float) -> list[str]:
        others = list(unseen[0])[1:]
        return [f"the budget also bounds the relative L2 distance of {others}"] if others else []


def _other_outputs(results: Sequence[Result]) -> list[Result]:
    """Return the results without their first output, or none if that is the only one."""
    return [replace(r, sums=dict(list(r.sums.items())[1:])) for r in results if len(r.sums) > 1]


def _margin(events: int | np.integer) -> float:
    """Return how far above a count of rare events its expectation may lie (the score bound)."""
    return _Z**2 / 2 + _Z * math.sqrt(events + _Z**2 / 4)


def _class_scores(scores: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Return the scores as [*labels.shape, classes], where class numbers count as one."""
    if scores.size == labels.size and len(scores) == len(labels):
        return scores.reshape(*labels.shape, 1)
    if scores.dtype.kind != "f":
        return None
    if scores.shape[:-1] == labels.shape:
        return scores
    if scores.shape[:1] + scores.shape[2:] == labels.shape:  # classes second, as in segmentation
        return np.moveaxis(scores, 1, -1)
    fits = scores.shape[:1] == labels.shape[:1] and labels.size == len(labels)
    if fits and sum(size > 1 for size in scores.shape[1:]) == 1:
        return scores.reshape(*labels.shape, -1)
    return None
