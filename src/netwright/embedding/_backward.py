"""The one CPU kernel that sums gradients and takes steps, for any number of tables.

One thread owns each row, so neither their number nor the plan of tasks can change a bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netwright.embedding._bags import MODES
from netwright.embedding._grouping import Source, group, lists
from netwright.embedding._jit import Tag, kernel, part, spread
from netwright.embedding._lanes import (
    LANES,
    WIDE,
    Floats,
    Integers,
    Vector,
    clear,
    floats,
    integers,
    load,
    prefetch,
    store,
    stream,
    where_equal,
    zeros,
)
from netwright.embedding._updates import DENSE, SPARSE, Target, step

BLOCK = 256
_MEAN = MODES["mean"]
_SINGLE = np.empty(0, np.float32)
_TOKENS_AHEAD = 12  # between the request for a row and its use
_ROWS_AHEAD = 8


class Task(NamedTuple):
    """Work on one target: to group its tokens, and to do one of `shares` of its rows.

    With no `passes` it does not group, and with no `shares` it does no rows. A thread's scratch is
    at `scratch + thread * stride`: room for `group`, and at `copy` room for the table's values.
    """

    target: int
    source: int
    passes: int
    bits: int
    share: int
    shares: int
    scratch: int
    stride: int
    copy: int
    past_cache: int


@kernel
def run(
    threads: int,
    tasks: Sequence[Task],
    sources: Sequence[Source],
    targets: Sequence[Target],
    counts: NDArray[np.int64],
    memory: int,
    room: int,
    values_tag: Tag,
    tag: Tag,
) -> None:
    """Do the tasks. `counts` has, or gets, each table's number of rows: -1 for bad ids or offsets.

    Scratch is counted from the address `memory`, and starts with `room` bytes for each thread.
    """
    args = tasks, sources, targets, counts, memory, room, values_tag, tag
    spread(_do, threads, len(tasks), args)


@part
def _do(
    number: int,
    thread: int,
    tasks: Sequence[Task],
    sources: Sequence[Source],
    targets: Sequence[Target],
    counts: NDArray[np.int64],
    memory: int,
    room: int,
    values_tag: Tag,
    tag: Tag,
) -> None:
    task = tasks[number]
    source, target = sources[task.source], targets[task.target]
    scratch, width = memory + task.scratch + thread * task.stride, target.width
    values, pitch = floats(source.values, values_tag), source.pitch
    is_divided = source.mode == _MEAN and (source.offsets != 0 or source.tokens > source.batch)
    is_copied = is_divided or (pitch != width and source.tokens > 2 * source.batch)
    if is_copied:
        values, pitch = floats(scratch + task.copy, values_tag), width
    if task.passes:
        counts[task.target] = group(source, task.passes, task.bits, scratch)
        if is_copied and counts[task.target] > 0:
            _copy(source, width, values)
    count = counts[task.target]
    if count < 0 or not task.shares:
        return

    if target.counter and not task.share:
        floats(target.counter, _SINGLE)[0] += 1
    at_order, at_rows, at_starts, at_bags = lists(scratch, source.tokens)
    rows, starts = integers(target.rows if target.sums else at_rows), integers(at_starts)
    rule, row_bytes, past_cache = target.rule, width * tag.itemsize, task.past_cache != 0
    # A dense gradient is shared out by its rows, since most work is to clear them; else by tokens.
    total = source.size if rule == DENSE else count if target.sums else starts[count]
    low, high = total * task.share // task.shares, total * (task.share + 1) // task.shares
    first, stop = low, high
    if not target.sums:
        marks = rows if rule == DENSE else starts
        first, stop = _first_from(marks, count, low), _first_from(marks, count, high)
    for g in range(first, stop):
        row, out = rows[g], memory + thread * room
        if rule == DENSE:
            out = target.out + row * row_bytes
            clear(target.out + low * row_bytes, out, past_cache)
            low = row + 1
        elif rule == SPARSE:
            out, integers(target.rows)[g] = target.out + g * row_bytes, row
        if target.sums:
            out = target.sums + g * row_bytes
        else:
            lists_ = at_order, at_bags, source.scales, source.winners
            terms = values, pitch, lists_, starts[count] - 1, width, row
            column, begin, end = 0, starts[g], starts[g + 1]
            while column + WIDE <= width:
                wide = _sum(terms, begin, end, column, WIDE, zeros(tag, WIDE))
                stream(floats(out, tag), column, WIDE, wide, past_cache)
                column += WIDE
            while column < width:
                narrow = _sum(terms, begin, end, column, width - column, zeros(tag, LANES))
                stream(floats(out, tag), column, width - column, narrow, past_cache)
                column += LANES
        if rule > SPARSE:
            step(target, floats(out, tag), row, rows[min(g + _ROWS_AHEAD, count - 1)])
    if rule == DENSE:
        clear(target.out + low * row_bytes, target.out + high * row_bytes, past_cache)


@part
def _sum(
    terms: tuple[Floats, int, tuple[int, int, int, int], int, int, int],
    begin: int,
    end: int,
    column: int,
    left: int,
    zero: Vector,
) -> Vector:
    """Return the defined sum for some columns of one row. They stay in registers throughout."""
    values, pitch, (at_order, at_bags, at_scales, at_winners), last, width, row = terms
    order, bags, scales = integers(at_order), integers(at_bags), floats(at_scales, zero)
    total, previous = zero, -1
    while begin < end:
        block, stop = zero, min(begin + BLOCK, end)
        while begin < stop:
            own, later = order[begin], order[min(begin + _TOKENS_AHEAD, last)]
            if at_scales:
                prefetch(values, bags[later] * pitch + column, left, zero)
                block += load(values, bags[own] * pitch + column, left, zero) * scales[own]
            else:
                prefetch(values, later * pitch + column, left, zero)
                lanes = load(values, own * pitch + column, left, zero)
                if not at_winners:
                    block += lanes
                elif own != previous:
                    at, previous = own * width + column, own
                    block += where_equal(integers(at_winners), at, left, row, lanes)
            begin += 1
        total += block
    return total


@part
def _copy(source: Source, width: int, out: Floats) -> None:
    """Copy a table's columns to where they are close together, and divide them for a mean."""
    values, zero = floats(source.values, out), zeros(out, LANES)
    ids, offsets, batch = integers(source.ids), integers(source.offsets), source.batch
    stop, length, pitch = 0, source.tokens // batch, source.pitch
    for bag in range(batch):
        start, stop = stop, stop + length
        if source.offsets:
            stop = offsets[bag + 1] if bag + 1 < batch else source.tokens
        size = stop - start if source.mode == _MEAN else 1
        if source.mode == _MEAN and source.skipped >= 0:
            for token in range(start, stop):
                size -= ids[token] == source.skipped
        for column in range(0, width, LANES):
            prefetch(values, (bag + _ROWS_AHEAD) * pitch + column, width - column, zero)
            lanes = load(values, bag * pitch + column, width - column, zero)
            lanes = lanes / float(size) if size > 1 else lanes
            store(out, bag * width + column, width - column, lanes)


@part
def _first_from(ascending: Integers, count: int, value: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low
