"""Weighted sampling in float64, for any number of items, the same on every machine."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netwright.data._checks import valid_seed, whole_number
from netwright.data._order import Indices, derive_keys, random_bits
from netwright.data._samplers._sampler import BLOCK, ONE_RANK, Sampler, fingerprint
from netwright.errors import ArgumentError

Floats = NDArray[np.float64]


class WeightedSampler(Sampler[int]):
    """Draws indices with probabilities in proportion to their weights.

    Args:
        weights: One finite weight of zero or more per item: a list, an array or a tensor.
        num_samples: How many indices all ranks together draw in an epoch.
        seed: Picks the draws. It must be the same on every rank.
        replacement: Whether an index can come more than once in an epoch. Without
            replacement, starting or resuming an epoch takes one pass over the weights.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
        pad: Repeat at most `world_size - 1` draws, so that all ranks get as many.

    >>> list(nw.data.WeightedSampler([1, 0, 3], 6, seed=0))
    [0, 2, 2, 2, 2, 2]
    """

    _kind = "WeightedSampler"

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int,
        *,
        seed: int,
        replacement: bool = True,
        rank: int = 0,
        world_size: int = ONE_RANK,
        pad: bool = True,
    ) -> None:
        super().__init__(whole_number("num_samples", num_samples), rank, world_size, pad)
        self._seed = valid_seed(seed)
        self._replacement = bool(replacement)
        values = valid_weights(weights, "item")
        self._fingerprint = fingerprint(values, f"largest {values.max():.6g}")
        values /= values.max()  # so that their sum cannot overflow
        self._drawable = int(np.count_nonzero(values))
        self._check_size(self._size)
        self._table = np.cumsum(values, out=values) if replacement else values
        self._ranking: tuple[tuple[int, ...], Indices] | None = None

    def _check_size(self, size: int) -> None:
        if not self._replacement and size > self._drawable:
            raise ArgumentError(
                f"WeightedSampler cannot draw {size:,} samples without replacement from "
                f"{self._drawable:,} weights above zero. Draw fewer, or pass replacement=True."
            )

    def _identity(self) -> dict[str, object]:
        return {
            "kind": self._kind,
            "weights": self._fingerprint,
            "num_samples": self._size,
            "replacement": self._replacement,
        }

    def _order(self, epoch: int, positions: Indices) -> Indices:
        keys = derive_keys("weighted", self._seed, epoch, self._size)
        if self._replacement:
            targets = _uniform(keys, positions) * self._table[-1]
            # Searching in ascending order keeps the table's upper levels in the cache.
            ascending = np.argsort(targets)
            indices = np.empty_like(positions)
            indices[ascending] = np.searchsorted(self._table, targets[ascending], side="right")
            return indices
        if self._ranking is None or self._ranking[0] != keys:
            self._ranking = keys, _race(keys, self._table, self._size)
        return self._ranking[1][positions]


def valid_weights(weights: Any, each: str) -> Floats:
    """Return a copy of the weights in float64."""
    if hasattr(weights, "detach"):
        weights = weights.detach().cpu().double().numpy()
    try:
        values = np.array(weights, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"weights must be numbers, one per {each}: {error}") from None
    if values.ndim != 1:
        raise ArgumentError(f"weights has shape {values.shape}. Give one weight per {each}.")
    if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise ArgumentError(
            f"weights[{bad[0]}] is {values[bad[0]]}, but weights must be finite and not negative."
        )
    if not values.any():
        raise ArgumentError("weights has no value above zero, so nothing can be drawn.")
    return values


def _uniform(keys: tuple[int, ...], positions: Indices) -> Floats:
    """Return a random number strictly between 0 and 1 for each position."""
    return ((random_bits(keys, positions) >> 12).astype(np.float64) + 0.5) * 2.0**-52


def _race(keys: tuple[int, ...], weights: Floats, count: int) -> Indices:
    """Return the first `count` items to arrive, after exponential waits with rates `weights`.

    That is the same in distribution as drawing one item after another without replacement.
    """
    waits = np.empty_like(weights)
    for start in range(0, len(weights), BLOCK):
        rates = weights[start : start + BLOCK]
        items = np.arange(start, start + len(rates), dtype=np.int64)
        with np.errstate(divide="ignore", over="ignore"):
            wait = -_log(_uniform(keys, items)) / rates
        # A wait that overflowed must still come before that of a zero weight.
        np.minimum(wait, np.finfo(np.float64).max, out=wait, where=rates > 0)
        waits[start : start + BLOCK] = wait
    arrived = np.flatnonzero(waits <= np.partition(waits, count - 1)[count - 1])
    return arrived[np.argsort(waits[arrived], kind="stable")[:count]].astype(np.int64)


def _log(values: Floats) -> Floats:
    """Return natural logarithms, using only operations that IEEE 754 rounds exactly.

    The last bit of `np.log` depends on the CPU and on NumPy's version, and among millions of
    waits one bit can swap two items.
    """
    _, exponent = np.frexp(values * math.sqrt(0.5))
    fraction = np.ldexp(values, -exponent)  # between sqrt(1/2) and sqrt(2)
    ratio = (fraction - 1) / (fraction + 1)
    square = ratio * ratio
    series = np.zeros_like(values)
    for power in range(19, 0, -2):
        series *= square
        series += 2 / power
    logarithms: Floats = series * ratio + exponent * 0.6931471805599453
    return logarithms
