"""Which reader gets which samples of a sharded dataset, and in what order. Arithmetic only.

An epoch lays its shards end to end. What remains of that sequence is cut into one contiguous
share for each rank, and each share into *lanes*, one for each worker that reads. A rank takes
batches from its lanes in turn. A lane is shuffled in windows of `buffer` samples.

A *stage* is a stretch of an epoch on one topology. Its numbers determine what it has handed
out at any position, so the next stage deals exactly the rest, and a state is just the list of
stages. All of this is part of the stored format, and never changes.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from netwright.data._checks import Count
from netwright.data._order import MAX_SIZE, Indices, derive_keys, permute, random_bits

_GROUP = 1024  # shards

Readers = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIZE)]


class Stage(NamedTuple):
    start: int  # how many samples of the epoch earlier stages handed out
    ranks: Readers
    lanes: Readers  # of each rank
    batch_size: Size
    buffer: Size
    shards: Count = 0  # how many there were, if more have been added since

    def row(self) -> list[int]:
        return list(self if self.shards else self[:-1])


class Catalogue:
    """The shards' sizes, and a fixed random split of the shards into groups.

    An epoch shuffles the groups and the shards in each, so finding a position takes the sums of
    the groups and the sizes in one of them, and not a pass over a million shards.

    `parts` are the numbers at which shards were added during the epoch. Those come after the rest.
    """

    def __init__(self, sizes: Indices, parts: tuple[int, ...], *, shuffle: bool) -> None:
        self.sizes = sizes
        self.shuffle = shuffle
        self.total = int(sizes.sum())
        self.groups: list[Indices] = []
        self.first_groups = [0]  # of each part
        for start, stop in itertools.pairwise([0, *parts, len(sizes)]):
            members = start + self.order(stop - start, "groups")
            self.groups += np.split(members, range(_GROUP, len(members), _GROUP))
            self.first_groups.append(len(self.groups))
        self.group_sizes = np.array([sizes[group].sum() for group in self.groups])

    def order(self, size: int, *key: object) -> Indices:
        in_order = np.arange(size, dtype=np.int64)
        return permute(derive_keys(*key), size, in_order) if self.shuffle else in_order


class Layout:
    """An epoch's shards, end to end."""

    def __init__(self, catalogue: Catalogue, seed: int, epoch: int) -> None:
        self.catalogue = catalogue
        self.key = seed, epoch
        self._groups = np.concatenate(
            [
                start + catalogue.order(stop - start, "shard groups", *self.key)
                for start, stop in itertools.pairwise(catalogue.first_groups)
            ]
        )
        self._starts = _starts(catalogue.group_sizes[self._groups])

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the shard at each of some ascending positions, and the offset in that shard."""
        shards = np.empty_like(positions)
        offsets = np.empty_like(positions)
        slots = self._starts.searchsorted(positions, "right") - 1
        for slot in np.unique(slots):
            part = slots == slot
            group = self._groups[slot]
            members = self.catalogue.groups[group]
            members = members[self.catalogue.order(len(members), "shards", *self.key, group)]
            starts = _starts(self.catalogue.sizes[members])
            inside = positions[part] - self._starts[slot]
            found = starts.searchsorted(inside, "right") - 1
            shards[part] = members[found]
            offsets[part] = inside - starts[found]
        return shards, offsets


class Deal:
    """One stage's lanes. Its *places* number the samples that were left when it began."""

    def __init__(self, layout: Layout, stage: Stage, earlier: Sequence[Stage] = ()) -> None:
        self.layout = layout
        self.stage = stage
        self._earlier = [Deal(layout, it) for it in earlier]
        catalogue = layout.catalogue
        self.total = int(catalogue.sizes[: stage.shards].sum()) if stage.shards else catalogue.total
        self.sizes = self._taken(self.total)
        self.starts = _starts(self.sizes)
        self._keys = derive_keys("window", *layout.key, stage.start)

    def shuffled(self, lane: int, first: int, stop: int) -> Indices:
        """Return a lane's offsets in the order they are handed out. `first` begins a window."""
        offsets = np.arange(first, min(stop, self.sizes[lane]), dtype=np.int64)
        bits = random_bits(self._keys, offsets + self.starts[lane])
        if len(offsets) <= self.stage.buffer:
            return offsets[np.argsort(bits)]
        return offsets[np.lexsort((bits, offsets // self.stage.buffer))]

    def locate(self, places: Indices) -> tuple[Indices, Indices]:
        """Return the shards and offsets of some ascending places."""
        for later, earlier in itertools.pairwise([self, *reversed(self._earlier)]):
            places = earlier._left_over(later.stage.start, places)
        return self.layout.locate(places)

    def _left_over(self, position: int, places: Indices) -> Indices:
        """Return our places for the ascending `places` of a stage that begins at `position`."""
        places, added = np.split(places, [places.searchsorted(self.total - position)])
        taken = self._taken(position)
        width = self.stage.buffer
        starts = _starts(self.sizes - taken)
        lanes = starts.searchsorted(places, "right") - 1
        offsets = places - starts[lanes] + taken[lanes]
        # A window that was begun has gaps: what is left of it is the end of its shuffle.
        is_begun = offsets // width * width < taken[lanes]
        for lane in np.unique(lanes[is_begun]).tolist():
            part = is_begun & (lanes == lane)
            done = int(taken[lane])
            first = done // width * width
            rest = np.sort(self.shuffled(lane, first, first + width)[done - first :])
            offsets[part] = rest[offsets[part] - done]
        return np.concatenate([offsets + self.starts[lanes], added + position - self.stage.start])

    def _taken(self, position: int) -> Indices:
        """Return how many samples each lane has handed out at a position of the epoch."""
        start, ranks, lanes, batch_size, *_ = self.stage
        by_rank = (position - start + ranks - 1 - np.arange(ranks, dtype=np.int64)) // ranks
        rounds, rest = np.divmod(by_rank[:, None], lanes * batch_size)
        last = (rest - np.arange(lanes) * batch_size).clip(0, batch_size)
        taken: Indices = (rounds * batch_size + last).ravel()
        return taken


def first_useful(
    layout: Layout, earlier: Sequence[Stage], choices: Sequence[Stage], skipped: float
) -> Stage:
    """Return the first stage that skips at most so many samples for each used, or else the last.

    A lane that begins inside a shard must go through that shard from its start.
    """
    unshuffled = [before._replace(buffer=1) for before in earlier]  # near enough, and quick
    for stage in choices[:-1]:
        deal = Deal(layout, stage, unshuffled)
        _, offsets = deal.locate(deal.starts[deal.sizes > 0])
        if sum(offsets.tolist()) <= skipped * (layout.catalogue.total - stage.start):
            return stage
    return choices[-1]


def _starts(sizes: Indices) -> Indices:
    return np.cumsum(sizes) - sizes
