"""Samplers that resume in the middle of an epoch.

An epoch is one global order, which depends only on the seed, the epoch and the size. Ranks deal
it out in turn and count their position in it together, so restoring replays nothing and works
on any number of ranks.

>>> sampler = nw.data.SequentialSampler(10, rank=1, world_size=2)
>>> sampler.take(2), sampler.position
([1, 3], 4)
"""

import hashlib
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, NoReturn, NotRequired, TypedDict, TypeVar

import numpy as np

from netwright.data._checks import (
    STATE_VERSION,
    Count,
    check_layout,
    check_same,
    valid_seed,
    whole_number,
)
from netwright.data._cursor import Cursor, Progress
from netwright.data._order import Indices, derive_keys, permute
from netwright.errors import ArgumentError, StateError

BLOCK = 16384  # indices computed at a time: enough to hide NumPy's overhead, and fits the cache

T = TypeVar("T")


class _Layout(TypedDict):
    seed: NotRequired[int]
    epoch: Count
    position: Count


class _Default(int):
    """Tells a default from the same number given on purpose."""


ONE_RANK: int = _Default(1)


def process_group() -> tuple[int, int] | None:
    """Return this process's rank and the world size, if it is in a process group."""
    dist = sys.modules.get("torch.distributed")  # the samplers do not need torch
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.get_rank(), dist.get_world_size()


def refuse_unsharded(what: str, world_size: int, remedy: str) -> NoReturn:
    raise ArgumentError(
        f"{what}, so each of the {world_size} ranks would read the same samples. {remedy} "
        "If that is meant, or something else shards them, pass world_size=1."
    )


def fingerprint(values: np.ndarray, figure: str) -> str:
    """Return how a state names an array of 64-bit numbers. `figure` is for the reader of errors."""
    stored = values.astype(values.dtype.newbyteorder("<"), copy=False)
    return f"{len(values)} values, {figure}, hash {hashlib.sha256(stored.data).hexdigest()[:16]}"


class Sampler(Generic[T]):
    """What the samplers share: sharding, position and state. A subclass gives the order."""

    _kind: ClassVar[str]
    _seed: int | None = None
    _block_size = BLOCK
    _spans_epochs = False  # whether an epoch goes on from what the ones before drew

    def __init__(self, size: int, rank: int, world_size: int, pad: bool) -> None:
        self._size = whole_number("size", size)
        self._world_size = whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0, self._world_size - 1)
        self._pad = pad
        self._lacks_rank = world_size is ONE_RANK
        self._saved_cursor = Cursor()
        self._block: tuple[Iterator[T], Progress] | None = None

    def __len__(self) -> int:
        """Return how many indices this rank gets in a whole epoch."""
        return self._remaining(0)

    def __iter__(self) -> Iterator[T]:
        """Iterate over the next epoch, or after a resume over the rest of the current one."""
        return itertools.chain.from_iterable(self._blocks())

    def __repr__(self) -> str:
        shown = self._description()
        entries = ", ".join(f"{name}={value!r}" for name, value in shown.items() if name != "kind")
        return f"{type(self).__name__}({entries}, rank={self._rank}, world_size={self._world_size})"

    @property
    def position(self) -> int:
        """How many samples of this epoch all ranks together have handed out."""
        return self._cursor.now.position

    def take(self, n: int) -> list[T]:
        """Return this rank's next `n` indices: fewer at the end of the epoch, and then none."""
        self._check_rank()
        now = self._cursor.now
        count = min(whole_number("n", n), self._remaining(now.position))
        indices = self._items(now.epoch, now.position, count)
        self._select().move_to(now._replace(position=self._after(now.position, n)))
        self._cursor.anchor = Progress(now.epoch)
        return indices

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to iterate over next. After a resume in it, the position is kept."""
        self._select().set_epoch(whole_number("epoch", epoch))

    def reset(self, size: int | None = None) -> None:
        """Return to the start of the current epoch, with a new `size` if one is given."""
        cursor = self._select()
        if size is not None:
            size = whole_number("size", size)
            self._check_size(size)
            self._size = size
        cursor.move_to(Progress(cursor.now.epoch, batches=cursor.now.batches))

    def state_dict(self) -> dict[str, Any]:
        """Return the position as a small dict of plain values, the same on every rank."""
        now = self._cursor.now.upcoming()
        place = {"epoch": now.epoch, "position": now.position}
        return {"version": STATE_VERSION} | self._description() | place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, on any rank and world size. Its seed replaces this sampler's.

        Raises:
            StateError: The state belongs to another kind of sampler, size or weights.
        """
        check_layout(state, _Layout, self._kind)
        self._adopt(state, state["position"], self._kind)
        self._select().move_to(Progress(state["epoch"], state["position"]))

    def _check_size(self, size: int) -> None:
        """Refuse a size that an epoch cannot have."""

    def _order(self, epoch: int, positions: Indices) -> Indices:
        """Return the indices at `positions` of an epoch's global order."""
        return positions

    def _identity(self) -> dict[str, object]:
        """Return what a state must share with this sampler."""
        return {"kind": self._kind, "size": self._size}

    def _description(self) -> dict[str, object]:
        """Return what a state knows of the order."""
        return self._identity() | ({} if self._seed is None else {"seed": self._seed})

    def _serve(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size

    def _adopt(self, saved: Mapping[str, object], position: int, owner: str) -> None:
        """Take over a saved order's seed, if the order and the position fit."""
        check_same(saved, self._identity(), owner)
        if position > self._size:
            raise StateError(
                f"The state's position is {position:,}, past the epoch's {self._size:,} samples. "
                "It is damaged; load an earlier one."
            )
        if self._seed is not None:
            self._seed = valid_seed(saved.get("seed"))

    def _remaining(self, position: int) -> int:
        """Return how many indices this rank gets from a global position on."""
        left = self._size - position - (0 if self._pad else self._rank)
        return max(0, -(-left // self._world_size))

    def _after(self, position: int, count: int) -> int:
        """Return the global position once every rank has taken `count` more indices."""
        return min(self._size, position + int(count) * self._world_size)

    def _indices(self, epoch: int, position: int, count: int) -> Indices:
        """Return this rank's first `count` indices from a global position on."""
        positions = np.arange(count, dtype=np.int64) * self._world_size + (position + self._rank)
        if not count:
            return positions
        positions[-1] %= self._size  # padding wraps round to the start of the order
        return self._order(epoch, positions)

    def _items(self, epoch: int, position: int, count: int) -> list[T]:
        """Return what `_indices` does, as the caller gets it."""
        items: list[T] = self._indices(epoch, position, count).tolist()
        return items

    def _batches(self, epoch: int, position: int, count: int, size: int) -> list[Indices]:
        """Return what `_indices` does, as batches of `size` for the loader."""
        indices = self._indices(epoch, position, count)
        return [indices[start : start + size] for start in range(0, count, size)]

    def _samples(self, epoch: int, positions: range) -> int:
        """Return how many samples some positions of the global order stand for."""
        return len(positions)

    def _check_rank(self) -> None:
        """Refuse to serve one of several ranks, unless a loader or the arguments said how."""
        ranks = (process_group() or (0, 1))[1]
        if self._lacks_rank and self._world_size < ranks:
            remedy = "Pass it rank and world_size, or use it in nw.DataLoader."
            refuse_unsharded(f"{type(self).__name__} has no rank", ranks, remedy)

    def _blocks(self) -> Iterator[Iterator[T]]:
        self._check_rank()
        cursor = self._select()
        start = now = cursor.begin_pass()
        while count := min(self._block_size, self._remaining(now.position)):
            block = iter(self._items(now.epoch, now.position, count))
            now = now._replace(position=now.position + count * self._world_size)
            self._block = block, now
            yield block
        self._block = None
        cursor.end_pass(now._replace(position=self._size), empty=now is start)

    @property
    def _cursor(self) -> Cursor:
        # Iteration runs no Python code per index, so the position is read off the live block.
        if self._block is not None:
            block, end = self._block
            position = self._after(end.position, -operator.length_hint(block))
            self._saved_cursor.record(end._replace(position=position))
        return self._saved_cursor

    def _select(self) -> Cursor:
        """Return the cursor in order to move it, which the last pass then no longer does."""
        cursor = self._cursor
        self._block = None
        return cursor


class SequentialSampler(Sampler[int]):
    """Yields `0, 1, ..., size - 1`, dealt out to the ranks in turn.

    Args:
        size: The length of the dataset.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
        pad: Repeat at most `world_size - 1` samples, so that all ranks get as many. With
            `False` each sample comes exactly once, as evaluation needs.

    >>> list(nw.data.SequentialSampler(5, rank=1, world_size=2))
    [1, 3, 0]
    """

    _kind = "SequentialSampler"

    def __init__(
        self, size: int, *, rank: int = 0, world_size: int = ONE_RANK, pad: bool = True
    ) -> None:
        super().__init__(size, rank, world_size, pad)


class RandomSampler(Sampler[int]):
    """Yields a new permutation of `range(size)` each epoch, in constant memory.

    Args:
        size: The length of the dataset.
        seed: Picks the permutations. It must be the same on every rank.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
        pad: Repeat at most `world_size - 1` samples, so that all ranks get as many. With
            `False` each sample comes exactly once.

    >>> sampler = nw.data.RandomSampler(5, seed=0)
    >>> list(sampler), list(sampler)
    ([4, 2, 1, 0, 3], [1, 0, 3, 4, 2])
    """

    _kind = "RandomSampler"

    def __init__(
        self, size: int, *, seed: int, rank: int = 0, world_size: int = ONE_RANK, pad: bool = True
    ) -> None:
        super().__init__(size, rank, world_size, pad)
        self._seed = valid_seed(seed)

    def _order(self, epoch: int, positions: Indices) -> Indices:
        keys = derive_keys("shuffle", self._seed, epoch, self._size)
        return permute(keys, self._size, positions)


class StreamSampler(Sampler[int]):
    """Counts the items drawn from a stream, yielding their numbers within the epoch.

    Given to `netwright.DataLoader` with an iterable dataset, it ends each epoch after
    `epoch_size` items, so an endless stream gets epochs and a length.

    Args:
        epoch_size: How many items this process draws in an epoch.

    >>> sampler = nw.data.StreamSampler(5)
    >>> sampler.take(3), sampler.take(3)
    ([0, 1, 2], [3, 4])
    """

    _kind = "StreamSampler"

    def __init__(self, epoch_size: int) -> None:
        super().__init__(whole_number("epoch_size", epoch_size), 0, 1, True)
