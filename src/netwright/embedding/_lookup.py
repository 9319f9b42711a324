"""The autograd nodes of our layers. A call makes one, however many tables it looks up."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.embedding._bags import (
    Bags,
    Table,
    Tables,
    Terms,
    bag_of_each,
    exact_dtype,
    tables_of,
)
from netwright.embedding._cpu._forward import gather, pool
from netwright.embedding._eager import eager
from netwright.embedding._gradient import (
    keep_coalesced,
    readable,
    spelled_out,
    summed,
    summed_differentiably,
)
from netwright.embedding._in_backward import defer


class Lookup(torch.autograd.Function):
    """An `Embedding`'s rows."""

    @staticmethod
    @eager
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: Table, may_defer: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weights, ctx.table, ctx.may_defer = [weight], table, may_defer
        return gather(weight, ids)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        table, ids = ctx.table, ctx.saved_tensors[0].long()
        values = gradient if gradient.dim() == 2 else gradient.reshape(ids.numel(), table.width)
        rows, scales = [ids.contiguous()], [scales_of(table, ids, None)]
        terms = Terms(tables_of(table), _values(values), rows, [None], scales, [None])
        return *_of_weights(ctx, terms, [0]), None, None, None


class BagLookup(torch.autograd.Function):
    """Tables' bags side by side. Its inputs are the weights, then the factors that there are."""

    @staticmethod
    @eager
    def forward(ctx: Any, bags: Bags, may_defer: bool, *inputs: Tensor) -> Tensor:
        out, winners = pool(bags)
        needed = inputs[len(bags.weights) :] and [
            weight if factors.requires_grad else None
            for weight, factors in zip(bags.weights, bags.factors, strict=True)
            if factors is not None
        ]
        ctx.save_for_backward(*bags.ids, *bags.offsets, *bags.factors, *winners, *needed)
        ctx.tables, ctx.weights, ctx.may_defer = bags.tables, bags.weights, may_defer
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, tables, count = ctx.saved_tensors, ctx.tables, len(ctx.weights)
        ids, offsets = saved[:count], saved[count : 2 * count]
        factors, winners = saved[2 * count : 3 * count], saved[3 * count : 4 * count]
        terms, of_factors = terms_of(tables, gradient, ids, offsets, factors, winners), []
        if needed := saved[4 * count :]:
            scaled = [place for place in tables.places if factors[place] is not None]
            of_factors = [
                None if weight is None else factors_gradient(terms, place, weight)
                for place, weight in zip(scaled, needed, strict=True)
            ]
        places = [*compress(tables.places, ctx.needs_input_grad[2:])]
        return None, None, *_of_weights(ctx, terms, places), *of_factors


# `Function.apply` only adds what function transforms need, and those never get here.
apply_lookup: Callable[..., Tensor] = super(torch.autograd.Function, Lookup).apply
apply_bag_lookup: Callable[..., Tensor] = super(torch.autograd.Function, BagLookup).apply


def terms_of(
    tables: Tables,
    gradient: Tensor,
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    factors: Sequence[Tensor | None],
    winners: Sequence[Tensor | None],
) -> Terms:
    """Return the terms that the gradient of a lookup's output gives."""
    if tables.any_mean and gradient.itemsize == 2:
        gradient = gradient.float()  # the quotients are not rounded to 16 bits
    scales, is_scaled = factors, any(map(is_not, factors, repeat(None)))
    if tables.any_by_frequency or is_scaled:
        scales = [*map(scales_of, tables.each, ids, factors)]
    return Terms(tables, _values(gradient), ids, offsets, scales, winners)


def factors_gradient(terms: Terms, place: int, weight: Tensor) -> Tensor:
    """Return the gradient of one table's per-sample weights."""
    table, (values, ids, offsets, _) = terms.tables.each[place], spelled_out(terms, place)
    rows = F.embedding(ids, weight).to(exact_dtype(table.dtype))
    products = rows * values[bag_of_each(ids, offsets, len(values))].contiguous()
    flat = products.sum(1).masked_fill(ids == table.skipped, 0)
    return flat.to(table.dtype).view(terms.ids[place].shape)


def _values(gradient: Tensor) -> Tensor:
    return gradient if torch.is_grad_enabled() else readable(gradient)


def _of_weights(ctx: Any, terms: Terms, places: list[int]) -> list[Tensor | None]:
    """Return a gradient for the weight at each of the places, unless its optimizer takes it."""
    weights, tables = ctx.weights, terms.tables.each
    results: list[Tensor | None] = [None] * len(weights)
    if torch.is_grad_enabled():  # for a second backward pass
        for place in places:
            results[place] = summed_differentiably(tables[place], *spelled_out(terms, place))
        return results
    if places := defer(ctx, weights, terms, places) if ctx.may_defer else places:
        for place, result in zip(places, summed(terms, places), strict=True):
            results[place] = result
        if sparse := [weights[place] for place in places if tables[place].sparse]:
            keep_coalesced(sparse)
    return results


def scales_of(table: Table, ids: Tensor, factors: Tensor | None) -> Tensor | None:
    """Return each token's per-sample weight, times one over its id's count if the table asks."""
    scales = None if factors is None else factors.view(-1).to(exact_dtype(table.dtype))
    if not table.by_frequency:
        return scales
    ids = ids.reshape(-1)
    counts = ids.new_zeros(table.size).index_add(0, ids, torch.ones_like(ids))
    inverses = (1 / counts[ids].double()).to(exact_dtype(table.dtype))
    return inverses if scales is None else scales * inverses
