"""What a dataset and a collate function keep for themselves: `state_dict`s and RNGs.

They are found by following attributes, small containers and closures, and so is an RNG in a class
or a global variable that the code for a sample names. All are stored as plain values under their
paths, such as `dataset.transform.rng`. Nothing is ever reseeded, so a run that is not interrupted
gives what it would give in torch's DataLoader.
"""

import copy
import functools
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from inspect import iscode, isfunction
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from netwright.data._cursor import States
from netwright.data._digest import attributes

_DEEPEST = 7  # steps from the nearest dataset
_LARGEST = 64  # a larger container holds samples, unless it begins with a dataset or an RNG
_RNGS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NOT_ENTERED = (str, bytes, int, float, type, types.NoneType, types.ModuleType)
_NOT_ENTERED += (np.ndarray, np.generic, torch.Tensor, DataLoader, random.SystemRandom)  # type: ignore[assignment]
_SAMPLING = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class DatasetState:
    """Reads and restores the state in one process's copy of some objects.

    Args:
        roots: The objects, by the names that their paths begin with.
        rngs_only: Whether to leave `state_dict`s alone.
    """

    def __init__(self, roots: Mapping[str, object], *, rngs_only: bool = False) -> None:
        self.roots = dict(roots)
        self._rngs_only = rngs_only
        self._found: dict[str, Stateful] = {}
        self.missing: States = {}  # restored for objects that do not exist yet

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_found": {}}

    def capture(self, *, search: bool = True) -> States:
        """Return a copy of the state. Without `search`, look only where it was last time."""
        if search:
            self._search()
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

    def _search(self) -> None:
        self._found = {}
        # The global RNGs are seeded for each batch, and belong to the caller.
        seen = {id(torch.default_generator), id(np.random.mtrand._rand), id(random.seed.__self__)}  # type: ignore[attr-defined]
        queue = deque((path, root, _DEEPEST) for path, root in self.roots.items())
        while queue:
            path, value, depth = queue.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind = type(value)  # `isinstance` would wake lazy proxies
            if issubclass(kind, _RNGS):
                self._found[path] = _Rng(value)
                continue
            counts = path in self.roots or (is_stateful(kind) and hasattr(kind, "__getitem__"))
            is_data = counts and not self._rngs_only and not issubclass(kind, torch.nn.Module)
            if is_data and is_stateful(value):
                self._found[path] = value
            if depth := _DEEPEST if issubclass(kind, Dataset) else depth:
                queue.extend(
                    (path + step, child, depth - 1)
                    for step, child in _children(value, is_new_kind=id(kind) not in seen)
                    if not issubclass(type(child), _NOT_ENTERED)
                )
                seen.add(id(kind))


def _children(value: Any, *, is_new_kind: bool) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        is_dict = issubclass(kind, dict)
        first = next(iter(dict.values(value) if is_dict else value), None)
        if len(value) <= _LARGEST or issubclass(type(first), (Dataset, *_RNGS)):
            for key, item in dict.items(value) if is_dict else enumerate(value):
                if isinstance(key, str | int):
                    yield f"[{key!r}]", item
    elif kind is types.MethodType:
        yield "", value.__self__
        yield from _named_rngs(type(value.__self__), value.__func__)
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():  # one that is not assigned yet has no contents
                yield f".{name}", cell.cell_contents
        yield ".__defaults__", value.__defaults__
        yield from _named_rngs(object, value)
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif not issubclass(kind, _NOT_ENTERED):
        yield from ((f".{name}", item) for name, item in attributes(value).items())
        if is_new_kind:  # a mixture may have thousands of datasets of one class
            yield from _named_rngs(kind, *(_member(kind, name) for name in _SAMPLING))


def _named_rngs(owner: type, *starts: object) -> Iterator[tuple[str, object]]:
    """Yield the RNGs that some functions name: class attributes of `owner`, and global variables.

    Calls are followed into the class's other methods, and the functions of the same module.
    """
    functions = [*filter(isfunction, starts)]
    for caller in functions:
        if f"{caller.__module__}.".startswith("torch."):  # much code, and no RNG of its own
            continue
        for name in _names(caller.__code__):
            member = _member(owner, name)
            variable: Any = caller.__globals__.get(name)
            for step, value in (".__class__.", member), (".__globals__.", variable):
                if issubclass(type(value), _RNGS):
                    yield step + name, value
            if type(member) is types.FunctionType and member not in functions:
                functions.append(member)
            is_new = type(variable) is types.FunctionType and variable not in functions
            if is_new and variable.__globals__ is caller.__globals__:
                functions.append(variable)


def _member(owner: type, name: str) -> object:
    """Look a name up in a class without running a descriptor."""
    for base in owner.__mro__:
        if (member := base.__dict__.get(name)) is not None:
            return member.__func__ if type(member) in (staticmethod, classmethod) else member
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(iscode, code.co_consts):
        yield from _names(inner)


class _Rng:
    """Any library's random number generator, with a state of short, plain values."""

    def __init__(self, rng: Any) -> None:
        self._rng = rng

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
