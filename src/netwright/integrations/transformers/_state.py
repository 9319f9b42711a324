"""The parts of a Trainer as entries of a run's state, and its archive as a `Saved` state."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from netwright.checkpoint._internal import RunState, Saved, is_stateful
from netwright.errors import CheckpointError
from netwright.integrations.transformers._accelerate import AcceleratorProgress

VERSION = 2


class Callbacks:
    """The callbacks that have a state: Transformers' `ExportableState`, or a `state_dict`."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = trainer
        self._arguments = copy.deepcopy(self._exported("args"))

    def named(self) -> dict[str, object]:
        counts: Counter[str] = Counter()
        found: dict[str, object] = {}
        for callback in self._trainer.callback_handler.callbacks:
            counts[name := type(callback).__name__] += 1
            found[name if counts[name] == 1 else f"{name}{counts[name]}"] = callback
        return found

    def settings(self) -> str:
        """Describe the callbacks as the script made them."""
        return repr([(name, self._arguments.get(name)) for name in self.named()])

    def _exported(self, part: str) -> dict[str, dict[str, object]]:
        return {
            name: dict(callback.state().get(part, {}))
            for name, callback in self.named().items()
            if isinstance(callback, ExportableState)
        }

    def state_dict(self) -> dict[str, object]:
        attributes = self._exported("attributes")
        for name, arguments in self._exported("args").items():
            before = self._arguments.get(name, arguments)
            attributes[name] |= {k: v for k, v in arguments.items() if before.get(k) != v}
        own = {n: c.state_dict() for n, c in self.named().items() if is_stateful(c)}
        return {**attributes, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self.named().items():
            if name in state and is_stateful(callback):
                callback.load_state_dict(state[name])
            else:
                for attribute, value in state.get(name, {}).items():
                    setattr(callback, attribute, value)

    def may_change_weights(self) -> bool:
        """Say whether the user has code in a hook that a resume runs again."""
        hooks = [
            getattr(callback, name)
            for callback in self.named().values()
            for name in ("on_train_begin", "on_epoch_begin")
        ]
        modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
        return not all(module.startswith(("transformers.", "netwright.")) for module in modules)


class RunningLoss:
    """The sum of the losses since the Trainer last logged their mean."""

    _state_is_per_rank = False  # on other ranks it only makes one logged figure approximate

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, object]:
        trainer = self._trainer
        return {"sum": trainer._tr_loss.item(), "logged": trainer._globalstep_last_logged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._tr_loss += state["sum"]
        trainer._total_loss_scalar -= state["sum"]  # that total is of this process's steps
        trainer._globalstep_last_logged = state["logged"]


def run_state(trainer: transformers.Trainer, loader: object, callbacks: Callbacks) -> RunState:
    return RunState(
        {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "accelerator": AcceleratorProgress(trainer.accelerator),
            "loader": loader,
            "callbacks": callbacks,
            "loss": RunningLoss(trainer),
        }
    )


def read(source: str, archive: Mapping[str, Any], exported: Mapping[str, Any], rank: int) -> Saved:
    """Return a rank's part of an archive. `exported` has the callbacks of trainer_state.json."""
    if archive["version"] > VERSION:
        raise CheckpointError(f"{source} is from a later netwright. Upgrade it.")
    if archive["version"] > 1:
        return Saved.read(source, archive.__getitem__, rank)
    own = archive["ranks"][rank % len(archive["ranks"])]
    states = {name: archive[name] for name in ("optimizer", "scheduler", "accelerator")}
    states["loader"] = own["loader"]
    states["callbacks"] = {
        name: state.get("attributes", {})
        for name, state in exported.items()
        if isinstance(state, dict)
    }
    return Saved.of(source, states, own["generators"], len(archive["ranks"]))
