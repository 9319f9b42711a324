"""Tables' gradients from their terms, on whichever device holds them."""

import functools
import importlib
import warnings
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from netwright._private.torch.autograd import after_backward
from netwright._private.torch.compiler import eager
from netwright._private.torch.tensors import set_coalesced, sparse_indices, sparse_values
from netwright.embedding._bags import (
    FLOATS,
    Table,
    Terms,
    as_sparse,
    bag_of_each,
    exact_dtype,
    tables_of,
)
from netwright.embedding._cpu import _plan
from netwright.embedding._cpu._rows import are_coalesced, pack_listed

# Our operators read ids back from the device, which a CUDA graph cannot record.
SYNCHRONISES = (torch.Tag.cudagraph_unsafe,)


def has_kernels(weight: Tensor) -> bool:
    """Say whether we can compute this table's gradient."""
    return weight.dtype in FLOATS and (weight.is_cpu or (weight.is_cuda and _can_launch_triton()))


def _can_launch_triton() -> bool:
    return triton_works()


@functools.cache
def triton_works() -> bool:
    """Triton builds its driver with the C compiler at first use. Find out now, not in backward."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(
            f"netwright's embedding layers use PyTorch's CUDA kernels, because Triton does not "
            f"work here: {error} Their gradients may differ in rounding from netwright's. Install "
            "Triton, a C compiler and Python's headers.",
            stacklevel=2,
        )
        return False
    return True


torch.compiler.assume_constant_result(_can_launch_triton)


def readable(values: Tensor) -> Tensor:
    """Return a matrix whose rows a kernel can read by address, as lazy zeros or signs cannot be."""
    if values.stride()[1] == 1 and values.data_ptr() and not values.is_neg():
        return values
    return torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)


def summed(terms: Terms, places: Sequence[int]) -> list[Tensor]:
    """Return the gradients of the tables at these places, each dense or sparse as it asks."""
    if places and terms.values.is_cpu:
        return _plan.sum_rows(terms, places)
    return [_sum_on_cuda(terms.tables.each[place], *spelled_out(terms, place)) for place in places]


def spelled_out(terms: Terms, place: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return one table's terms as those of a plain sum: values, flat ids, offsets and scales."""
    table = terms.tables.each[place]
    column = terms.tables.columns[place]
    values = terms.values[:, column : column + table.width]
    ids = terms.ids[place].view(-1)
    offsets = terms.offsets[place]
    winners = terms.winners[place]
    if table.mode == "mean":
        bags = bag_of_each(ids, offsets, len(values))
        counted = (ids != table.skipped).long()
        sizes = ids.new_zeros(len(values)).index_add(0, bags, counted)
        values = values / sizes.clamp(min=1)[:, None]
    elif winners is not None:
        bags = bag_of_each(ids, offsets, len(values))
        won = (winners[bags] == ids[:, None]) & _is_first(bags * table.size + ids)[:, None]
        values = values[bags].masked_fill(~won, 0)
        offsets = None
    return values, ids, offsets, terms.scales[place]


def summed_differentiably(
    table: Table, values: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
) -> Tensor:
    """Return the gradient for what `spelled_out` gave, so that the compiler and autograd follow."""
    options = table.size, table.skipped, table.dtype, table.strategy
    dense: Tensor = _dense(values, ids, offsets, scales, *options)
    if not table.sparse:
        return dense
    rows = ids[ids != table.skipped].unique()
    return as_sparse(rows[None], dense[rows], dense.shape)


def _plain_terms(
    table: Table, values: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
) -> Terms:
    """Return the terms of one table whose mode is "sum"."""
    offsets, scales = (t if t is None else t.contiguous() for t in (offsets, scales))
    return Terms(
        tables_of(table), readable(values), [ids.contiguous()], [offsets], [scales], [None]
    )


def packed_if_coalesced(
    gradients: Sequence[Tensor], values: Iterable[int], widths: Iterable[int]
) -> bytes | None:
    """Return sparse CPU gradients as `Listed`, given the addresses and widths of their values.

    Return None unless all rows are contiguous, distinct, in order and in range, flag or no flag.
    """
    rows = [*map(sparse_indices, gradients)]
    sizes = [each.shape[0] for each in gradients]
    if not all(map(Tensor.is_contiguous, rows)):
        return None
    columns = map(Tensor.data_ptr, rows), values, map(Tensor.numel, rows), sizes, widths
    packed = b"".join(map(pack_listed, *columns))
    return packed if are_coalesced(packed, len(rows)) else None


def keep_coalesced(weights: Sequence[Tensor]) -> None:
    """Set the flag again in this pass: autograd drops it as it fills `.grad`.

    One call at the end is quickest. But by then DDP's threads may be rewriting the gradients, so
    in a process group each is marked by a hook, which runs before DDP's.
    """
    if dist.is_available() and dist.is_initialized():
        for weight in weights:
            if weight.is_leaf:
                hook = weight.register_post_accumulate_grad_hook(lambda w: _mark([w]))
                after_backward(hook.remove)
    else:
        after_backward(functools.partial(_mark, weights))


@eager
def _mark(weights: Sequence[Tensor]) -> None:
    gradients = [g for w in weights if w.is_leaf and (g := w.grad) is not None and has_rows(g)]
    if not (weights[0].is_cpu and packed_if_coalesced(gradients, repeat(0), repeat(0))):
        gradients = [g for g in gradients if (sparse_indices(g).diff() > 0).all()]
    for gradient in gradients:
        set_coalesced(gradient, True)


def has_rows(gradient: Tensor) -> bool:
    """Say whether this is a sparse tensor of whole rows."""
    return gradient.is_sparse and gradient.sparse_dim() == 1


def coalesced(gradient: Tensor) -> Tensor:
    """Return a sparse CPU gradient with each row once, repeats summed as the definition says."""
    values = sparse_values(gradient)
    flat = values.reshape(len(values), gradient.shape[1:].numel())
    table = Table(len(gradient), flat.shape[1], flat.dtype, "A sparse gradient", sparse=True)
    (sums,) = summed(_plain_terms(table, flat, sparse_indices(gradient), None, None), [0])
    return as_sparse(sums.indices(), sums.values().view(-1, *values.shape[1:]), gradient.shape)


def _is_first(keys: Tensor) -> Tensor:
    ordered, order = keys.sort(stable=True)
    is_new = ordered != F.pad(ordered, (1, 0), value=-1)[:-1]
    return torch.zeros_like(is_new).scatter(0, order, is_new)


def _sum_on_cuda(
    table: Table, values: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
) -> Tensor:
    from netwright.embedding._cuda import _kernels

    is_one_each = offsets is None and len(ids) == len(values)
    sources = None if is_one_each else bag_of_each(ids, offsets, len(values))
    rows, sums = _kernels.sum_rows(table, values.contiguous(), ids, sources, scales)
    return as_sparse(rows[None], sums, table[:2]) if table.sparse else sums


@torch.library.custom_op("netwright::sum_rows", mutates_args=(), tags=SYNCHRONISES)
def _dense(
    values: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    size: int,
    skipped: int,
    dtype: torch.dtype,
    strategy: str,
) -> Tensor:
    table = Table(size, values.shape[1], dtype, "Embedding", skipped, strategy)
    return summed(_plain_terms(table, values, ids, offsets, scales), [0])[0]


@_dense.register_fake
def _dense_shape(values: Tensor, *args: Any) -> Tensor:
    return values.new_empty((args[3], values.shape[1]), dtype=args[5])


def _remember(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.skipped = inputs[5]


def _differentiate(ctx: Any, table: Tensor) -> tuple[Tensor | None, ...]:
    values, ids, offsets, scales = ctx.saved_tensors
    rows = table[ids].to(exact_dtype(table.dtype)).masked_fill((ids == ctx.skipped)[:, None], 0)
    bags = bag_of_each(ids, offsets, values.shape[0])
    of_scales = None
    if scales is not None:
        of_scales = (rows * values[bags]).sum(1)
        rows = rows * scales[:, None]
    of_values = rows.new_zeros(values.shape).index_add(0, bags, rows)
    return of_values.to(values.dtype), None, None, of_scales, None, None, None, None


_dense.register_autograd(_differentiate, setup_context=_remember)
