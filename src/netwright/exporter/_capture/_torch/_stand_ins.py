"""What torch traces badly, or only for one size, is computed another way while it traces."""

import inspect
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial, wraps

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netwright._private import torch as private
from netwright.exporter._capture._torch._bags import LooplessBags
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._recurrent import padded_packing


@contextmanager
def standing_in(module: nn.Module, opset: int) -> Iterator[None]:
    with LooplessBags(), padded_packing(module, opset), _free_len(module), substituting() as swap:
        # It reads a mask's values, and only to choose a faster kernel.
        swap(nn.modules.transformer, private.CAUSAL_MASK_TEST, _is_declared_causal)
        swap(F, "scaled_dot_product_attention", partial(_attention, F.scaled_dot_product_attention))
        for rank in 1, 2, 3:
            name = f"adaptive_avg_pool{rank}d"
            stock = getattr(F, name)
            swap(F, name, wraps(stock)(partial(_adaptive_pool, stock, rank)))
        yield


@contextmanager
def _free_len(module: nn.Module) -> Iterator[None]:
    """Make `len(x)` mean `x.shape[0]` in the module's source files: an int would fix the axis."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    own = (vars(kind).get("forward") for kind in kinds if not kind.__module__.startswith("torch."))
    scopes = [getattr(inspect.unwrap(forward), "__globals__", {}) for forward in own if forward]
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
