"""Continue a Lightning run from wherever in its loop a checkpoint was taken.

Lightning saves inside hooks, before a batch or an epoch is over, and on a restart skips what was
left: validation, epoch-end hooks, plateau schedulers. So the checkpoint's counters are rounded up
to a clean point, the rest is run here, and Lightning is told that it is no longer restarting.
That takes a few of its private loop methods; the tests resume from every kind of checkpoint.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch

from netwright.checkpoint._internal import Group, capture, reseed, restore
from netwright.data import DataLoader
from netwright.data._internal import Progress, Sampler
from netwright.errors import CheckpointError

_KEY, _VERSION = "netwright", 1


class ExactResume(pl.Callback):
    """A callback that makes every checkpoint of `Trainer.fit` resume bit for bit.

    It stores each rank's generators, loader states and half-accumulated gradients, and keeps
    Lightning from sharding a `nw.DataLoader` a second time.
    """

    def __init__(self) -> None:
        self._shadowed: list[tuple[object, str]] = []
        self._saved: dict[str, Any] | None = None
        self._group: Group | None = None
        # Where our loaders stand after the current batch, and after the one that is prefetched.
        self._handed: dict[int, Progress] = {}
        self._fetched: dict[int, Progress] = {}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._unshadow()
        self._trainer: Any = trainer
        self._shadow(trainer._data_connector, "_requires_distributed_sampler", _needs_sharding)
        if stage == "fit":
            self._group = Group()
            self._shadow(trainer.fit_loop, "on_advance_start", self._start_epoch)
            self._shadow(trainer.fit_loop.epoch_loop, "on_run_start", self._start_batches)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._unshadow()
        if self._group is not None:
            self._group.close()
        self._group, self._saved, self._handed, self._fetched = None, None, {}, {}

    def _shadow(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: around(original, *arguments))
        self._shadowed.append((owner, name))

    def _unshadow(self) -> None:
        while self._shadowed:
            delattr(*self._shadowed.pop())

    @property
    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _places(self) -> dict[int, Progress]:
        return {n: x._cursor.now for n, x in enumerate(self._loaders) if isinstance(x, DataLoader)}

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for number in self._places():
            if len(self._loaders) > 1:  # a shorter loader cycles, into epochs of its own
                self._loaders[number].set_epoch(trainer.current_epoch + 1)
            self._loaders[number].set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        now, fetcher = self._places(), self._trainer.fit_loop._data_fetcher
        prefetches = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        self._handed, self._fetched = self._fetched if prefetches else {}, now

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        fetcher, self._handed = self._trainer.fit_loop._data_fetcher, {}
        if len(self._loaders) == 1 and self._places() and fetcher.length is not None:
            # Lightning counts batches, and so never lets the pass find its end.
            with contextlib.suppress(TypeError):
                if fetcher.fetched >= len(self._loaders[0]):
                    next(fetcher.iterator._iterator.iterators[0], None)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not hasattr(self, "_trainer"):
            return
        loop = trainer.fit_loop
        own = {
            "generators": capture(),
            "loaders": {
                n: x._state_at(self._handed[n]) if n in self._handed else x.state_dict()
                for n, x in enumerate(self._loaders)
                if hasattr(x, "state_dict")
            },
            "metrics": {name: value.cpu() for name, value in trainer.callback_metrics.items()},
            "gradients": {
                name: parameter.grad.cpu()
                for name, parameter in pl_module.named_parameters()
                if parameter.grad is not None and _is_accumulating(trainer)
            },
        }
        group = self._group or Group()
        checkpoint[_KEY] = {
            "version": _VERSION,
            "ranks": group.gather(own),
            "in_validation": trainer.validating,
            "reloaded": loop._last_train_dl_reload_epoch,
            "shared": [n for n in self._places() if not self._loaders[n]._state_is_per_rank],
        }
        if group is not self._group:
            group.close()

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._group is None or _KEY not in checkpoint:
            return
        if (saved := dict(checkpoint[_KEY]))["version"] > _VERSION:
            raise CheckpointError(f"{trainer.ckpt_path} is from a later netwright. Upgrade it.")
        loop = checkpoint["loops"]["fit_loop"]
        loop["state_dict"].pop("combined_loader", None)  # rank 0's, and loaded only at times
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        saved["in_batch"] = _round_up(batches)
        saved["in_epoch_end"] = _round_up(epochs)
        saved["in_epoch"] = epochs["total"]["started"] > epochs["total"]["processed"]
        for counts in batches["total"], batches["current"]:  # a batch that only began runs again
            counts["ready"] = counts["started"] = counts["completed"]
        if not saved["in_epoch"]:
            saved["ran_out"] = batches["is_last_batch"], batches["current"]["ready"]
            batches["current"], batches["is_last_batch"] = (
                dict.fromkeys(batches["current"], 0),
                False,
            )
        self._saved = saved

    def _start_epoch(self, original: Callable[[], None]) -> None:
        if (saved := self._saved) is not None:
            trainer, ranks = self._trainer, saved["ranks"]
            own = ranks[trainer.global_rank % len(ranks)]
            restore(own["generators"])
            if trainer.global_rank >= len(ranks):
                reseed(own["generators"], trainer.global_rank)
            trainer.callback_metrics.update(own["metrics"])
            trainer.fit_loop._last_train_dl_reload_epoch = saved["reloaded"]
            if saved["in_epoch_end"]:
                self._finish_epoch(*saved["ran_out"])
            if not saved["in_epoch"] and not trainer.fit_loop._should_reload_train_dl:
                self._load_loaders(saved)
        original()

    def _finish_epoch(self, was_last: bool, batches: int) -> None:
        loop = self._trainer.fit_loop
        if was_last or batches == self._trainer.num_training_batches:
            loop.epoch_progress.current.completed -= 1
            loop.epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=True)
            loop.epoch_progress.current.completed += 1

    def _load_loaders(self, saved: dict[str, Any]) -> None:
        ranks, loaders = saved["ranks"], self._loaders
        is_same_world = len(ranks) == self._trainer.world_size
        for number, state in ranks[self._trainer.global_rank if is_same_world else 0][
            "loaders"
        ].items():
            if not is_same_world and (saved["in_epoch"] or number not in saved["shared"]):
                raise CheckpointError(
                    f"{self._trainer.ckpt_path} was saved by {len(ranks)} ranks, and Lightning's "
                    f"count of batches does not fit {self._trainer.world_size}. Resume on "
                    f"{len(ranks)}, or from the end of an epoch with nw.DataLoader's own sampler."
                )
            loaders[number].load_state_dict(state)

    def _start_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        trainer, (saved, self._saved) = self._trainer, (self._saved, None)
        if saved is not None:
            if saved["in_epoch"]:
                self._load_loaders(saved)
            generators = capture()
            iter(fetcher)
            if saved["in_epoch"]:  # another loader drew its seed when the epoch began
                restore(generators)
        elif self._places() and fetcher.length is None and not trainer.current_epoch:
            iter(fetcher)  # it prefetched before the epoch was selected
        original(fetcher)
        self._fetched = self._places()
        if saved is None:
            return
        trainer.fit_loop.epoch_loop.restarting = False
        for loop in trainer.fit_loop, trainer.fit_loop.epoch_loop:
            loop.on_iteration_done()
        if saved["in_epoch"]:
            parameters = dict(trainer.lightning_module.named_parameters())
            own = saved["ranks"][trainer.global_rank % len(saved["ranks"])]
            for name, gradient in own["gradients"].items():
                parameters[name].grad = gradient.to(parameters[name].device)
            self._finish_batch(saved, fetcher)

    def _finish_batch(self, saved: dict[str, Any], fetcher: Any) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        if fetcher.length is None:  # so that a checkpoint taken now leaves out the prefetch
            self._handed = {n: self._loaders[n]._cursor.anchor for n in self._places()}
        if saved["in_batch"] or saved["in_validation"]:
            loop._skip_next_val = saved["in_validation"]
            loop.on_advance_end(fetcher)


def _round_up(progress: dict[str, Any]) -> bool:
    """Count what was processed as completed, and say whether it was not."""
    was_open = bool(progress["total"]["completed"] < progress["total"]["processed"])
    for counts in progress["total"], progress["current"]:
        counts["completed"] = counts["processed"]
    return was_open


def _is_accumulating(trainer: pl.Trainer) -> bool:
    return (
        not trainer.lightning_module.automatic_optimization or trainer.fit_loop._should_accumulate()
    )


def _needs_sharding(
    original: Callable[[Any], bool], loader: torch.utils.data.DataLoader[Any]
) -> bool:
    if isinstance(loader, DataLoader) and loader._default_sampler is not None:
        return False
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    return not any(isinstance(s, Sampler) and s._world_size > 1 for s in samplers) and original(
        loader
    )
