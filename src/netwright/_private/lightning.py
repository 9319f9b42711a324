"""The private names of Lightning, nearly all of which belong to the loop of `Trainer.fit`."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import model_checkpoint
from lightning.pytorch.core import saving
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning_utilities.core import rank_zero
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_FIT = "fit_loop"
_EPOCH = "fit_loop.epoch_loop"

# Our name for each, and the way to it from a Trainer.
PATHS = {
    "root_dir": "_default_root_dir",
    "sanity_check": "_run_sanity_check",
    "needs_sharding": "_data_connector._requires_distributed_sampler",
    "end_batch": "_logger_connector.on_batch_end",
    "note_sigterm": "_signal_connector._sigterm_notifier_fn",
    "requeue": "_signal_connector._slurm_sigusr_handler_fn",
    "load_checkpoint": "_checkpoint_connector._restore_modules_and_callbacks",
    "train_loaders": f"{_FIT}._combined_loader",
    "train_loaders_built": f"{_FIT}._last_train_dl_reload_epoch",
    "will_rebuild": f"{_FIT}._should_reload_train_dl",
    "fetcher": f"{_FIT}._data_fetcher",
    "is_accumulating": f"{_FIT}._should_accumulate",
    "train_results": f"{_EPOCH}._results",
    "is_epoch_done": f"{_EPOCH}._is_training_done",
    "skips_validation": f"{_EPOCH}._skip_next_val",
    "step_schedulers": f"{_EPOCH}._update_learning_rates",
    "val_loaders": f"{_EPOCH}.val_loop._combined_loader",
    "val_loaders_built": f"{_EPOCH}.val_loop._last_val_dl_reload_epoch",
    "val_results": f"{_EPOCH}.val_loop._results",
    "modes_before_validation": f"{_EPOCH}.val_loop._module_mode",
}
_GETTERS = {name: operator.attrgetter(path) for name, path in PATHS.items()}
_CLASSES = {
    "": ":Trainer",
    "_data_connector": ".trainer.connectors.data_connector:_DataConnector",
    "_logger_connector": ".trainer.connectors.logger_connector:_LoggerConnector",
    "_signal_connector": ".trainer.connectors.signal_connector:_SignalConnector",
    "_checkpoint_connector": ".trainer.connectors.checkpoint_connector:_CheckpointConnector",
    _FIT: ".loops:_FitLoop",
    _EPOCH: ".loops:_TrainingEpochLoop",
    f"{_EPOCH}.val_loop": ".loops:_EvaluationLoop",
}
_ON_TRAINER = (path.rpartition(".") for path in PATHS.values())
NAMES = [f"lightning.pytorch{_CLASSES[owner]}.{name}" for owner, _, name in _ON_TRAINER] + [
    "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector._select_ckpt_path",
    "lightning.pytorch.trainer.call:_call_lightning_module_hook",
    "lightning.pytorch.core.saving:pl_load",
    "lightning.pytorch.callbacks.model_checkpoint:warnings",
    "lightning_utilities.core.rank_zero:warnings",
    "lightning.pytorch.utilities:CombinedLoader._iterator",
    "lightning.pytorch.loggers:CSVLogger._version",
    "lightning.pytorch.callbacks:ModelCheckpoint._every_n_train_steps",
    "lightning.pytorch.callbacks:ModelCheckpoint._train_time_interval",
    "lightning.pytorch.callbacks:ModelPruning._original_layers",
    "lightning.pytorch.callbacks:StochasticWeightAveraging._scheduler_state",
    "lightning.pytorch.callbacks:StochasticWeightAveraging._max_epochs",
    "lightning.pytorch.callbacks:StochasticWeightAveraging._latest_update_epoch",
    "lightning.pytorch.callbacks:StochasticWeightAveraging._accumulate_grad_batches",
    "lightning.pytorch.loops:_FitLoop._skip_backward",
    "torch.nn.modules.batchnorm:_BatchNorm",
]

call_module_hook = call._call_lightning_module_hook


class Insides:
    """Reads and writes a Trainer's private attributes under the names in `PATHS`."""

    def __init__(self, trainer: pl.Trainer) -> None:
        vars(self)["trainer"] = trainer

    def __getattr__(self, name: str) -> Any:
        if name not in PATHS:
            raise AttributeError(name)
        return _GETTERS[name](self.trainer)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(*self.place_of(name), value)

    def place_of(self, name: str) -> tuple[object, str]:
        """Return the object that has an attribute, and Lightning's name for it."""
        *owners, attribute = PATHS[name].split(".")
        return functools.reduce(getattr, owners, self.trainer), attribute

    def end_pass(self) -> None:
        """Ask the only training loader for one more batch, so that its pass finds its end."""
        next(self.train_loaders._iterator.iterators[0], None)


def wrap(stack: ExitStack, owner: object, name: str, around: Callable[..., object]) -> None:
    """Until `stack` closes, have `owner.name(...)` call `around(original, ...)`."""
    setattr(owner, name, functools.partial(around, getattr(owner, name)))
    stack.callback(vars(owner).pop, name, None)


def intercept_ckpt_path(choose: Callable[[pl.Trainer, Any, Callable[[], Any]], Any]) -> None:
    """Have each `fit` use `choose(trainer, ckpt_path, resolve)`. No hook is early enough."""
    original: Callable[..., Any] = _CheckpointConnector._select_ckpt_path

    def select(connector: Any, function: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        resolve = functools.partial(original, connector, function, path, *args, **kwargs)
        return choose(connector.trainer, path, resolve) if function == "fit" else resolve()

    _CheckpointConnector._select_ckpt_path = select  # type: ignore[assignment,method-assign]


def reword_warnings(reworded: Callable[[str], str]) -> None:
    """Pass the text of the warnings that may name a checkpoint through a function."""

    def warn(message: Any, category: Any = None, stacklevel: int = 1) -> None:
        text = reworded(message) if isinstance(message, str) else message
        warnings.warn(text, category, stacklevel + 1)

    for module in rank_zero, model_checkpoint:
        vars(module)["warnings"] = SimpleNamespace(**vars(warnings) | {"warn": warn})


@contextmanager
def loading_with(load: Callable[..., object]) -> Iterator[None]:
    """Meanwhile, have `load_from_checkpoint` read its file with `load`."""
    before = vars(saving)["pl_load"]
    vars(saving)["pl_load"] = load
    try:
        yield
    finally:
        vars(saving)["pl_load"] = before


def has_own_version(logger: Any) -> bool:
    """Say whether the script named a logger's version, which is otherwise new at each start."""
    return (logger._version if hasattr(logger, "_version") else logger.version) is not None


def saves_by_step_or_time(saver: pl.callbacks.ModelCheckpoint) -> bool:
    return bool(saver._every_n_train_steps or saver._train_time_interval)


def lottery_tickets(trainer: Any) -> list[nn.Parameter]:
    """Return the copies of the first weights that `ModelPruning` sets pruned layers back to."""
    pruners = (c for c in trainer.callbacks if isinstance(c, pl.callbacks.ModelPruning))
    layers = (layer for pruner in pruners for layer in (pruner._original_layers or {}).values())
    return [parameter for layer in layers for parameter in layer["data"].parameters()]


def revive_averaging(swa: Any, trainer: Any, *, in_epoch: bool) -> None:
    """Give `StochasticWeightAveraging` what it sets up at an epoch's start and does not store."""
    if swa._scheduler_state is None:
        return
    module = trainer.lightning_module
    groups = trainer.optimizers[0].param_groups
    settings = [dict(group) for group in groups]  # a new scheduler changes the rates
    kept = swa._max_epochs, swa._latest_update_epoch
    swa._max_epochs = 2**31  # with these two, the hook only sets up
    swa._latest_update_epoch = trainer.current_epoch
    swa.on_train_epoch_start(trainer, module)
    swa._max_epochs, swa._latest_update_epoch = kept
    for group, setting in zip(groups, settings, strict=True):
        group.update(setting)
    if trainer.current_epoch - (not in_epoch) > swa.swa_end:  # its epoch for batch norm
        swa.momenta = {m: m.momentum for m in module.modules() if isinstance(m, _BatchNorm)}
        for norm in swa.momenta:
            norm.momentum = None
        trainer.fit_loop.max_batches += 1
        trainer.fit_loop._skip_backward = in_epoch
        swa._accumulate_grad_batches = trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches = trainer.fit_loop.max_batches
