"""How far apart two results are."""

from collections.abc import Mapping

import numpy as np


def distance(expected: object, actual: object) -> float:
    """Return the relative L2 distance of floats, or else the share of elements that differ."""
    return from_sums(*squared_distance(expected, actual), of_floats=is_float(expected))


def from_sums(difference: float, reference: float, *, of_floats: bool) -> float:
    """Return `distance` from the results of `squared_distance`, summed over any batches."""
    if not difference or not reference:
        return np.inf if difference else 0.0
    return float((difference / reference) ** (0.5 if of_floats else 1))


def is_float(result: object) -> bool:
    return any(_is_float_array(array) for array in _leaves(result))


def adds_nan(expected: object, actual: object) -> bool:
    """Say whether a result has NaN or infinity where the expected one has a number."""
    before, after = (
        [np.isfinite(array) for array in _leaves(result) if _is_float_array(array)]
        for result in (expected, actual)
    )
    if [mask.shape for mask in before] != [mask.shape for mask in after]:
        return all(map(np.all, before)) and not all(map(np.all, after))
    return any((old & ~new).any() for old, new in zip(before, after, strict=True))


def _is_float_array(array: np.ndarray) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def _leaves(result: object) -> list[np.ndarray]:
    """Flatten what an output can be: a tensor, a sequence, a map or nothing."""
    if isinstance(result, Mapping):
        return [np.asarray(list(result.values()))]
    if isinstance(result, list):
        return [leaf for item in result for leaf in _leaves(item)]
    return [] if result is None else [np.asarray(result)]


def squared_distance(expected: object, actual: object) -> tuple[float, float]:
    """Return the numerator and the denominator of `distance`, which add up over batches.

    Another shape, or a NaN or an infinity in a new place, is infinitely far.
    """
    left = _leaves(expected)
    right = _leaves(actual)
    if [array.shape for array in left] != [array.shape for array in right]:
        return np.inf, 1.0
    difference = reference = 0.0
    for a, b in zip(left, right, strict=True):
        if not _is_float_array(a):
            difference = difference + np.count_nonzero(a != b)
            reference = reference + a.size
            continue
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        a = a.ravel()
        b = b.ravel()
        for start in range(0, a.size, 1 << 16):  # in pieces that stay in the cache
            x, y = (array[start : start + (1 << 16)].astype(wide) for array in (a, b))
            if not (finite := np.isfinite(x)).all():
                if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
                    return np.inf, 1.0
                x = x[finite]
                y = y[finite]
            y = y - x
            difference += np.einsum("i,i", y, y.conj()).real
            reference += np.einsum("i,i", x, x.conj()).real
    return (float(difference) if np.isfinite(difference) else np.inf), float(reference)
