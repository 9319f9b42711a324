"""Choose how a loader reads what it was given, and refuse what cannot be exact."""

from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterDataPipe, MapDataPipe

from netwright.data._loader._sampler_source import OwnSampler
from netwright.data._loader._source import Source, length
from netwright.data._loader._third_party_sources import ThirdPartySampler
from netwright.data._samplers._sampler import (
    RandomSampler,
    Sampler,
    SequentialSampler,
    refuse_unsharded,
)
from netwright.data._samplers._token_batches import TokenBatchSampler
from netwright.data._streams._packed import Packed
from netwright.data._streams._shards import Shards
from netwright.errors import ArgumentError

_TORCHS_UNSHARDED = (
    torch.utils.data.RandomSampler,
    torch.utils.data.SequentialSampler,
    torch.utils.data.WeightedRandomSampler,
)


def shards_itself(loader_or_sampler: object) -> bool:
    """Say whether a framework must leave the dealing to ranks to this object."""
    if isinstance(loader_or_sampler, TokenBatchSampler):
        return True  # frameworks cannot rebuild a batch sampler of ours
    if isinstance(loader_or_sampler, Sampler):
        return loader_or_sampler._world_size > 1 and not loader_or_sampler._lacks_rank
    return bool(getattr(loader_or_sampler, "_shards_itself", False))


def check_supported(dataset: object, sampler: object, has_order: bool, in_order: bool) -> None:
    wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    if isinstance(wrapped, Sampler):  # in Lightning's DistributedSamplerWrapper
        if wrapped._world_size > 1 and not wrapped._lacks_rank:
            raise ArgumentError(
                "Lightning is sharding a DataLoader that shards itself, which would leave out most "
                "samples. Add the callback netwright.integrations.lightning.ExactResume()."
            )
        wrapped._serve(0, 1)
        wrapped._lacks_rank = False
    if not in_order:
        raise ArgumentError(
            "DataLoader cannot take in_order=False: the order would depend on the workers' "
            "timing, so no run could be resumed exactly. Leave it out."
        )
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        raise ArgumentError(
            "DataLoader does not shard or seed DataPipes. Wrap the pipe in a Dataset, or in an "
            "IterableDataset that shards it by get_worker_info()."
        )
    for kind in Shards, Packed:
        if isinstance(dataset, kind) and type(dataset).__iter__ is not kind.__iter__:
            raise ArgumentError(
                f"{type(dataset).__name__} overrides {kind.__name__}.__iter__, which DataLoader "
                "never calls. Move that code into read, or into collate_fn."
            )
        if isinstance(dataset, kind) and has_order:
            raise ArgumentError(
                f"DataLoader takes no sampler for {kind.__name__}, which has no index. Leave it "
                "out, and use loader.batches(n) to stop after n batches."
            )


def default_sampler(dataset: object, shuffle: bool | None, pad: bool) -> Sampler[int]:
    if (size := length(dataset)) is None:
        raise ArgumentError(
            f"DataLoader needs the length of its dataset, and {type(dataset).__name__} has none. "
            "Give it __len__, pass a sampler, or derive it from torch's IterableDataset."
        )
    if shuffle:
        return RandomSampler(size, seed=0, world_size=1, pad=pad)
    return SequentialSampler(size, world_size=1, pad=pad)


def index_source(loader: DataLoader[Any]) -> Source:
    """Return the source of a map-style dataset's order."""
    sampler: object = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    yields_batches = sampler is loader.batch_sampler
    if yields_batches and type(sampler) is BatchSampler:
        sampler = sampler.sampler
        yields_batches = False
    fits = isinstance(sampler, TokenBatchSampler) == yields_batches
    if isinstance(sampler, Sampler) and type(sampler).__iter__ is Sampler.__iter__ and fits:
        return OwnSampler(sampler)
    return ThirdPartySampler(sampler, loader.dataset, yields_batches)


def check_micro_batches(source: Source, micro_batches: int, world_size: int) -> None:
    if source.third_party is not None:
        raise ArgumentError(
            f"DataLoader cannot make micro_batches from {type(source.third_party.source).__name__}"
            ", whose order may depend on the number of ranks and workers. Use shuffle=True or a "
            "sampler of nw.data, or read the files with nw.data.Shards."
        )
    if world_size > micro_batches:
        raise ArgumentError(
            f"There are {world_size} ranks for micro_batches={micro_batches}, so some would have "
            f"no batch. Use at most {micro_batches} ranks, or start a run with more micro-batches."
        )


def check_sharded(source: Source, world_size: int) -> None:
    """Refuse a sampler of torch's that gives all ranks the same samples."""
    sampler = source.third_party and source.third_party.source
    if world_size > 1 and type(sampler) in _TORCHS_UNSHARDED:
        remedy = "Give the DataLoader shuffle=True, or a sampler of nw.data."
        refuse_unsharded(f"{type(sampler).__name__} has no rank", world_size, remedy)
