"""Transformers' Trainer on `nw.DataLoader`, with one archive in place of its pickles."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import rotate_checkpoints

from netwright.archive import load, save
from netwright.checkpoint._internal import Group, capture, reseed, restore
from netwright.data import DataLoader
from netwright.errors import ArgumentError, CheckpointError
from netwright.integrations import _trainer_folders as folders
from netwright.integrations._accelerate import AcceleratorProgress

_VERSION = 1


class _Epochs(transformers.TrainerCallback):
    """Knows whether an epoch's closing hooks have run, and restores generators for the next."""

    is_open = False
    generators: dict[str, Any] | None = None

    def restore(self) -> None:
        if self.generators is not None:
            restore(self.generators)
        self.generators = None

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if not self.is_open:
            self.restore()
        self.is_open = True

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.is_open = False


class Trainer(transformers.Trainer):
    """Transformers' Trainer, which resumes bit for bit and without replaying batches.

    A checkpoint folder still opens with `from_pretrained`, and holds no pickle. A folder that a
    kill left unfinished is passed over. `train(resume_from_checkpoint=True)` starts afresh if
    there is no checkpoint yet. DeepSpeed, FSDP and tensor parallelism are refused.
    """

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Train, from the newest whole checkpoint in `output_dir` if given True."""
        is_split = self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or is_split:
            raise ArgumentError(
                "netwright's Trainer saves a model that every rank holds whole. For a sharded "
                "one, use FSDP2 with nw.Checkpointer."
            )
        folder: Any = resume_from_checkpoint
        if folder is True:
            folder = folders.latest(Path(str(self.args.output_dir)))
        if folder and not Path(folder, folders.ARCHIVE).exists():
            raise CheckpointError(
                f"{folder} has no {folders.ARCHIVE}: it is unfinished, or from the stock Trainer. "
                "Finish that run with the stock one, or start from its weights in a new output_dir."
            )
        self._saved: Any = load(Path(folder, folders.ARCHIVE), device="cpu") if folder else None
        self._epochs, self._epoch, self._epoch_offset = _Epochs(), 0, 0
        self.callback_handler.callbacks.insert(0, self._epochs)
        try:
            with contextlib.closing(Group()) as self._group:
                return super().train(str(folder) if folder else None, *args, **kwargs)
        finally:
            self.remove_callback(self._epochs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the training data as a `nw.DataLoader`. An override must return one too."""
        args, collator = self.args, self.data_collator
        dataset: Any = self.train_dataset
        datasets: Any = sys.modules.get("datasets")
        if dataset is None:
            raise ArgumentError("The Trainer has no train_dataset. Give it one.")
        if datasets and isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        sampler: Any = None
        is_stream, shuffle = isinstance(dataset, torch.utils.data.IterableDataset), False
        if not is_stream:
            sampler = self._get_train_sampler(dataset)
            shuffle = type(sampler) is torch.utils.data.RandomSampler and _is_plain(sampler)
            if shuffle or type(sampler) is torch.utils.data.SequentialSampler:
                sampler = None
        if args.world_size > 1 and datasets and isinstance(dataset, datasets.IterableDataset):
            if dataset._distributed is None:
                from datasets.distributed import split_dataset_by_node

                dataset = split_dataset_by_node(dataset, args.process_index, args.world_size)
        elif args.world_size > 1 and (is_stream or sampler is not None):
            raise ArgumentError(
                f"{type(sampler or dataset).__name__} would give every rank the same samples. "
                "Shard it by rank, and return it in a nw.DataLoader from get_train_dataloader."
            )
        is_batched = type(sampler).__name__ == "BatchRebalanceSampler"
        order = {"sampler": sampler, "shuffle": shuffle, "drop_last": args.dataloader_drop_last}
        order |= {"batch_size": self._train_batch_size}
        return DataLoader(
            dataset,
            collate_fn=collator,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            in_order=args.dataloader_in_order,
            seed=args.seed if args.data_seed is None else args.data_seed,
            **({"batch_sampler": sampler} if is_batched else order),
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            raise ArgumentError(
                f"get_train_dataloader returned a {type(dataloader).__name__}, which cannot be "
                "resumed. Return a nw.DataLoader."
            )
        self._loader: DataLoader[Any] = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, *rest: Any) -> Any:
        first, batches = super()._init_training_state(max_steps, per_epoch, epochs, *rest)
        if (saved := self._saved) is None:
            return first, batches
        self._restore_ranks(saved)
        if self.state.global_step >= max_steps:
            return epochs, 0
        self._epochs.is_open = saved["in_epoch"]
        if not transformers.trainer_utils.has_length(self._loader):
            # The Trainer takes a stream to be in its first epoch, however often it has ended.
            self._epoch_offset = saved["epoch"] + (not saved["in_epoch"])
        elif saved["in_epoch"] and first > saved["epoch"]:  # only its closing hooks are left
            return first - 1, per_epoch * self.args.gradient_accumulation_steps
        return first, batches

    def _restore_ranks(self, saved: dict[str, Any]) -> None:
        ranks, rank = saved["ranks"], self._group.rank
        if saved["version"] > _VERSION:
            raise CheckpointError("The checkpoint is from a later netwright. Upgrade it.")
        if saved["batch_size"] != (size := self.get_total_train_batch_size(self.args)):
            raise CheckpointError(
                f"The checkpoint took {saved['batch_size']} samples a step and this run takes "
                f"{size}, so its count of steps would be wrong. Keep the product of ranks, batch "
                "size and gradient_accumulation_steps."
            )
        own = ranks[rank % len(ranks)]
        self._loader.load_state_dict(own["loader"])
        self._epochs.generators = own["generators"]
        if rank >= len(ranks):
            reseed(own["generators"], rank)
            self._epochs.generators = capture()

    def _run_epoch(self, *, epoch: int, epochs_trained: int, **rest: Any) -> Any:  # type: ignore[override]
        self._epochs.restore()
        self._epoch, first = epoch + self._epoch_offset, epochs_trained + self._epoch_offset
        return super()._run_epoch(epoch=self._epoch, epochs_trained=first, **rest)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is in place already, unless its stream ended within the last step."""
        return dataloader if self._loader._cursor.now.epoch == self._epoch else ()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(self._saved.pop(name))

    def _parts(self) -> dict[str, Any]:
        progress = AcceleratorProgress(self.accelerator)
        return {
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "accelerator": progress,
        }

    def _held_by_the_archive(self, *_: Any) -> None:
        """Replace the stock methods that each write or read a pickle."""

    _save_optimizer_and_scheduler: Callable[..., None] = _held_by_the_archive
    _save_scaler: Callable[..., None] = _held_by_the_archive
    _load_scaler: Callable[..., None] = _held_by_the_archive
    _save_rng_state: Callable[..., None] = _held_by_the_archive
    _load_rng_state: Callable[..., None] = _held_by_the_archive

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(output_dir or str(self.args.output_dir))
            (folder / "training_args.bin").unlink(missing_ok=True)
            (folder / "training_args.json").write_text(self.args.to_json_string(), "utf-8")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        args, run = self.args, self._get_output_dir(trial=trial)
        folder, limit = Path(run, f"checkpoint-{self.state.global_step}"), args.save_total_limit
        loader = self._loader.state_dict()
        ranks = self._group.gather({"generators": capture(), "loader": loader})
        with folders.rewriting(folder) if ranks else contextlib.nullcontext():
            args.save_total_limit = None  # no old checkpoint goes before this one is whole
            try:
                super()._save_checkpoint(model, trial)
            finally:
                args.save_total_limit = limit
            if ranks and not args.save_only_model:
                folders.make_durable(folder)
                state = {name: part.state_dict() for name, part in self._parts().items()}
                state |= {"version": _VERSION, "ranks": ranks, "epoch": self._epoch}
                state["in_epoch"] = self._epochs.is_open
                state["batch_size"] = self.get_total_train_batch_size(args)
                save(state, folder / folders.ARCHIVE)
        if args.should_save:
            rotate_checkpoints(run, limit, self.state.best_model_checkpoint, use_mtime=True)


def _is_plain(sampler: Any) -> bool:
    return not sampler.replacement and sampler._num_samples is None
