"""Lookups with dense gradients for `torch.compile`, through operators that run the eager code.

The compiler cannot look inside those, so a compiled model has the same bits and the same checks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.embedding._bags import Bags, Table, bags_for, tables_of
from netwright.embedding._cpu._forward import pool
from netwright.embedding._gradient import SYNCHRONISES, summed, summed_differentiably
from netwright.embedding._lookup import factors_gradient, scales_of, terms_of


class CompiledLookup(torch.autograd.Function):
    """An `Embedding`'s rows, with a lookup that the compiler is free to fuse."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: Table) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        table, ids = ctx.table, ctx.saved_tensors[0].reshape(-1).long()
        values, scales = gradient.reshape(ids.shape[0], table.width), scales_of(table, ids, None)
        return summed_differentiably(table, values, ids, None, scales), None, None


def pool_compiled(
    table: Table,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """Return one table's bags, given what `bags_for` takes."""
    options = table.name, table.mode, table.skipped, table.by_frequency, table.strategy
    out: Tensor = _pool(weight, ids, offsets, factors, table.include_last_offset, *options)[0]
    return out


def _bags(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    name: str,
    mode: str,
    skipped: int,
    by_frequency: bool,
    strategy: str,
    with_last: bool,
) -> Bags:
    (size, width), options = weight.shape, (mode, skipped, by_frequency, strategy, False, with_last)
    tables = tables_of(Table(name, size, width, weight.dtype, *options))
    return bags_for(tables, [weight], [ids], [offsets], [factors])


@torch.library.custom_op("netwright::pool", mutates_args=(), tags=SYNCHRONISES)
def _pool(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    with_last: bool,
    name: str,
    mode: str,
    skipped: int,
    by_frequency: bool,
    strategy: str,
) -> tuple[Tensor, Tensor]:
    settings = name, mode, skipped, by_frequency, strategy, with_last
    out, (winners,) = pool(_bags(weight, ids, offsets, factors, *settings))
    return out, ids.new_empty(0, dtype=torch.int64) if winners is None else winners


@_pool.register_fake
def _pool_shapes(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    with_last: bool,
    name: str,
    mode: str,
    *_: object,
) -> tuple[Tensor, Tensor]:
    shape = ids.shape[0] if offsets is None else offsets.shape[0] - with_last, weight.shape[1]
    return weight.new_empty(shape), ids.new_empty(shape if mode == "max" else 0, dtype=torch.int64)


@torch.library.custom_op("netwright::pool_backward", mutates_args=(), tags=SYNCHRONISES)
def _pool_backward(
    gradient: Tensor,
    winners: Tensor,
    of_factors: bool,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    with_last: bool,
    name: str,
    mode: str,
    skipped: int,
    by_frequency: bool,
    strategy: str,
) -> Tensor:
    """Return the gradient of the weight, or that of the factors."""
    settings = name, mode, skipped, by_frequency, strategy, with_last
    bags = _bags(weight, ids, offsets, factors, *settings)
    won = [winners if mode == "max" else None]
    terms = terms_of(bags.tables, gradient, bags.ids, bags.offsets, bags.factors, won)
    if of_factors:
        return F.pad(factors_gradient(terms, 0, weight), (0, ids.numel() - bags.ids[0].numel()))
    return summed(terms, [0])[0]


@_pool_backward.register_fake
def _pool_backward_shape(
    gradient: Tensor, winners: Tensor, of_factors: bool, weight: Tensor, ids: Tensor, *_: object
) -> Tensor:
    return weight.new_empty(ids.shape if of_factors else weight.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    weight, ids, offsets, factors, *ctx.options = inputs
    if factors is None or not factors.requires_grad:
        # Only its shape is needed, and `max_norm` may change its values before the backward pass.
        weight = weight.new_empty(()).expand(weight.shape)
    ctx.save_for_backward(output[1], weight, ids, offsets, factors)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    winners, *inputs = ctx.saved_tensors
    of_weight, of_factors = (
        _pool_backward(gradient, winners, place > 0, *inputs, *ctx.options)
        if ctx.needs_input_grad[place]
        else None
        for place in (0, 3)
    )
    return of_weight, None, None, of_factors, *[None] * len(ctx.options)


_pool.register_autograd(_differentiate, setup_context=_remember)
