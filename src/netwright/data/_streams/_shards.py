"""A dataset of shards in any format, and the check that each has the size it is said to have."""

import copy
import itertools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from netwright._io.storage import locate
from netwright._io.urls import redacted
from netwright.data._checks import whole_number, whole_numbers
from netwright.data._order import MAX_SIZE, Indices
from netwright.data._seeding import Seeder
from netwright.data._streams._files import DataFile, in_threads, matching
from netwright.data._streams._formats import Span
from netwright.data._streams._readers import (
    START,
    WHOLE,
    FileReader,
    FunctionReader,
    Mark,
    Reader,
)
from netwright.errors import ArgumentError

T_co = TypeVar("T_co", covariant=True)
Shard = TypeVar("Shard")
UNKNOWN = -1
_AT_ONCE = 32  # samples that plain iteration takes from a file


class Shards(IterableDataset[T_co]):
    """A dataset that is read shard by shard, and that `nw.DataLoader` resumes at any batch.

    The loader shuffles it, unless given `shuffle=False`, and deals it to ranks and workers. Its
    state continues on any number of either, at any batch size, with no sample lost or repeated,
    but for padding. Iterated in any other way, the dataset gives its samples in order.

    Args:
        shards: A glob, local or a URL, or a list of paths, URLs or whatever else `read` takes.
            A state fits only the same names, so for data that may move, give relative paths.
        read: Yields one shard's samples from its start, always in the same order. It may
            augment them with torch's, NumPy's or Python's global random number generator.
            Without it, the suffix chooses among JSON Lines, text, CSV, Parquet and tar, which
            may be compressed. Their records may have up to 64 MiB.
        sizes: How many samples each shard has. Without it they are counted when first needed,
            and kept in the loader's state. `Packed` needs none.
        buffer: How many samples a worker may hold for shuffling.

    >>> shards = nw.data.Shards(["abc", "", "de"], iter)
    >>> list(nw.DataLoader(shards, batch_size=2, seed=0))
    [['d', 'b'], ['a', 'e'], ['c']]
    """

    _is_moved = False  # whether a state has put the shards in another order than the user's

    def __init__(
        self,
        shards: str | os.PathLike[str] | Iterable[Shard],
        read: Callable[[Shard], Iterable[T_co]] | None = None,
        *,
        sizes: ArrayLike | None = None,
        buffer: int = 1000,
    ) -> None:
        if isinstance(shards, bytes | set | frozenset) or not isinstance(
            shards, Iterable | os.PathLike
        ):
            raise ArgumentError(
                f"shards is a {type(shards).__name__}. Give a glob, or a list that has the same "
                "order in every process, such as sorted(paths)."
            )
        if not (read is None or callable(read)):
            raise ArgumentError(
                f"read is a {type(read).__name__}. Give a function that yields a shard's samples."
            )
        listed = matching(locate(shards)) if isinstance(shards, str | os.PathLike) else shards
        self._shards: list[Any] = list(listed if read else map(DataFile, listed))
        if not self._shards:
            raise ArgumentError("shards is empty. Check the path or pattern that listed them.")
        self._reads = [read] * len(self._shards)
        self._buffer = whole_number("buffer", buffer, 1)
        self._is_counted = sizes is None
        self._file_sizes = np.full(len(self._shards), 0 if read else UNKNOWN)
        self._counts = np.full(len(self._shards), UNKNOWN)
        if sizes is not None:
            self._counts = whole_numbers("sizes", sizes, "shard")
            whole_number("The sum of sizes", sum(self._counts.tolist()))
        if len(self._counts) != len(self._shards):
            raise ArgumentError(
                f"There are {len(self._shards):,} shards and {len(self._counts):,} sizes. "
                "Give one size for each shard, in the same order."
            )

    def __len__(self) -> int:
        """Return how many samples all shards have together, counting them if need be."""
        return int(self._sizes().sum())

    def __iter__(self) -> Iterator[T_co]:
        worker = get_worker_info()
        share = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        for number in range(len(self._shards))[share]:
            reader = self._open(number)
            step = 1 if self._reads[number] else _AT_ONCE  # the user's `read` stays lazy
            for start in itertools.count(0, step):
                samples: list[Any] = self._take(reader, number, start, start + step)
                yield from samples
                if len(samples) < step:
                    break

    def __repr__(self) -> str:
        return f"Shards({len(self._shards):,} from {self._name(0)}, buffer={self._buffer})"

    def _sizes(self) -> Indices:
        for number in np.flatnonzero(self._counts == UNKNOWN).tolist():
            reader = self._open(number)
            Seeder().call(("count",), reader.take, MAX_SIZE, MAX_SIZE)
            self._counts[number] = reader.seen
        return self._counts

    def _bytes(self) -> Indices:
        """Return the size of each file, and 0 for a shard that `read` takes."""
        unknown = np.flatnonzero(self._file_sizes == UNKNOWN)
        self._file_sizes[unknown] = in_threads(lambda n: self._shards[n].size(), unknown)
        return self._file_sizes

    def _open(self, number: int, span: Span = WHOLE, mark: Mark = START) -> Reader:
        read = self._reads[number]
        if read is None:
            return FileReader(self._shards[number], span, mark)
        return FunctionReader(read, self._shards[number], self._name(number))

    def _take(self, reader: Reader, number: int, start: int, stop: int) -> list[object]:
        """Return some samples. The last comes only once the shard is known to end there."""
        samples = reader.take(start, stop)
        size = self._counts.item(number)
        if size == UNKNOWN or stop - start == len(samples) < size - start:
            return samples
        reader.take(stop, stop + 1)
        if reader.seen != size:
            found = f"more than {size:,}" if reader.seen > size else f"{reader.seen:,}"
            raise ArgumentError(
                f"There are {found} samples for {self._name(number)}, but sizes[{number}] is "
                f"{size:,}. Count that shard again, or replace it if it is damaged."
            )
        return samples

    def _functions(self, name: str) -> dict[str, object]:
        """Return the user's readers, under names for messages."""
        reads = {id(read): read for read in self._reads if read is not None}
        return {f"{name}{number or ''}": read for number, read in enumerate(reads.values())}

    def _joined(self, others: Sequence["Shards[Any]"]) -> Self:
        joined = copy.copy(self)
        members: list[Shards[Any]] = [self, *others]
        joined._shards = [shard for member in members for shard in member._shards]
        joined._reads = [read for member in members for read in member._reads]
        joined._counts = np.concatenate([member._counts for member in members])
        joined._file_sizes = np.concatenate([member._file_sizes for member in members])
        joined._is_counted = any(member._is_counted for member in members)
        return joined

    def _selected(self, numbers: list[int]) -> Self:
        selected = copy.copy(self)
        selected._shards = [self._shards[number] for number in numbers]
        selected._reads = [self._reads[number] for number in numbers]
        selected._counts = self._counts[numbers]
        selected._file_sizes = self._file_sizes[numbers]
        selected._is_moved = numbers != sorted(numbers)
        return selected

    def _name(self, number: int) -> str:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 1000
        return redacted(f"shard {number} ({short.repr(plain(self._shards[number]))})")


def plain(shard: object) -> object:
    """Spell a shard so that a path equals its string, and a NumPy scalar its Python one."""
    if isinstance(shard, str | int):
        return shard
    if isinstance(shard, DataFile):
        return redacted(shard.path)  # a signature may be renewed between restarts
    if isinstance(shard, os.PathLike):
        return os.fspath(shard)
    return shard.item() if isinstance(shard, np.generic) else shard


def as_shards(dataset: object) -> Shards[Any] | None:
    """Return `Shards`, or the sum of several, as one."""
    if isinstance(dataset, Shards):
        return dataset if type(dataset).__iter__ is Shards.__iter__ else None
    if type(dataset) is not ChainDataset or not isinstance(dataset.datasets, list | tuple):
        return None
    members = [member for member in map(as_shards, dataset.datasets) if member is not None]
    return members[0]._joined(members[1:]) if 0 < len(members) == len(dataset.datasets) else None
