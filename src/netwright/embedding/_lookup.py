"""The autograd nodes of our layers. A call makes one, however many tables it looks up."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from netwright._private.torch.compiler import eager
from netwright.embedding._bags import (
    Bags,
    Table,
    Tables,
    Terms,
    bag_of_each,
    exact_dtype,
    present,
    tables_of,
)
from netwright.embedding._cpu._forward import gather, pool
from netwright.embedding._gradient import (
    keep_coalesced,
    readable,
    spelled_out,
    summed,
    summed_differentiably,
)
from netwright.embedding._in_backward import defer

# Turns the terms of the tables at some places into their weights' gradients, or keeps them.
Finish = Callable[[Node, Terms, list[int]], dict[int, Tensor]]


class Lookup(torch.autograd.Function):
    """An `Embedding`'s rows."""

    @staticmethod
    @eager
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: Table, finish: Finish) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        ctx.finish = finish
        return gather(table, weight, ids)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.saved_tensors[0].long().contiguous()
        values = gradient if gradient.dim() == 2 else gradient.reshape(ids.numel(), ctx.table.width)
        terms = terms_of(tables_of(ctx.table), values, [ids], [None], [None], [None])
        return ctx.finish(ctx, terms, [0]).get(0), None, None, None


class BagLookup(torch.autograd.Function):
    """Tables' bags side by side. Its inputs are the weights, then the factors that there are."""

    @staticmethod
    @eager
    def forward(ctx: Any, bags: Bags, finish: Finish, *inputs: Tensor) -> Tensor:
        out, winners = pool(bags)
        needed = inputs[len(bags.weights) :] and [
            weight if factors.requires_grad else None
            for weight, factors in zip(bags.weights, bags.factors, strict=True)
            if factors is not None
        ]
        ctx.save_for_backward(*bags.ids, *bags.offsets, *bags.factors, *winners, *needed)
        ctx.tables = bags.tables
        ctx.finish = finish
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        places = ctx.tables.places
        count = len(places)
        parts = [saved[start : start + count] for start in range(0, 4 * count, count)]
        terms = terms_of(ctx.tables, gradient, *parts)
        of_factors = []
        if needed := saved[4 * count :]:
            scaled = [(place, each) for place, each in enumerate(parts[2]) if each is not None]
            of_factors = [
                None if weight is None else factors_gradient(terms, place, weight).view_as(factors)
                for (place, factors), weight in zip(scaled, needed, strict=True)
            ]
        gradients = ctx.finish(ctx, terms, [*compress(places, ctx.needs_input_grad[2:])])
        return None, None, *map(gradients.get, places), *of_factors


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
    if tables.any_by_frequency or present(factors):
        factors = [*map(scales_of, tables.each, ids, factors)]
    values = gradient if torch.is_grad_enabled() else readable(gradient)
    return Terms(tables, values, ids, offsets, factors, winners)


def factors_gradient(terms: Terms, place: int, weight: Tensor) -> Tensor:
    """Return the gradient of one table's per-sample weights, flat."""
    table = terms.tables.each[place]
    values, ids, offsets, _ = spelled_out(terms, place)
    rows = F.embedding(ids, weight).to(exact_dtype(table.dtype))
    products = rows * values[bag_of_each(ids, offsets, len(values))].contiguous()
    flat = products.sum(1).masked_fill(ids == table.skipped, 0)
    return flat.to(table.dtype)


def of_weights(
    weights: Sequence[Tensor], may_defer: bool, node: Node, terms: Terms, places: list[int]
) -> dict[int, Tensor]:
    """Return a gradient for the weight at each of the places, unless its optimizer takes it."""
    tables = terms.tables.each
    if torch.is_grad_enabled():  # for a second backward pass
        return {p: summed_differentiably(tables[p], *spelled_out(terms, p)) for p in places}
    if may_defer:
        places = defer(node, weights, terms, places)
    if sparse := [weights[place] for place in places if tables[place].sparse]:
        keep_coalesced(sparse)
    return dict(zip(places, summed(terms, places), strict=True))


def scales_of(table: Table, ids: Tensor, factors: Tensor | None) -> Tensor | None:
    """Return each token's per-sample weight, times one over its id's count if the table asks."""
    scales = None if factors is None else factors.view(-1).to(exact_dtype(table.dtype))
    if not table.by_frequency:
        return scales
    ids = ids.reshape(-1)
    counts = ids.new_zeros(table.size).index_add(0, ids, torch.ones_like(ids))
    inverses = (1 / counts[ids].double()).to(exact_dtype(table.dtype))
    return inverses if scales is None else scales * inverses
