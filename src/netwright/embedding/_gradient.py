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

from netwright.embedding._bags import FLOATS, Table, Terms, bag_of_each, exact_dtype, tables_of
from netwright.embedding._cpu import _plan
from netwright.embedding._cpu._updates import are_coalesced, pack_sums
from netwright.embedding._eager import eager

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
    tables = terms.tables
    if terms.values.is_cpu:
        results = _plan.sum_rows(terms, places)
    else:
        results = [_sum_on_cuda(tables.each[place], *spelled_out(terms, place)) for place in places]
    return [
        sums
        if rows is None
        else _as_sparse(rows, sums, (tables.sizes[place], tables.widths[place]))
        for place, (rows, sums) in zip(places, results, strict=True)
    ]


def spelled_out(terms: Terms, place: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return one table's terms as those of a plain sum: values, flat ids, offsets and scales."""
    table, column = terms.tables.each[place], terms.tables.columns[place]
    values, ids = terms.values[:, column : column + table.width], terms.ids[place].view(-1)
    offsets, winners = terms.offsets[place], terms.winners[place]
    if table.mode == "mean":
        bags, counted = bag_of_each(ids, offsets, len(values)), (ids != table.skipped).long()
        sizes = ids.new_zeros(len(values)).index_add(0, bags, counted)
        values = values / sizes.clamp(min=1)[:, None]
    elif winners is not None:
        bags = bag_of_each(ids, offsets, len(values))
        won = (winners[bags] == ids[:, None]) & _is_first(bags * table.size + ids)[:, None]
        values, offsets = values[bags].masked_fill(~won, 0), None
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
    return _as_sparse(rows[None], dense[rows], dense.shape)


def _plain_terms(
    table: Table, values: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
) -> Terms:
    """Return the terms of one table whose mode is "sum"."""
    offsets, scales = (t if t is None else t.contiguous() for t in (offsets, scales))
    return Terms(
        tables_of(table), readable(values), [ids.contiguous()], [offsets], [scales], [None]
    )


def packed_if_coalesced(
    gradients: Sequence[Tensor], values: Iterable[int], elements: Iterable[int]
) -> bytes | None:
    """Return sparse CPU gradients as `Sums`, given the addresses and sizes of their values.

    Return None unless all rows are contiguous, distinct, in order and in range, flag or no flag.
    """
    rows, sizes = [*map(Tensor._indices, gradients)], [each.shape[0] for each in gradients]
    if not all(map(Tensor.is_contiguous, rows)):
        return None
    columns = map(Tensor.data_ptr, rows), values, map(Tensor.numel, rows), sizes, elements
    packed = b"".join(map(pack_sums, *columns))
    return packed if are_coalesced(packed, len(rows)) else None


def keep_coalesced(weights: Sequence[Tensor]) -> None:
    """Set the flag again in this pass: autograd drops it as it fills `.grad`.

    One call at the end is quickest. But by then DDP's threads may be rewriting the gradients, so
    in a process group each is marked by a hook, which runs before DDP's.
    """
    at_end = torch.autograd.Variable._execution_engine.queue_callback
    if dist.is_available() and dist.is_initialized():
        for weight in weights:
            if weight.is_leaf:
                at_end(weight.register_post_accumulate_grad_hook(lambda w: _mark([w])).remove)
    else:
        at_end(functools.partial(_mark, weights))


@eager
def _mark(weights: Sequence[Tensor]) -> None:
    gradients = [g for w in weights if w.is_leaf and (g := w.grad) is not None and has_rows(g)]
    if not (weights[0].is_cpu and packed_if_coalesced(gradients, repeat(0), repeat(0))):
        gradients = [*filter(_ascends, gradients)]
    for gradient in gradients:
        gradient._coalesced_(True)


def has_rows(gradient: Tensor) -> bool:
    """Say whether this is a sparse tensor of whole rows."""
    return gradient.is_sparse and gradient.sparse_dim() == 1


def _ascends(gradient: Tensor) -> bool:
    return bool((gradient._indices().diff() > 0).all())


def coalesced(gradient: Tensor) -> Tensor:
    """Return a sparse gradient with each row once, repeats summed as the definition says."""
    if gradient.is_coalesced():
        return gradient
    values = gradient._values()
    if not (values.is_cpu and values.dtype in FLOATS and has_rows(gradient)):
        return gradient.coalesce()
    size, width = gradient.shape[0], gradient.shape[1:].numel()
    table = Table("A sparse gradient", size, width, values.dtype, "sum", -1, False, "auto", True)
    flat = values.reshape(len(values), width)
    ((rows, sums),) = _plan.sum_rows(
        _plain_terms(table, flat, gradient._indices(), None, None), [0]
    )
    assert rows is not None
    return _as_sparse(rows, sums.view(len(sums), *gradient.shape[1:]), gradient.shape)


def _as_sparse(rows: Tensor, sums: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        rows, sums, shape, device=sums.device, is_coalesced=True, check_invariants=False
    )


def _is_first(keys: Tensor) -> Tensor:
    ordered, order = keys.sort(stable=True)
    is_new = ordered != F.pad(ordered, (1, 0), value=-1)[:-1]
    return torch.zeros_like(is_new).scatter(0, order, is_new)


def _sum_on_cuda(
    table: Table, values: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    from netwright.embedding._cuda import _kernels

    is_one_each = offsets is None and len(ids) == len(values)
    sources = None if is_one_each else bag_of_each(ids, offsets, len(values))
    options = table.size, table.skipped, table.dtype, table.strategy, not table.sparse
    rows, sums = _kernels.sum_rows(values.contiguous(), ids, sources, scales, *options)
    return rows[None] if table.sparse else None, sums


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
    table = Table("Embedding", size, values.shape[1], dtype, "sum", skipped, False, strategy, False)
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
    bags, of_scales = bag_of_each(ids, offsets, values.shape[0]), None
    if scales is not None:
        of_scales = (rows * values[bags]).sum(1)
        rows = rows * scales[:, None]
    of_values = rows.new_zeros(values.shape).index_add(0, bags, rows)
    return of_values.to(values.dtype), None, None, of_scales, None, None, None, None


_dense.register_autograd(_differentiate, setup_context=_remember)
