"""A dataset of shards in any format, and the check that each has the size it is said to have."""

import hashlib
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset, get_worker_info

from netwright.data._checks import whole_number, whole_numbers
from netwright.data._digest import digest
from netwright.errors import ArgumentError

T_co = TypeVar("T_co", covariant=True)
Shard = TypeVar("Shard")


class Shards(IterableDataset[T_co]):
    """A dataset that is read shard by shard, and that `nw.DataLoader` resumes at any batch.

    The loader shuffles it, unless given `shuffle=False`, and deals it to ranks and workers. Its
    state continues on any number of either, at any batch size, with no sample lost or repeated.
    Iterated in any other way, the dataset gives its samples in order.

    Args:
        shards: Whatever `read` takes, such as paths or URLs. A state fits only the same list, so
            for data that may move, give file names and let `read` add the folder.
        read: Yields one shard's samples from its start, always in the same order. It may
            augment them with torch's, NumPy's or Python's global random number generator.
        sizes: How many samples each shard has.
        buffer: How many samples a worker may hold for shuffling.

    >>> shards = nw.data.Shards(["abc", "", "de"], iter, sizes=[3, 0, 2])
    >>> list(nw.DataLoader(shards, batch_size=2, seed=0))
    [['d', 'b'], ['a', 'e'], ['c']]
    """

    def __init__(
        self,
        shards: Iterable[Shard],
        read: Callable[[Shard], Iterable[T_co]],
        *,
        sizes: ArrayLike,
        buffer: int = 1000,
    ) -> None:
        if isinstance(shards, str | bytes | set | frozenset) or not isinstance(shards, Iterable):
            raise ArgumentError(
                f"shards is a {type(shards).__name__}. Give a list that has the same order in "
                "every process, such as sorted(glob.glob(pattern))."
            )
        if not callable(read):
            raise ArgumentError(
                f"read is a {type(read).__name__}. Give a function that yields a shard's samples."
            )
        self._shards: list[Any] = list(shards)
        self._read, self._sizes = read, whole_numbers("sizes", sizes, "shard")
        self._buffer = whole_number("buffer", buffer, 1)
        if not self._shards:
            raise ArgumentError("shards is empty. Check the path or pattern that listed them.")
        if len(self._sizes) != len(self._shards):
            raise ArgumentError(
                f"There are {len(self._shards):,} shards and {len(self._sizes):,} sizes. "
                "Give one size for each shard, in the same order."
            )
        self._total = whole_number("The sum of sizes", sum(self._sizes.tolist()))
        self._fingerprint = self._describe()

    def __len__(self) -> int:
        """Return how many samples all shards have together."""
        return self._total

    def __iter__(self) -> Iterator[T_co]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for number in range(first, len(self._shards), step):
            yield from self._samples(number)

    def __repr__(self) -> str:
        return f"Shards({self._fingerprint}, buffer={self._buffer})"

    def _samples(self, number: int) -> Iterator[T_co]:
        """Yield a shard's samples. The last comes only once the shard is known to end there."""
        size, count = int(self._sizes[number]), 0
        last: list[T_co] = []
        try:
            for sample in self._read(self._shards[number]):
                count += 1
                if count < size:
                    yield sample
                elif count == size:
                    last.append(sample)
                else:
                    break
        except Exception as error:
            error.add_note(f"Raised by read, after {count:,} samples of {self._name(number)}.")
            raise
        if count != size:
            self._refuse(number, f"more than {size:,}" if count > size else f"{count:,}")
        yield from last

    def _refuse(self, number: int, found: str) -> NoReturn:
        raise ArgumentError(
            f"read yields {found} samples for {self._name(number)}, but sizes[{number}] is "
            f"{self._sizes[number]:,}. Count that shard again, or replace it if it is damaged."
        )

    def _name(self, number: int) -> str:
        shard = _plain(self._shards[number])
        short = reprlib.Repr()
        short.maxstring = short.maxother = 1000
        return f"shard {number} ({short.repr(shard)})"

    def _describe(self) -> str:
        names = [_plain(shard) for shard in self._shards]
        sizes = self._sizes.astype("<i8").tobytes()
        code = hashlib.sha256(b"%d" % digest(names) + sizes).hexdigest()[:16]
        # A URL's query or user part may hold a secret, which must not be stored.
        first = (
            f", first {names[0].partition('?')[0].split('@')[-1][-60:]}"
            if isinstance(names[0], str)
            else ""
        )
        return f"{len(names)} shards, {self._total} samples{first}, hash {code}"


def _plain(shard: object) -> object:
    """Spell a shard so that a path equals its string, and a NumPy scalar its Python one."""
    if isinstance(shard, str | int):
        return shard
    if isinstance(shard, os.PathLike):
        return os.fspath(shard)
    return shard.item() if isinstance(shard, np.generic) else shard
