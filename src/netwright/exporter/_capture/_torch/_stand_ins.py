"""What torch traces badly, or only for one size, is computed another way while it traces."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netwright._private.torch.export import (
    CAUSAL_MASK_TEST,
    pack_padded_sequence,
    pad_packed_sequence,
)
from netwright.exporter._capture._torch import _bags
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._recurrent import Packing
from netwright.exporter._capture._torch._state import global_scopes


@contextmanager
def standing_in(module: nn.Module, opset: int) -> Iterator[None]:
    packing = Packing(opset)
    functions = _Replacing(
        {
            F.embedding: _bags.embedding,
            F.embedding_bag: _bags.embedding_bag,
            F.adaptive_avg_pool1d: partial(_adaptive_pool, F.adaptive_avg_pool1d, 1),
            F.adaptive_avg_pool2d: partial(_adaptive_pool, F.adaptive_avg_pool2d, 2),
            F.adaptive_avg_pool3d: partial(_adaptive_pool, F.adaptive_avg_pool3d, 3),
            Tensor.__floordiv__: _floor_divide,
            pack_padded_sequence: packing.pack,
            pad_packed_sequence: packing.pad,
        }
    )
    with functions, packing.running(module), _free_len(module), substituting() as swap:
        # It reads a mask's values, and only to choose a faster kernel.
        swap(nn.modules.transformer, CAUSAL_MASK_TEST, _is_declared_causal)
        swap(F, "scaled_dot_product_attention", partial(_attention, F.scaled_dot_product_attention))
        yield


class _Replacing(TorchFunctionMode):
    def __init__(self, functions: Mapping[Any, Any]) -> None:
        super().__init__()
        self._functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._functions.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def _free_len(module: nn.Module) -> Iterator[None]:
    """Make `len(x)` mean `x.shape[0]` in the module's source files: an int would fix the axis."""
    scopes = global_scopes(module)
    for scope in scopes:
        scope.setdefault("len", _len)
    try:
        yield
    finally:
        for scope in scopes:
            if scope.get("len") is _len:
                del scope["len"]


def _len(items: Sized) -> int:
    return items.shape[0] if isinstance(items, Tensor) and items.ndim else len(items)


def _attention(stock: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Transformers passes `length > 1` as `is_causal`, where only a bool is taken."""
    flags = {name: bool(flag) for name, flag in kwargs.items() if isinstance(flag, torch.SymBool)}
    return stock(*args, **kwargs | flags)


def _floor_divide(x: Tensor, divisor: Any) -> Any:
    """Torch's exporter rounds a Python divisor to float16, which PyTorch itself does not."""
    is_narrow = x.dtype == torch.float16 and isinstance(divisor, float)
    return (x.float() // divisor).half() if is_narrow else x // divisor


def _is_declared_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def _adaptive_pool(
    stock: Callable[..., Tensor], rank: int, input: Tensor, output_size: int | Sequence[int | None]
) -> Tensor:
    """Average dynamic axes by a matrix of windows, where torch would fix the windows' size."""
    counts = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    is_static = all(isinstance(size, int) for size in input.shape[-rank:])
    if is_static or all(count == 1 for count in counts):
        return stock(input, output_size)
    for axis, count in enumerate(counts, -rank):
        if count is not None:
            size = input.shape[axis]
            places = torch.arange(size, device=input.device).unsqueeze(1) * count
            starts = torch.arange(count, device=input.device) * size
            windows = ((places + count > starts) & (places < starts + size)).to(input.dtype)
            input = (input.movedim(axis, -1) @ (windows / windows.sum(0))).movedim(-1, axis)
    return input
