"""A run's state inside a Lightning checkpoint, under the key "netwright"."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    StochasticWeightAveraging,
)
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netwright._io.urls import redacted
from netwright._private.lightning import Insides, lottery_tickets
from netwright._state._internal import GRADIENTS, RunState, Saved, optimizers
from netwright.errors import CheckpointError
from netwright.integrations._attributes import ENTRY, Attributes, named
from netwright.integrations._stock_lightning import KEY, VERSION
from netwright.integrations.lightning import _pruning
from netwright.integrations.lightning._state import Builds, Loaders, Logged, Stored
from netwright.parallel._internal import Group, RngState, capture_rng

_STORED_BY_LIGHTNING = "model", "optimizers", "trainer"


@dataclass
class Place:
    """Where in Lightning's loop a checkpoint was taken, and so what is left to do."""

    in_batch: bool  # in the hooks that end one
    in_validation: bool  # likewise
    in_epoch: bool
    in_epoch_end: bool
    ran_out: bool  # the loader had no more batches
    batches: int  # in that epoch
    ended: bool  # the hooks that end training had run
    stopped: bool  # early, and for good
    reloaded: float  # the epoch in which the training loaders were built
    accumulation: int | None  # batches to a step, if a hook has changed that
    shared: list[int]  # the loaders whose state fits any number of ranks
    tickets: dict[str, int]  # the weights that share their memory with a lottery ticket
    adopted: bool  # the stock Trainer took it, so it has no loader's state


class Store:
    """The run's state for one call of `fit`."""

    state: RunState  # once there are optimizers

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.insides = Insides(trainer)
        self._accumulation = trainer.accumulate_grad_batches
        self.loaders = Loaders(trainer)
        self.builds = Builds(trainer)
        self.logged = Logged(trainer)
        self.optimizers: list[object] = []
        callbacks = (each for each in trainer.callbacks if not isinstance(each, Checkpoint))
        self.attributes = Attributes(named(callbacks), lambda: trainer.should_stop)
        self.has_ended = False  # the hooks that end training have run
        self.has_stopped = False  # early, and for good

    def entries(self) -> dict[str, object]:
        trainer = self.trainer
        self.optimizers[:] = trainer.optimizers
        entries = {
            "model": trainer.lightning_module,
            "optimizers": self.optimizers,
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "trainer": Stored(trainer),
            "loaders": self.loaders,
            "builds": self.builds,
            "logged": self.logged,
            ENTRY: self.attributes,
        }
        if tickets := lottery_tickets(trainer):
            entries["tickets"] = tickets
        return entries

    def _trained(self) -> set[Tensor]:
        return {p for known in self.trainer.optimizers for p in optimizers.parameters_of(known)}

    def left_out(self) -> str | None:
        """Describe an optimizer or a schedule that the module uses, and Lightning does not know."""
        trainer = self.trainer
        module = trainer.lightning_module
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        attributes = {} if is_overridden("on_save_checkpoint", module) else vars(module)
        for name, value in attributes.items():
            if isinstance(value, Optimizer):
                is_lost = bool(value.state.keys() - self._trained())
            else:
                has_moved = isinstance(value, LRScheduler) and value.last_epoch > 0
                is_lost = has_moved and value.optimizer not in scheduled
            if is_lost:
                return f"self.{name} starts afresh on a resume. Return it from configure_optimizers"
        return None

    def gather(self, group: Group, rng: RngState | None = None) -> dict[str, object]:
        trainer = self.trainer
        self.optimizers[:] = trainer.optimizers
        with self._training_modes():
            states = group.own(lambda: self.state.capture(skip=_STORED_BY_LIGHTNING))
        if self._are_gradients_spent():
            spent = {id(parameter.grad) for parameter in self._trained()}
            kept: Any = states[GRADIENTS]
            states[GRADIENTS] = {name: grad for name, grad in kept.items() if id(grad) not in spent}
        accumulation = trainer.accumulate_grad_batches
        return {
            "version": VERSION,
            "run": self.state.gather(states, group, rng=rng),
            "pruned": _pruning.read(trainer.lightning_module),
            "tickets": _pruning.shared(lottery_tickets(trainer), trainer.lightning_module),
            "in_validation": trainer.validating,
            "ended": self.has_ended,
            "stopped_by": self._callbacks() if self.has_stopped else None,
            "reloaded": self.insides.train_loaders_built,
            "accumulation": None if accumulation == self._accumulation else accumulation,
            "shared": [n for n, x in self.loaders.ours.items() if not x._state_is_per_rank],
            "metrics": {n: v.item() for n, v in trainer.callback_metrics.items() if v.numel() == 1},
        }

    def _callbacks(self) -> list[str]:
        """Name the callbacks that might stop a run: Lightning's for patience, and the user's."""
        return [
            callback.state_key
            for callback in self.trainer.callbacks
            if isinstance(callback, EarlyStopping)
            or not (
                isinstance(callback, Checkpoint) or callback.__module__.startswith("lightning.")
            )
        ]

    @contextmanager
    def _training_modes(self) -> Iterator[None]:
        modes = {module: module.training for module in self.trainer.lightning_module.modules()}
        if self.trainer.validating:
            self.insides.modes_before_validation.restore(self.trainer.lightning_module)
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _are_gradients_spent(self) -> bool:
        """Say whether Lightning will drop the optimizer's gradients before anything reads them."""
        module = self.trainer.lightning_module
        return (
            module.automatic_optimization
            and not self.insides.is_accumulating()
            and not is_overridden("optimizer_zero_grad", module)
            and not any(isinstance(c, StochasticWeightAveraging) for c in self.trainer.callbacks)
        )

    def read(self, checkpoint: dict[str, Any], rank: int) -> tuple[Saved, Place]:
        """Return this rank's state, and round the checkpoint's counters up to a clean point."""
        ours = checkpoint[KEY]
        source = redacted(str(self.trainer.ckpt_path))
        if ours["version"] > VERSION:
            raise CheckpointError(f"{source} is from a later netwright. Upgrade it.")
        if "adopted" in ours:
            saved = Saved.of(source, {}, capture_rng(), self.trainer.world_size)
        elif ours["version"] > 1:
            saved = Saved.read(source, ours["run"].__getitem__, rank)
        else:
            saved = self._read_version_1(source, ours["ranks"], rank)
        loop = checkpoint["loops"]["fit_loop"]
        loop["state_dict"].pop("combined_loader", None)  # rank 0's, and loaded only at times
        epochs = loop["epoch_progress"]
        batches = loop["epoch_loop.batch_progress"]
        in_batch = _round_up(batches)
        in_epoch_end = _round_up(epochs)
        if batches["total"]["ready"] > batches["total"]["completed"]:  # it runs again
            batches["is_last_batch"] = False
        for counts in batches["total"], batches["current"]:
            counts["ready"] = counts["started"] = counts["completed"]
        place = Place(
            in_batch=in_batch,
            in_validation=ours["in_validation"],
            in_epoch=epochs["total"]["started"] > epochs["total"]["processed"],
            in_epoch_end=in_epoch_end,
            ran_out=batches["is_last_batch"],
            batches=batches["current"]["ready"],
            ended=ours.get("ended", False),
            stopped=ours.get("stopped_by") == self._callbacks() or self._lost_patience(checkpoint),
            reloaded=ours["reloaded"],
            accumulation=ours.get("accumulation"),
            shared=ours["shared"],
            tickets=ours.get("tickets", {}),
            adopted="adopted" in ours,
        )
        if not place.in_epoch:
            batches["current"] = dict.fromkeys(batches["current"], 0)
            batches["is_last_batch"] = False
        return saved, place

    def _lost_patience(self, checkpoint: dict[str, Any]) -> bool:
        stoppers = [c for c in self.trainer.callbacks if isinstance(c, EarlyStopping)]
        states = [checkpoint["callbacks"].get(stopper.state_key, {}) for stopper in stoppers]
        return any(state.get("stopping_reason") or state.get("stopped_epoch") for state in states)

    def _read_version_1(self, source: str, ranks: list[Any], rank: int) -> Saved:
        own = ranks[rank % len(ranks)]
        states = {
            "loaders": (own if len(ranks) == self.trainer.world_size else ranks[0])["loaders"],
            "logged": {"latest": own["metrics"]},
            GRADIENTS: {f"model.{name}.grad": grad for name, grad in own["gradients"].items()},
        }
        return Saved.of(source, states, own["generators"], len(ranks))


def _round_up(progress: dict[str, Any]) -> bool:
    """Count what was processed as completed, and say whether it was not."""
    was_open = bool(progress["total"]["completed"] < progress["total"]["processed"])
    for counts in progress["total"], progress["current"]:
        counts["completed"] = counts["processed"]
    return was_open
