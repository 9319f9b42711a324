"""Load an optimizer as it was saved: with the groups it had gained, and its state in its dtype."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch.optim import Optimizer

from netwright._state import _modules, _tree

StateDict = dict[str, Any]


class Groups(TypedDict):
    """Which tensors an optimizer updates. Its state dict only numbers them."""

    names: list[list[str]]
    dtypes: list[torch.dtype]


def inner(value: object) -> Optimizer | None:
    """Return an optimizer without the wrapper that Accelerate or Lightning puts around it."""
    if not isinstance(value, Optimizer):
        return None
    return inner(getattr(value, "optimizer", None)) or value


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the parameters in the order by which the optimizer's state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe(optimizer: Optimizer, names: Mapping[int, str]) -> Groups:
    return {
        "names": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
        "dtypes": [parameter.dtype for parameter in parameters_of(optimizer)],
    }


def planned(
    optimizer: Optimizer, saved: Groups | None, tensors: Mapping[str, torch.Tensor]
) -> list[list[torch.Tensor]]:
    """Return each group's parameters, with those that the saved run added after it began."""
    groups: list[list[torch.Tensor]] = [group["params"] for group in optimizer.param_groups]
    if saved is None or not all(name in tensors for names in saved["names"] for name in names):
        return groups
    grown = [[tensors[name] for name in names] for names in saved["names"]]
    is_prefix = len(groups) <= len(grown) and all(
        list(map(id, own)) == list(map(id, full[: len(own)]))
        for own, full in zip(groups, grown, strict=False)
    )
    return grown if is_prefix else groups


def read(optimizer: Optimizer) -> StateDict:
    state = optimizer.state_dict()
    for group in state.get("param_groups", ()):
        if "param_names" in group:
            group["param_names"] = list(map(_modules.plain, group["param_names"]))
    return state


def write(
    wrapper: Optimizer, saved: StateDict, groups: Groups | None, tensors: Mapping[str, torch.Tensor]
) -> None:
    optimizer = inner(wrapper) or wrapper
    for number, parameters in enumerate(planned(optimizer, groups, tensors)):
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"][:] = parameters
        else:
            added = saved["param_groups"][number] | {"params": parameters}
            names = added.pop("param_names", None)
            optimizer.add_param_group(
                added | {"params": list(zip(names, parameters, strict=True))} if names else added
            )
    before = dict(_tree.walk(optimizer.param_groups, _is_setting))

    def mend(_: Optimizer) -> None:
        # Torch has replaced the groups, to which the program may refer, and has cast the state.
        for number, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                own = before.get((number, key))
                if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor):
                    group[key] = own if _tree.fill_tensor(own, value) else value
            if isinstance(own := before.get((number,)), dict) and own is not group:
                own.clear()
                own.update(group)
                optimizer.param_groups[number] = own
        for number, parameter in enumerate(parameters_of(optimizer)):
            is_same = groups is None or groups["dtypes"][number] == parameter.dtype
            if is_same and parameter in optimizer.state and number in saved.get("state", ()):
                loaded = optimizer.state[parameter]
                optimizer.state[parameter] = _uncast(loaded, saved["state"][number])

    if not hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):  # it skipped __init__
        wrapper.load_state_dict(saved)
        return
    with optimizer.register_load_state_dict_post_hook(mend, prepend=True):
        wrapper.load_state_dict(saved)


def _is_setting(keys: _tree.Keys, _: object) -> bool:
    return len(keys) > 1


def _uncast(loaded: object, saved: object) -> object:
    """Undo `load_state_dict`'s cast to the parameter's dtype, which also garbles strings."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _uncast(value, saved.get(key, value)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and isinstance(saved, list | tuple):
        assert isinstance(loaded, list | tuple)
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
