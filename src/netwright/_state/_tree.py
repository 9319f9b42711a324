"""Walk dicts, lists, tuples and namespaces, and give what they hold its saved value in place.

An object that the program put somewhere before the run began keeps its identity, so that the
model, the optimizer or a variable that refers to it sees the saved value too. Where the saved run
had put another object in its place, the restored run does the same.
"""

import argparse
import copy
import dataclasses
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import NoneType, SimpleNamespace
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from netwright._records import BY_FIELDS
from netwright._state import _dtensors

Keys = tuple[object, ...]
Moves = Mapping[Keys, Keys | None]
# Gives an object its saved value in place, and says whether it can then stand for that.
Load = Callable[[Keys, Any, Any], bool]

GENERATORS = (
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
)
SCALARS = {NoneType, bool, int, float, str, bytes}


class Stateful(Protocol):
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return (
        not isinstance(value, type)
        and hasattr(value, "state_dict")
        and hasattr(value, "load_state_dict")
    )


def is_namespace(value: object) -> bool:
    has_fields = type(value) in BY_FIELDS or dataclasses.is_dataclass(type(value))
    is_record = has_fields and hasattr(value, "__dict__") and not hasattr(value, "__slots__")
    return is_record or isinstance(value, SimpleNamespace | argparse.Namespace)


def children(value: object) -> Iterable[tuple[object, object]]:
    """Return a container's keys and items. Anything else has none."""
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return (members(value) or {}).items()


def members(value: object) -> dict[Any, Any] | None:
    """Return the dict behind a dict or a namespace, which can be changed in place."""
    if isinstance(value, dict):
        return value
    return vars(value) if is_namespace(value) else None


def at(root: object, keys: Keys) -> Any:
    """Return what some keys lead to, or None."""
    for key in keys:
        root = (members(root) or dict(children(root))).get(key)
    return root


def dotted(*keys: object) -> str:
    return ".".join(map(str, keys))


def is_restorable(value: object) -> bool:
    """Say whether `value` can take a saved value in place."""
    kinds = (dict, list, tuple, deque, set, torch.Tensor, np.ndarray, *GENERATORS)
    return isinstance(value, kinds) or is_namespace(value) or is_stateful(value)


def walk(
    root: object, is_leaf: Callable[[Keys, object], bool] = lambda _, value: is_stateful(value)
) -> Iterator[tuple[Keys, object]]:
    """Yield each object but the scalars once, with the keys that lead to it, outermost first."""
    queue: deque[tuple[Keys, object]] = deque([((), root)])
    seen = {id(root)}
    while queue:
        keys, value = queue.popleft()
        yield keys, value
        for key, child in () if is_leaf(keys, value) else children(value):
            if type(child) not in SCALARS and id(child) not in seen:
                seen.add(id(child))
                queue.append(((*keys, key), child))


def substitute(root: object, new: Mapping[int, object]) -> object:
    """Return `root` with new objects for some ids, copying only the containers around them."""
    done = dict(new)

    def visit(value: object) -> object:
        if type(value) in SCALARS:
            return value
        if id(value) not in done:
            done[id(value)] = value  # a cycle ends here
            items = {key: visit(child) for key, child in children(value)}
            if any(items[key] is not child for key, child in children(value)):
                done[id(value)] = _with_items(copy.copy(value), items)
        return done[id(value)]

    result = visit(root) if new else root
    done.clear()  # `visit` refers to itself, and would keep all this until a collection
    return result


def _with_items(container: Any, items: Mapping[object, object]) -> object:
    """Make `items` the content of a container, or of a new one if it is a tuple."""
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items.values())
    if (mapping := members(container)) is None:
        container.clear()
        container.extend(items.values())
    else:
        mapping.clear()
        for key, item in items.items():  # a Counter's `update` would add
            mapping[key] = item
    return container


def moves(start: Mapping[Keys, object], now: Mapping[Keys, object]) -> Moves:
    """Say where objects began that are elsewhere now. None marks one that replaced another."""
    origins = {id(value): keys for keys, value in start.items()}
    return {
        keys: origins.get(id(value))
        for keys, value in now.items()
        if (keys in start or id(value) in origins)
        and start.get(keys) is not value
        and is_restorable(value)
        and not isinstance(value, tuple)
    }


def fill(start: Mapping[Keys, object], saved: object, moved: Moves, load: Load) -> object:
    """Give the objects that a walk found at the `start` their saved values, and return the root.

    Args:
        start: The program's own objects.
        saved: What was stored. It is used up.
        moved: What `moves` said when it was stored.
        load: Is called for each of those objects.
    """

    def own_at(keys: Keys) -> object:
        origin = moved.get(keys, keys)
        own = None if origin is None else start.get(origin)
        return start[keys] if own is None and is_stateful(start.get(keys)) else own

    nodes = list(walk(saved, lambda keys, _: is_stateful(own_at(keys))))
    kept = {id(node): own_at(keys) for keys, node in nodes if load(keys, own_at(keys), node)}

    def resolve(node: object) -> object:
        if id(node) not in kept and isinstance(node, tuple):
            items = {key: resolve(child) for key, child in children(node)}
            if any(items[key] is not child for key, child in children(node)):
                return _with_items(node, items)
        return kept.get(id(node), node)

    for _, node in nodes:
        target = kept.get(id(node), node)
        is_container = isinstance(node, dict | list | deque) or is_namespace(node)
        if is_container and not is_stateful(target):
            _with_items(target, {key: resolve(child) for key, child in children(node)})
    return resolve(saved)


def fill_value(own: object, saved: object) -> bool:
    """Copy all but a container's items into `own`, and say whether it can stand for `saved`."""
    if isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor):
        return fill_tensor(own, saved)
    if isinstance(own, dict) and isinstance(saved, dict):
        return True
    if isinstance(own, np.ndarray) and isinstance(saved, np.ndarray):
        fits = own.flags.writeable and (own.shape, own.dtype) == (saved.shape, saved.dtype)
        if fits:
            own[...] = saved
        return fits
    if isinstance(own, GENERATORS):
        return fill_generator(own, saved)
    if type(own) is not type(saved):
        return False
    if isinstance(own, set) and isinstance(saved, set):
        own.clear()
        own.update(saved)
    return isinstance(own, list | deque | set) or is_namespace(own)


def fill_tensor(own: torch.Tensor, saved: torch.Tensor) -> bool:
    """Give a tensor the saved one's values, shape and dtype, and say whether that was possible."""
    if not own.is_leaf or own.is_meta or own.is_quantized or own.layout != saved.layout:
        return False
    saved = _dtensors.split_as(own, saved)
    fits = (own.shape, own.dtype) == (saved.shape, saved.dtype)
    if fits and own.layout is torch.strided and (0 not in own.stride() or own.numel() < 2):
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            own.copy_(saved)
    else:
        own.data = saved.to(own.device)
    return True


def is_generator(value: object) -> bool:
    """Recognise a random number generator that has a state to store."""
    if isinstance(value, random.Random):
        return type(value) is random.Random
    return isinstance(value, GENERATORS)


def storable(generator: object) -> object:
    """Return a random number generator in a form that archives hold."""
    return generator.getstate() if type(generator) is random.Random else generator


def fill_generator(own: object, saved: object) -> bool:
    """Give a random number generator the state of a `storable` one of its kind."""
    if isinstance(own, random.Random) and isinstance(saved, tuple | random.Random):
        own.setstate(saved if isinstance(saved, tuple) else saved.getstate())
    elif isinstance(own, torch.Generator) and isinstance(saved, torch.Generator):
        own.set_state(saved.get_state())
    elif isinstance(own, np.random.RandomState) and isinstance(saved, np.random.RandomState):
        own.set_state(saved.get_state(legacy=False))
    elif isinstance(own, np.random.Generator) and isinstance(saved, np.random.Generator):
        return fill_generator(own.bit_generator, saved.bit_generator)
    elif isinstance(own, np.random.BitGenerator) and type(own) is type(saved):
        # This includes the seed sequence, which `spawn` advances.
        own.__setstate__(saved.__getstate__())  # type: ignore[attr-defined]
    else:
        return False
    return True
