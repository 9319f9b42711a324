"""A Trainer's training data as a `nw.DataLoader`, in which no two ranks get the same samples."""

import sys
from typing import Any

import transformers
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler
from transformers import trainer_pt_utils

from netwright._private.datasets import is_split_by_node
from netwright._private.transformers import train_batch_size, train_sampler, without_unused_columns
from netwright.data import DataLoader, Packed, Shards, TokenBatchSampler
from netwright.data._internal import LengthGroupedSampler, Sampler
from netwright.errors import ArgumentError


def train_loader(trainer: transformers.Trainer) -> DataLoader[object]:
    args = trainer.args
    if trainer.train_dataset is None:
        raise ArgumentError("The Trainer has no train_dataset. Give it one.")
    is_table = _is_of_datasets(trainer.train_dataset, "Dataset")
    dataset, collator = without_unused_columns(trainer, _collator(trainer), is_table=is_table)
    seed = args.seed if args.data_seed is None else args.data_seed
    order: dict[str, Any] = {
        "batch_size": train_batch_size(trainer),
        "drop_last": args.dataloader_drop_last,
    }
    if isinstance(dataset, Shards | Packed):
        order["shuffle"] = args.train_sampling_strategy != "sequential"
    elif isinstance(dataset, IterableDataset):
        dataset = _split(dataset, args)
    else:
        sampler = train_sampler(trainer, dataset)
        order |= _order_of(sampler, len(dataset), seed, args)
        if (
            isinstance(sampler, TokenBatchSampler)
            or type(sampler).__name__ == "BatchRebalanceSampler"
        ):
            order = {"batch_sampler": sampler}
    return DataLoader(
        dataset,
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        in_order=getattr(args, "dataloader_in_order", True),
        seed=seed,
        **order,
    )


def _collator(trainer: transformers.Trainer) -> Any:
    """Packed rows are only stacked: under a padding mask, their documents attend to each other."""
    collator = trainer.data_collator
    pads = isinstance(collator, transformers.DataCollatorWithPadding) or (
        isinstance(collator, transformers.DataCollatorForLanguageModeling) and not collator.mlm
    )
    is_packed = isinstance(trainer.train_dataset, Packed)
    return transformers.default_data_collator if is_packed and pads else collator


def _order_of(sampler: Any, size: int, seed: int, args: Any) -> dict[str, object]:
    """Return the loader's arguments for an order like the sampler's, and one that can resume."""
    is_plain = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == size
    if is_plain or type(sampler) is SequentialSampler or sampler is None:
        return {"shuffle": is_plain}
    if type(sampler) is trainer_pt_utils.LengthGroupedSampler and sampler.generator is None:
        ranks = {"rank": args.process_index, "world_size": args.world_size}
        step_size = sampler.batch_size * args.world_size
        sampler = LengthGroupedSampler(sampler.lengths, step_size, seed=seed, **ranks)
    if args.world_size > 1 and not isinstance(sampler, Sampler):
        raise _unsharded(sampler)
    return {"sampler": sampler}


def _split(stream: Any, args: Any) -> Any:
    if args.world_size == 1:
        return stream
    if not _is_of_datasets(stream, "IterableDataset"):
        raise _unsharded(stream)
    if is_split_by_node(stream):
        return stream
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, args.process_index, args.world_size)


def _is_of_datasets(dataset: object, kind: str) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, getattr(sys.modules["datasets"], kind))


def _unsharded(source: object) -> ArgumentError:
    return ArgumentError(
        f"{type(source).__name__} would give every rank the same samples. "
        "Shard it by rank, and return it in a nw.DataLoader from get_train_dataloader."
    )
