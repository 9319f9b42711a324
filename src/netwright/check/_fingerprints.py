"""Fingerprints of a run's state, and of what its script holds besides, for `netwright check`.

Taking them draws no random number and changes nothing. Equal bits give equal fingerprints in any
process. The state is hashed whole; of a tensor outside it, only a sample is.
"""

import itertools
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from netwright._state._internal import ATTRIBUTES, GRADIENTS, RunState, digest, optimizers, tree
from netwright.check._records import GENERATOR, Fingerprints, Variable
from netwright.checkpoint._internal import is_script, memory_of, script_variables
from netwright.parallel._internal import capture_rng

_SCALARS = NoneType, bool, int, float, str
_SAMPLED = 4096  # elements of a tensor outside the state
_LONGEST_LIST = 64  # whose plain values are listed one by one
_LONGEST_TEXT = 40  # of a value that is shown as it is
_DEEPEST = 4
_WIDEST = 32
_MOST_VARIABLES = 2000
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def of_state(state: RunState, skip: Collection[str], *, whole: bool = False) -> Fingerprints:
    """Fingerprint this rank's state. With `whole`, all ranks join their shards for it."""
    found: Fingerprints = {}
    states: dict[str, Any] = state.capture(skip=skip)
    # The keys of these two name their entries. What else is no entry says how the run is set up.
    extras = [*states[GRADIENTS].items(), *states[ATTRIBUTES].items()]
    for name, value in [*states.items(), *extras]:
        for place, leaf in () if name.startswith("netwright") else _leaves(name, value):
            found[place] = _fingerprint(_joined(leaf) if whole else leaf)
    frozen = (name for name, t in state.inventory().distinct.items() if not t.requires_grad)
    return found | {f"{name}.requires_grad": "False" for name in frozen}


def of_rng() -> Fingerprints:
    return {name: _fingerprint([value]) for name, value in capture_rng().items()}


def _joined(value: Any) -> object:
    if not isinstance(value, torch.Tensor) or not hasattr(value, "full_tensor"):
        return value
    return "sparse" if value.to_local().is_sparse else value.full_tensor()  # type: ignore[attr-defined]


def _leaves(name: str, root: object) -> Iterator[tuple[str, object]]:
    stack: list[tuple[str, object, tuple[int, ...]]] = [(name, root, ())]
    while stack:
        name, value, above = stack.pop()
        items = [*tree.children(value)]
        if id(value) in above:
            yield name, "a cycle"
        elif len(items) > _LONGEST_LIST and all(isinstance(v, _SCALARS) for _, v in items):
            yield name, repr(items)
        elif items:
            stack += [(tree.dotted(name, k), v, (*above, id(value))) for k, v in reversed(items)]
        else:
            yield name, value


def _fingerprint(value: Any) -> str:
    if isinstance(value, _SCALARS) and len(repr(value)) <= _LONGEST_TEXT:
        return repr(value)
    if nn.parameter.is_lazy(value):
        return "empty"
    return (GENERATOR if tree.is_generator(value) else "#") + digest([value])


def _sample(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // _SAMPLED + 1]
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided:
        return value.detach().reshape(-1)[:: value.numel() // _SAMPLED + 1]
    return value


def of_variables(state: RunState, others: Mapping[str, object]) -> dict[str, Variable]:
    """Describe the variables of the script's own code on the call stack, and what they hold."""
    search = _Search(state)
    queue = deque((name, value, 0) for name, value in script_variables())
    queue += [(name, value, 0) for name, value in others.items()]
    queue += [(name, module, 1) for name, module in search.held.modules.items()]
    found: dict[str, Variable] = {}
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_VARIABLES:
        name, value, depth = queue.popleft()
        if not isinstance(value, _SCALARS):
            if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
                continue
            seen[id(value)] = value
        # These are other people's objects, and whatever goes wrong in them is no concern here.
        with suppress(Exception):
            if (variable := search.describe(name, value)) is not None:
                found.setdefault(name, variable)
            elif depth < _DEEPEST:
                queue += [(tree.dotted(name, k), v, depth + 1) for k, v in search.inside(value)]
    return found


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_script(file))


class _Search:
    """Tells what kind of state a variable is, unless the run's state covers it."""

    def __init__(self, state: RunState) -> None:
        self.held = held = state.inventory()
        parts = held.by_path.values()
        self._covered = set(map(id, [*parts, *held.modules.values(), *held.optimizers.values()]))
        weights = [t for t in parts if isinstance(t, torch.Tensor)]
        for module in held.modules.values():
            weights += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        self._memory = set(map(_address, weights))
        self._updated = set(map(id, held.tensors.values()))
        self._shapes = Counter(t.shape for t in held.distinct.values() if _is_trained(t))

    def describe(self, name: str, value: object) -> Variable | None:
        if id(value) in self._covered or id(optimizers.inner(value)) in self._covered:
            return None
        kind, content = self._kind_of(value)
        if kind is None:
            return None
        values: Fingerprints = {}
        for key, leaf in _leaves(name, content):
            with suppress(Exception):  # it cannot be hashed
                values[key] = _fingerprint(_sample(leaf))
        return Variable(kind, values)

    def _kind_of(self, value: object) -> tuple[str | None, object]:
        """Return a variable's kind, or None if only its parts may have one, and its content."""
        if isinstance(value, bool | int | float):
            return "counter" if type(value) is int else "value", value
        if isinstance(value, tree.GENERATORS):
            return "generator", value
        if isinstance(value, nn.Module):
            named = itertools.chain(value.named_parameters(), value.named_buffers())
            own = {k: t for k, t in named if _address(t) not in self._memory}
            return "module" if own else None, own
        if isinstance(value, LRScheduler):  # one that is made anew at the right epoch is as good
            return "scheduler", {k: v for k, v in value.state_dict().items() if k[0] != "_"}
        content = value.state_dict() if tree.is_stateful(value) else value
        if isinstance(value, torch.optim.Optimizer):
            return "optimizer", content
        if isinstance(value, torch.utils.data.DataLoader):
            return None if content is value else "loader", content
        is_new = _address(value) not in self._memory
        if isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
            return "parameter" if is_new and id(value) in self._updated else None, value
        if self._is_like_weights(content):
            return "weights", content
        if content is not value and content:
            return "stateful", content
        return "value" if is_new and isinstance(value, torch.Tensor | np.ndarray) else None, value

    def inside(self, value: object) -> list[tuple[object, object]]:
        if _is_users_class(type(value)) and hasattr(value, "__dict__"):
            if id(vars(value)) in self._covered:
                return self.inside(vars(value))
            return [item for item in vars(value).items() if item[0] not in _OF_EVERY_MODULE]
        if isinstance(value, torch.utils.data.DataLoader):
            return [("dataset", value.dataset)]
        is_covered = id(value) in self._covered
        if is_covered and not isinstance(value, dict):
            return []
        items = itertools.islice(tree.children(value), _WIDEST)
        return [(k, v) for k, v in items if not (is_covered and isinstance(v, _SCALARS))]

    def _is_like_weights(self, content: object) -> bool:
        """Say whether something holds tensors in the shapes of a model's weights."""
        if isinstance(content, dict | list | tuple) and len(content) > _MOST_VARIABLES:
            return False
        nodes = itertools.islice(tree.walk(content), _MOST_VARIABLES)
        tensors = [node for _, node in nodes if isinstance(node, torch.Tensor)]
        if any(_address(tensor) in self._memory for tensor in tensors):
            return False
        shapes = Counter(t.shape for t in tensors if t.is_floating_point() and t.is_leaf)
        common = shapes & self._shapes
        is_all = bool(common) and common.keys() == self._shapes.keys()
        return is_all or (len(common) > 1 and 2 * _size(common) > _size(shapes))


def _size(shapes: Counter[torch.Size]) -> int:
    return sum(shape.numel() for shape in shapes.elements())


def _is_trained(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and not nn.parameter.is_lazy(tensor)


def _address(value: object) -> int:
    return memory_of(value) if isinstance(value, torch.Tensor) else id(value)
