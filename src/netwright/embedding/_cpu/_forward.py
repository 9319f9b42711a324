"""Lookups, which give the same bits with and without autograd, and refuse bad ids and offsets.

For float32 on a CPU, one launch looks up all tables and writes straight into the joined output.
It adds in the order of PyTorch's kernel, which does all other lookups, table by table.
"""

from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from netwright.embedding._bags import MODES, Bags, check_ids, check_offsets, starts_of
from netwright.embedding._cpu import _buffers
from netwright.embedding._cpu._jit import (
    TAGS,
    kernel,
    part,
    spread,
    thread_count,
    threads_and_tasks,
    unpack,
)
from netwright.embedding._cpu._simd import (
    WIDE,
    Floats,
    Vector,
    floats,
    integers,
    load,
    multiply_add,
    prefetch,
    stream,
    zeros,
)
from netwright.embedding._cpu._sources import Source, end_of_bag, pack_sources
from netwright.embedding._cpu._vector_ir import LANES

_MEAN, _MAX = MODES["mean"], MODES["max"]
_SINGLE = TAGS[torch.float32]
_AHEAD = 16  # tokens between the request for a row and its use
_FEWEST_BAGS = 16  # in a task
_SMALLEST_GATHER = 1 << 18  # elements: PyTorch is as fast for fewer, and starts sooner


def gather(weight: Tensor, ids: Tensor) -> Tensor:
    """Return what `torch.embedding` does, which also raises whatever is to be raised."""
    (size, width), tokens = weight.shape, ids.numel()
    is_large = tokens * width >= _SMALLEST_GATHER
    if is_large and _are_plain([weight]) and ids.is_cpu and ids.dtype in (torch.int32, torch.int64):
        ids, out = ids.long().contiguous(), _buffers.empty((*ids.shape, width), weight.dtype)
        threads, shares = threads_and_tasks(2 * out.nbytes, thread_count())
        job = shares, weight.data_ptr(), size, width, ids.data_ptr(), tokens, out.data_ptr()
        if _gather_all(threads, job, out.nbytes > _buffers.LARGER_THAN_CACHE):
            return out
    return torch.embedding(weight, ids)


def pool(bags: Bags) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Return the tables' bags side by side, and for each `max` table the ids that won."""
    tables, weights, ids, offsets, factors, batch = bags
    # With padding, PyTorch scales by a loop that is fused on some processors only.
    is_odd = max(tables.skipped) >= 0 and any(
        f is not None and skipped >= 0 for f, skipped in zip(factors, tables.skipped, strict=True)
    )
    if batch and not is_odd and _are_plain(weights):
        out, count = _buffers.empty((batch, tables.width), torch.float32), len(weights)
        winners: list[Tensor | None] = [None] * count
        if tables.any_max:
            winners = [
                _buffers.empty((batch, table.width), torch.int64) if table.mode == "max" else None
                for table in tables.each
            ]
        tokens, starts = [*map(Tensor.numel, ids)], map(Tensor.data_ptr, weights)
        sources = pack_sources(tables, starts, batch, tokens, ids, offsets, factors, winners)
        written = out.nbytes
        traffic = 4 * sum(map(mul, tokens, tables.widths)) + 32 * sum(tokens) + written
        threads, tasks = threads_and_tasks(traffic, thread_count())
        # A task takes some bags of all tables, so that no two write to one cache line. Only a
        # small batch is split by tables as well.
        shares = min(tasks, -(-batch // _FEWEST_BAGS))
        job = shares, min(count, -(-tasks // shares)), count, batch, out.data_ptr(), tables.width
        has_max = tables.any_max or None
        if _pool_all(threads, job, sources, written > _buffers.LARGER_THAN_CACHE, has_max):
            return out, winners
    outs, won = zip(*(pool_with_torch(bags, place) for place in tables.places), strict=True)
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1), won


def pool_with_torch(bags: Bags, place: int) -> tuple[Tensor, Tensor | None]:
    """Like `pool`, for one table, by PyTorch's differentiable operator. Say what is wrong."""
    table, weight, ids = bags.tables.each[place], bags.weights[place], bags.ids[place]
    offsets, factors = bags.offsets[place], bags.factors[place]
    if not (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_offsets(table, ids, offsets)
        check_ids(table, ids)
    out, _, _, winners = torch.embedding_bag(
        weight if torch.is_grad_enabled() else weight.detach(),
        ids.view(-1),
        starts_of(ids, offsets, bags.batch),
        table.by_frequency,
        MODES[table.mode],
        table.sparse,
        None if factors is None else factors.view(-1),
        False,
        None if table.skipped < 0 else table.skipped,
    )
    return out, winners if table.mode == "max" else None


def _are_plain(weights: Sequence[Tensor]) -> bool:
    """Say whether the kernel can read these tables, which have one dtype and device."""
    is_there = all(map(Tensor.is_contiguous, weights)) and all(map(Tensor.data_ptr, weights))
    return is_there and weights[0].dtype is torch.float32 and weights[0].is_cpu


@kernel
def _gather_all(threads: int, job: tuple[int, ...], past_cache: bool) -> bool:
    """Copy each token's row, and say whether all ids were in range."""
    are_valid: bool = spread(_gather_share, threads, job[0], (job, past_cache))
    return are_valid


@part
def _gather_share(share: int, thread: int, job: tuple[int, ...], past_cache: bool) -> bool:
    shares, at_weight, size, width, at_ids, tokens, at_out = job
    weight, ids, out = floats(at_weight, _SINGLE), integers(at_ids), floats(at_out, _SINGLE)
    zero, stop, ahead = zeros(out, LANES), tokens * (share + 1) // shares, 1 + 1024 // width
    for token in range(tokens * share // shares, stop):
        row, later = ids[token], ids[token + ahead if token + ahead < stop else token]
        if not 0 <= row < size:
            return False
        for column in range(0, width, LANES):
            prefetch(weight, later * width + column, 1, zeros(out, 1))
            lanes = load(weight, row * width + column, width - column, zero)
            stream(out, token * width + column, width - column, lanes, past_cache)
    return True


@kernel
def _pool_all(
    threads: int, job: tuple[int, ...], sources: bytes, past_cache: bool, has_max: bool | None
) -> bool:
    """Pool all bags, and say whether all ids and offsets were valid.

    Where `has_max` is None, Numba leaves that mode out, and compiles sooner.
    """
    args = job, sources, past_cache, has_max
    are_valid: bool = spread(_pool_share, threads, job[0] * job[1], args)
    return are_valid


@part
def _pool_share(
    task: int,
    thread: int,
    job: tuple[int, ...],
    sources: bytes,
    past_cache: bool,
    has_max: bool | None,
) -> bool:
    """Pool one of `shares` of the bags, in one of `parts` of the tables."""
    shares, parts, count, batch, at_out, pitch = job
    out, share, is_valid = floats(at_out, _SINGLE), task % shares, True
    first, end = batch * share // shares, batch * (share + 1) // shares
    for place in range(task // shares, count, parts):
        source = unpack(Source, sources, place)
        stop, limit = end_of_bag(source, batch, first - 1), end_of_bag(source, batch, end - 1)
        if not 0 <= stop <= limit <= source.tokens or (stop and not first):
            return False
        for bag in range(first, end):
            start, stop = stop, end_of_bag(source, batch, bag)
            if not (is_valid and start <= stop <= limit):
                return False
            at, column, width = bag * pitch + source.column, 0, source.width
            if has_max is not None and source.mode == _MAX:
                column, is_valid = width, _largest(source, start, stop, bag, out, at)
            while column + WIDE <= width:
                wide, is_valid = _pooled(source, start, stop, limit, column, zeros(out, WIDE))
                stream(out, at + column, WIDE, wide, past_cache)
                column += WIDE
            while column < width:
                few, is_valid = _pooled(source, start, stop, limit, column, zeros(out, LANES))
                stream(out, at + column, width - column, few, past_cache)
                column += LANES
    return is_valid


@part
def _pooled(
    source: Source, start: int, stop: int, limit: int, column: int, total: Vector
) -> tuple[Vector, bool]:
    """Return some columns of one bag, and whether its ids are in range."""
    weight, ids = floats(source.table + 4 * column, total), integers(source.ids)
    width, left, count = source.width, source.width - column, 0
    for token in range(start, stop):
        row = ids[token]
        if token + _AHEAD < limit:
            prefetch(weight, ids[token + _AHEAD] * width, left, total)
        if not 0 <= row < source.size:
            return total, False
        lanes = load(weight, row * width, left, total)
        if source.scales:
            total = multiply_add(lanes, floats(source.scales, total)[token], total)
        elif row != source.skipped:
            total += lanes
            count += 1
    return total / float(count) if source.mode == _MEAN and count > 1 else total, True


@part
def _largest(source: Source, start: int, stop: int, bag: int, out: Floats, place: int) -> bool:
    """Write one bag's largest values and their ids, and say whether its ids are in range."""
    weight, ids, width = floats(source.table, out), integers(source.ids), source.width
    winners, is_empty = integers(source.winners + 8 * bag * width), True
    for column in range(width):
        out[place + column] = winners[column] = 0
    for token in range(start, stop):
        row = ids[token]
        if not 0 <= row < source.size:
            return False
        if row != source.skipped:
            for column in range(width):
                value = weight[row * width + column]
                if is_empty or value > out[place + column]:
                    out[place + column], winners[column] = value, row
            is_empty = False
    return True
