"""The modules, optimizers and tensors that the entries hold."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from netwright._private.torch.modules import parameter_slots
from netwright._state import _tree
from netwright._state._entries import Entry
from netwright._state._objects import _modules, _optimizers
from netwright._state._saved import OPTIMIZERS
from netwright._state._tree import Keys, dotted

_FRAMEWORKS = {"torch", "netwright", "accelerate", "transformers", "peft", "torchmetrics"}
_FRAMEWORKS |= {"lightning", "pytorch_lightning", "lightning_fabric", "builtins"}


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_framework(cls: type) -> bool:
    """Say whether a class is of a library whose state dicts are known to be complete."""
    return package_of(cls) in _FRAMEWORKS


class Inventory:
    """What the entries hold at one moment, by names that are the same in every process.

    Attributes:
        parts: What a walk of each entry finds.
        by_path: The same, by the entry's name and the keys that lead to each.
        modules: Every module and submodule, without the wrappers of DDP and `torch.compile`.
        ddp: The DDP wrappers, by the name of a module in them.
        optimizers: Every optimizer, without the wrapper that is around it.
        wrappers: The optimizers of other classes than the frameworks', as they are.
        nested: The optimizers that only an attribute of another object leads to.
        path_of: Where in a checkpoint each optimizer's state dict is.
        tensors: Everything that can have a gradient. A shared tensor comes under each of its
            names: a module's first, and an optimizer's number for it last.
        names: Each tensor's first name, by its id.
        distinct: Each tensor once, under that name.
        entry_of: The entry that each module and optimizer lies in.
    """

    def __init__(
        self, entries: Collection[Entry], ddp: Collection[DistributedDataParallel] = ()
    ) -> None:
        self.parts = {entry.name: entry.parts() for entry in entries}
        self.by_path: dict[Keys, Any] = {}
        for name, parts in self.parts.items():
            self.by_path |= {(name, *keys): part for keys, part in parts.items()}
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.wrappers: dict[str, Optimizer] = {}
        self.nested: dict[str, Optimizer] = {}
        self.path_of: dict[str, Keys] = {}
        self.entry_of: dict[str, Any] = {}
        self._ddp = dict.fromkeys(ddp)
        self._loose: dict[str, torch.Tensor] = {}
        for path, part in self.by_path.items():
            self._add(path, part)
        known = *self.by_path.values(), *self.modules.values(), *self.optimizers.values()
        self._seen = set(map(id, known))
        for path, part in self.by_path.items():
            if _tree.is_stateful(part) and not isinstance(part, nn.Module):
                self._look_inside(path, part)
        self.tensors: dict[str, torch.Tensor] = {
            f"{name}.{key}": parameter
            for name, module in self.modules.items()
            for key, parameter in parameter_slots(module).items()
            if parameter is not None and parameter.is_leaf
        }
        self.tensors |= self._loose
        self._own_names = [*self.tensors]
        for name, optimizer in self.optimizers.items():
            for number, parameter in enumerate(_optimizers.parameters_of(optimizer)):
                self.tensors[f"{name}.{number}"] = parameter
        self.names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        self.distinct = {n: t for n, t in self.tensors.items() if self.names[id(t)] == n}

    @property
    def ddp(self) -> dict[str, DistributedDataParallel]:
        names = {id(module): name for name, module in self.modules.items()} if self._ddp else {}
        found = {}
        for wrapper in self._ddp:
            inside = (names[id(module)] for module in wrapper.modules() if id(module) in names)
            if (name := next(inside, None)) is not None:
                found[name] = wrapper
        return found

    def stable_names(self) -> dict[int, str]:
        """Return names that do not depend on the order in which shared tensors were declared."""
        ranked = sorted(self._own_names, reverse=True)
        return self.names | {id(self.tensors[name]): name for name in ranked}

    def _add(self, path: Keys, value: object) -> None:
        if isinstance(value, nn.Module):
            for place, module in _modules.submodules(dotted(*path), value):
                if isinstance(module, DistributedDataParallel):
                    self._ddp[module] = None
                elif _modules.wrapped_key(module) is None:
                    self.modules[place] = module
                    self.entry_of[place] = path[0]
        elif isinstance(value, torch.Tensor) and value.is_leaf:
            self._loose[dotted(*path)] = value
        elif isinstance(value, Optimizer):
            place = dotted(*path)
            self.optimizers[place] = _optimizers.inner(value) or value
            self.entry_of[place] = path[0]
            self.path_of[place] = path
            if not is_framework(type(value)):
                self.wrappers[place] = value

    def _look_inside(self, path: Keys, owner: Any) -> None:
        """Add what a learner, say, or a wrapping optimizer has among its attributes."""
        if is_framework(type(owner)) or hasattr(owner, "last_epoch"):
            return
        for keys, found in _objects_in(owner):
            # A wrapper that has no state of its own passes on that of the optimizer in it.
            is_inner = self.optimizers.get(dotted(*path)) is found
            is_apart = is_inner and found.state is not getattr(owner, "state", found.state)
            if id(found) in self._seen and not is_apart:
                continue
            self._seen.add(id(found))
            self._add(path + keys, found)
            if isinstance(found, Optimizer):
                place = dotted(*path, *keys)
                self.nested[place] = found
                self.path_of[place] = OPTIMIZERS, place
                self._look_inside(path + keys, found)


def _objects_in(owner: object) -> Iterator[tuple[Keys, Any]]:
    """Yield the attributes that are a module, optimizer or parameter, or a container of such."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, nn.Module | Optimizer | nn.Parameter):
            yield (name,), value
        for key, item in _tree.children(value):
            if not isinstance(item, nn.Module | Optimizer):
                break
            yield (name, key), item
