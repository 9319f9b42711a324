"""One of our samplers as a loader's source, and the fetcher of a map-style dataset."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from netwright.data._cursor import Progress
from netwright.data._loader._source import (
    IDLE,
    OWNER,
    Fetcher,
    PlannedRoute,
    Reply,
    Route,
    Setting,
    Source,
    in_steps,
)
from netwright.data._order import Indices, Key
from netwright.data._samplers._sampler import Sampler


class IndexFetcher(Fetcher):
    """Reads the items at whatever indices a sampler yields."""

    def fetch(self, task: tuple[Any, Key]) -> Reply:
        indices, key = task
        return Reply(self.seeder.call(key, self._fetch, indices), 1)

    def _fetch(self, indices: Sequence[object]) -> object:
        setting = self.setting
        dataset = setting.dataset
        if setting.is_batched and getattr(dataset, "__getitems__", None):
            return setting.collate_fn(dataset.__getitems__(indices))
        return setting.collate([dataset[index] for index in indices])


class _ArrayFetcher(IndexFetcher):
    """Takes arrays of indices, with which it can index a `TensorDataset` whole."""

    def fetch(self, task: tuple[Indices, Key]) -> Reply:
        indices, key = task
        if self._gathers:
            return Reply(_gather(self.setting.dataset, indices), 1)
        return Reply(self.seeder.call(key, self._fetch, indices.tolist()), 1)

    @cached_property
    def _gathers(self) -> bool:
        setting = self.setting
        is_default = setting.is_batched and setting.collate_fn is default_collate
        return is_default and _can_gather(setting.dataset)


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
    batch = []
    for tensor in dataset.tensors:
        on_device = rows if tensor.is_cpu else rows.to(tensor.device)
        batch.append(torch.index_select(tensor, 0, on_device).contiguous())
    return batch


class OwnSampler(Source):
    """A sampler whose position all ranks share."""

    sampler: Sampler[Any]

    def __init__(self, sampler: Sampler[Any]) -> None:
        self.sampler = sampler
        self.pads = sampler._pad

    def describe(self, setting: Setting) -> dict[str, object]:
        return self.sampler._description()

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        if amend and not at.position and not self.sampler._spans_epochs:
            saved = {**saved, **self.sampler._identity()}
        self.sampler._adopt({"seed": setting.seed, **saved}, at.position, OWNER)
        return setting.resumed(self.counter(setting), at)._replace(bookmarks=())

    def counter(self, setting: Setting) -> Sampler[Any]:
        if not setting.micro_batches:
            return self.sampler
        whole = copy.copy(self.sampler)
        whole._serve(0, 1)
        return whole

    def samples(self, epoch: int, positions: range) -> int:
        return self.sampler._samples(epoch, positions)

    def route(self, start: Progress, setting: Setting) -> Route:
        steps = in_steps(self._tasks(start, setting), start, setting)
        return PlannedRoute(chain([IDLE] * start.copies.turn, steps), start, _ArrayFetcher(setting))

    def _tasks(self, start: Progress, setting: Setting) -> Iterator[tuple[object, int]]:
        sampler = self.counter(setting)
        size = setting.batch_size
        stride = size * sampler._world_size
        total = sampler._size
        position = start.position
        key = "batch", setting.seed, setting.dealt[0], start.epoch
        moves_padding = setting.is_gathered and size > 1
        left = min(sampler._remaining(position), setting.batches(sampler, position) * size)
        while count := min(left, max(1, sampler._block_size // size) * size):
            left -= count
            for indices in sampler._batches(start.epoch, position, count, size):
                if moves_padding and position + len(indices) * setting.world_size > total:
                    # The padding must come last in the ranks' batches together, not in each.
                    first = position + sampler._rank * len(indices)
                    indices = sampler._order(start.epoch, (first + np.arange(len(indices))) % total)
                task = indices, (*key, position)
                position = min(position + stride, total)
                yield task, position
