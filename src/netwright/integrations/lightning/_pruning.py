"""The masks of `torch.nn.utils.prune`, which a module lacks at its start.

`ModelPruning` also folds them into the weights that Lightning stores, which loses the originals.
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils import prune

Pruned = Mapping[str, Mapping[str, torch.Tensor]]
_SUFFIXES = "_orig", "_mask", ""  # the last is the product as last computed, which pruning reads


def read(model: nn.Module) -> Pruned:
    return {
        f"{prefix}.{name}".lstrip("."): {s: getattr(module, name + s).detach() for s in _SUFFIXES}
        for prefix, module in model.named_modules()
        for name in (key.removesuffix("_orig") for key, _ in module.named_parameters(recurse=False))
        if hasattr(module, f"{name}_orig") and hasattr(module, f"{name}_mask")
    }


def as_built(weights: dict[str, torch.Tensor], pruned: Pruned, model: nn.Module) -> None:
    """Change a state dict to fit a module that is not pruned yet."""
    for name in pruned.keys() - read(model).keys():
        weights.pop(f"{name}_orig", None)
        weights.pop(f"{name}_mask", None)
        weights[name] = pruned[name]["_orig"]


def apply(pruned: Pruned, model: nn.Module) -> None:
    """Prune a module once its optimizers are built, as the saved run did."""
    already = read(model)
    for path, saved in pruned.items():
        prefix, _, name = path.rpartition(".")
        module = model.get_submodule(prefix)
        if path not in already:
            prune.custom_from_mask(module, name, saved["_mask"].to(getattr(module, name).device))
            getattr(module, name).data.copy_(saved[""])


def shared(tickets: list[nn.Parameter], model: nn.Module) -> dict[str, int]:
    """Find the tickets in use. Lightning does not copy one, so it trains from then on."""
    numbers = {ticket.data_ptr(): number for number, ticket in enumerate(tickets)}
    weights = model.named_parameters() if tickets else ()
    return {name: numbers[p.data_ptr()] for name, p in weights if p.data_ptr() in numbers}
