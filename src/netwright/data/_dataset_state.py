"""What a dataset and a collate function keep for themselves: `state_dict`s and RNGs.

They are found by following attributes, containers and closures to any depth, and the class
attributes and global variables that the code for a sample names. All are stored as plain values
under their paths, such as `dataset.transform.rng`. Nothing is ever reseeded, so a run that is not
interrupted gives what it would give in torch's DataLoader.
"""

import copy
import dis
import functools
import gc
import inspect
import itertools
import logging
import random
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from netwright._private.numpy import global_random_state
from netwright.data._cursor import States
from netwright.data._digest import attributes

_SHORT = 64  # a longer container is first looked through in bulk, since most hold only samples
_RNGS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NOT_ENTERED = (
    *(str, bytes, int, float, type, types.NoneType, types.ModuleType, logging.Logger),
    *(np.ndarray, np.generic, torch.Tensor, DataLoader, random.SystemRandom),
)
_CONTAINERS = list, tuple, dict, deque
_SAMPLING = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    """Say whether an object has a state, and gives it without being told where it stands."""
    if not all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    try:
        inspect.signature(value.state_dict).bind()  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in method need not have a signature
    return True


@dataclass(eq=False)
class DatasetState:
    """Reads and restores the state in one process's copy of some objects."""

    roots: Mapping[str, object]  # by the names that their paths begin with
    rngs_only: bool = False  # whether to leave `state_dict`s alone
    ignored: Iterable[object] = ()
    missing: States = field(default_factory=dict)  # restored for objects that do not exist yet
    _found: dict[str, Stateful] = field(default_factory=dict)
    # Long containers by their ids, each with its length and whether to enter it.
    _bulky: dict[int, tuple[object, int, bool]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_found": {}, "_bulky": {}}

    def capture(self, *, search: bool = True) -> States:
        """Return a copy of the state. Without `search`, look only where it was last time."""
        if search:
            self._search()
        if not self._found:  # as for most datasets, at every batch
            return self.missing
        found = {path: copy.deepcopy(item.state_dict()) for path, item in self._found.items()}
        return found | self.missing

    def restore(self, saved: States, *, state_dicts: bool = True, rngs: bool = True) -> None:
        """Put a state back, and keep in `missing` whatever has no object to go to."""
        for is_rng in [False] * state_dicts + [True] * rngs:
            self._search()  # anew, since `load_state_dict` may replace an RNG
            for path, item in self._found.items():
                if path in saved and isinstance(item, _Rng) == is_rng:
                    item.load_state_dict(copy.deepcopy(saved[path]))
        self.missing = {path: saved[path] for path in saved if rngs and path not in self._found}

    def forget_what_exists(self) -> None:
        """Leave a missing object as it is, if the program has made it since."""
        self._search()
        self.missing = {path: s for path, s in self.missing.items() if path not in self._found}

    def reachable(self) -> Iterator[tuple[str, Any]]:
        """Yield every object that could hold state, under its shortest path."""
        # The global RNGs are seeded for each batch, and belong to the caller.
        python = random.seed.__self__  # type: ignore[attr-defined]
        ignored = torch.default_generator, global_random_state(), python, *self.ignored
        seen = {id(value): value for value in ignored}
        queue = deque(self.roots.items())
        while queue:
            path, value = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield path, value
            kind = type(value)  # `isinstance` would wake lazy proxies
            if not issubclass(kind, _RNGS) and self._enters(value, seen):
                queue.extend(
                    (path + step, child)
                    for step, child in _children(value, is_new_kind=id(kind) not in seen)
                    if not issubclass(type(child), _NOT_ENTERED)
                )
                seen[id(kind)] = kind

    def _search(self) -> None:
        self._found = {}
        for path, value in self.reachable():
            kind = type(value)
            is_data = path in self.roots or (_has(kind, "state_dict") and _has(kind, "__getitem__"))
            while path in self._found:  # global variables of two modules may share a name
                path += "'"
            if issubclass(kind, _RNGS):
                self._found[path] = _Rng(value)
            elif is_data and not (self.rngs_only or issubclass(kind, torch.nn.Module)):
                self._found |= {path: value} if is_stateful(value) else {}

    def _enters(self, value: Any, seen: Iterable[int]) -> bool:
        if not issubclass(type(value), _CONTAINERS) or len(value) <= _SHORT:
            return True
        if id(value) not in self._bulky or self._bulky[id(value)][1] != len(value):
            self._bulky[id(value)] = value, len(value), _holds_code_or_state(value, {*seen})
        return self._bulky[id(value)][2]


def _has(kind: type, name: str) -> bool:
    return _member(kind, name) is not None


def _holds_code_or_state(container: object, seen: set[int]) -> bool:
    """Look through all that a container refers to, at C's speed for numbers and strings."""
    stack = [container]
    while stack:
        found = gc.get_referents(*stack[-_SHORT:])
        del stack[-_SHORT:]
        kinds = {kind for kind in set(map(type, found)) if not issubclass(kind, _NOT_ENTERED)}
        entered = [*itertools.compress(found, map(kinds.__contains__, map(type, found)))]
        by_id = dict(zip(map(id, entered), entered, strict=True))
        new = [*map(by_id.get, by_id.keys() - seen)]
        for kind in set(map(type, new)) - {*_CONTAINERS}:
            is_code = _has(kind, "__call__") or _has(kind, "state_dict")
            if is_code or issubclass(kind, (*_RNGS, Dataset)):
                return True
        stack += new
        seen.update(by_id)
    return False


def _children(value: Any, *, is_new_kind: bool) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        for key, item in dict.items(value) if issubclass(kind, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield f"[{key!r}]", item
    elif kind is types.MethodType:
        yield "", value.__self__
        yield from _named(type(value.__self__), value.__func__)
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():  # one that is not assigned yet has no contents
                yield f".{name}", cell.cell_contents
        yield ".__defaults__", value.__defaults__
        yield from _named(object, value)
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif not issubclass(kind, _NOT_ENTERED):
        yield from ((f".{name}", item) for name, item in attributes(value).items())
        if is_new_kind:  # a mixture may have thousands of datasets of one class
            yield from _named(kind, *(_member(kind, name) for name in _SAMPLING))


def _named(owner: type, *starts: object) -> Iterator[tuple[str, object]]:
    """Yield what some functions name: RNGs among the attributes of `owner`, and global variables.

    Calls are followed into the class's other methods, the same module and the user's other modules.
    Of an installed package's variables, only RNGs count.
    """
    functions = [*filter(inspect.isfunction, starts)]
    for caller in functions:
        if f"{caller.__module__}.".startswith("torch."):  # much code, and no RNG of its own
            continue
        names = _names(caller.__code__)
        found = [(f".__class__.{name}", _member(owner, name), False) for name in names]
        scopes = [caller.__globals__]
        for scope in scopes:
            for name in filter(scope.__contains__, names):
                value = scope[name]
                is_used = names[name] or scope is not caller.__globals__
                found.append((f".__globals__.{name}", value, is_used and _is_users(scope)))
                is_module = type(value) is types.ModuleType and _is_users(vars(value))
                if is_module and not any(vars(value) is seen for seen in scopes):
                    scopes.append(vars(value))
        for step, value, is_users_variable in found:
            if type(value) is not types.FunctionType:
                if is_users_variable or issubclass(type(value), _RNGS):
                    yield step, value
            elif value not in functions and (
                step.startswith(".__class__")
                or value.__globals__ is caller.__globals__
                or _is_users(value.__globals__)
            ):
                functions.append(value)


def _is_users(scope: dict[str, Any]) -> bool:
    """Say whether a module's variables are neither an installed package's nor Python's."""
    file = scope.get("__file__") or ""
    return "-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


def _member(owner: type, name: str) -> object:
    """Look a name up in a class without running a descriptor."""
    for base in owner.__mro__:
        if (member := base.__dict__.get(name)) is not None:
            return member.__func__ if type(member) in (staticmethod, classmethod) else member
    return None


@functools.cache
def _names(code: types.CodeType) -> dict[str, bool]:
    """Return the names that code uses, each with whether it loads a global variable of it."""
    names = dict.fromkeys(code.co_names, False)
    for inner in filter(inspect.iscode, code.co_consts):
        names |= _names(inner)
    loads = (it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL")
    return names | dict.fromkeys(loads, True)


@dataclass
class _Rng:
    """Any library's random number generator, with a state of short, plain values."""

    _rng: Any

    def state_dict(self) -> object:
        if isinstance(self._rng, torch.Generator):
            return self._rng.get_state().numpy().tobytes().hex()
        if isinstance(self._rng, random.Random):
            version, words, gauss = self._rng.getstate()
            return [version, _plain(np.array(words, "<u4")), gauss]
        if isinstance(self._rng, np.random.RandomState):
            return _plain(self._rng.get_state(legacy=False))
        return _plain(self._rng.bit_generator.state)

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._rng, torch.Generator):
            self._rng.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(self._rng, random.Random):
            self._rng.setstate((state[0], tuple(_with_arrays(state[1]).tolist()), state[2]))
        elif isinstance(self._rng, np.random.RandomState):
            self._rng.set_state(_with_arrays(state))
        else:
            self._rng.bit_generator.state = _with_arrays(state)


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [value.dtype.str, value.tobytes().hex()] if isinstance(value, np.ndarray) else value


def _with_arrays(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    return np.frombuffer(bytes.fromhex(value[1]), value[0]) if isinstance(value, list) else value
