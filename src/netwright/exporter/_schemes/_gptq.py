"""Turn a matrix into integer codes, given each element's step.

With the second moments of a layer's input, each column's error is compensated in the columns still
to be quantised (GPTQ, Frantar et al. 2022, in the LDL form of Chee et al. 2023).
"""

from typing import NamedTuple

import numpy as np

_COLUMNS_AT_ONCE = 64

Bound = np.ndarray | np.float32 | float


class Compensation(NamedTuple):
    """How quantisation errors pass from column to column, and what each costs in the end."""

    order: np.ndarray
    shares: np.ndarray  # [column, earlier], both in `order`
    costs: np.ndarray  # by column; their mean is 1

    def plain_costs(self) -> np.ndarray:
        """Return what an error in each column costs if nothing compensates for it."""
        costs = np.empty_like(self.costs)
        costs[self.order] = np.einsum("j,ji,ji->i", self.costs[self.order], *[self.shares] * 2)
        return costs


def compensation(
    moments: np.ndarray, count: int, *, is_shared: bool = False
) -> Compensation | None:
    """Factor the sum of `count` inputs' outer products. Return None if they show nothing.

    `is_shared` says that the weight is also used in a way that `moments` does not cover.
    """
    diagonal = np.diag(moments).astype(np.float64)
    if not np.isfinite(moments).all() or not diagonal.any():
        return None
    # Few vectors show correlations that are not there, so trust those less. The median, not the
    # mean, is the typical input: a few of a transformer's are hundreds of times larger.
    typical = np.median(diagonal[diagonal > 0])
    doubt = 0.002 + 0.3 * len(moments) / (len(moments) + count)
    extra = doubt * typical + 1e-4 * diagonal
    if is_shared:  # there, every column's own error counts
        extra += typical
    damped = moments.copy()
    damped[np.diag_indices_from(damped)] += extra
    # Columns with large inputs go first, while many others are left to make up for them.
    order = np.argsort(-np.diag(damped), kind="stable")
    backwards = order[::-1]
    try:
        lower = np.linalg.cholesky(damped[np.ix_(backwards, backwards)].astype(np.float64))
    except np.linalg.LinAlgError:
        return None
    pivots = np.diag(lower).copy()
    lower /= pivots
    costs = np.empty(len(pivots), np.float32)
    costs[backwards] = pivots**2 / np.mean(pivots**2)
    return Compensation(order, np.ascontiguousarray(lower[::-1, ::-1].T, np.float32), costs)


def inverse(steps: np.ndarray) -> np.ndarray:
    usable = np.abs(steps) > np.finfo(np.float32).tiny
    result: np.ndarray = np.divide(1, steps, out=np.zeros_like(steps), where=usable)
    return result


def to_codes(
    matrix: np.ndarray, steps: np.ndarray, low: Bound, high: Bound, gptq: Compensation | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes, as floats from `low` to `high`, and each row's squared error.

    `matrix` is float32 [rows, columns]. The other arrays broadcast against it.
    """
    if gptq is None:
        codes = np.rint(matrix * inverse(steps)).clip(low, high)
        return codes, np.square(matrix - codes * steps, dtype=np.float64).sum(1)
    order, shares, _ = gptq

    def by_column(array: Bound) -> np.ndarray:
        flipped = np.atleast_2d(np.asarray(array, np.float32)).T
        return np.ascontiguousarray(flipped[order] if len(flipped) > 1 else flipped)

    weights = by_column(matrix)
    steps = by_column(steps)
    steps, inverses, lows, highs = (
        np.broadcast_to(array, weights.shape)
        for array in (steps, inverse(steps), by_column(low), by_column(high))
    )
    codes, errors, targets = (np.empty_like(weights) for _ in range(3))
    for start in range(0, len(weights), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        targets[block] = weights[block] + shares[block, :start] @ errors[:start]
        for column in range(len(weights))[block]:
            target = targets[column]
            code = codes[column]
            target += shares[column, start:column] @ errors[start:column]
            np.rint(target * inverses[column], out=code)
            np.minimum(np.maximum(code, lows[column], out=code), highs[column], out=code)
            np.subtract(weights[column], code * steps[column], out=errors[column])
    targets -= codes * steps
    loss = gptq.costs[order].astype(np.float64) @ np.square(targets, dtype=np.float64)
    return codes[np.argsort(order)].T, loss
