"""Lookups, which give the same bits with and without autograd, and refuse bad ids and offsets.

For float32 on a CPU, one launch looks up all tables and writes straight into the joined output.
It adds in the order of PyTorch's kernel, which does all other lookups, table by table.
"""

from array import array
from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from netwright.embedding._bags import MODES, Bags, Table, check_bags, starts_of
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
from netwright.embedding._cpu._rows import gather_all, pack_listed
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

_MEAN = MODES["mean"]
_MAX = MODES["max"]
_SINGLE = TAGS[torch.float32]
_AHEAD = 16  # tokens between the request for a row and its use
_FEWEST_BAGS = 16  # in a task
_SMALLEST_GATHER = 1 << 18  # elements: PyTorch is as fast for fewer, and starts sooner


def gather(table: Table, weight: Tensor, ids: Tensor) -> Tensor:
    """Return what `torch.embedding` does, which also raises whatever is to be raised."""
    is_large = ids.numel() * table.width >= _SMALLEST_GATHER
    if is_large and ids.is_cpu and ids.dtype in (torch.int32, torch.int64):
        out = _buffers.empty((*ids.shape, table.width), weight.dtype)
        ids = ids.long().contiguous()
        listed = pack_listed(ids.data_ptr(), out.data_ptr(), ids.numel(), table.size, table.width)
        if gather_listed([weight], listed, out.nbytes, out.nbytes > _buffers.LARGER_THAN_CACHE):
            return out
    return torch.embedding(weight, ids)


def gather_listed(weights: Sequence[Tensor], lists: bytes, size: int, past_cache: bool) -> bool:
    """Fill a `Listed` from each weight, with `size` bytes in all. Say whether that worked."""
    threads, shares = threads_and_tasks(2 * size, thread_count())
    return _are_plain(weights) and gather_all(
        threads, (shares, lists, array("q", map(Tensor.data_ptr, weights)), past_cache)
    )


def pool(bags: Bags) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Return the tables' bags side by side, and for each `max` table the ids that won."""
    tables, weights, ids, offsets, factors, batch = bags
    # With padding, PyTorch scales by a loop that is fused on some processors only.
    is_odd = max(tables.skipped) >= 0 and any(
        f is not None and skipped >= 0 for f, skipped in zip(factors, tables.skipped, strict=True)
    )
    if batch and not is_odd and _are_plain(weights):
        out = _buffers.empty((batch, tables.width), torch.float32)
        count = len(weights)
        winners: list[Tensor | None] = [None] * count
        if tables.any_max:
            winners = [
                _buffers.empty((batch, table.width), torch.int64) if table.mode == "max" else None
                for table in tables.each
            ]
        tokens = [*map(Tensor.numel, ids)]
        starts = map(Tensor.data_ptr, weights)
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
    table = bags.tables.each[place]
    weight = bags.weights[place]
    ids = bags.ids[place]
    offsets = bags.offsets[place]
    factors = bags.factors[place]
    if not (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_bags(table, ids, offsets)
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
    is_there = all(map(Tensor.data_ptr, filter(Tensor.numel, weights)))
    is_single = weights[0].dtype is torch.float32 and weights[0].is_cpu
    return is_there and is_single and all(map(Tensor.is_contiguous, weights))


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
    out = floats(at_out, _SINGLE)
    share = task % shares
    is_valid = True
    first = batch * share // shares
    end = batch * (share + 1) // shares
    for place in range(task // shares, count, parts):
        source = unpack(Source, sources, place)
        stop = end_of_bag(source, batch, first - 1)
        limit = end_of_bag(source, batch, end - 1)
        if not 0 <= stop <= limit <= source.tokens or (stop and not first):
            return False
        for bag in range(first, end):
            start = stop
            stop = end_of_bag(source, batch, bag)
            if not (is_valid and start <= stop <= limit):
                return False
            at = bag * pitch + source.column
            column = 0
            width = source.width
            if has_max is not None and source.mode == _MAX:
                column = width
                is_valid = _largest(source, start, stop, bag, out, at)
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
    weight = floats(source.table + 4 * column, total)
    ids = integers(source.ids)
    width = source.width
    left = source.width - column
    count = 0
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
    weight = floats(source.table, out)
    ids = integers(source.ids)
    width = source.width
    winners = integers(source.winners + 8 * bag * width)
    is_empty = True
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
                    out[place + column] = value
                    winners[column] = row
            is_empty = False
    return True
