"""Choose how a loader reads what it was given, and say so if that cannot be exact."""

import warnings
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from netwright.data._dataset_state import DatasetState
from netwright.data._loader._iterable_source import Stream
from netwright.data._loader._sampler_sources import OwnSampler, ThirdPartySampler
from netwright.data._loader._source import Source, length
from netwright.data._samplers._sampler import (
    RandomSampler,
    Sampler,
    SequentialSampler,
    warn_unsharded,
)
from netwright.data._samplers._token_batches import TokenBatchSampler
from netwright.data._streams._shards import Shards
from netwright.errors import ArgumentError

_TORCHS_UNSHARDED = (
    torch.utils.data.RandomSampler,
    torch.utils.data.SequentialSampler,
    torch.utils.data.WeightedRandomSampler,
)


def shards_itself(loader_or_sampler: object) -> bool:
    """Say whether a framework must leave the dealing to ranks to this object."""
    if isinstance(loader_or_sampler, Sampler):
        # Frameworks cannot rebuild a batch sampler of ours. Without a rank, it warns.
        return loader_or_sampler._world_size > 1 or isinstance(loader_or_sampler, TokenBatchSampler)
    return getattr(loader_or_sampler, "_default_sampler", None) is not None


def check_supported(
    dataset: object, sampler: object, batch_sampler: object, in_order: bool
) -> None:
    wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    if isinstance(wrapped, Sampler):  # in Lightning's DistributedSamplerWrapper
        if wrapped._world_size > 1:
            raise ArgumentError(
                "Lightning is sharding a DataLoader that shards itself, which would leave out most "
                "samples. Add the callback netwright.integrations.lightning.ExactResume()."
            )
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
    if not isinstance(dataset, Shards):
        return
    if type(dataset).__iter__ is not Shards.__iter__:
        raise ArgumentError(
            f"{type(dataset).__name__} overrides Shards.__iter__, which DataLoader never calls. "
            "Move that code into read, or into collate_fn."
        )
    if rngs := DatasetState({"read": dataset._read}, rngs_only=True).capture():
        warnings.warn(
            f"{next(iter(rngs))} is a random number generator that a resume cannot continue, since "
            "shards are read again from their start. Draw from torch's, NumPy's or Python's "
            "global generator, which is seeded for each shard.",
            stacklevel=3,
        )
    if sampler is not None or batch_sampler is not None:
        raise ArgumentError(
            "DataLoader takes no sampler for Shards, which have no index. Leave it out, and use "
            "loader.batches(n) to stop after n batches."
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
    sampler: object = loader.batch_sampler
    batch_size, drop_last = None, False
    if sampler is None:
        sampler, batch_size = loader.sampler, 1
    elif type(sampler) is BatchSampler:
        batch_size, drop_last, sampler = sampler.batch_size, sampler.drop_last, sampler.sampler
    is_ours = isinstance(sampler, Sampler) and type(sampler).__iter__ is Sampler.__iter__
    fits = isinstance(sampler, TokenBatchSampler) == (batch_size is None)
    if isinstance(sampler, Sampler) and is_ours and fits:
        return OwnSampler(sampler, batch_size or 1, drop_last)
    return ThirdPartySampler(sampler, batch_size, drop_last)


def state_of(loader: DataLoader[Any], source: Source) -> DatasetState:
    """Return what the loader must save besides its order."""
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    is_replayed = isinstance(source, Stream) and not source.third_party.stateful
    if isinstance(loader.dataset, IterableDataset) and not is_replayed:
        del roots["dataset"]  # shards keep no state, and a stream's own is in its bookmark
    return DatasetState(roots, rngs_only=is_replayed)


def warn_if_unsharded(source: Source, world_size: int) -> None:
    """Warn if all ranks would read the same samples."""
    sampler = source.third_party and source.third_party.source
    if isinstance(source, OwnSampler):
        source.sampler._check_rank(world_size)
    elif world_size > 1 and type(sampler) in _TORCHS_UNSHARDED:
        remedy = "Give the DataLoader shuffle=True, or a sampler that takes rank and world_size."
        warn_unsharded(sampler, world_size, remedy)
