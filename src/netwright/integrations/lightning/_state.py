"""The parts of a Lightning run that its own checkpoints leave out, as entries of a run's state.

A loaded state waits until the loop reaches the place where it applies.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Checkpoint, Timer

from netwright._private.lightning import Insides
from netwright._state._internal import tree
from netwright.data import DataLoader
from netwright.data._internal import Progress
from netwright.parallel._internal import RngState, capture_rng, restore_rng


class _Pending:
    _state_is_per_rank = False  # another number of ranks starts from rank 0's

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer: Any = trainer
        self._insides = Insides(trainer)
        self.saved: Mapping[Any, Any] = {}

    def load_state_dict(self, state: Mapping[object, object]) -> None:
        self.saved = state


class Loaders(_Pending):
    """Where the training loaders stand, less what Lightning has fetched and not trained on."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self.handed: dict[int, Progress] = {}  # where that differs from a loader's own place
        self._fetched: dict[int, Progress] = {}  # their places after a prefetched batch

    @property
    def all(self) -> list[Any]:
        combined = self._insides.train_loaders
        return [] if combined is None else list(combined.flattened)

    @property
    def ours(self) -> dict[int, DataLoader[object]]:
        return {n: loader for n, loader in enumerate(self.all) if isinstance(loader, DataLoader)}

    @property
    def restored(self) -> list[object]:
        """For the search for omissions."""
        return [*filter(tree.is_stateful, self.all)]

    @property
    def are_resumable(self) -> bool:
        """Whether they can continue within an epoch."""
        stock = (loader for loader in self.all if isinstance(loader, torch.utils.data.DataLoader))
        return all(map(tree.is_stateful, stock))

    def set_epoch(self, epoch: int) -> None:
        for loader in self.ours.values():
            if len(self.all) > 1:  # a shorter loader cycles, into epochs of its own
                loader.set_epoch(epoch + 1)
            loader.set_epoch(epoch)

    def begin_pass(self) -> None:
        self._fetched = self.places()
        if self._insides.fetcher.length is None:  # a checkpoint taken now leaves out the prefetch
            self.handed = {number: loader._cursor.anchor for number, loader in self.ours.items()}

    def begin_batch(self) -> None:
        fetcher = self._insides.fetcher
        prefetches = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        self.handed = self._fetched if prefetches else {}
        self._fetched = self.places()

    def end_pass(self) -> None:
        """Lightning counts batches, and so never lets a pass find its end."""
        self.handed = {}
        fetcher = self._insides.fetcher
        if len(self.all) == 1 and self.ours and fetcher.length is not None:
            with suppress(TypeError):
                if fetcher.fetched >= len(self.all[0]):
                    self._insides.end_pass()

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

    def state_dict(self) -> dict[str, object]:
        return {"last": self._last, "validation": self._insides.val_loaders_built}

    def setup_data(self, kind: str, original: Callable[[], None]) -> None:
        """Build the loaders if due. Until the run is restored, do so as the saved run last did."""
        loaders = f"{kind}_loaders"
        before = getattr(self._insides, loaders)
        build: _Build = {"epoch": self._trainer.current_epoch, "rng": capture_rng()}
        if not (self.is_replaying and kind in self.saved["last"]):
            original()
        elif kind not in self._last:
            setattr(self._insides, loaders, None)
            build = self.saved["last"][kind]
            with self._as_at(build):
                original()
        if getattr(self._insides, loaders) is not before:
            self._last[kind] = build

    @contextmanager
    def _as_at(self, build: _Build) -> Iterator[None]:
        counts = self._trainer.fit_loop.epoch_progress.current
        epoch = counts.completed
        rng = capture_rng()
        counts.completed = build["epoch"]
        restore_rng(build["rng"])
        try:
            yield
        finally:
            counts.completed = epoch
            restore_rng(rng)

    def apply(self) -> None:
        if self.is_replaying:
            if "val" in self.saved["last"]:
                self._trainer.validating = True
                self._trainer.fit_loop.epoch_loop.val_loop.setup_data()
                self._trainer.training = True
            else:
                self._insides.val_loaders = None
                self._last.pop("val", None)
            self._insides.val_loaders_built = self.saved["validation"]
        self.is_replaying = False


_REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "min": torch.min, "max": torch.max}
_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute"
_SUMS = "value", "cumulated_batch_size"


class Logged(_Pending):
    """What `self.log` has recorded: the latest figures, and the running sums of this epoch."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self._results = self._insides.train_results
        self._sums: dict[str, dict[str, torch.Tensor]] = {}

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        validated = self._insides.val_results if trainer.validating else {}
        return {
            "latest": {name: value.cpu() for name, value in trainer.callback_metrics.items()},
            "running": {
                key: {
                    "options": {option: getattr(result.meta, option) for option in _OPTIONS},
                    "reduction": result.meta.reduce_fx.__name__,
                    "sync": result.meta.sync.should,
                    "sums": {
                        name: getattr(result, name).detach()
                        for name in _SUMS
                        if result.is_tensor and hasattr(result, name)
                    },
                }
                for key, result in self._results.items()
                if result.meta.on_epoch and not result.has_reset
            },
            "validated": [r.meta.metric_attribute for r in validated.values() if not r.is_tensor],
        }

    def apply(self, *, in_epoch: bool) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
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


class Stored(_Pending):
    """What Lightning stores by itself. It is an entry so that `netwright check` compares it."""

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        parts = {
            type(part).__name__: part.state_dict()
            for part in (*trainer.callbacks, trainer.precision_plugin, trainer.datamodule)
            if tree.is_stateful(part) and not isinstance(part, Checkpoint | Timer)
        }
        return {name: state for name, state in parts.items() if state}
