"""Each object's class and settings as the script built them, and how two scripts differ.

What a run does to them afterwards, such as setting the learning rate at each step, is its state.
"""

import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from netwright._state import _tree
from netwright._state._digest import form_of
from netwright._state._holdings import Holdings, package_of
from netwright._state._objects import _modules, _optimizers, _schedulers
from netwright._state._saved import Saved
from netwright._state._tree import Keys, dotted

Values = dict[str, Any]
GROUPS = "parameter groups"
FROZEN = "requires_grad"

_MOST_SETTINGS = 1000  # a container with more items is data
# Numbers under such names differ from start to start in a script that nobody has edited.
_OF_THE_START = re.compile(r"seed|(^|_)(time|start|started|resume|port|pid|id)(_|$)", re.I)
_OF_THE_RANK = re.compile(r"^_?(local_|global_|node_)?(rank|world_size|num_replicas)$")


@dataclass
class Subject:
    """An object with settings. `path` leads to it, if its state has them by the same names."""

    entry: str
    object: Any
    values: Values
    path: Keys | None = None


@dataclass
class Change:
    """A setting that the script builds otherwise than the saved run's did."""

    place: str
    subject: Subject
    key: str
    saved: Any

    @property
    def built(self) -> Any:
        return self.subject.values[self.key]

    @property
    def is_plain(self) -> bool:
        """Whether it is a value in a container or in a user's object, which may be no setting."""
        return self.subject.path is not None and self.key != "class"

    @property
    def is_of_the_rank(self) -> bool:
        return self.is_plain and bool(_OF_THE_RANK.match(self.key))

    @property
    def is_meant(self) -> bool:
        """Whether somebody has chosen the value. A placeholder or a start time is restored."""
        if not self.is_plain:
            return True
        is_number = {type(self.saved), type(self.built)} <= {int, float}
        is_chosen = is_number and self.built not in (0, -1) and abs(self.built) < 1e9
        return is_chosen and not _OF_THE_START.search(self.key) and not self.is_of_the_rank

    def __str__(self) -> str:
        saved = self.saved
        built = self.built
        if self.key == GROUPS:
            saved = [group for group in self.saved if group not in self.built] or self.saved
            built = [group for group in self.built if group not in self.saved] or self.built
        return f"{self.place}: {self.key} was {saved!s:.300}, and is now {built!s:.300}"


# For objects that were in a run of this process: their settings as built, and as it left them.
_LEFT: dict[int, tuple[Callable[[], object], Values, Values]] = {}


class Settings:
    """The settings of all that a run holds, by the same names."""

    def __init__(self, held: Holdings) -> None:
        self.subjects = _subjects(held)
        for subject in self.subjects.values():
            reference, built, left = _LEFT.get(id(subject.object), (lambda: None, {}, {}))
            if reference() is subject.object:
                values = subject.values
                values |= {k: built[k] for k in built if k in left and left[k] == values.get(k)}

    def close(self, held: Holdings) -> None:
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
                if not _is_same(value, subject.values.get(key, value)):
                    found.append(Change(place, subject, key, value))
        return [c for c in found if not c.is_plain or stored_key(c, saved) is not None]


def stored_key(change: Change, saved: Saved) -> tuple[dict[Any, Any], str] | None:
    """Find a plain value in the saved state, if the saved run had left it as it was built."""
    members = _tree.members(_tree.at(saved.states, change.subject.path or ())) or {}
    for key in change.key, change.key.lstrip("_"):
        if key in members and _is_same(_plain(members[key]), change.saved):
            return members, key
    return None


def group_name(group: Mapping[str, Any], names: Mapping[int, str]) -> str:
    """Name a parameter group in a way that no order of declaration changes."""
    return f"in the group of {min((names[id(p)] for p in group['params']), default='nothing')}"


def _subjects(held: Holdings) -> dict[str, Subject]:
    found = {}
    for path, part in held.each_part():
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
            subject.values = _values(members.items())
            subject.values.pop("class", None)
            subject.path = path
        if subject.values:
            found[dotted(*path)] = subject
    for place, module in held.modules.items():
        found[place] = Subject(held.entry_of[place], module, _values(_of_module(module)))
    names = held.stable_names() if held.optimizers else {}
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
        numbers = {k: v for k, v in vars(wrapper).items() if type(v) in (int, float)}
        yield from ((k, v) for k, v in numbers.items() if k in _arguments(wrapper))


def _arguments(value: object) -> Collection[str]:
    code = getattr(type(value).__init__, "__code__", None)
    names = () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [name for name in names if not (_OF_THE_START.search(name) or _OF_THE_RANK.match(name))]


def _values(items: Iterable[tuple[object, object]]) -> Values:
    plain = ((key, _plain(value)) for key, value in items if isinstance(key, str))
    return {key: value for key, value in plain if value is not ...}


def _plain(value: object) -> object:
    """Return a setting as plain values, or an ellipsis for any other object."""
    if isinstance(value, np.number | torch.Tensor) and math.prod(value.shape) == 1:
        return ... if isinstance(value, nn.Parameter) or not _is_local(value) else value.item()
    if isinstance(value, dict) and not _tree.is_stateful(value):
        value = [*value.items()] if len(value) <= _MOST_SETTINGS else ...
    if isinstance(value, list | tuple):
        is_names = all(type(item) is str for item in value)
        items = [*map(_plain, value)] if is_names or len(value) <= _MOST_SETTINGS else [...]
        return ... if ... in items else items
    return value if type(value) in _tree.SCALARS else ...


def _is_local(value: object) -> bool:
    return isinstance(value, np.number) or (type(value) is torch.Tensor and not value.is_meta)


def _is_same(a: object, b: object) -> bool:
    return a == b or repr(a) == repr(b)  # also for NaN


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:  # a dict, which is held until the next run ends
        return lambda: value
