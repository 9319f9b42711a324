"""Turn tasks into batches, in a worker or in the caller's process alike.

A batch is fetched and collated under RNGs seeded from its task, so it does not matter
which process does it, or what that process did before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from netwright._private.torch import pinned
from netwright.data._cursor import Bookmark, States
from netwright.data._loader._third_party import Reading, ThirdParty
from netwright.data._order import Indices, Key, derive_keys
from netwright.data._seeding import Seeder

Task_contra = TypeVar("Task_contra", contravariant=True)


@dataclass(slots=True)
class Reply:
    """A batch, and which job it answers. From a stream, also where that now stands."""

    batch: object = None
    items: int = 0  # 0 if there is no batch
    bookmark: Bookmark | None = None
    number: int = 0
    dataset_state: States | None = None  # of the worker's copy, after this batch
    opening: int | None = None  # a hash of a stream's first items
    tokens: Any = None  # for `Packed`
    inexact: str | None = None  # why no resume could continue exactly

    def pin_memory(self) -> "Reply":
        return replace(self, batch=pinned(self.batch))


class Fetcher(Generic[Task_contra]):
    """Runs tasks on one process's copy of the dataset."""

    repeated = ""  # how the paths begin whose state `repeat` uses again

    def __init__(self, dataset: Any, collate: Callable[[Any], object], *, batched: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched

    def fetch(self, task: Task_contra) -> Reply:
        raise NotImplementedError

    def repeat(self, task: Task_contra) -> Reply:
        """Run the last task again."""
        return self.fetch(task)

    def collate(self, samples: list[Any]) -> object:
        return self._collate(samples if self._batched else samples[0])

    @cached_property
    def seeder(self) -> Seeder:
        """Made on first use, so that a spawned worker seeds its own RNGs and not copies of ours."""
        return Seeder()


class IndexTask(NamedTuple):
    indices: Any  # an array from our samplers; from others, whatever they yield
    key: Key
    ours: bool


class StreamTask(NamedTuple):
    size: int  # items to draw
    # The first task of a pass for each worker opens the stream: (key, epoch, bookmark).
    opening: tuple[Key, int, Bookmark | None] | None


class IndexFetcher(Fetcher[IndexTask]):
    """Reads a map-style dataset."""

    @cached_property
    def _gathers(self) -> bool:
        return self._batched and self._collate is default_collate and _can_gather(self.dataset)

    def fetch(self, task: IndexTask) -> Reply:
        if task.ours and self._gathers:
            return Reply(_gather(self.dataset, task.indices), 1)
        indices = task.indices.tolist() if task.ours else task.indices
        return Reply(self.seeder.call(task.key, self._fetch, indices), 1)

    def _fetch(self, indices: Sequence[object]) -> object:
        if self._batched and getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])


def _can_gather(dataset: object) -> bool:
    """Say whether indexing whole tensors gives what collating the items would."""
    if type(dataset) is Subset:
        listed = isinstance(dataset.indices, list | range | np.ndarray)
        return listed and _can_gather(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        for tensor in dataset.tensors
    )


def _gather(dataset: Any, indices: Indices) -> list[torch.Tensor]:
    while type(dataset) is Subset:
        indices = np.array([dataset.indices[index] for index in indices.tolist()], dtype=np.int64)
        dataset = dataset.dataset
        indices[indices < 0] += len(dataset)
    rows = torch.from_numpy(indices)
    return [
        tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)).contiguous()
        for tensor in dataset.tensors
    ]


class StreamFetcher(Fetcher[StreamTask]):
    """Reads this process's copy of an iterable dataset."""

    repeated = "collate_fn"
    _reading: Reading

    def __init__(
        self,
        stream: ThirdParty,
        collate: Callable[[Any], object],
        *,
        batched: bool,
        drop_last: bool,
    ) -> None:
        super().__init__(stream.source, collate, batched=batched)
        self._stream = stream
        self._drop_last = drop_last

    def fetch(self, task: StreamTask) -> Reply:
        if task.opening is not None:
            key, epoch, bookmark = task.opening
            if (worker := get_worker_info()) is not None:
                # Streams shuffle by this seed, so a persistent worker's must follow the epoch.
                seed = (derive_keys(*key[:-1], epoch)[0] >> 2) + worker.id
                object.__setattr__(worker, "seed", seed)
            self._reading = Reading(self._stream, key, epoch, bookmark)
        if not task.size:
            return Reply()
        return self._reading.draw(task.size, partial(self._finish, task.size))

    def repeat(self, task: StreamTask) -> Reply:
        """Collate the last items again, since the stream cannot go back."""
        return self._reading.redo(partial(self._finish, task.size))

    def _finish(self, count: int, items: list[object]) -> Reply:
        reading = self._reading
        reply = Reply(bookmark=reading.bookmark(), inexact=reading.inexact())
        reply.opening = reading.opening()
        if items and not (self._drop_last and len(items) < count):
            reply.batch = self.collate(items)
            reply.items = len(items)
        return reply
