"""A Trainer's training data as a `nw.DataLoader`, in which no two ranks get the same samples."""

import sys
from typing import Any

import transformers
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler
from transformers import trainer_pt_utils

from netwright.data import DataLoader, Shards, TokenBatchSampler
from netwright.data._internal import LengthGroupedSampler, Sampler
from netwright.errors import ArgumentError


def train_loader(trainer: transformers.Trainer) -> DataLoader[object]:
    args, collator = trainer.args, trainer.data_collator
    dataset: Any = trainer.train_dataset
    datasets = sys.modules.get("datasets")
    if dataset is None:
        raise ArgumentError("The Trainer has no train_dataset. Give it one.")
    if datasets and isinstance(dataset, datasets.Dataset):
        dataset = trainer._remove_unused_columns(dataset, description="Training")
    else:
        collator = trainer._get_collator_with_removed_columns(collator, description="Training")
    sampler: Any = None
    seed = args.seed if args.data_seed is None else args.data_seed
    is_stream = isinstance(dataset, IterableDataset)
    shuffle = isinstance(dataset, Shards) and args.train_sampling_strategy != "sequential"
    if not is_stream:
        sampler = trainer._get_train_sampler(dataset)
        shuffle = type(sampler) is RandomSampler and _is_plain(sampler)
        if shuffle or type(sampler) is SequentialSampler:
            sampler = None
        elif type(sampler) is trainer_pt_utils.LengthGroupedSampler and sampler.generator is None:
            ranks = {"rank": args.process_index, "world_size": args.world_size}
            step_size = sampler.batch_size * args.world_size
            sampler = LengthGroupedSampler(sampler.lengths, step_size, seed=seed, **ranks)
    is_dealt = isinstance(dataset, Shards) or isinstance(sampler, Sampler)
    if args.world_size > 1 and datasets and isinstance(dataset, datasets.IterableDataset):
        if dataset._distributed is None:
            from datasets.distributed import split_dataset_by_node

            dataset = split_dataset_by_node(dataset, args.process_index, args.world_size)
    elif args.world_size > 1 and (is_stream or sampler is not None) and not is_dealt:
        kind = type(dataset if sampler is None else sampler).__name__
        raise ArgumentError(
            f"{kind} would give every rank the same samples. "
            "Shard it by rank, and return it in a nw.DataLoader from get_train_dataloader."
        )
    is_batched = type(sampler).__name__ == "BatchRebalanceSampler"
    is_batched |= isinstance(sampler, TokenBatchSampler)
    order = {"sampler": sampler, "shuffle": shuffle, "drop_last": args.dataloader_drop_last}
    order |= {"batch_size": trainer._train_batch_size}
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
        **({"batch_sampler": sampler} if is_batched else order),
    )


def _is_plain(sampler: RandomSampler) -> bool:
    return not sampler.replacement and sampler._num_samples is None
