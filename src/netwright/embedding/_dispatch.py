"""Decide who computes a layer's call: our kernels, the compiler's operators, or PyTorch's.

Arguments are checked once for each combination of settings, dtypes, devices and ranks.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netwright._private.torch.compiler import is_recorded
from netwright._private.torch.ddp import is_inside_ddp
from netwright._private.torch.dtensors import local_of
from netwright.embedding._bags import (
    MODES,
    Bags,
    Table,
    Tables,
    bags_for,
    check_ids,
    present,
    tables_of,
)
from netwright.embedding._compiled import CompiledLookup, pool_compiled
from netwright.embedding._cpu._forward import pool, pool_with_torch
from netwright.embedding._gradient import has_kernels
from netwright.embedding._in_backward import watched
from netwright.embedding._lookup import Finish, apply_bag_lookup, apply_lookup, of_weights
from netwright.errors import ArgumentError

Layer = Any  # an `Embedding` or an `EmbeddingBag`, whose module imports this one

_PLAIN = (Tensor, nn.Parameter, watched(nn.Parameter))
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
_MOST_CHECKED = 1024


class Arguments(NamedTuple):
    """A call of several layers, with an item for each."""

    names: tuple[str, ...]
    layers: Sequence[Layer]
    weights: Sequence[Tensor]
    ids: Sequence[Tensor]
    offsets: Sequence[Tensor | None]
    factors: Sequence[Tensor | None]


class Checked(NamedTuple):
    """The tables can share a launch. Their weights may not all learn."""

    tables: Tables
    is_training: bool
    all_learn: bool
    sharded: int  # how many


_checked: dict[tuple[object, ...], Checked | None] = {}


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
    table = _table(layer, "Embedding", weight)
    is_compiling = torch.compiler.is_compiling()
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
        out = apply_lookup(weight, ids, table, _finish([weight], layer.training))
    return out


def check_together(arguments: Arguments) -> Checked | None:
    """Return None unless our kernels can do all the layers' bags in one launch."""
    names, layers, weights, ids, offsets, factors = arguments
    if present(factors) and any(
        f is not None and f.shape != i.shape for f, i in zip(factors, ids, strict=True)
    ):
        return None
    kinds = [None if t is None else _OF_INPUT(t) for t in (*ids, *offsets, *factors)]
    key = names, *map(_SETTINGS, layers), *map(_OF_WEIGHT, weights), *kinds
    try:
        return _checked[key]
    except KeyError:
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        return _checked.setdefault(key, _check(arguments))


def pool_together(arguments: Arguments) -> Tensor | None:
    """Return unsharded layers' bags side by side, if they can share a launch."""
    checked = check_together(arguments)
    weights = arguments.weights
    if checked is None or checked.sharded or len(set(map(id, weights))) < len(weights):
        return None
    if not checked.all_learn and any(map(_only_factors_learn, weights, arguments.factors)):
        return None
    return _pooled(bags_for(checked.tables, *arguments[2:]), checked.is_training)


def pool_alone(
    name: str,
    layer: Layer,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """Return one layer's bags, whatever its settings, for plain arguments that fit."""
    table = _table(layer, name, weight)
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
    return _pooled(bags, layer.training)


def argument_error(
    layer: Layer,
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


def _check(arguments: Arguments) -> Checked | None:
    names, layers, weights, ids, _, _ = arguments
    held = [*map(local_of, weights)]
    if not all(map(is_plain, held, ids)) or any(map(argument_error, *arguments[1:])):
        return None
    is_alike = len({(weight.dtype, weight.device) for weight in held}) == 1
    if not (is_alike and has_kernels(held[0])) or any(x.max_norm is not None for x in layers):
        return None
    return Checked(
        tables_of(*map(_table, layers, names, weights)),
        all(layer.training for layer in layers),
        all(weight.requires_grad for weight in weights),
        sum(map(is_not, held, weights)),
    )


def _table(layer: Layer, name: str, weight: Tensor) -> Table:
    size, width = weight.shape
    padding = layer.padding_idx
    if padding is not None and not -size <= padding < size:
        raise ArgumentError(
            f"{name} has padding_idx={padding}, which is outside its {size:,} rows. Choose one "
            f"from {-size:,} to {size - 1:,}."
        )
    skipped = -1 if padding is None else padding % size
    options = layer.strategy, layer.sparse, layer.scale_grad_by_freq
    of_bags = (layer.mode, layer.include_last_offset) if isinstance(layer, nn.EmbeddingBag) else ()
    return Table(size, width, weight.dtype, name, skipped, *options, *of_bags)


def _pooled(bags: Bags, is_training: bool) -> Tensor:
    if not torch.is_grad_enabled():
        return pool(bags)[0]
    finish = _finish(bags.weights, is_training)
    return apply_bag_lookup(bags, finish, *bags.weights, *present(bags.factors))


def _finish(weights: Sequence[Tensor], is_training: bool) -> Finish:
    """A pass in evaluation mode is seldom meant for a step, and DDP must average the gradient."""
    return functools.partial(of_weights, weights, is_training and not is_inside_ddp())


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
