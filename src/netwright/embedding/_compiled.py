"""Lookups with dense gradients for `torch.compile`, through operators that run the eager code.

The compiler cannot look inside those, so a compiled model has the same bits and the same checks.
"""

import ast
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.embedding._bags import Table, bags_for, tables_of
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
        table = ctx.table
        ids = ctx.saved_tensors[0].reshape(-1).long()
        values = gradient.reshape(ids.shape[0], table.width)
        scales = scales_of(table, ids, None)
        return summed_differentiably(table, values, ids, None, scales), None, None


def pool_compiled(
    table: Table, weight: Tensor, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> Tensor:
    """Return one table's bags. An operator takes no tuple, so the settings travel as text."""
    out: Tensor = _pool(weight, ids, offsets, factors, repr(table[3:]))[0]
    return out


_parsed = functools.cache(ast.literal_eval)


def _table(weight: Tensor, settings: str) -> Table:
    return Table(weight.shape[0], weight.shape[1], weight.dtype, *_parsed(settings))


@torch.library.custom_op("netwright::pool", mutates_args=(), tags=SYNCHRONISES)
def _pool(
    weight: Tensor, ids: Tensor, offsets: Tensor | None, factors: Tensor | None, settings: str
) -> tuple[Tensor, Tensor]:
    tables = tables_of(_table(weight, settings))
    out, (winners,) = pool(bags_for(tables, [weight], [ids], [offsets], [factors]))
    return out, ids.new_empty(0, dtype=torch.int64) if winners is None else winners


@_pool.register_fake
def _pool_shapes(
    weight: Tensor, ids: Tensor, offsets: Tensor | None, _: object, settings: str
) -> tuple[Tensor, Tensor]:
    table = _table(weight, settings)
    batch = ids.shape[0] if offsets is None else offsets.shape[0] - table.include_last_offset
    out = weight.new_empty(batch, table.width)
    return out, ids.new_empty(out.shape if table.mode == "max" else 0, dtype=torch.int64)


@torch.library.custom_op("netwright::pool_backward", mutates_args=(), tags=SYNCHRONISES)
def _pool_backward(
    gradient: Tensor,
    winners: Tensor,
    of_factors: bool,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    settings: str,
) -> Tensor:
    """Return the gradient of the weight, or that of the factors."""
    tables = tables_of(_table(weight, settings))
    bags = bags_for(tables, [weight], [ids], [offsets], [factors])
    won = [winners if tables.any_max else None]
    terms = terms_of(tables, gradient, bags.ids, bags.offsets, bags.factors, won)
    if of_factors:
        flat = factors_gradient(terms, 0, weight)
        return F.pad(flat, (0, ids.numel() - len(flat))).view(ids.shape)
    return summed(terms, [0])[0]


@_pool_backward.register_fake
def _pool_backward_shape(
    gradient: Tensor, winners: Tensor, of_factors: bool, weight: Tensor, ids: Tensor, *_: object
) -> Tensor:
    return weight.new_empty(ids.shape if of_factors else weight.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    weight, ids, offsets, factors, ctx.settings = inputs
    if factors is None or not factors.requires_grad:
        # Only its shape is needed, and `max_norm` may change its values before the backward pass.
        weight = weight.new_empty(()).expand(weight.shape)
    ctx.save_for_backward(output[1], weight, ids, offsets, factors)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    winners, *inputs = ctx.saved_tensors
    of_weight, of_factors = (
        _pool_backward(gradient, winners, place > 0, *inputs, ctx.settings)
        if ctx.needs_input_grad[place]
        else None
        for place in (0, 3)
    )
    return of_weight, None, None, of_factors, None


_pool.register_autograd(_differentiate, setup_context=_remember)
