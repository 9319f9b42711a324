"""Tell whether a run's weights are finite.

Weights are the parameters of modules and optimizers. Buffers, gradients and scores may hold
infinities by design, and so may a parameter that has one from the start, such as a mask.
"""

import torch
from torch import nn

from netwright._private.torch.dtensors import local_of
from netwright._state._digest import has_memory
from netwright._state._inventory import Inventory
from netwright._state._objects import _optimizers

FINITE, INFINITE, NAN = range(3)


def worst(tensor: torch.Tensor) -> int:
    """Return `FINITE`, `INFINITE` or `NAN`."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return FINITE
    ends = torch.stack(torch.aminmax(tensor.detach()))
    return NAN if ends.isnan().any() else INFINITE if ends.isinf().any() else FINITE


def weights(held: Inventory) -> dict[str, torch.Tensor]:
    """Return this rank's part of each."""
    trained = {id(p) for each in held.optimizers.values() for p in _optimizers.parameters_of(each)}
    found = {
        name: local_of(tensor)
        for name, tensor in held.distinct.items()
        if (isinstance(tensor, nn.Parameter) or id(tensor) in trained)
        and not nn.parameter.is_lazy(tensor)
    }
    return {name: t for name, t in found.items() if _is_dense(t)}


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and has_memory(tensor)


def masks(held: Inventory) -> dict[str, int]:
    """Return the worst that each weight holds, for those that are not finite."""
    found = {name: worst(tensor) for name, tensor in weights(held).items()}
    return {name: level for name, level in found.items() if level}
