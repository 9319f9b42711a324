"""Mix sources by weight, with the proportions kept at every point of an epoch.

Which source a position draws from, and how many draws that source has had, are computed from the
position alone. The sources are the leaves of a Huffman tree, and each fork passes its draws to
its two branches in proportion, off by less than one. The forks' errors shrink on the way down to
a leaf, so they add up to less than two. Where an epoch's shares are not whole numbers, a fork also
carries its error into the next epoch. All of it is integer arithmetic, and never changes.
"""

import heapq
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netwright.data._checks import valid_seed, whole_number, whole_numbers
from netwright.data._order import Bits, Indices, derive_keys, permute_each, random_bits
from netwright.data._samplers._sampler import ONE_RANK, Sampler, fingerprint
from netwright.data._samplers._weighted import valid_weights
from netwright.errors import ArgumentError

_MOST_SAMPLES = 2**53  # so that shares of 64 bits are exact enough
_ONE = 2**64
_HALF = 2**63
_FEW = 2000  # draws an epoch, from which on rounding them costs a source less than 0.1%


class MixtureSampler(Sampler[int]):
    """Yields indices into a `ConcatDataset`, drawing from its sources in fixed proportions.

    At any point of an epoch, all ranks together have drawn each source's share to within about two
    samples, and shares that are not whole numbers even out over the epochs. A source is used up, in
    a new random order, before any of it repeats, and the next epoch continues where this one
    stopped. Memory and the time to resume do not grow with the sizes.

    Args:
        sizes: The length of each source.
        weights: Each source's share of the samples, whatever its size. They need not sum to 1.
        num_samples: How many indices all ranks together draw in an epoch.
        seed: Picks the order. It must be the same on every rank.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
        pad: Repeat at most `world_size - 1` draws, so that all ranks get as many.

    >>> sampler = nw.data.MixtureSampler([1000, 10], [3, 1], 400, seed=0)
    >>> sum(index >= 1000 for index in sampler)
    100
    """

    _kind = "MixtureSampler"
    _block_size = 4096
    _spans_epochs = True

    def __init__(
        self,
        sizes: ArrayLike,
        weights: ArrayLike,
        num_samples: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = ONE_RANK,
        pad: bool = True,
    ) -> None:
        num_samples = whole_number("num_samples", num_samples, 0, _MOST_SAMPLES)
        super().__init__(num_samples, rank, world_size, pad)
        self._seed = valid_seed(seed)
        self._sizes = whole_numbers("sizes", sizes, "source")
        shares = valid_weights(weights, "source")
        if len(shares) != len(self._sizes):
            raise ArgumentError(
                f"There are {len(self._sizes):,} sizes and {len(shares):,} weights. "
                "Give one of each for every source."
            )
        if (empty := np.flatnonzero((self._sizes == 0) & (shares > 0))).size:
            raise ArgumentError(
                f"Source {empty[0]} is empty, but its weight is {shares[empty[0]]:g}. "
                "Give it the weight 0, or leave it out."
            )
        scaled = shares / shares.max()  # so that their sum cannot overflow
        self._shares = scaled / scaled.sum()
        self._may_carry = True  # a state of release 0.2 goes on with the same draws in each epoch
        total = whole_number("The sum of sizes", sum(self._sizes.tolist()))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._schedule = _Schedule(shares.tolist())
        self._sources = {
            "sizes": _summary(self._sizes, f"{total} in all"),
            "weights": _summary(shares, f"largest {shares.max():.6g}"),
        }

    def _check_size(self, size: int) -> None:
        whole_number("size", size, 0, _MOST_SAMPLES)

    def _identity(self) -> dict[str, object]:
        return {"kind": self._kind, **self._sources, "num_samples": self._size}

    def _description(self) -> dict[str, object]:
        return super()._description() | ({"rounding": "carried"} if self._carries() else {})

    def _adopt(self, saved: Mapping[str, object], position: int, owner: str) -> None:
        super()._adopt(saved, position, owner)
        self._may_carry = "rounding" in saved

    def _carries(self) -> bool:
        due = self._shares * self._size
        return self._may_carry and bool(((due < _FEW) & (abs(due - due.round()) > 1e-9)).any())

    def _order(self, epoch: int, positions: Indices) -> Indices:
        sources, lows, widths, places = np.empty((4, len(positions)), np.int64)
        names = np.empty(len(positions), np.uint64)
        keys = derive_keys("mixture", self._seed, epoch)
        carries = self._carries()
        total = self._size
        root = _Branch(epoch * total * carries, total, total, np.arange(len(positions)), positions)
        for source, (before, per_epoch, most, where, draws) in self._schedule.draws(keys, root):
            size = int(self._sizes[source])
            if not carries:
                before = epoch * per_epoch
                most = per_epoch
            low, high, place = _stretches(size, per_epoch, most, before % size, draws)
            sources[where] = source
            lows[where] = low % size
            widths[where] = high - low
            places[where] = place - low
            names[where] = low.astype(np.uint64) + np.uint64(before // size * size % _ONE)
        seeds = random_bits(derive_keys("mixture sources", self._seed), sources)
        stretches = random_bits(derive_keys("mixture stretches", self._seed), names) + seeds
        on_ring = lows + permute_each(stretches, widths, places)
        return self._starts[sources] + permute_each(seeds, self._sizes[sources], on_ring)


def _stretches(
    size: int, per_epoch: int, most: int, first: int, draws: Indices
) -> tuple[Indices, Indices, Indices]:
    """Return the bounds of the stretch that each draw is shuffled in, and its place.

    A source's items stand on a ring in a random order, and its draws go round that ring from one
    epoch to the next. This epoch begins at place `first`, and none has more than `most` draws.
    Each lap is shuffled anew, in stretches cut so that nothing repeats too soon, whether one counts
    from the run's start or the epoch's.
    """
    places = first + draws
    lap = places - places % size
    if 2 * most <= size:  # an epoch that spans two laps takes from different halves
        middle = lap + size // 2
        is_late = places >= middle
        return np.where(is_late, middle, lap), np.where(is_late, lap + size, middle), places
    own_lap = places - draws % size
    high = np.minimum(np.minimum(lap, own_lap) + size, first + per_epoch)
    return np.maximum(lap, own_lap), high, places


class _Fork(NamedTuple):
    lighter: int  # sources are numbered first, and forks after them
    heavier: int
    share: int  # the lighter branch's, in units of 2**-64


class _Branch(NamedTuple):
    """The draws that reach a fork or a source."""

    before: int  # in earlier epochs
    total: int  # in this one
    most: int  # in any
    where: Indices  # which of the positions asked for
    draws: Indices  # and their numbers among this epoch's


class _Schedule:
    """Says which source each position of an epoch draws from."""

    def __init__(self, weights: list[float]) -> None:
        self._forks: dict[int, _Fork] = {}
        heap = [(Fraction(weight), node) for node, weight in enumerate(weights) if weight]
        masses = {node: weight for weight, node in heap}
        heapq.heapify(heap)
        while len(heap) > 1:
            light, lighter = heapq.heappop(heap)
            heavy, heavier = heapq.heappop(heap)
            node = len(weights) + len(self._forks)
            self._forks[node] = _Fork(lighter, heavier, max(1, light * _ONE // (light + heavy)))
            masses[node] = light + heavy
            heapq.heappush(heap, (masses[node], node))
        self._root = heap[0][1]
        # A strictly regular pattern could give a rank one source only, so a fork moves each draw
        # at random. It is then off by up to (1 + jitter) / 2, and we allow what the bound of two
        # leaves room for. `gains` says how much of all forks' errors reaches a node, in 2**-32.
        gains = {self._root: 0}
        for node, fork in reversed(self._forks.items()):
            for branch in fork[:2]:
                gains[branch] = 2**32 - (-gains[node] * masses[branch] // masses[node])
        worst = max(2**32, *gains.values())
        self._jitter = min(2**16, 39 * 2**48 // (10 * worst) - 2**16)  # in 2**-16

    def draws(self, keys: tuple[int, ...], root: _Branch) -> Iterator[tuple[int, _Branch]]:
        """Yield each source that has some of the root's draws."""
        stack = [(self._root, root)]
        while stack:
            node, branch = stack.pop()
            before, total, most, where, draws = branch
            if not len(where):
                continue
            if (fork := self._forks.get(node)) is None:
                yield node, branch
                continue
            earlier = (before * fork.share + _HALF - 1) >> 64
            now = (((before + total) * fork.share + _HALF - 1) >> 64) - earlier
            counts = np.concatenate([draws, draws + 1])
            passed = self._passed(derive_keys(*keys[:2], node), fork.share, total, counts)
            low, high = np.split(passed.clip(counts + (now - total), now), 2)
            light = high > low
            fewest, rest = divmod(most * fork.share, _ONE)
            lighter = _Branch(earlier, now, fewest + bool(rest), where[light], low[light])
            heavier = _Branch(
                before - earlier, total - now, most - fewest, where[~light], (draws - low)[~light]
            )
            stack += [(fork.lighter, lighter), (fork.heavier, heavier)]

    def _passed(self, keys: tuple[int, ...], share: int, total: int, counts: Indices) -> Indices:
        """Return how many of a fork's first `counts` draws go to its lighter branch."""
        whole, fraction = _multiply(counts.view(np.uint64), share)
        threshold = (random_bits(keys, whole) >> 16) * np.uint64(self._jitter)
        threshold += np.uint64(_HALF - (self._jitter << 47))
        threshold[whole == total * share >> 64] = _HALF  # the epoch's total is rounded, not drawn
        # The cap keeps two of the branch's draws from falling on one position.
        passed = whole + (fraction > np.minimum(threshold, np.uint64(_ONE - share)))
        return passed.astype(np.int64)


def _multiply(values: Bits, factor: int) -> tuple[Bits, Bits]:
    """Return the upper and the lower 64 bits of each product."""
    mask = np.uint64(2**32 - 1)
    upper, lower = map(np.uint64, divmod(factor, 2**32))
    high = values >> 32
    low = values & mask
    middle = high * lower + (low * lower >> 32)
    carried = low * upper + (middle & mask)
    return high * upper + (middle >> 32) + (carried >> 32), values * np.uint64(factor)


def _summary(values: np.ndarray, figure: str) -> str:
    """Spell a few values out, and many by their hash."""
    return str(values.tolist()) if len(values) <= 8 else fingerprint(values, figure)
