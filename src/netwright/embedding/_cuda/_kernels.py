"""The defined sum as Triton kernels. One program owns a row's columns, so there are no atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from netwright.embedding._bags import Table, check_ids, exact_dtype

_BLOCK = tl.constexpr(256)
_WINDOW = tl.constexpr(1024)  # ids that `direct` compares at a time
# `direct` compares every id with every other. This is PyTorch's threshold, and is not tuned.
_MOST_DIRECT = 3072


def sum_rows(
    table: Table, values: Tensor, ids: Tensor, sources: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the rows that have tokens, and their sums: in a whole table unless it is sparse."""
    check_ids(table, ids)
    count = len(ids)
    size, width, dtype, _, skipped, strategy, sparse, *_ = table
    columns = min(128, triton.next_power_of_2(max(width, 1)))

    def launch(kernel: Any, programs: int, *args: Any) -> Tensor:
        sums = values.new_empty((programs, width), dtype=exact_dtype(dtype))
        if sums.numel():
            with torch.cuda.device_of(ids):
                kernel[programs, triton.cdiv(width, columns)](
                    values, sources, scales, sums, width, *args, columns, enable_fp_fusion=False
                )
        return sums

    if strategy == "direct" or (strategy == "auto" and count <= _MOST_DIRECT):
        leads = torch.zeros_like(ids, dtype=torch.int8)
        sums = launch(_direct, count, ids, count, skipped, leads)
        (leaders,) = leads.nonzero(as_tuple=True)
        if sparse:
            leaders = leaders[ids[leaders].argsort()]
        rows = ids[leaders]
        sums = sums[leaders]
    else:
        (kept,) = (ids != skipped).nonzero(as_tuple=True)
        ordered, order = ids[kept].sort(stable=True)
        rows, counts = ordered.unique_consecutive(return_counts=True)
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        sums = launch(_sorted, len(rows), kept[order], starts)
    sums = sums.to(dtype)  # here, because Triton's interpreter rounds bfloat16 differently
    return rows, sums if sparse else sums.new_zeros((size, width)).index_copy_(0, rows, sums)


@triton.jit
def _contribution(
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    row = token.to(tl.int64)
    if sources is not None:
        row = tl.load(sources + token).to(tl.int64)
    part = tl.load(values + row * width + columns, columns < width, 0).to(sums.dtype.element_ty)
    if scales is not None:
        part *= tl.load(scales + token)
    return part


@triton.jit
def _sorted(
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum one group, whose tokens a stable sort has listed."""
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = tl.load(starts + group)
    stop = tl.load(starts + group + 1)
    total = tl.zeros([COLUMNS], sums.dtype.element_ty)
    while place < stop:
        block = tl.zeros([COLUMNS], sums.dtype.element_ty)
        end = tl.minimum(place + _BLOCK, stop)
        while place < end:
            token = tl.load(tokens + place)
            block += _contribution(values, sources, scales, sums, width, token, columns)
            place += 1
        total += block
    tl.store(sums + group * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["count", "skipped"])
def _direct(
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    skipped: tl.tensor,
    leads: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """If no earlier token has this token's id, sum all that have it."""
    own = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + own)
    token = _next_match(ids, count, row, own * 0)
    if (token == own) & (row != skipped):
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros([COLUMNS], sums.dtype.element_ty)
        while token < count:
            block = tl.zeros([COLUMNS], sums.dtype.element_ty)
            taken = own * 0
            while (token < count) & (taken < _BLOCK):
                block += _contribution(values, sources, scales, sums, width, token, columns)
                token = _next_match(ids, count, row, token + 1)
                taken += 1
            total += block
        tl.store(sums + own * width + columns, total, columns < width)
        tl.store(leads + own, 1)


@triton.jit
def _next_match(ids: tl.tensor, count: tl.tensor, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Return the first token from `start` on whose id is `row`, or `count`."""
    found = count.to(tl.int64)
    while start < found:
        window = start + tl.arange(0, _WINDOW)
        found = tl.min(tl.where(tl.load(ids + window, window < count, -1) == row, window, count), 0)
        start += _WINDOW
    return found
