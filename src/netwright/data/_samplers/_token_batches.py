"""Batches of like lengths under a budget of tokens, the same on every machine.

The items are sorted by length once, and cut into buckets of whole batches whose lengths lie
within 2% of each other. An epoch shuffles the items in each bucket, and the order of all batches.
So every epoch has as many batches, and any of them is computed without those before it.
"""

import numpy as np
from numpy.typing import ArrayLike

from netwright.data._checks import valid_seed, whole_number, whole_numbers
from netwright.data._order import Indices, derive_keys, permute, permute_each, random_bits
from netwright.data._samplers._sampler import BLOCK, ONE_RANK, Sampler, fingerprint
from netwright.errors import ArgumentError


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that fills each batch with items of like length, up to `max_tokens`.

    Each epoch has every item once, regroups those whose lengths are within 2% of each other, and
    shuffles the batches. Ranks deal out whole batches, and `len`, `take` and `position` count them.

    Args:
        lengths: The length of each item: a list, an array or a tensor.
        max_tokens: The most that a batch may cost: its number of items times the longest.
        seed: Picks the batches and their order. It must be the same on every rank.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
        pad: Repeat at most `world_size - 1` batches, so that all ranks get as many. With
            `False` each item comes exactly once.

    >>> sampler = nw.data.TokenBatchSampler([2, 9, 3, 10, 3], max_tokens=20, seed=0)
    >>> sorted(map(sorted, sampler))
    [[0, 2, 4], [1, 3]]
    """

    _kind = "TokenBatchSampler"

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = ONE_RANK,
        pad: bool = True,
    ) -> None:
        self._max_tokens = whole_number("max_tokens", max_tokens, 1)
        values = whole_numbers("lengths", lengths, "item")
        if (long := np.flatnonzero(values > self._max_tokens)).size:
            others = f", as do {len(long) - 1:,} more" if len(long) > 1 else ""
            raise ArgumentError(
                f"Item {long[0]} has length {values[long[0]]}, which exceeds max_tokens="
                f"{self._max_tokens}{others}. Truncate it, leave it out, or raise max_tokens."
            )
        self._fingerprint = fingerprint(values, f"largest {values.max(initial=0)}")
        self._by_length = longest_first(values)
        buckets = _buckets(-values[self._by_length], self._max_tokens)
        self._starts, self._counts, self._batch_sizes = np.array(buckets, np.int64).reshape(-1, 3).T
        batches = -(-self._counts // self._batch_sizes)
        self._first_batches = np.cumsum(batches) - batches
        super().__init__(int(batches.sum()), rank, world_size, pad)
        self._seed = valid_seed(seed)
        self._block_size = max(1, BLOCK // 2 * self._size // max(1, len(values)))

    def _check_size(self, size: int) -> None:
        if size != self._size:
            raise ArgumentError(
                f"TokenBatchSampler has {self._size:,} batches, and cannot be given another "
                "size. Build a new one for other lengths."
            )

    def _identity(self) -> dict[str, object]:
        return {"kind": self._kind, "lengths": self._fingerprint, "max_tokens": self._max_tokens}

    def _order(self, epoch: int, positions: Indices) -> Indices:
        return permute(derive_keys("token batches", self._seed, epoch), self._size, positions)

    def _items(self, epoch: int, position: int, count: int) -> list[list[int]]:
        return (
            [batch.tolist() for batch in self._batches(epoch, position, count, 1)] if count else []
        )

    def _batches(self, epoch: int, position: int, count: int, size: int) -> list[Indices]:
        buckets, firsts, sizes = self._spans(self._indices(epoch, position, count))
        ends = np.cumsum(sizes)
        places = np.arange(ends[-1]) + np.repeat(firsts - (ends - sizes), sizes)
        buckets = np.repeat(buckets, sizes)
        seeds = random_bits(derive_keys("token buckets", self._seed, epoch), buckets)
        places = permute_each(seeds, self._counts[buckets], places)
        return np.split(self._by_length[self._starts[buckets] + places], ends[:-1])

    def _samples(self, epoch: int, positions: range) -> int:
        *_, sizes = self._spans(self._order(epoch, np.array(positions, np.int64)))
        return int(sizes.sum())

    def _spans(self, batches: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each batch's bucket, its first place in that, and its size."""
        buckets = self._first_batches.searchsorted(batches, "right") - 1
        firsts = (batches - self._first_batches[buckets]) * self._batch_sizes[buckets]
        sizes = np.minimum(self._batch_sizes[buckets], self._counts[buckets] - firsts)
        return buckets, firsts, sizes


def longest_first(lengths: Indices) -> Indices:
    """Return the indices by descending length, and equal lengths by ascending index."""
    longest = lengths.max(initial=0)
    # NumPy sorts 16 bits by radix, several times as fast.
    return np.argsort((longest - lengths).astype(np.min_scalar_type(longest)), kind="stable")


def _buckets(negated: Indices, max_tokens: int) -> list[tuple[int, int, int]]:
    """Return each bucket's start, count and batch size, given the sorted, negated lengths."""
    buckets = []
    start = 0
    while start < len(negated):
        longest = -int(negated[start])
        batch_size = max_tokens // max(1, longest)
        alike = int(negated.searchsorted(longest // 50 - longest, "right")) - start
        count = min(max(1, alike // batch_size) * batch_size, len(negated) - start)
        buckets.append((start, count, batch_size))
        start += count
    return buckets
