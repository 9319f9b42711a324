"""Transformers' Trainer on `nw.DataLoader`, with one archive in place of its pickles.

It saves only between two steps of the optimizer, whenever a signal arrives.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
import transformers
from transformers.trainer_utils import has_length, rotate_checkpoints

from netwright._warmup import warm_up
from netwright.archive import save
from netwright.checkpoint._internal import (
    Group,
    Probe,
    RngState,
    Saved,
    Termination,
    capture_rng,
    restore_rng,
)
from netwright.data import DataLoader
from netwright.errors import ArgumentError, CheckpointError
from netwright.integrations import _versions
from netwright.integrations._log import log, log_saved
from netwright.integrations.transformers import _data as _trainer_data
from netwright.integrations.transformers import _folders as folders
from netwright.integrations.transformers import _state as _trainer_state
from netwright.store import load
from netwright.store._internal import SharedBase

_PRIVATE = (
    *("_init_training_state", "_prepare_for_training", "_run_epoch", "_maybe_log_save_evaluate"),
    *("_save", "_save_checkpoint", "_save_optimizer_and_scheduler", "_save_scaler"),
    *("_save_rng_state", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state"),
    *("_get_output_dir", "_get_train_sampler", "_remove_unused_columns"),
    *("_get_collator_with_removed_columns", "_load_from_checkpoint"),
    *("set_initial_training_values", "get_total_train_batch_size"),
)
# With these, the stock code would start the epoch over, evaluate again, and rebuild the callbacks.
_OFF_WHILE_RESUMING = "ignore_data_skip", "eval_on_start", "restore_callback_states_from_checkpoint"


class _Epochs(transformers.TrainerCallback):
    """Knows whether an epoch is under way, and restores a run once the other callbacks have begun.

    It comes last, so the restore undoes what their `on_train_begin` did a second time, and within
    an epoch what their `on_epoch_begin` did.
    """

    is_open = False
    restore: Callable[[], None] | None = None

    def _restore_once(self) -> None:
        restore, self.restore = self.restore, None
        if restore is not None:
            restore()

    def on_train_begin(self, *_: object, **__: object) -> None:
        if not self.is_open:
            self._restore_once()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._restore_once()
        self.is_open = True

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.is_open = False


class Trainer(transformers.Trainer):
    """Transformers' Trainer, which resumes bit for bit and without replaying batches.

    A checkpoint folder still opens with `from_pretrained`, and holds no pickle. A folder that a
    kill left unfinished is passed over. `train(resume_from_checkpoint=True)` starts afresh if
    there is no checkpoint yet. DeepSpeed, FSDP and tensor parallelism are refused. To combine it
    with another subclass, such as TRL's `SFTTrainer`, inherit from both, with this one first.

    Args:
        *args: As for Transformers' Trainer, like the other keywords.
        incremental: Store the optimizer's state as its changes from a base, which the folders
            share by a hard link. The weights stay whole, for `from_pretrained`.

    >>> import transformers
    >>> class Seq2SeqTrainer(nw.integrations.transformers.Trainer, transformers.Seq2SeqTrainer):
    ...     pass
    """

    def __init__(self, *args: Any, incremental: bool = False, **kwargs: Any) -> None:
        self._bases = SharedBase() if incremental else None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        # The constructor calls this before it makes output_dir.
        _versions.require("transformers", transformers.__version__, transformers.Trainer, _PRIVATE)
        self._probe, self._own_folder = Probe.attach(self.args.output_dir), self.args.output_dir
        if self._probe is not None:
            self.args.output_dir = self._probe.directory
            self.args.report_to, self.args.push_to_hub = [], False
        super().create_accelerator_and_postprocess()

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
        warm_up()
        with contextlib.ExitStack() as stack:
            self._group = stack.enter_context(contextlib.closing(Group()))
            self._folder = self._folder_to_resume(resume_from_checkpoint)
            self._archive: dict[str, Any] = {}
            self._resuming = stack.enter_context(contextlib.ExitStack())
            if self._folder is not None:
                self._archive = load(self._folder / folders.ARCHIVE, device="cpu")
                for name in _OFF_WHILE_RESUMING:
                    self._resuming.enter_context(patch.object(self.args, name, False))
            if not hasattr(transformers.Trainer, "get_resumed_dataloader"):  # before 5.25
                skip = "transformers.trainer.skip_first_batches"
                stack.enter_context(patch(skip, self.get_resumed_dataloader))
            self._epochs = _Epochs()
            self._epoch = self._epoch_offset = self._epoch_began = 0
            self._stopped_early = self._preempted = False
            self._saved_at: tuple[int, bool] | None = None
            self._listen(stack)
            self.add_callback(self._epochs)
            stack.callback(self.remove_callback, self._epochs)
            self._callbacks = _trainer_state.Callbacks(self)
            result = super().train(str(self._folder) if self._folder else None, *args, **kwargs)
            if self._probe is not None:
                self._probe.finish(self.state.global_step)
            if self._group.any(self._termination.requested)[0]:
                raise SystemExit(Termination.STATUS)
            return result

    def _folder_to_resume(self, given: str | bool | None) -> Path | None:
        folder = Path(given) if given and given is not True else None
        if self._probe is not None and folder is not None:
            own = Path(str(self._own_folder)).absolute()
            folder = None if folder.absolute().is_relative_to(own) else folder
        if given is True or self._probe is not None:
            folder = folders.latest(Path(str(self.args.output_dir)), self._group) or folder
        if folder is not None and not (folder / folders.ARCHIVE).exists():
            raise CheckpointError(
                f"{folder} has no {folders.ARCHIVE}: it is unfinished, or from the stock Trainer. "
                "Finish that run with the stock one, or start from its weights in a new output_dir."
            )
        return folder

    def _listen(self, stack: contextlib.ExitStack) -> None:
        """Hear of preemption, and keep the stock just-in-time callback from saving mid-step."""
        self._termination, self._jit = Termination(take_over=False), None
        if self.args.save_strategy != "no" and not self.args.save_only_model:
            stack.enter_context(self._termination)
        for callback in self.callback_handler.callbacks:
            if (manager := getattr(callback, "jit_manager", None)) is not None:
                self._jit, callback.jit_manager = manager, None
                stack.callback(_hand_back, callback, manager)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the training data as a `nw.DataLoader`. An override must return one too."""
        return _trainer_data.train_loader(self)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            raise ArgumentError(
                f"get_train_dataloader returned a {type(dataloader).__name__}, which cannot be "
                "resumed. Return a nw.DataLoader."
            )
        self._loader: DataLoader[object] = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, per_epoch: int, epochs: int, *rest: object
    ) -> tuple[int, int]:
        first, batches = super()._init_training_state(max_steps, per_epoch, epochs, *rest)
        if not (saved := self._archive):
            return first, batches
        if saved["batch_size"] != (size := self.get_total_train_batch_size(self.args)):
            raise CheckpointError(
                f"{self._folder} took {saved['batch_size']} samples a step and this run takes "
                f"{size}, so its count of steps would be wrong. Keep the product of ranks, batch "
                "size and gradient_accumulation_steps."
            )
        for callback in self.callback_handler.callbacks:  # the stock method expects each's entry
            if isinstance(callback, transformers.trainer_callback.ExportableState):
                self._exported().setdefault(type(callback).__name__, {})
        if saved.get("stopped_by") == self._callbacks.settings():
            log.info("%s stopped early. Change or remove that callback to go on", self._folder)
            return epochs, 0
        if self.state.global_step >= max_steps:
            return epochs, 0
        self._epochs.is_open, epoch = saved["in_epoch"], saved["epoch"]
        if not has_length(self._loader):
            # The Trainer takes a stream to be in its first epoch, however often it has ended.
            self._epoch_offset = epoch + (not saved["in_epoch"])
            return first, batches
        # A callback may have cut epochs short, so the count of steps does not tell the epoch.
        began = saved.get("epoch_began", epoch * per_epoch)
        taken = per_epoch if saved.get("epoch_cut") else self.state.global_step - began
        if taken == per_epoch and not saved["in_epoch"]:
            return epoch + 1, 0
        self._epoch_began = self.state.global_step - taken
        return epoch, taken * self.args.gradient_accumulation_steps

    def _exported(self) -> dict[str, object]:
        """Return the callbacks' states in trainer_state.json. Their annotation says a list."""
        return cast("dict[str, object]", self.state.stateful_callbacks)

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._run = _trainer_state.run_state(self, self._loader, self._callbacks)
        if self._archive:
            source, exported = str(self._folder), self._exported() or {}
            saved = _trainer_state.read(source, self._archive, exported, self._group.rank)
            self._archive, self._epochs.restore = {}, lambda: self._restore(saved)
        self._is_first_epoch = True
        return prepared

    def _restore(self, saved: Saved) -> None:
        if self._callbacks.may_change_weights():
            self._load_from_checkpoint(saved.source)
        self._run.restore(saved, self._group)
        if not self._group.rank:
            log.info("restored %s (step %d)", saved.source, self.state.global_step)

    def _run_epoch(self, *, epoch: int, epochs_trained: int, **rest: object) -> None:  # type: ignore[override]
        if self._probe is not None and self._is_first_epoch:
            others = self._callbacks.named()
            self._probe.start(self._run, self._group, self.state.global_step, others)
        if not (self._is_first_epoch and rest["steps_trained_in_current_epoch"]):
            self._epoch_began = self.state.global_step
        self._is_first_epoch = False
        self._epoch, first = epoch + self._epoch_offset, epochs_trained + self._epoch_offset
        super()._run_epoch(epoch=self._epoch, epochs_trained=first, **rest)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader without skipping batches: its position was restored.

        A stream that ended within the last step has no batches left in this epoch.
        """
        return dataloader if self._loader._cursor.now.epoch == self._epoch else ()

    def _maybe_log_save_evaluate(  # type: ignore[override]
        self, loss: torch.Tensor, norm: Any, model: torch.nn.Module, trial: Any, *a: Any, **k: Any
    ) -> None:
        """Run after each step and each epoch, which is where a checkpoint can be taken."""
        if self._preempted:  # the epoch is not really over
            return
        self._resuming.close()
        self._was_stopping, self._saved_rng = self.control.should_training_stop, None
        super()._maybe_log_save_evaluate(loss, norm, model, trial, *a, **k)
        if self._saved_rng is not None:  # `on_save` may have drawn, which a resume would skip
            restore_rng(self._saved_rng)
        self._note_early_stop()
        self._was_stopping = True

        def save_now() -> None:
            if self._saved_at != (self.state.global_step, self._epochs.is_open):
                self._save_checkpoint(model, trial)

        if self._probe is not None and self._epochs.is_open:
            self._probe.step(self.state.global_step, save_now, self._epoch)
        jit = self._jit is not None and self._jit.is_checkpoint_requested
        jit, terminated = self._group.any(jit, self._termination.requested)
        if jit or terminated:
            save_now()
        if terminated:
            raise SystemExit(Termination.STATUS)
        if jit and not self.control.should_training_stop:
            self.control.should_training_stop = self._preempted = True
            self.state.best_model_checkpoint = None  # or the new one could be removed for it

    _was_stopping = True
    _saved_rng: RngState | None = None

    def _note_early_stop(self) -> None:
        """A stop that logged or evaluated figures decided is final. A time limit's is not."""
        self._stopped_early |= self.control.should_training_stop and not self._was_stopping

    def _held_by_the_archive(self, *_: object) -> None:
        """Replace the stock methods that each write or read a pickle."""

    _save_optimizer_and_scheduler: Callable[..., None] = _held_by_the_archive
    _load_optimizer_and_scheduler: Callable[..., None] = _held_by_the_archive
    _save_scaler: Callable[..., None] = _held_by_the_archive
    _load_scaler: Callable[..., None] = _held_by_the_archive
    _save_rng_state: Callable[..., None] = _held_by_the_archive
    _load_rng_state: Callable[..., None] = _held_by_the_archive

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with _saving_on_each_node() if self.args.save_on_each_node else contextlib.nullcontext():
            super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(output_dir or str(self.args.output_dir))
            (folder / "training_args.bin").unlink(missing_ok=True)
            (folder / "training_args.json").write_text(self.args.to_json_string(), "utf-8")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        args, run, began = self.args, Path(self._get_output_dir(trial=trial)), time.monotonic()
        folder, limit = run / f"checkpoint-{self.state.global_step}", args.save_total_limit
        archive = None if args.save_only_model else self._gather()
        self._on_writers(lambda: folders.clear(folder))
        args.save_total_limit = None  # no old checkpoint goes before this one is whole
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.save_total_limit = limit

        def commit() -> None:
            if archive is None:
                return
            folders.make_durable(folder)
            if self._bases is None:
                save(archive, folder / folders.ARCHIVE)
            elif not (folder / folders.ARCHIVE).exists():  # a node on the same disk was first
                after = self._folder and self._folder / folders.ARCHIVE
                self._bases.save(archive, folder / folders.ARCHIVE, after=after)

        def prune() -> None:
            folders.remove_replaced(run)
            before = set(run.glob("checkpoint-*"))
            rotate_checkpoints(str(run), limit, self.state.best_model_checkpoint, use_mtime=True)
            for old in () if self._group.rank else sorted(before - set(run.glob("checkpoint-*"))):
                log.info("pruned %s", old)

        self._group.own(lambda: None)  # on a shared disk, another node may still be writing
        self._on_writers(commit)
        if not self._group.rank:
            log_saved(str(folder), began)
        self._on_writers(prune)
        self._saved_at = self.state.global_step, self._epochs.is_open

    def _gather(self) -> dict[str, object]:
        self._note_early_stop()
        self._saved_rng = capture_rng()
        in_step = self._epochs.is_open and cast(torch.nn.Module, self.model).training
        states = self._group.own(lambda: self._run.capture(skip=["model"], in_step=in_step))
        return self._run.gather(states, self._group, everywhere=self.args.save_on_each_node) | {
            "version": _trainer_state.VERSION,
            "epoch": self._epoch,
            "epoch_began": self._epoch_began,
            "epoch_cut": self.control.should_epoch_stop,
            "in_epoch": self._epochs.is_open,
            "batch_size": self.get_total_train_batch_size(self.args),
            "stopped_by": self._callbacks.settings() if self._stopped_early else None,
        }

    def _on_writers(self, work: Callable[[], None]) -> None:
        """Run `work` on rank 0, and then on the other nodes, which may find it done."""
        self._group.first(work)
        if self.args.save_on_each_node:
            self._group.own(lambda: work() if self._group.rank and self.args.should_save else None)


def _saving_on_each_node() -> contextlib.AbstractContextManager[object]:
    """Overrule `save_pretrained`, which writes on rank 0 alone whatever the Trainer asks for."""
    return patch.object(
        transformers.PreTrainedModel,
        "should_save_on_this_rank",
        lambda _, asked: asked,
        create=True,
    )


def _hand_back(callback: Any, manager: Any) -> None:
    callback.jit_manager, manager.is_checkpoint_requested = manager, False
    callback.on_train_end(None, None, None)  # it puts back the program's handler of SIGTERM
