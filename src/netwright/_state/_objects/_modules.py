"""A module's state dict as the bare module has it: without DDP or `torch.compile` in its keys."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from netwright._private.torch.modules import (
    VERSIONS,
    WRAPPED,
    buffer_slots,
    child_slots,
    parameter_slots,
    persistent_buffers,
)
from netwright._state import _dtensors
from netwright._state._digest import form_of


def plain(key: str) -> str:
    """Return a dotted name as it would be without `torch.compile` at any depth."""
    if not isinstance(key, str) or not any(part in key for part in WRAPPED):
        return key
    return ".".join(part for part in key.split(".") if part not in WRAPPED)


def wrapped_key(module: nn.Module) -> str | None:
    """Return the name of the module inside a wrapper, or None if it is no wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    return next((key for key in WRAPPED if key in child_slots(module)), None)


def submodules(name: str, root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module and those in it, outermost first. A wrapper has the name of its module."""
    stack = [(name, root)]
    seen = set()
    while stack:
        name, module = stack.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        inside = wrapped_key(module)
        children = reversed(child_slots(module).items())
        stack += [(name if key == inside else f"{name}.{key}", child) for key, child in children]


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers that a module has itself."""
    buffers = {name: buffer_slots(module)[name] for name in persistent_buffers(module)}
    return {name: t for name, t in (parameter_slots(module) | buffers).items() if t is not None}


def _speller(module: nn.Module) -> Callable[[str], str]:
    """Return a function that takes the wrappers out of a key of this module's state dict."""
    kinds = DistributedDataParallel, DataParallel
    prefixes = [f"{n}."[1:] for n, child in submodules("", module) if isinstance(child, kinds)]

    def spell(key: str) -> str:
        key = plain(key)
        for prefix in prefixes:
            if f"{key}.".startswith(f"{prefix}module."):
                key = (prefix + key.removeprefix(f"{prefix}module")[1:]).rstrip(".")
        return key

    return spell


def read(module: nn.Module) -> Mapping[str, object]:
    """Return the state dict, less the parameters that a lazy module has yet to make."""
    state = module.state_dict()
    for key in [key for key, value in state.items() if is_lazy(value)]:
        del state[key]
    return _renamed(state, _speller(module))


def write(module: nn.Module, saved: Mapping[str, Any], *, partly: bool) -> None:
    """Load a state dict of any wrappers and sharding. With `partly`, it may lack some keys."""
    spell = _speller(module)
    own = module.state_dict()
    saved = _renamed(saved, plain)
    if not saved.keys() & set(map(spell, own)):  # before version 3, DDP showed in the keys
        saved = _renamed(saved, lambda key: key.removeprefix("module").removeprefix("."))
    elif saved.keys() != set(map(spell, own)):
        saved = _renamed(saved, spell)
    spelled = {spell(key): key for key in [*getattr(own, VERSIONS, ()), *own]}
    loaded: Any = _renamed(saved, lambda key: spelled.get(key, key))
    for key, value in own.items():
        if isinstance(loaded.get(key), torch.Tensor):
            loaded[key] = _dtensors.split_as(value, loaded[key])
        elif key not in loaded and (partly or is_lazy(value)):
            loaded[key] = value
    module.load_state_dict(loaded)


def adapt(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Repeat what the saved run did to the module's tensors: resize, cast, create or prune."""
    modules = dict(submodules("", module))
    own = read(module)
    for key, value in saved.items():
        built = own.get(key)
        if not isinstance(value, torch.Tensor):
            continue
        if isinstance(built, torch.Tensor) and form_of(built) == form_of(value):
            continue
        place, _, name = f".{key}".rpartition(".")
        if (owner := modules.get(place)) is None:
            continue
        parameters = parameter_slots(owner)
        if built is None and name.endswith("_orig") and name.removesuffix("_orig") in parameters:
            prune.identity(owner, name.removesuffix("_orig"))
        elif (tensor := parameters.get(name, buffer_slots(owner).get(name))) is not None:
            if not is_lazy(tensor):
                tensor.data = torch.empty_like(value, device=tensor.device)
        elif name in buffer_slots(owner):
            device = next(module.parameters(), value).device
            setattr(owner, name, torch.empty_like(value, device=device))


def declare(module: nn.Module, added: Mapping[str, bool], device: torch.device) -> None:
    """Register empty tensors for `adapt` to shape. `added` says which are parameters."""
    for name, is_parameter in added.items():
        if name not in tensors_of(module):
            vars(module).pop(name, None)
            empty = torch.empty(0, device=device)
            if is_parameter:
                module.register_parameter(name, nn.Parameter(empty, requires_grad=False))
            else:
                module.register_buffer(name, empty)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Mapping[str, Any]:
    versions = getattr(state, VERSIONS, {})
    if all(rename(key) == key for key in (*state, *versions)):
        return state
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    # A wrapper comes before the module in it, so that module's version is the one kept.
    setattr(renamed, VERSIONS, OrderedDict((rename(k), v) for k, v in versions.items()))
    return renamed
