"""Private operations on plain, sparse and quantised tensors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

NAMES = [
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch:_foreach_div_",
    "torch:_foreach_mul_",
    "torch:_foreach_norm",
    "torch:Tensor._version",
    "torch:Tensor._indices",
    "torch:Tensor._values",
    "torch:_make_per_tensor_quantized_tensor",
    "torch:_make_per_channel_quantized_tensor",
    "torch:Tensor._neg_view",
    "torch:Tensor._coalesced_",
]

add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
divide_each = torch._foreach_div_
multiply_each = torch._foreach_mul_
# Counts the in-place operations on a tensor, but for those through `.data`.
times_written: Callable[[torch.Tensor], int] = attrgetter("_version")
# The public ones refuse a sparse tensor that is not marked as coalesced.
sparse_values = torch.Tensor._values
sparse_indices = torch.Tensor._indices
set_coalesced = torch.Tensor._coalesced_


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def quantized(values: torch.Tensor, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    """Make a quantised tensor from its integers, with no rounding."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()
