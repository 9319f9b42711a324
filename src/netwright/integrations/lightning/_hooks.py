"""Step into Lightning's loop: wrap its methods for one run, and act on signals between batches."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from netwright.checkpoint._internal import Group, Termination
from netwright.integrations import _versions

_EPOCH_LOOP = (
    *("on_run_start", "advance", "on_advance_end", "_update_learning_rates", "_skip_next_val"),
    *("_results.update_metrics", "_is_training_done", "val_loop.setup_data"),
    *("val_loop._last_val_dl_reload_epoch", "val_loop._module_mode"),
)
_FIT_LOOP = (
    *("on_advance_start", "on_advance_end", "on_iteration_done", "setup_data", "_combined_loader"),
    *("_data_fetcher", "_last_train_dl_reload_epoch", "_should_accumulate"),
    *(f"epoch_loop.{name}" for name in _EPOCH_LOOP),
)
_PRIVATE = (
    *("_data_connector._requires_distributed_sampler", "_logger_connector.on_batch_end"),
    *("_signal_connector._sigterm_notifier_fn", "_signal_connector._slurm_sigusr_handler_fn"),
    "_run_sanity_check",
    *(f"fit_loop.{name}" for name in _FIT_LOOP),
)


def check_version(trainer: pl.Trainer) -> None:
    _versions.require("lightning", pl.__version__, trainer, _PRIVATE)  # type: ignore[attr-defined]


def wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., object]) -> None:
    """Until `stack` closes, have `owner.name(...)` call `around(original, ...)`."""
    setattr(owner, name, functools.partial(around, getattr(owner, name)))
    stack.callback(vars(owner).pop, name, None)


class Signals:
    """Stops all ranks after the same batch, whenever and wherever a signal arrived.

    SIGUSR1 counts as SIGTERM unless somebody handles it. Lightning's own handler for Slurm would
    save in the middle of a batch, and runs between two instead.
    """

    def __init__(self, stack: ExitStack, trainer: pl.Trainer, group: Group) -> None:
        self._stack, self._group = stack, group
        self._trainer: Any = trainer
        self._termination = Termination(take_over=False)
        self._requeue: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn
        self._requeue_signal = 0
        connector, loop = trainer._signal_connector, trainer.fit_loop
        wrap(stack, connector, "_slurm_sigusr_handler_fn", self._note_requeue)
        if group.size > 1:  # it would broadcast amid the run's own collectives
            wrap(stack, connector, "_sigterm_notifier_fn", self._note_sigterm)
        wrap(stack, loop, "on_advance_end", self._after)
        wrap(stack, loop.epoch_loop, "on_advance_end", self._after)

    def listen(self) -> None:
        """Call this once Lightning has set its handlers."""
        self._stack.enter_context(self._termination)

    def _note_requeue(self, _: object, number: int, __: object) -> None:
        self._requeue_signal = number

    def _note_sigterm(self, *_: object) -> None:
        self._trainer._signal_connector.received_sigterm = True

    def _after(self, original: Callable[..., None], *fetcher: object) -> None:
        with suppress(SIGTERMException):
            original(*fetcher)
        trainer = self._trainer
        asked = trainer.received_sigterm or self._termination.requested
        requeue, terminated = self._group.any(bool(self._requeue_signal), asked)
        if requeue:
            number, self._requeue_signal = self._requeue_signal, 0
            self._requeue(number, None)
        if terminated:
            self._note_sigterm()
            if not (fetcher and trainer.fit_loop.epoch_loop._is_training_done):
                raise SIGTERMException

    def save_last(self) -> None:
        """Bring `last.ckpt` up to date, if the run keeps one."""
        for saver in self._trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and not self._trainer.fast_dev_run:
                saver._save_last_checkpoint(self._trainer, saver._monitor_candidates(self._trainer))
