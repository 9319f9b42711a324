"""The entries of a run's state, and the modules, optimizers and tensors that they hold."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from netwright._state import _modules, _optimizers, _tree
from netwright._state._tree import Keys, Stateful
from netwright.errors import ArgumentError

RESERVED = "netwright"


def checked(state: Mapping[str, object]) -> dict[str, object]:
    """Return the user's `state`, or refuse what could not be restored in place."""
    if not isinstance(state, Mapping):
        raise ArgumentError(
            f"state is a {type(state).__name__}. Give names and objects: {{'model': model}}."
        )
    for name, entry in state.items():
        if not isinstance(name, str) or is_reserved(name):
            raise ArgumentError(
                f"state cannot have the name {name!r}. Choose a string other than {RESERVED!r}."
            )
        if _tree.is_restorable(entry):
            continue
        if isinstance(entry, torch.utils.data.DataLoader):
            raise ArgumentError(
                f"state[{name!r}] is a torch DataLoader, which cannot say where it stands. Build "
                "it as nw.DataLoader, with the same arguments."
            )
        raise ArgumentError(
            f"state[{name!r}] is of type {type(entry).__name__}, which cannot be restored in "
            "place. Give an object with state_dict and load_state_dict, or put it in a dict and "
            "read it from there."
        )
    return dict(state)


def is_reserved(name: str) -> bool:
    return name.partition(".")[0] == RESERVED


def dotted(name: str, keys: Keys) -> str:
    return ".".join(map(str, (name, *keys)))


def state_dict(value: Stateful) -> object:
    if isinstance(value, nn.Module):
        return _modules.read(value)
    return _optimizers.read(value) if isinstance(value, Optimizer) else value.state_dict()


class Entry:
    """One named object of a run's state. It remembers what the object held when the run began."""

    def __init__(self, name: str, root: object) -> None:
        self.name, self.root = name, root
        self.start = self.parts()

    def parts(self) -> dict[Keys, object]:
        return dict(_tree.walk(self.root))

    def read(self, parts: Mapping[Keys, object]) -> object:
        """Return the object as archives hold it. It still shares its tensors with the run."""
        # An object that came later would be missing after a restart. The archive refuses it.
        began = {id(value) for value in self.start.values()}
        return _tree.substitute(
            self.root,
            {
                id(value): state_dict(value) if _tree.is_stateful(value) else _tree.storable(value)
                for keys, value in parts.items()
                if (_tree.is_stateful(value) or isinstance(value, random.Random))
                and (id(value) in began or type(self.start.get(keys)) is type(value))
            },
        )

    def write(
        self, saved: object, moved: _tree.Moves, load: Callable[[Keys, Stateful, object], None]
    ) -> None:
        if _tree.is_stateful(self.root):
            load((), self.root, saved)
            return
        restored = _tree.fill(self.start, saved, moved, load)
        is_tuple = isinstance(self.root, tuple) and isinstance(restored, tuple)
        if restored is not self.root and not is_tuple:
            raise TypeError(f"{_describe(saved)} was saved, and it is {_describe(self.root)}.")


def _describe(value: object) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + ("" if shape is None else f" of shape {list(shape)}")


class Holdings:
    """What the entries hold at one moment, by names that are the same in every process.

    Attributes:
        parts: What a walk of each entry finds.
        modules: Every module and submodule.
        optimizers: Every optimizer.
        tensors: Everything that can have a gradient. A shared tensor comes under each of its
            names: a module's first, and an optimizer's number for it last. Parameters that only
            an attribute of the user's own object leads to come once.
    """

    def __init__(self, entries: Collection[Entry]) -> None:
        self.parts = {entry.name: entry.parts() for entry in entries}
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        loose: dict[str, torch.Tensor] = {}
        for name, value in self._named():
            if isinstance(value, nn.Module):
                self.modules.update(_modules.submodules(name, value))
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                loose[name] = value
            elif (optimizer := _optimizers.inner(value)) is not None:
                self.optimizers[name] = optimizer
        self.tensors: dict[str, torch.Tensor] = {
            f"{name}.{key}": parameter
            for name, module in self.modules.items()
            for key, parameter in module._parameters.items()
            if parameter is not None and parameter.is_leaf
        }
        self.tensors |= loose
        for name, optimizer in self.optimizers.items():
            for number, parameter in enumerate(_optimizers.parameters_of(optimizer)):
                self.tensors[f"{name}.{number}"] = parameter
        known = set(map(id, self.tensors.values()))
        for name, parameter in self._inside_objects():
            if id(parameter) not in known and parameter.is_leaf:
                known.add(id(parameter))
                self.tensors[name] = parameter

    def _inside_objects(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the parameters of a learner, say, whose state dict leaves out their gradients."""
        for name, parts in self.parts.items():
            for keys, part in parts.items():
                if not _tree.is_stateful(part) or isinstance(part, nn.Module | Optimizer):
                    continue
                for key, value in getattr(part, "__dict__", {}).items():
                    place = dotted(name, (*keys, key))
                    if isinstance(value, nn.Module):
                        named = _modules.unwrapped(value).named_parameters(place)
                        yield from ((_modules.plain(own), tensor) for own, tensor in named)
                    elif isinstance(value, nn.Parameter):
                        yield place, value

    def _named(self) -> Iterator[tuple[str, object]]:
        for name, parts in self.parts.items():
            for keys, value in parts.items():
                if isinstance(value, nn.Module | torch.Tensor | Optimizer):
                    yield dotted(name, keys), value

    def names(self) -> dict[int, str]:
        """Return each tensor's first name, by its id."""
        return {id(tensor): name for name, tensor in reversed(self.tensors.items())}

    def distinct(self) -> dict[str, torch.Tensor]:
        """Return each tensor once, under its first name."""
        names = self.names()
        return {name: t for name, t in self.tensors.items() if names[id(t)] == name}
