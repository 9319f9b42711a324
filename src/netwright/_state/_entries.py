"""The entries of a run's state: the user's objects, by name."""

import random
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from netwright._state import _tree
from netwright._state._objects import _modules, _optimizers
from netwright._state._tree import Keys, Stateful
from netwright.errors import ArgumentError

RESERVED = "netwright"

States = dict[str, object]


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


def state_dict(value: Stateful) -> object:
    if isinstance(value, nn.Module):
        return _modules.read(value)
    return _optimizers.read(value) if isinstance(value, Optimizer) else value.state_dict()


class Entry:
    """One named object of a run's state. It remembers what the object held when the run began."""

    def __init__(self, name: str, root: object) -> None:
        self.name = name
        self.root = root
        self.start = self.parts()
        self.items = {keys: items for keys, part in self.start.items() if (items := _items(part))}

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

    def removed(self) -> dict[Keys, list[object]]:
        """Return the keys that the run has taken out of the script's containers."""
        gone = {keys: old.keys() - _items(self.start[keys]) for keys, old in self.items.items()}
        return {keys: sorted(each, key=repr) for keys, each in gone.items() if each}

    def write(
        self,
        saved: object,
        moved: _tree.Moves,
        removed: Mapping[Keys, list[object]] | None,
        load: _tree.Load,
    ) -> None:
        """Restore the object. What the script has added to it since the save stays."""
        if _tree.is_stateful(self.root):
            load((), self.root, saved)
            return
        restored = _tree.fill(self.start, saved, moved, load)
        is_tuple = isinstance(self.root, tuple) and isinstance(restored, tuple)
        if restored is not self.root and not is_tuple:
            raise TypeError(f"{_describe(saved)} was saved, and it is {_describe(self.root)}.")
        for keys, built in self.items.items():
            own = self.start[keys]
            if removed is None and not _tree.is_namespace(own):
                continue  # an old checkpoint does not say what its run removed
            present = {*_items(own), *(removed or {}).get(keys, ())}
            _add(own, {key: item for key, item in built.items() if key not in present})


def _items(part: Any) -> dict[object, object]:
    """Return what a script may add to a container: any key, or an object at a list's end."""
    if isinstance(part, list):
        numbered = ((n, item) for n, item in enumerate(part) if type(item) not in _tree.SCALARS)
        return {n: v for n, v in numbered if _tree.is_stateful(v) or isinstance(v, nn.Parameter)}
    return {} if _tree.is_stateful(part) else dict(_tree.members(part) or {})


def _add(container: Any, items: Mapping[object, object]) -> None:
    for key, item in items.items():
        if (members := _tree.members(container)) is None:
            container.append(item)
        else:
            members[key] = item


def _describe(value: object) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + ("" if shape is None else f" of shape {list(shape)}")
