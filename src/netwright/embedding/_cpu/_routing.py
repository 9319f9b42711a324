"""Find each table's distinct ids, and list them by the rank that holds their rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netwright.embedding._bags import Bags, check_bags
from netwright.embedding._cpu import _buffers
from netwright.embedding._cpu._grouping import digits, group, lists, scratch_bytes
from netwright.embedding._cpu._jit import (
    kernel,
    part,
    spread,
    thread_count,
    threads_and_tasks,
    unpack,
)
from netwright.embedding._cpu._simd import integers
from netwright.embedding._cpu._sources import Source, pack_sources

Counts = NDArray[np.int64]


class Routes(NamedTuple):
    """A rank's requests, and where the answers go in one flat buffer. Arrays are [rank, table].

    Seen as a matrix of a table's width, that buffer has each token's row at its number in `slots`.
    Row 0 stands for padding. The other ranks' answers come next, and this rank's own are last.
    """

    rows: Tensor  # as their holders number them; by rank, then by table
    counts: Counts
    starts: Counts  # in the buffer
    lengths: Counts  # of each rank's part of `remote`
    remote: slice
    end: int
    slots: Sequence[Tensor]


def route(bags: Bags, divisors: Sequence[int], rank: int, ranks: int) -> Routes:
    """Check all ids and offsets, and route the ids.

    For a divisor `d` above 0, rank `id // d` holds the row; for `-d`, rank `id % d` does.
    """
    tables = bags.tables
    ids, offsets = bags.ids, bags.offsets
    device = ids[0].device
    if not ids[0].is_cpu:
        ids = [each.cpu() for each in ids]
        offsets = [each if each is None else each.cpu() for each in offsets]
    tokens = [*map(Tensor.numel, ids)]
    slots = _buffers.empty_like(ids[0], sum(tokens)).zero_()
    starts = accumulate([8 * count for count in tokens], initial=slots.data_ptr())
    # Given scales, `group` lists tokens rather than bags. It does not read them.
    sources = pack_sources(tables, starts, bags.batch, tokens, ids, offsets, ids, None)

    passes, bits = zip(*map(digits, tables.sizes, tokens), strict=True)
    *scratch, end = accumulate(map(scratch_bytes, tokens, passes, bits), initial=0)
    block = _buffers.take(end)
    plans = np.array([divisors, passes, bits, scratch])
    threads, _ = threads_and_tasks(64 * sum(tokens), thread_count())
    counts = np.zeros((ranks, len(ids)), np.int64)
    job = sources, bags.batch, plans, block.address, counts
    if not _route_all(threads, (*job, counts, counts, 0)) or not bags.batch:
        for arguments in zip(tables.each, ids, offsets, strict=True):
            check_bags(*arguments)

    # A spare row leaves each table's rows room to start at a multiple of their width.
    widths = np.array(tables.widths)
    room = (counts + (counts > 0)) * widths
    own = room[rank].copy()
    room[rank] = 0
    remote = slice(max(tables.widths), max(tables.widths) + int(room.sum()))
    places = remote.start + running_starts(room)
    places[rank] = remote.stop + running_starts(own)
    first_slots = -(-places // widths)
    cursors = running_starts(counts)
    rows = torch.empty(int(counts.sum()), dtype=torch.int64, device="cpu")
    if len(rows):
        _route_all(threads, (*job, cursors, first_slots - cursors, rows.data_ptr()))
    _buffers.give_back(block)
    layout = first_slots * widths, room.sum(1), remote, remote.stop + int(own.sum())
    return Routes(rows, counts, *layout, slots.to(device).split_with_sizes(tokens))


def running_starts(counts: Counts) -> Counts:
    """Return where each part starts, if parts of these sizes follow one another."""
    starts: Counts = counts.cumsum().reshape(counts.shape) - counts
    return starts


@kernel
def _route_all(
    threads: int, args: tuple[bytes, int, Counts, int, Counts, Counts, Counts, int]
) -> bool:
    are_valid: bool = spread(_route_table, threads, args[2].shape[1], args)
    return are_valid


@part
def _route_table(
    place: int,
    thread: int,
    sources: bytes,
    batch: int,
    plans: Counts,
    memory: int,
    counts: Counts,
    cursors: Counts,
    shifts: Counts,
    out: int,
) -> bool:
    """Without `out`, group the tokens and count each rank's rows. With it, list them there."""
    source = unpack(Source, sources, place)
    divisor = plans[0, place]
    scratch = memory + plans[3, place]
    total = 0 if out else group(source, batch, plans[1, place], plans[2, place], scratch)
    for rank in range(len(counts)):
        total += counts[rank, place]
    order, rows, starts, _ = lists(scratch, source.tokens)
    for g in range(total):
        rank, row = divmod(integers(rows)[g], abs(divisor))
        if divisor < 0:
            rank, row = row, rank
        at = cursors[rank, place]
        cursors[rank, place] += 1
        if out:
            integers(out)[at] = row
            for listed in range(integers(starts)[g], integers(starts)[g + 1]):
                integers(source.table)[integers(order)[listed]] = at + shifts[rank, place]
    return bool(total >= 0)
