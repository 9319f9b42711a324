"""What the user's callbacks keep in plain attributes, as one entry of a run's state.

An attribute is stored once training has changed it. So a setting stays the script's, and a start
time that a hook noted when training began stays this process's. These are not stored:

- what an archive cannot hold, such as a file or a hook;
- the attributes of a class with a `state_dict` of its own, which says what to keep;
- a list that its class only appends to, which is a log and steers nothing;
- the attributes of a limit on time or steps that is stopping the run, or it would do so again.
"""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netwright._state._internal import RunState, tree
from netwright.archive._internal import Snapshot
from netwright.errors import NetwrightError

ENTRY = "attributes"
Place = tuple[str, str]  # an owner's name, and its attribute's

_STOCK = {"builtins", "lightning", "netwright", "torch", "transformers"}
_ACCESSES = "LOAD_ATTR", "STORE_ATTR"
_STOPS = {"should_stop", "should_training_stop"}
_EVALUATION_HOOKS = {"on_evaluate", "on_log", "on_validation_end", "on_validation_epoch_end"}


class Attributes:
    """Call `mark` once the hooks that begin training have run, and before any restore."""

    _state_is_per_rank = False  # another number of ranks starts from rank 0's

    def __init__(self, owners: Mapping[str, Any], is_stopping: Callable[[], bool]) -> None:
        self._owners = owners
        self._is_stopping = is_stopping
        self._parts: dict[tuple[object, ...], object] = {}
        self.restored: list[object] = []  # modules and the like, which a restart builds again
        self._marked: dict[Place, int | None] | None = None
        self._changed: set[Place] = set()

    def mark(self, state: RunState) -> None:
        held = state.inventory()
        entries = *held.modules.values(), *held.optimizers.values(), *held.by_path.values()
        known = set(map(id, entries))
        self._parts = dict(tree.walk(self._values()))
        kinds = nn.Module, Optimizer, LRScheduler
        parts = self._parts.values()
        self.restored = [p for p in parts if isinstance(p, kinds) and id(p) not in known]
        self._marked = self._digests()

    def note_changes(self) -> dict[Place, int | None]:
        """Store what differs from the mark, also if it comes back to that. Return the digests."""
        if self._marked is None:
            return {}
        now = self._digests()
        self._changed |= {place for place in now if now[place] != self._marked.get(place, 0)}
        return now

    def state_dict(self) -> dict[str, object]:
        digests = self.note_changes()
        changed = {
            place: value for place, value in self._values().items() if place in self._changed
        }
        # A flag may say that a file or a hook was set up, which a restart has to do again.
        has_set_up = {name for name, key in changed if digests[name, key] is None}
        values = {
            (name, key): value
            for (name, key), value in changed.items()
            if digests[name, key] is not None
            and not (name in has_set_up and isinstance(value, bool))
            and not (self._is_stopping() and _is_limit(type(self._owners[name])))
        }
        data = self._data(values)
        tensors = ((keys, t) for keys, t in tree.walk(data) if isinstance(t, torch.Tensor))
        return {
            "values": data,
            "moved": tree.moves(self._parts, dict(tree.walk(values))),
            "on_accelerator": [keys for keys, tensor in tensors if not tensor.is_cpu],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for keys in state["on_accelerator"]:
            tensor = tree.at(state["values"], keys)
            tensor.data = tensor.to(torch.accelerator.current_accelerator())
        values: Any = tree.fill(self._parts, state["values"], state["moved"], _load)
        self._changed |= values.keys()
        for (name, key), value in values.items():
            if name in self._owners:
                vars(self._owners[name])[key] = value

    def _values(self) -> dict[Place, object]:
        return {
            (name, key): value
            for name, owner in self._owners.items()
            for key, value in vars(owner).items()
            if key in _used_by(owner.__class__) and not key.endswith("dataset")
        }

    def _digests(self) -> dict[Place, int | None]:
        """Give None for what an archive cannot hold, and for what refers to a model's weights."""
        values = self._values()
        digests: dict[Place, int | None] = dict.fromkeys(values)
        for place, value in values.items():
            if not any(isinstance(part, nn.Parameter) for _, part in tree.walk(value)):
                with suppress(NetwrightError):
                    digests[place] = Snapshot(self._data(value)).digest()
        return digests

    def _data(self, value: object) -> object:
        parts: Iterable[Any] = (part for _, part in tree.walk(value))
        new = {}
        for part in parts:
            if id(part) in map(id, self.restored):
                new[id(part)] = part.state_dict()
            elif isinstance(part, torch.Tensor):
                new[id(part)] = part.detach()
            elif tree.is_generator(part):
                new[id(part)] = tree.storable(part)
        return tree.substitute(value, new)


def named(callbacks: Iterable[object]) -> dict[str, Any]:
    """Name callbacks by their classes, with a number from the second of a class on."""
    counts: Counter[str] = Counter()
    found = {}
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}{counts[name]}"] = callback
    return found


def _load(_: object, own: object, saved: object) -> bool:
    if not tree.is_stateful(own):
        return tree.fill_value(own, saved)
    own.load_state_dict(saved)
    return True


def _methods(cls: type) -> list[tuple[str, Any]]:
    own = (base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _STOCK)
    return [item for base in own for item in vars(base).items()]


@functools.cache
def _used_by(cls: type) -> set[str]:
    """Name the attributes that the user's methods use after `__init__`, other than to append."""
    methods = (inspect.unwrap(method) for name, method in _methods(cls) if name != "__init__")
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    pairs = (pair for code in codes for pair in pairwise(dis.get_instructions(code)))
    used = {a.argval for a, b in pairs if a.opname in _ACCESSES and b.argval != "append"}
    return set() if "state_dict" in dict(_methods(cls)) else used


def _is_limit(cls: type) -> bool:
    """Recognise a callback that stops the run, and not for a figure that was evaluated."""
    return bool(_used_by(cls) & _STOPS) and _EVALUATION_HOOKS.isdisjoint(dict(_methods(cls)))
