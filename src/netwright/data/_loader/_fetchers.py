"""Turn tasks into batches, in a worker or in the caller's process alike.

A batch is fetched and collated under RNGs seeded from its task, so it does not matter
which process does it, or what that process did before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from netwright.data._cursor import Bookmark, States
from netwright.data._dataset_state import DatasetState
from netwright.data._loader._third_party import Reading, ThirdParty
from netwright.data._order import Indices, Key, derive_keys
from netwright.data._seeding import Seeder

Task_contra = TypeVar("Task_contra", contravariant=True)


@dataclass(slots=True)
class Reply:
    """A batch, and which job it answers. From a stream, also where that now stands."""

    batch: object = None
    items: int = 0
    bookmark: Bookmark | None = None
    number: int = 0
    dataset_state: States | None = None  # of the worker's copy, after this batch

    def pin_memory(self) -> "Reply":
        return replace(self, batch=pin_memory(self.batch))


class Fetcher(Protocol[Task_contra]):
    @property
    def dataset(self) -> object: ...

    @property
    def repeatable(self) -> bool:
        """Whether a task can be run twice."""

    def fetch(self, task: Task_contra) -> Reply: ...


class IndexTask(NamedTuple):
    indices: Any  # an array from our samplers; from others, whatever they yield
    key: Key
    ours: bool


class StreamTask(NamedTuple):
    size: int  # items to draw
    # The first task of a pass for each worker opens the stream: (key, epoch, bookmark).
    opening: tuple[Key, int, Bookmark | None] | None


class IndexFetcher:
    """Reads a map-style dataset."""

    repeatable = True

    def __init__(self, dataset: Any, collate: Callable[[Any], object], *, batched: bool) -> None:
        self.dataset = dataset
        self._collate, self._batched = collate, batched
        self._gathers = batched and collate is default_collate and _can_gather(dataset)
        self._seeder: Seeder | None = None

    def fetch(self, task: IndexTask) -> Reply:
        if task.ours and self._gathers:
            return Reply(_gather(self.dataset, task.indices))
        # Made here, so that a spawned worker seeds its own RNGs and not copies of ours.
        self._seeder = self._seeder or Seeder()
        indices = task.indices.tolist() if task.ours else task.indices
        return Reply(self._seeder.call(task.key, self._fetch, indices))

    def _fetch(self, indices: Sequence[object]) -> object:
        if not self._batched:
            return self._collate(self.dataset[indices[0]])
        if getattr(self.dataset, "__getitems__", None):
            return self._collate(self.dataset.__getitems__(indices))
        return self._collate([self.dataset[index] for index in indices])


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


class StreamFetcher:
    """Reads this process's copy of an iterable dataset."""

    repeatable = False
    _reading: Reading

    def __init__(
        self,
        stream: ThirdParty,
        collate: Callable[[Any], object],
        *,
        batched: bool,
        drop_last: bool,
    ) -> None:
        self.dataset: object = stream.source
        self._stream = stream
        self._collate, self._batched, self._drop_last = collate, batched, drop_last

    def fetch(self, task: StreamTask) -> Reply:
        if task.opening is not None:
            key, epoch, bookmark = task.opening
            if (worker := get_worker_info()) is not None:
                # Streams shuffle by this seed, so a persistent worker's must follow the epoch.
                seed = (derive_keys(*key[:-1], epoch)[0] >> 2) + worker.id
                object.__setattr__(worker, "seed", seed)
            rngs = (
                None
                if self._stream.stateful
                else DatasetState({"dataset": self.dataset}, rngs_only=True)
            )
            self._reading = Reading(self._stream, key, epoch, bookmark, rngs)
        if not task.size:
            return Reply()
        items, batch = self._reading.draw(task.size, partial(self._finish, task.size))
        return Reply(batch, items, self._reading.bookmark())

    def _finish(self, count: int, items: list[object]) -> tuple[int, object]:
        if not items or (self._drop_last and len(items) < count):
            return 0, None
        return len(items), self._collate(items if self._batched else items[0])
