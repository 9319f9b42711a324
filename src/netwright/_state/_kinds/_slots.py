"""Find the plain data that modules and optimizers lead to, at any depth of the user's objects."""

import dis
import functools
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from netwright._private.torch.fsdp import is_flattened
from netwright._private.torch.modules import (
    buffer_slots,
    child_slots,
    parameter_slots,
    passing_buffers,
)
from netwright._state import _dtensors, _tree
from netwright._state._digest import digest, form_of
from netwright._state._inventory import Inventory, is_framework, package_of
from netwright._state._tree import Keys, dotted

_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_OF_ANY_OPTIMIZER = frozenset({"state", "defaults", "param_groups"})
_PLAIN = {deque, OrderedDict, Counter, SimpleNamespace, torch.Size, complex, range, torch.dtype}
_FACTORIES = None, int, float, list, dict, set
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_BY_TENSOR = "netwright.tensor"  # begins the key that stands for a parameter


@dataclass
class Slot:
    """An attribute or an item whose value is plain data: it can be stored as a whole."""

    entry: str
    owner: str
    key: object
    value: object
    digest: str = ""
    has_tensors: bool = False
    is_running: bool = False  # it is stored whatever its digest
    is_buffer: bool = False
    is_immutable: bool = False

    @property
    def place(self) -> Keys:
        return self.owner, self.key


class _NotPlain(Exception):
    pass


class Slots:
    """One search. It skips what is as in `start` and cannot have changed.

    Attributes:
        found: The slots.
        owners: The modules, objects and containers that have them, by name.
    """

    def __init__(self, held: Inventory, start: Mapping[Keys, Slot]) -> None:
        self.found: list[Slot] = []
        self.owners: dict[str, object] = {}
        self._held = held
        self._start = start
        self._names = held.names
        roots = held.modules | held.wrappers
        # The older FSDP leaves views of its memory in the modules, and frees that.
        self._has_views = any(map(is_flattened, held.tensors.values()))
        self._seen = {id(part) for part in held.by_path.values() if not isinstance(part, tuple)}
        self._seen |= {*map(id, (*roots.values(), *held.optimizers.values())), *self._names}
        for module in held.modules.values():
            self._seen.update(map(id, buffer_slots(module).values()))
        self._packages = {package_of(type(root)) for root in roots.values()}
        self._queue: deque[tuple[str, str, Any]] = deque()
        for name, root in roots.items():
            self._search(held.entry_of[name], name, root, _attributes(root))
        while self._queue:
            entry, name, owner = self._queue.popleft()
            self._search(entry, name, owner, _items(owner))

    def key_for(self, key: Any) -> object:
        is_tensor = type(key) is tuple and key[:1] == (_BY_TENSOR,)
        return self._held.tensors.get(key[1], key) if is_tensor else key

    def _search(self, entry: str, name: str, owner: Any, items: Iterable[tuple[Any, Any]]) -> None:
        self.owners[name] = owner
        for key, value in items:
            if id(key) in self._names:
                key = _BY_TENSOR, self._names[id(key)]
            elif type(key) not in _tree.SCALARS:
                continue
            start = self._start.get((name, key))
            is_same = start is not None and start.value is value
            if start is not None and is_same and start.is_immutable:
                continue
            is_buffer = isinstance(owner, nn.Module) and key in buffer_slots(owner)
            if value is not None and id(value) in self._seen and not is_buffer:
                continue
            if self._has_views and isinstance(value, torch.Tensor) and not is_buffer:
                continue
            slot = Slot(entry, name, key, value, is_buffer=is_buffer)
            slot.is_running = is_metric(owner) or (start is not None and start.is_running)
            if self._measure(slot, start):
                if isinstance(value, dict):  # the saved run may have filled it with other things
                    self.owners[dotted(name, key)] = value
                if not _is_log(owner, slot):
                    self.found.append(slot)
            elif _is_open(value, self._packages):
                self._seen.add(id(value))
                self._queue.append(
                    (entry, dotted(name, *key[1:] if type(key) is tuple else [key]), value)
                )

    def _measure(self, slot: Slot, start: Slot | None) -> bool:
        """Digest a slot's value, and say whether that is plain data."""

        def inspect(node: Any) -> None:
            if isinstance(node, torch.Tensor | np.ndarray):
                if not _is_storable(node) or (id(node) in self._seen and node is not value):
                    raise _NotPlain
                # The weights of a frozen teacher that hides in a list are not worth storing.
                slot.has_tensors |= not isinstance(node, nn.Parameter)
            elif _tree.is_generator(node):
                if id(node) in self._seen:
                    raise _NotPlain
                slot.is_running = True
            elif not _is_plain(node) and (type(node) is not torch.device or node is value):
                raise _NotPlain

        value: Any = slot.value
        items = value if type(value) is tuple else [value]
        slot.is_immutable = all(type(item) in _tree.SCALARS for item in items)
        try:
            if not isinstance(value, torch.Tensor):
                slot.digest = repr(value) if slot.is_immutable else digest(value, inspect)
                is_idle = start is not None and start.digest == slot.digest and not slot.has_tensors
                return is_idle or not any(callable(node) for _, node in _tree.walk(value))
            inspect(value)
            slot.digest = "" if slot.is_running else form_of(value) + digest(value)
            slot.is_immutable = not value.is_leaf  # a view of a parameter must stay one
        except (_NotPlain, ValueError, RecursionError):  # the last two for a cycle
            return False
        return True


def is_metric(module: Any) -> bool:
    """Recognise a metric of torchmetrics, without importing that."""
    return isinstance(module, nn.Module) and {"_defaults", "_update_count"} <= vars(module).keys()


def _attributes(root: nn.Module | Optimizer) -> list[tuple[str, object]]:
    """Return those that are not a framework's own business."""
    attributes = vars(root)
    if is_metric(root):
        return [(key, attributes[key]) for key in (*attributes["_defaults"], "_update_count")]
    cls: type = type(root)
    if cls.__name__ == "FullyShardedDataParallel":
        return []
    skipped = _OF_ANY_MODULE if isinstance(root, nn.Module) else _OF_ANY_OPTIMIZER
    if isinstance(root, Optimizer) and cls.state_dict is not Optimizer.state_dict:  # type: ignore[attr-defined]
        inner = getattr(root, "optimizer", None)
        skipped -= {"state"} if getattr(inner, "state", root.state) is not root.state else set()
    own = ((key, attributes[key]) for key in sorted(attributes.keys() - skipped))
    found = [(key, value) for key, value in own if key[0] != "_" or _is_users(cls, key, value)]
    if isinstance(root, nn.Module):
        buffers = buffer_slots(root)
        found += [(key, buffers[key]) for key in buffers if key in passing_buffers(root)]
    return found


def _items(owner: Any) -> Iterable[tuple[object, object]]:
    if isinstance(owner, nn.Module):
        slots = parameter_slots(owner) | buffer_slots(owner) | child_slots(owner)
        return (dict(_attributes(owner)) | slots).items()
    if isinstance(owner, dict | list | tuple):
        return [*_tree.children(owner)]
    return [*vars(owner).items()]


def _is_users(cls: type, key: str, value: object) -> bool:
    """Say whether a private attribute is the user's, and not one of a framework's base class."""
    is_state = isinstance(value, torch.Tensor) or _tree.is_generator(value)
    is_named = any(key in code.co_names for code in _methods(cls))
    return is_named or (is_state and package_of(cls) != "netwright")


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> list[CodeType]:
    """Return the code of a class's methods, but for those of the frameworks."""
    methods = (m for base in cls.__mro__ if not is_framework(base) for m in vars(base).values())
    functions = (getattr(method, "fset", None) or method for method in methods)
    codes = [getattr(getattr(f, "__wrapped__", f), "__code__", None) for f in functions]
    for code in codes:
        codes += [c for c in getattr(code, "co_consts", ()) if isinstance(c, CodeType)]
    return [*filter(None, codes)]


@functools.lru_cache(maxsize=1024)
def _attributes_read(cls: type) -> set[str]:
    """Name the attributes that a class's methods load, other than to append to them."""
    pairs = (pair for code in _methods(cls) for pair in pairwise(dis.get_instructions(code)))
    return {a.argval for a, b in pairs if a.opname == "LOAD_ATTR" and b.argval != "append"}


def _is_storable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return type(array) is np.ndarray and not array.dtype.hasobject
    is_usual = type(array) in (torch.Tensor, nn.Parameter) or _dtensors.is_dtensor(array)
    return is_usual and not (array.is_meta or array.is_nested or array.is_mkldnn)


def _is_plain(node: object) -> bool:
    if isinstance(node, defaultdict):
        return node.default_factory in _FACTORIES
    return type(node) in _PLAIN or type(node).__module__.startswith("numpy")


def _is_open(value: object, packages: Collection[str]) -> bool:
    """Say whether to look inside a value: not that of a library, unless the modules are its own."""
    if isinstance(value, dict | list | tuple | nn.Module | SimpleNamespace):
        return True
    cls = type(value)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_library = file.startswith(_INSTALLED) and package_of(cls) not in packages
    is_foreign = is_framework(cls) or is_library
    is_data = isinstance(value, torch.utils.data.Dataset | torch.utils.data.Sampler | type)
    return hasattr(value, "__dict__") and not is_foreign and not is_data


def _is_log(owner: object, slot: Slot) -> bool:
    """Recognise a LightningModule's list that it only appends to: a log of this process."""
    is_list = isinstance(slot.value, list) and not slot.has_tensors and not slot.is_running
    cls: type = type(owner)
    return is_list and hasattr(cls, "training_step") and slot.key not in _attributes_read(cls)
