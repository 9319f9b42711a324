"""Load an optimizer as it was saved: each parameter's state by its name, and in its own dtype."""

import sys
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NotRequired, TypedDict

import torch
from torch.optim import Optimizer

from netwright._private.torch.optimizers import takes_load_hooks
from netwright._state import _dtensors, _tree
from netwright._state._objects import _modules

StateDict = dict[str, Any]
_MEMBERS = "params", "param_names"  # the keys of a group that are no settings


class Groups(TypedDict):
    """Which tensors an optimizer updates. Its state dict only numbers them."""

    names: list[list[str]]
    dtypes: list[torch.dtype]
    sharded: NotRequired[list[bool]]


@dataclass
class Amendment:
    """Where the script has the last word on an optimizer.

    Attributes:
        regrouped: The ids of the parameters that it has added, dropped or put in another group.
        kept: For each group's number, the settings that stay as they are.
        settled: The ids of the optimizer and its scheduler, if they take no saved state.
    """

    regrouped: set[int] = field(default_factory=set)
    kept: dict[int, set[str]] = field(default_factory=dict)
    settled: set[int] = field(default_factory=set)


def inner(value: object) -> Optimizer | None:
    """Return an optimizer without the wrapper that Accelerate or Lightning puts around it."""
    if not isinstance(value, Optimizer):
        return None
    return inner(getattr(value, "optimizer", None)) or value


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the parameters in the order by which the optimizer's state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def share_of(optimizer: object) -> Optimizer | None:
    """Return the optimizer of this rank's parameters, if this is a ZeroRedundancyOptimizer."""
    module = sys.modules.get("torch.distributed.optim")
    is_zero = module is not None and isinstance(inner(optimizer), module.ZeroRedundancyOptimizer)
    return getattr(inner(optimizer), "optim", None) if is_zero else None


def describe(optimizer: Optimizer, names: Mapping[int, str]) -> Groups:
    parameters = parameters_of(optimizer)
    return {
        "names": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
        "dtypes": [parameter.dtype for parameter in parameters],
        "sharded": [*map(_dtensors.is_dtensor, parameters)],
    }


def members(
    optimizer: Optimizer, saved: Groups | None, tensors: Mapping[str, torch.Tensor]
) -> list[list[Any]]:
    """Return the run's own parameters in the saved groups, with None for those that it lacks."""
    own = [group["params"] for group in optimizer.param_groups]
    found = [[*map(tensors.get, names)] for names in saved["names"]] if saved else []
    is_known = any(parameter is not None for row in found for parameter in row)
    return found if is_known else own


def read(optimizer: Optimizer) -> StateDict:
    """Return the state dict. ZeRO's has the state of this rank's parameters only."""
    if (share := share_of(optimizer)) is None:
        state = optimizer.state_dict()
    else:
        state = Optimizer.state_dict(inner(optimizer) or optimizer)
        numbered = enumerate(parameters_of(optimizer))
        state["state"] = {n: share.state[p] for n, p in numbered if p in share.state}
    for group in state.get("param_groups", ()):
        if "param_names" in group:
            group["param_names"] = list(map(_modules.plain, group["param_names"]))
    return state


def write(
    wrapper: Optimizer,
    saved: StateDict,
    groups: Groups | None,
    tensors: Mapping[str, torch.Tensor],
    amendment: Amendment,
) -> None:
    """Load a state dict, and give the optimizer the parameters that the saved run had added."""
    optimizer = inner(wrapper) or wrapper
    rows = members(optimizer, groups, tensors)
    is_standard = isinstance(saved.get("state"), dict) and [*map(len, rows)] == [
        len(group["params"]) for group in saved.get("param_groups", ())
    ]
    if not is_standard:
        wrapper.load_state_dict(saved)
        return
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    states = {}
    uncast = set()
    for place, (number, parameter) in enumerate(zip(numbers, chain(*rows), strict=True)):
        if (state := saved["state"].pop(number, None)) is None or parameter is None:
            continue
        was_whole = groups and "sharded" in groups and not groups["sharded"][place]
        states[id(parameter)] = _split_as(parameter, state) if was_whole else state
        if not groups or groups["dtypes"][place] == parameter.dtype:
            uncast.add(id(parameter))
    settings = _regroup(optimizer, saved["param_groups"], rows, amendment)
    if (share := share_of(optimizer)) is not None:
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update(values)
        wrapper = optimizer = share
    _load(wrapper, optimizer, saved, states, settings, uncast)


def _split_as(parameter: torch.Tensor, state: object) -> object:
    """Shard the state of a parameter that was not sharded when it was saved."""
    new = {
        id(value): _dtensors.split_as(parameter, value)
        for _, value in (_tree.walk(state) if _dtensors.is_dtensor(parameter) else ())
        if isinstance(value, torch.Tensor) and value.ndim
    }
    return _tree.substitute(state, new)


def _regroup(
    optimizer: Optimizer, saved: list[StateDict], rows: list[list[Any]], amendment: Amendment
) -> list[StateDict]:
    """Add what the saved run had added, and return the settings that each group is to have."""
    groups = optimizer.param_groups
    own = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    settings = [settings_of(group) for group in groups]
    if own.keys() - {id(p) for row in rows for p in row} - amendment.regrouped:
        raise ValueError("it has parameters that the saved optimizer has not.")
    for place, (group, row) in enumerate(zip(saved, rows, strict=True)):
        stayed = [p for p in row if p is not None and id(p) not in amendment.regrouped]
        added = [parameter for parameter in stayed if id(parameter) not in own]
        empty = place if not row and place < len(groups) else None
        number = next((own[id(p)] for p in stayed if id(p) in own), empty)
        if number is not None:
            groups[number]["params"] += added
            kept = amendment.kept.get(number, ())
            settings[number] |= {k: v for k, v in settings_of(group).items() if k not in kept}
        elif added:
            names = group.get("param_names")
            named = [*zip(names, added, strict=True)] if names else added
            optimizer.add_param_group(group | {"params": named})
            settings.append(settings_of(group))
        if added and number is not None and "param_names" in group:
            groups[number]["param_names"] = group["param_names"]
    return settings


def _load(
    wrapper: Optimizer,
    optimizer: Optimizer,
    saved: StateDict,
    states: Mapping[int, object],
    settings: list[StateDict],
    uncast: Collection[int],
) -> None:
    parameters = parameters_of(optimizer)
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    saved["state"] |= {numbers[key]: state for key, state in states.items() if key in numbers}
    built = optimizer.param_groups
    saved["param_groups"] = [
        group | values | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
        for group, values in zip(built, settings, strict=True)
    ]

    def mend(_: Optimizer) -> None:
        # Torch has replaced the groups, to which the program may refer, and has cast the state.
        for own, group in zip(built, optimizer.param_groups, strict=True):
            for key, value in group.items():
                is_tensor = isinstance(own.get(key), torch.Tensor) and torch.is_tensor(value)
                if key != "params" and not (is_tensor and _tree.fill_tensor(own[key], value)):
                    own[key] = value
        optimizer.param_groups = built
        for parameter in parameters:
            if id(parameter) in uncast and parameter in optimizer.state:
                loaded = optimizer.state[parameter]
                optimizer.state[parameter] = _uncast(loaded, states[id(parameter)])

    hook = optimizer.register_load_state_dict_post_hook
    with hook(mend, prepend=True) if takes_load_hooks(optimizer) else nullcontext():
        wrapper.load_state_dict(saved)


def _uncast(loaded: Any, saved: object) -> object:
    """Undo `load_state_dict`'s cast to the parameter's dtype, which also garbles strings."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _uncast(value, saved.get(key, value)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and isinstance(saved, list | tuple):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
