"""Decide who computes a layer's call: our kernels, the compiler's operators, or PyTorch's.

Arguments are checked once for each combination of settings, dtypes, devices and ranks.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from netwright.embedding._bags import MODES, Table, Tables, bags_for, check_ids, tables_of
from netwright.embedding._compiled import CompiledLookup, pool_compiled
from netwright.embedding._cpu._forward import pool, pool_with_torch
from netwright.embedding._gradient import has_kernels
from netwright.embedding._in_backward import UpdatedParameter, may_defer
from netwright.embedding._lookup import apply_bag_lookup, apply_lookup

_PLAIN = (Tensor, nn.Parameter, UpdatedParameter)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# All that `_check` depends on, of a layer, of its weight and of an input.
_SETTINGS = attrgetter(
    "mode",
    "padding_idx",
    "max_norm",
    "scale_grad_by_freq",
    "strategy",
    "sparse",
    "include_last_offset",
    "training",
)
_OF_WEIGHT = attrgetter("__class__", "dtype", "device", "shape", "requires_grad")
_OF_INPUT = attrgetter("__class__", "dtype", "device", "ndim", "is_nested")
_TRACING = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_MOST_CHECKED = 1024


class Layer(Protocol):
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    strategy: str
    sparse: bool
    training: bool


class BagLayer(Layer, Protocol):
    mode: str
    include_last_offset: bool


class _Checked(NamedTuple):
    """The tables can share a launch. Their weights may not all learn."""

    tables: Tables
    is_training: bool
    all_learn: bool


_checked: dict[tuple[object, ...], _Checked | None] = {}


def is_recorded() -> bool:
    """Say whether an exporter, a tracer or a function transform needs PyTorch's own operators."""
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag  # torch 2.10 compiles is_exporting() to True
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING)):
        return True
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0


def is_plain(weight: Tensor, ids: Tensor) -> bool:
    """Say whether these are ordinary tensors with values, and nothing records the call."""
    if type(ids) is not Tensor or type(weight) not in _PLAIN or is_recorded():
        return False
    if torch.compiler.is_compiling() and not weight.is_cpu:
        return _learns(weight) and has_kernels(weight)  # else PyTorch's operator, for CUDA graphs
    return weight.dim() == 2 and not (ids.is_nested or ids.is_meta)


def look_up(layer: Layer, weight: Tensor, ids: Tensor) -> Tensor | None:
    """Return an `Embedding`'s rows, if they need a gradient and we can compute it."""
    if not is_plain(weight, ids):
        return None
    table, is_compiling = _table(layer, "Embedding", weight), torch.compiler.is_compiling()
    if not (_learns(weight) and has_kernels(weight)):
        if layer.max_norm is not None and not is_compiling:
            check_ids(table, ids)
        return None
    if layer.sparse and is_compiling:  # the compiler has no sparse tensors
        out: Tensor | None = torch.compiler.disable(look_up)(layer, weight, ids)
        return out
    _renormalise(layer, table, weight, ids)
    if is_compiling:
        out = CompiledLookup.apply(weight, ids, table)  # type: ignore[no-untyped-call]
    else:
        out = apply_lookup(weight, ids, table, layer.sparse and may_defer(layer.training))
    return out


def pool_together(
    names: tuple[str, ...],
    layers: Sequence[BagLayer],
    weights: Sequence[Tensor],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    factors: Sequence[Tensor | None],
) -> Tensor | None:
    """Return the layers' bags side by side, or None unless our kernels can do all in one launch."""
    if torch.compiler.is_compiling() or is_recorded():
        return None
    inputs, scaled = [*ids, *offsets, *factors], [f for f in factors if f is not None]
    kinds = [None if t is None else _OF_INPUT(t) for t in inputs]
    key = names, *map(_SETTINGS, layers), *map(_OF_WEIGHT, weights), *kinds
    if scaled and any(
        f is not None and f.shape != i.shape for f, i in zip(factors, ids, strict=True)
    ):
        return None
    try:
        checked = _checked[key]
    except KeyError:
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        checked = _checked[key] = _check(names, layers, weights, ids, offsets, factors)
    if checked is None or len(set(map(id, weights))) < len(weights):
        return None
    if not checked.all_learn and any(map(_only_factors_learn, weights, factors)):
        return None
    bags = bags_for(checked.tables, weights, ids, offsets, factors)
    if not torch.is_grad_enabled():
        return pool(bags)[0]
    scaled = [f for f in bags.factors if f is not None] if scaled else []
    out: Tensor = apply_bag_lookup(bags, may_defer(checked.is_training), *weights, *scaled)
    return out


def pool_alone(
    name: str,
    layer: BagLayer,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """Return one layer's bags, whatever its settings, for plain arguments that fit."""
    table = _table(layer, name, weight, layer.mode, layer.include_last_offset)
    if torch.compiler.is_compiling():
        if layer.sparse and _learns(weight):  # the compiler has no sparse tensors
            out: Tensor = torch.compiler.disable(pool_alone)(
                name, layer, weight, ids, offsets, factors
            )
            return out
        _renormalise(layer, table, weight, ids)
        return pool_compiled(table, weight, ids, offsets, factors)
    bags = bags_for(tables_of(table), [weight], [ids], [offsets], [factors])
    _renormalise(layer, table, weight, bags.ids[0])
    if not has_kernels(weight) or _only_factors_learn(weight, factors):
        return pool_with_torch(bags, 0)[0]
    scaled = [f for f in bags.factors if f is not None]
    out = apply_bag_lookup(bags, may_defer(layer.training), weight, *scaled)
    return out


def argument_error(
    layer: BagLayer,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
) -> str | None:
    """Say what is wrong with the shapes, types or devices of a bag's arguments, if anything."""
    if ids.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
        found = "no offsets" if offsets is None else f"offsets of shape {[*offsets.shape]}"
        return (
            f"got ids of shape {[*ids.shape]} and {found}. Give ids of shape [batch, length], or "
            "flat ids with the offset of each bag."
        )
    if ids.dtype not in _INTEGERS or (offsets is not None and offsets.dtype not in _INTEGERS):
        return "got ids or offsets that are not integers. Give int64 or int32."
    device = weight.device
    for tensor in ids, offsets, factors:
        if tensor is not None and tensor.device != device:
            return f"is on {device}, but got an input on {tensor.device}. Move it to {device}."
    if factors is not None and layer.mode != "sum":
        return f'got per_sample_weights, but has mode="{layer.mode}". Make it with mode="sum".'
    if factors is not None and (factors.shape != ids.shape or factors.dtype != weight.dtype):
        return (
            f"got per_sample_weights of shape {[*factors.shape]} and {factors.dtype}. Give the "
            f"ids' shape {[*ids.shape]} and the table's {weight.dtype}."
        )
    if layer.mode not in MODES or (
        layer.mode == "max" and (layer.sparse or layer.scale_grad_by_freq)
    ):
        return (
            f'has mode="{layer.mode}". Choose "sum" or "mean", or "max" without sparse and '
            "scale_grad_by_freq."
        )
    return None


def _check(
    names: Sequence[str],
    layers: Sequence[BagLayer],
    weights: Sequence[Tensor],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    factors: Sequence[Tensor | None],
) -> _Checked | None:
    if not all(map(is_plain, weights, ids)) or any(
        map(argument_error, layers, weights, ids, offsets, factors)
    ):
        return None
    is_alike = len({(weight.dtype, weight.device) for weight in weights}) == 1
    if not (is_alike and has_kernels(weights[0])) or any(x.max_norm is not None for x in layers):
        return None
    each = [
        _table(layer, name, weight, layer.mode, layer.include_last_offset)
        for layer, name, weight in zip(layers, names, weights, strict=True)
    ]
    is_training = all(layer.training for layer in layers)
    return _Checked(tables_of(*each), is_training, all(weight.requires_grad for weight in weights))


def _table(
    layer: Layer, name: str, weight: Tensor, mode: str = "sum", include_last_offset: bool = False
) -> Table:
    size, width = weight.shape
    skipped = -1 if layer.padding_idx is None else layer.padding_idx % size
    options = layer.scale_grad_by_freq, layer.strategy, layer.sparse, include_last_offset
    return Table(name, size, width, weight.dtype, mode, skipped, *options)


def _learns(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _only_factors_learn(weight: Tensor, factors: Tensor | None) -> bool:
    """PyTorch computes their gradient without a copy of each token's row."""
    return factors is not None and _learns(factors) and not weight.requires_grad


def _renormalise(layer: Layer, table: Table, weight: Tensor, ids: Tensor) -> None:
    if layer.max_norm is not None:
        if not torch.compiler.is_compiling():
            check_ids(table, ids)  # renormalising would wrap negative ids
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), layer.max_norm, layer.norm_type)
