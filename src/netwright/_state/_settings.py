"""Each object's class and settings as the script built them, and how two scripts differ.

What a run does to them afterwards, such as setting the learning rate at each step, is its state.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from netwright._state import _tree
from netwright._state._changes import (
    FROZEN,
    GROUPS,
    OF_THE_RANK,
    OF_THE_START,
    Change,
    Subject,
    Values,
)
from netwright._state._digest import form_of
from netwright._state._inventory import Inventory, package_of
from netwright._state._objects import _modules, _optimizers, _schedulers
from netwright._state._saved import Saved
from netwright._state._tree import dotted

_MOST_SETTINGS = 1000  # a container with more items is data

# For objects that were in a run of this process: their settings as built, and as it left them.
_LEFT: dict[int, tuple[Callable[[], object], Values, Values]] = {}


class Settings:
    """The settings of all that a run holds, by the same names."""

    def __init__(self, held: Inventory) -> None:
        self.subjects = _subjects(held)
        for subject in self.subjects.values():
            reference, built, left = _LEFT.get(id(subject.object), (lambda: None, {}, {}))
            if reference() is subject.object:
                values = subject.values
                values |= {k: built[k] for k in built if k in left and left[k] == values.get(k)}

    def close(self, held: Inventory) -> None:
        """Note what the run has made of the settings, lest the next one blame the script."""
        for key, (reference, _, _) in [*_LEFT.items()]:
            if not isinstance(reference, weakref.ref) or reference() is None:
                del _LEFT[key]
        for place, left in _subjects(held).items():
            built = self.subjects.get(place, left)
            if built.object is left.object and built.values != left.values:
                _LEFT[id(left.object)] = _reference(left.object), built.values, left.values

    def record(self) -> dict[str, Values]:
        return {place: subject.values for place, subject in self.subjects.items()}

    def changes(self, saved: Saved, entries: Collection[str]) -> list[Change]:
        found = []
        for place, recorded in saved.settings.items():
            subject = self.subjects.get(place)
            if subject is None or subject.entry not in entries or subject.values == recorded:
                continue
            for key, value in recorded.items():
                built = subject.values.get(key, value)
                if _is_same(value, built):
                    continue
                if subject.path is None or key == "class":
                    found.append(Change(place, subject, key, value, built))
                elif stored := _as_built(_tree.at(saved.states, subject.path), key, value):
                    found.append(Change(place, subject, key, value, built, stored))
        return found


def _as_built(state: object, key: object, built: object) -> tuple[Values, object] | None:
    """Find a plain value in a saved state. One that the run has changed is no setting."""
    members = _tree.members(state) or {}
    for name in key, str(key).lstrip("_"):
        if name in members and _is_same(_plain(members[name]), built):
            return members, name
    return None


def group_name(group: Mapping[str, Any], names: Mapping[int, str]) -> str:
    """Name a parameter group in a way that no order of declaration changes."""
    return f"in the group of {min((names[id(p)] for p in group['params']), default='nothing')}"


def _subjects(held: Inventory) -> dict[str, Subject]:
    found = {}
    for path, part in held.by_path.items():
        if isinstance(part, nn.Module | Optimizer):
            continue
        subject = Subject(str(path[0]), part, {})
        if (scheduler := _schedulers.inner(part)) is not None:
            subject.values = _values(_schedulers.settings(scheduler))
        elif isinstance(part, torch.Tensor | np.ndarray):
            subject.values = _values(_of_tensor("", part))
        elif _tree.is_stateful(part):
            is_ours = package_of(type(part)) == "netwright" or hasattr(part, "_resume")
            subject.values = {} if is_ours else _values(getattr(part, "__dict__", {}).items())
            subject.values["class"] = type(part).__name__
            subject.path = path
        elif len(members := _tree.members(part) or {}) <= _MOST_SETTINGS:
            own = ((k, v) for k, v in members.items() if k != "class" and not isinstance(v, dict))
            subject.values = _values(own)
            subject.path = path
        if subject.values:
            found[dotted(*path)] = subject
    for place, module in held.modules.items():
        found[place] = Subject(held.entry_of[place], module, _values(_of_module(module)))
    names = held.stable_names()
    for place, optimizer in held.optimizers.items():
        values = _values(_of_optimizer(optimizer, held.wrappers.get(place), names))
        found[place] = Subject(held.entry_of[place], optimizer, values)
    return found


def _of_module(module: nn.Module) -> Iterator[tuple[str, object]]:
    cls = getattr(module, "cls_to_become", None) or type(module)
    yield "class", cls.__name__.removeprefix("FSDP")
    tensors = _modules.tensors_of(module)
    if any(map(is_lazy, tensors.values())):
        return
    for name in getattr(cls, "__constants__", ()):
        yield name, vars(module).get(name)
    for name, tensor in tensors.items():
        yield from _of_tensor(f"{name}.", tensor)


def _of_tensor(prefix: str, tensor: Any) -> Iterator[tuple[str, object]]:
    dtype, _, shape = form_of(tensor).partition(" ")
    yield f"{prefix}dtype", dtype
    yield f"{prefix}shape", shape
    if isinstance(tensor, nn.Parameter):
        yield prefix + FROZEN, tensor.requires_grad


def _of_optimizer(
    optimizer: Optimizer, wrapper: Optimizer | None, names: Mapping[int, str]
) -> Iterator[tuple[str, object]]:
    yield (
        "class",
        " around ".join(dict.fromkeys(type(o).__name__ for o in (wrapper, optimizer) if o)),
    )
    groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
    # These keep state by the order of the parameters, where it cannot follow their names.
    is_custom = wrapper is not None and type(wrapper).state_dict is not Optimizer.state_dict
    is_ordered = is_custom or isinstance(optimizer, torch.optim.LBFGS)
    yield GROUPS, groups if is_ordered else sorted(map(sorted, groups))
    for group in optimizer.param_groups:
        values = _optimizers.settings_of(group)
        if "initial_lr" in values:  # a scheduler has set the rate of its first step already
            values["lr"] = values.pop("initial_lr")
        name = group_name(group, names)
        yield from ((f"{key} {name}", value) for key, value in values.items())
    if wrapper is not None:
        for name in inspect.signature(type(wrapper).__init__).parameters:
            is_chosen = not (OF_THE_START.search(name) or OF_THE_RANK.match(name))
            if is_chosen and type(value := vars(wrapper).get(name)) in (int, float):
                yield name, value


def _values(items: Iterable[tuple[object, object]]) -> Values:
    plain = ((key, _plain(value)) for key, value in items if type(key) in (str, int))
    return {key: value for key, value in plain if value is not ...}


def _plain(value: object) -> object:
    """Return a setting as plain values, or an ellipsis for any other object."""
    if isinstance(value, np.number) or (type(value) is torch.Tensor and not value.is_meta):
        return value.item() if math.prod(value.shape) == 1 else ...
    if isinstance(value, Enum | torch.dtype):
        return str(value).rpartition(".")[2]
    if isinstance(value, dict) and not _tree.is_stateful(value):
        value = [*value.items()] if len(value) <= _MOST_SETTINGS else ...
    if isinstance(value, list | tuple):
        is_names = all(type(item) is str for item in value)
        items = [*map(_plain, value)] if is_names or len(value) <= _MOST_SETTINGS else [...]
        return ... if ... in items else items
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in _tree.SCALARS else ...


def _is_same(a: object, b: object) -> bool:
    return a == b or repr(a) == repr(b)  # also for NaN


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:  # a dict, which is held until the next run ends
        return lambda: value
