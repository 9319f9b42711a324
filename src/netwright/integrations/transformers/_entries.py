"""The parts of a Trainer as the entries of a run's state."""

from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers.trainer_callback import ExportableState

from netwright._private.transformers import continue_running_loss, running_loss
from netwright._state._internal import tree
from netwright.data import DataLoader
from netwright.integrations._attributes import named
from netwright.integrations.transformers._accelerate import AcceleratorProgress

_HELD = nn.Module, nn.Parameter, Optimizer, LRScheduler, DataLoader


class Callbacks:
    """The callbacks that have a state: Transformers' `ExportableState`, or a `state_dict`.

    Attributes:
        named: Every callback.
        settings: Describes them as the script made them. Version 2 stored only its first half.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self.named = named(callbacks)
        arguments = self._exported("args")
        plain = [
            (name, key, value)
            for name, callback in self.named.items()
            if name not in arguments and not _is_stock(callback)
            for key, value in vars(callback).items()
            if isinstance(value, int | float | str)
        ]
        self.settings = repr([(n, arguments.get(n)) for n in self.named]) + repr(plain)

    def __iter__(self) -> Iterator[object]:
        return iter(self.named.values())

    def state_dict(self) -> dict[str, object]:
        own = {name: c.state_dict() for name, c in self.named.items() if tree.is_stateful(c)}
        return {**self._exported("attributes"), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self.named.items():
            if name in state and tree.is_stateful(callback):
                callback.load_state_dict(state[name])
            else:
                for attribute, value in state.get(name, {}).items():
                    setattr(callback, attribute, value)

    def _exported(self, part: str) -> dict[str, dict[str, object]]:
        return {
            name: dict(callback.state().get(part, {}))
            for name, callback in self.named.items()
            if isinstance(callback, ExportableState)
        }


class RunningLoss:
    """The sum of the losses since the Trainer last logged their mean."""

    _state_is_per_rank = False  # on other ranks it only makes one logged figure approximate

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, object]:
        total, logged = running_loss(self._trainer)
        return {"sum": total, "logged": logged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        continue_running_loss(self._trainer, state["sum"], state["logged"])


def entries(trainer: transformers.Trainer, loader: object, callbacks: Callbacks) -> dict[str, Any]:
    """Name the stock parts, and the models and the like that a subclass or a callback holds."""
    found: dict[str, Any] = {
        "model": trainer.model_wrapped,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "accelerator": AcceleratorProgress(trainer.accelerator),
        "loader": loader,
        "callbacks": callbacks,
        "loss": RunningLoss(trainer),
    }
    known = {id(getattr(trainer.optimizer, "optimizer", None)), *map(id, found.values())}
    known |= set(map(id, _tensors(found["model"])))
    held = [*vars(trainer).items()]
    for owner, callback in callbacks.named.items():
        if not tree.is_stateful(callback):
            held += [(f"{owner}.{key}", value) for key, value in vars(callback).items()]
    for name, value in _opened(held):
        if isinstance(value, nn.Module):
            new = set(map(id, _tensors(value))) - known
        else:
            new = {id(value)} - known
        if new and isinstance(value, _HELD):
            found[f"trainer.{name}" if name in found else name] = value
            known |= new
    return found


def _opened(held: list[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Yield attributes, and what is in their lists and dicts, such as several reward models."""
    for name, value in held:
        yield name, value
        if isinstance(value, list | tuple | dict) and not name.endswith("_dataset"):
            yield from ((f"{name}.{key}", item) for key, item in tree.children(value))


def _tensors(module: nn.Module) -> list[object]:
    return [*module.parameters(), *module.buffers()]


def _is_stock(callback: object) -> bool:
    return type(callback).__module__.startswith(("transformers.", "netwright."))
