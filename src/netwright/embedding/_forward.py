"""Lookups, which give the same bits with and without autograd, and refuse bad ids and offsets.

For float32 on a CPU, one launch looks up all tables and writes straight into the joined output.
It adds in the order of PyTorch's kernel, which does all other lookups, table by table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netwright.embedding import _buffers
from netwright.embedding._bags import MODES, Bags, check_ids, check_offsets, starts_of
from netwright.embedding._jit import (
    TAGS,
    TASKS_PER_THREAD,
    Records,
    Tag,
    addresses,
    kernel,
    part,
    spread,
    thread_count,
    threads_for,
)
from netwright.embedding._lanes import (
    LANES,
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

_MEAN, _MAX, _COPY = MODES["mean"], MODES["max"], len(MODES)
_AHEAD = 16  # tokens between the request for a row and its use


class _Job(NamedTuple):
    """A table's `Bags`, with addresses for tensors and 0 for None."""

    weight: int
    size: int
    width: int
    ids: int
    tokens: int
    offsets: int
    factors: int
    mode: int
    skipped: int
    column: int
    winners: int


_JOBS = Records(_Job)


def gather(weight: Tensor, ids: Tensor) -> Tensor:
    """Return what `torch.embedding` does, which also raises whatever is to be raised."""
    (size, width), tokens = weight.shape, ids.numel()
    if tokens and _are_plain([weight]) and ids.is_cpu and ids.dtype in (torch.int32, torch.int64):
        ids, out = ids.long().contiguous(), _buffers.empty((*ids.shape, width), weight.dtype)
        job = _Job(weight.data_ptr(), size, width, ids.data_ptr(), tokens, 0, 0, _COPY, -1, 0, 0)
        if _launch(_JOBS.of_rows([job]), [8 * tokens * width], tokens, out):
            return out
    return torch.embedding(weight, ids)


def pool(bags: Bags) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Return the tables' bags side by side, and for each `max` table the ids that won."""
    tables, weights, ids, offsets, factors, batch = bags
    scaled = addresses(factors)
    # With padding, PyTorch scales by a loop that is fused on some processors only.
    is_odd = any(scaled) and any(f and s >= 0 for f, s in zip(scaled, tables.skipped, strict=True))
    if batch and not is_odd and _are_plain(weights):
        out, tokens = (
            _buffers.empty((batch, tables.width), torch.float32),
            [*map(Tensor.numel, ids)],
        )
        winners = [
            _buffers.empty((batch, table.width), torch.int64) if table.mode == "max" else None
            for table in tables.each
        ]
        jobs = _JOBS.of_columns(
            weight=map(Tensor.data_ptr, weights),
            size=tables.sizes,
            width=tables.widths,
            ids=map(Tensor.data_ptr, ids),
            tokens=tokens,
            offsets=addresses(offsets),
            factors=scaled,
            mode=tables.modes,
            skipped=tables.skipped,
            column=tables.columns,
            winners=addresses(winners),
        )
        costs = [(n + batch) * (4 * w + 32) for n, w in zip(tokens, tables.widths, strict=True)]
        if _launch(jobs, costs, batch, out):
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


def _launch(jobs: Sequence[_Job], costs: list[int], batch: int, out: Tensor) -> bool:
    """Fill `out`, and say whether all ids and offsets were valid."""
    total, failed = sum(costs), np.zeros(1, np.bool_)
    threads = threads_for(total, thread_count())
    shares = 1 if threads == 1 else -(-TASKS_PER_THREAD * threads * max(costs) // total)
    target = out.data_ptr(), out.size(-1), out.nbytes > _buffers.LARGER_THAN_CACHE
    return _run(threads, jobs, shares, batch, *target, failed, TAGS[torch.float32])


@kernel
def _run(
    threads: int,
    jobs: Sequence[_Job],
    shares: int,
    batch: int,
    out: int,
    pitch: int,
    past_cache: bool,
    failed: NDArray[np.bool_],
    tag: Tag,
) -> bool:
    args = jobs, shares, batch, floats(out, tag), pitch, past_cache, failed
    spread(_share, threads, len(jobs) * shares, args)
    return not failed[0]


@part
def _share(
    task: int,
    thread: int,
    jobs: Sequence[_Job],
    shares: int,
    batch: int,
    out: Floats,
    pitch: int,
    past_cache: bool,
    failed: NDArray[np.bool_],
) -> None:
    """Pool one share of one table's bags."""
    job, share = jobs[task // shares], task % shares
    width, tokens, length = job.width, job.tokens, job.tokens // batch
    offsets, first = integers(job.offsets), batch * share // shares
    stop = offsets[first] if job.offsets else first * length
    for bag in range(first, batch * (share + 1) // shares):
        start, stop = stop, stop + length
        if job.offsets:
            stop = offsets[bag + 1] if bag + 1 < batch else tokens
        if not 0 <= start <= stop <= tokens or (start and not bag):
            failed[0] = True
            return
        place, column, is_valid = bag * pitch + job.column, 0, True
        if job.mode == _MAX:
            column, is_valid = width, _largest(job, start, stop, bag, out, place)
        while column + WIDE <= width:
            wide, is_valid = _pooled(job, start, stop, column, zeros(out, WIDE))
            stream(out, place + column, WIDE, wide, past_cache)
            column += WIDE
        while column < width:
            narrow, is_valid = _pooled(job, start, stop, column, zeros(out, LANES))
            stream(out, place + column, width - column, narrow, past_cache)
            column += LANES
        if not is_valid:
            failed[0] = True
            return


@part
def _pooled(job: _Job, start: int, stop: int, column: int, total: Vector) -> tuple[Vector, bool]:
    """Return some columns of one bag, and whether its ids are in range."""
    weight, factors, ids = floats(job.weight, total), floats(job.factors, total), integers(job.ids)
    width, last, count = job.width, job.tokens - 1, 0
    for token in range(start, stop):
        prefetch(weight, ids[min(token + _AHEAD, last)] * width + column, width - column, total)
        row = ids[token]
        if not 0 <= row < job.size:
            return total, False
        lanes = load(weight, row * width + column, width - column, total)
        if job.mode == _COPY:  # adding to zero would lose the sign of a zero
            return lanes, True
        if job.factors:
            total = multiply_add(lanes, factors[token], total)
        elif row != job.skipped:
            total += lanes
            count += 1
    return total / float(count) if job.mode == _MEAN and count > 1 else total, True


@part
def _largest(job: _Job, start: int, stop: int, bag: int, out: Floats, place: int) -> bool:
    """Write one bag's largest values and their ids, and say whether its ids are in range."""
    weight, ids, width, is_empty = floats(job.weight, out), integers(job.ids), job.width, True
    winners = integers(job.winners + 8 * bag * width)
    for column in range(width):
        out[place + column] = winners[column] = 0
    for token in range(start, stop):
        row = ids[token]
        if not 0 <= row < job.size:
            return False
        if row != job.skipped:
            for column in range(width):
                value = weight[row * width + column]
                if is_empty or value > out[place + column]:
                    out[place + column], winners[column] = value, row
            is_empty = False
    return True
