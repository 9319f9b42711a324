"""Choose how a loader reads what it was given, and refuse what cannot be exact."""

from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
)

from netwright.data._checks import whole_number
from netwright.data._dataset_state import DatasetState
from netwright.data._loader._iterable_source import Stream
from netwright.data._loader._sampler_sources import Batching, OwnSampler, ThirdPartySampler
from netwright.data._loader._source import Source, length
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
    sampler: object = loader.batch_sampler
    batching = None
    if sampler is None:
        sampler = loader.sampler
        batching = Batching(1, False)
    elif type(sampler) is BatchSampler:
        batching = Batching(sampler.batch_size, sampler.drop_last)
        sampler = sampler.sampler
    is_ours = isinstance(sampler, Sampler) and type(sampler).__iter__ is Sampler.__iter__
    fits = isinstance(sampler, TokenBatchSampler) == (batching is None)
    if isinstance(sampler, Sampler) and is_ours and fits:
        return OwnSampler(sampler, batching or Batching(1, False))
    return ThirdPartySampler(sampler, batching)


def state_of(loader: DataLoader[Any], source: Source) -> DatasetState:
    """Return what the loader must save besides its order."""
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    is_replayed = isinstance(source, Stream) and not source.third_party.stateful
    if isinstance(loader.dataset, IterableDataset) and not is_replayed:
        del roots["dataset"]  # shards keep no state, and a stream's own is in its bookmark
    return DatasetState(roots, rngs_only=is_replayed)


def ranks_of(rank: int | None, world_size: int | None, group: tuple[int, int]) -> tuple[int, int]:
    """Return the rank and the world size, from the process group where they are not given."""
    if world_size is None:
        world_size = group[1]
    world_size = whole_number("world_size", world_size, 1)
    if rank is None and world_size not in (1, group[1]):
        raise ArgumentError(
            f"DataLoader got world_size={world_size} and no rank, and there is no process "
            "group of that size to take it from. Pass rank as well."
        )
    if rank is None:
        rank = group[0] if world_size > 1 else 0
    return whole_number("rank", rank, 0, world_size - 1), world_size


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
