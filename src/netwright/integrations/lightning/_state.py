"""The parts of a Lightning run that its own checkpoints leave out, as entries of a run's state.

A loaded state waits until the loop reaches the place where it applies.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging, Timer
from torch.nn.modules.batchnorm import _BatchNorm

from netwright.checkpoint._internal import RngState, capture_rng, is_stateful, restore_rng
from netwright.data import DataLoader
from netwright.data._internal import Progress


class _Pending:
    _state_is_per_rank = False  # another number of ranks starts from rank 0's

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer: Any = trainer
        self.saved: Mapping[Any, Any] = {}

    def load_state_dict(self, state: Mapping[object, object]) -> None:
        self.saved = state


class Loaders(_Pending):
    """Where the training loaders stand, less what Lightning has fetched and not trained on."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self.handed: dict[int, Progress] = {}  # where that differs from a loader's own place

    @property
    def all(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def ours(self) -> dict[int, DataLoader[object]]:
        return {n: loader for n, loader in enumerate(self.all) if isinstance(loader, DataLoader)}

    def places(self) -> dict[int, Progress]:
        return {number: loader._cursor.now for number, loader in self.ours.items()}

    def state_dict(self) -> dict[int, object]:
        return {
            n: loader._state_at(self.handed[n]) if n in self.handed else loader.state_dict()
            for n, loader in enumerate(self.all)
            if hasattr(loader, "state_dict")
        }


class _Build(TypedDict):
    epoch: int
    rng: RngState


class Builds(_Pending):
    """When the loaders were last built. Their hooks may read the epoch, and draw random numbers."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self._last: dict[str, _Build] = {}
        self.is_replaying = False

    def _loop(self, kind: str) -> Any:
        loop = self._trainer.fit_loop
        return loop if kind == "train" else loop.epoch_loop.val_loop

    def state_dict(self) -> dict[str, object]:
        return {"last": self._last, "validation": self._loop("val")._last_val_dl_reload_epoch}

    def setup_data(self, kind: str, original: Callable[[], None]) -> None:
        """Build the loaders if due. Until the run is restored, do so as the saved run last did."""
        loop, before = self._loop(kind), self._loop(kind)._combined_loader
        build: _Build = {"epoch": self._trainer.current_epoch, "rng": capture_rng()}
        if not (self.is_replaying and kind in self.saved["last"]):
            original()
        elif kind not in self._last:
            loop._combined_loader = None
            with self._as_at(build := self.saved["last"][kind]):
                original()
        if loop._combined_loader is not before:
            self._last[kind] = build

    @contextmanager
    def _as_at(self, build: _Build) -> Iterator[None]:
        counts, rng = self._trainer.fit_loop.epoch_progress.current, capture_rng()
        epoch, counts.completed = counts.completed, build["epoch"]
        restore_rng(build["rng"])
        try:
            yield
        finally:
            counts.completed = epoch
            restore_rng(rng)

    def apply(self) -> None:
        if self.is_replaying:
            loop = self._loop("val")
            if "val" in self.saved["last"]:
                self._trainer.validating = True
                loop.setup_data()
                self._trainer.training = True
            else:
                loop._combined_loader = None
                self._last.pop("val", None)
            loop._last_val_dl_reload_epoch = self.saved["validation"]
        self.is_replaying = False


_REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "min": torch.min, "max": torch.max}
_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute"
_SUMS = "value", "cumulated_batch_size"


class Logged(_Pending):
    """What `self.log` has recorded: the latest figures, and the running sums of this epoch."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self._sums: dict[str, dict[str, torch.Tensor]] = {}

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        validated = trainer.fit_loop.epoch_loop.val_loop._results if trainer.validating else {}
        return {
            "latest": {name: value.cpu() for name, value in trainer.callback_metrics.items()},
            "running": {
                key: {
                    "options": {option: getattr(result.meta, option) for option in _OPTIONS},
                    "reduction": result.meta.reduce_fx.__name__,
                    "sync": result.meta.sync.should,
                    "sums": {n: getattr(result, n).detach() for n in _SUMS if _has(result, n)},
                }
                for key, result in self._results.items()
                if result.meta.on_epoch and not result.has_reset
            },
            "validated": [r.meta.metric_attribute for r in validated.values() if not r.is_tensor],
        }

    def apply(self, *, in_epoch: bool) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        trainer.callback_metrics.update(self.saved.get("latest", {}))
        metrics = dict(module.named_modules())
        # Lightning resets a logged metric after the hook in which it saves.
        due = [*self.saved.get("validated", ())]
        for key, saved in self.saved.get("running", {}).items():
            attribute = saved["options"]["metric_attribute"]
            sums = {name: value.to(module.device) for name, value in saved["sums"].items()}
            if not in_epoch:
                due.append(attribute)
            elif sums or attribute in metrics:  # it may not be logged again before the epoch ends
                self._results.log(
                    value=sums["value"] if sums else metrics[attribute],
                    reduce_fx=_REDUCTIONS[saved["reduction"]],
                    sync_dist=saved["sync"],
                    sync_dist_fn=trainer.strategy.reduce,
                    batch_size=1,
                    **saved["options"],
                )
                vars(self._results[key]).update(sums)
                self._sums[key] = sums
        for name in filter(metrics.__contains__, due):
            metrics[name].reset()

    def log(
        self, original: Callable[..., None], fx: str, name: str, *a: object, **k: object
    ) -> None:
        """Let the first call after a restore say how a figure is logged."""
        if f"{fx}.{name}" in self._sums:
            del self._results[f"{fx}.{name}"]
        original(fx, name, *a, **k)

    def update(self, original: Callable[..., None], key: str, *rest: object) -> None:
        vars(self._results[key]).update(self._sums.pop(key, {}))
        original(key, *rest)

    def end_epoch(self) -> None:
        for key in self._sums:
            self._results.pop(key, None)
        self._sums.clear()


def _has(result: Any, name: str) -> bool:
    return bool(result.is_tensor) and hasattr(result, name)


class Stored(_Pending):
    """What Lightning stores by itself. It is an entry so that `netwright check` compares it."""

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        parts = {
            type(part).__name__: part.state_dict()
            for part in (*trainer.callbacks, trainer.precision_plugin, trainer.datamodule)
            if is_stateful(part) and not isinstance(part, Checkpoint | Timer)
        }
        return {"schedulers": schedulers} | {name: state for name, state in parts.items() if state}


def revive_averaging(trainer: Any, *, in_epoch: bool) -> None:
    """Give `StochasticWeightAveraging` what it sets up at an epoch's start and does not store."""
    module, loop = trainer.lightning_module, trainer.fit_loop
    for swa in trainer.callbacks:
        if not isinstance(swa, StochasticWeightAveraging) or swa._scheduler_state is None:
            continue
        groups = trainer.optimizers[0].param_groups
        settings = [dict(group) for group in groups]  # a new scheduler changes the rates
        kept = swa._max_epochs, swa._latest_update_epoch
        swa._max_epochs, swa._latest_update_epoch = 2**31, trainer.current_epoch  # it only sets up
        swa.on_train_epoch_start(trainer, module)
        swa._max_epochs, swa._latest_update_epoch = kept
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)
        if trainer.current_epoch - (not in_epoch) > swa.swa_end:  # its epoch for batch norm
            swa.momenta = {m: m.momentum for m in module.modules() if isinstance(m, _BatchNorm)}
            for norm in swa.momenta:
                norm.momentum = None
            loop.max_batches, loop._skip_backward = loop.max_batches + 1, in_epoch
            swa._accumulate_grad_batches = trainer.accumulate_grad_batches
            trainer.accumulate_grad_batches = loop.max_batches
