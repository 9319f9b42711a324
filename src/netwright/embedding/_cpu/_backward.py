"""The CPU kernel that sums gradients, and may apply them at once, for any number of tables.

One thread owns each row, so neither their number nor the plan of tasks can change a bit.
"""

from array import array
from typing import NamedTuple

from netwright.embedding._bags import MODES
from netwright.embedding._cpu._grouping import group, lists
from netwright.embedding._cpu._jit import Tag, kernel, part, spread, unpack
from netwright.embedding._cpu._simd import (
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
from netwright.embedding._cpu._sources import Source, end_of_bag
from netwright.embedding._cpu._updates import (
    DENSE,
    ROWS_AHEAD,
    SCATTERED,
    SPARSE,
    Update,
    count_step,
    step,
)
from netwright.embedding._cpu._vector_ir import LANES

BLOCK = 256
_MEAN = MODES["mean"]
_TOKENS_AHEAD = 12  # between the request for a row and its use


class Task(NamedTuple):
    """Work on the table at `place`: to group its tokens, and to do one of `shares` of its rows.

    With no `passes` it does not group, and with no `shares` it does no rows. A thread's scratch is
    at `scratch + thread * stride`: room for `group`, and at `copy` room for the table's values.
    """

    place: int
    number: int  # of its count and its `Update`
    rule: int
    sums: int  # where a sparse gradient's values start, after its rows
    passes: int
    bits: int
    copy: int
    share: int = 0
    shares: int = 1
    scratch: int = 0
    stride: int = 0
    past_cache: int = False


@kernel
def run(
    rounds: tuple[int, int, int, int],
    job: tuple[int, int, int, int, int],
    tasks: bytes,
    sources: bytes,
    updates: bytes | None,
    counts: "array[int]",
    values_tag: Tag,
    tag: Tag,
) -> bool:
    """Do two rounds of tasks, and count each table's rows. Return False for bad ids or offsets.

    `rounds` has the threads and the number of tasks of each. `job` has the address of the output's
    gradient, its rows and their pitch, and the address of the scratch, which starts with `room`
    bytes for each thread. Where `updates` is None, Numba leaves the optimizers out.
    """
    for turn in range(2):
        args = turn * rounds[1], job, tasks, sources, updates, counts, values_tag, tag
        if not spread(_do, rounds[2 * turn], rounds[2 * turn + 1], args):
            return False
    return True


@part
def _do(
    number: int,
    thread: int,
    done: int,
    job: tuple[int, int, int, int, int],
    tasks: bytes,
    sources: bytes,
    updates: bytes | None,
    counts: "array[int]",
    values_tag: Tag,
    tag: Tag,
) -> bool:
    at_values, batch, pitch, memory, room = job
    task = unpack(Task, tasks, done + number)
    source = unpack(Source, sources, task.place)
    scratch = memory + task.scratch + thread * task.stride
    width = source.width
    values = floats(at_values + source.column * values_tag.itemsize, values_tag)
    if task.passes:
        counts[task.number] = group(source, batch, task.passes, task.bits, scratch)
    count = counts[task.number]
    is_divided = source.mode == _MEAN and (source.offsets != 0 or source.length > 1)
    at_order, at_rows, at_starts, at_bags = lists(scratch, source.tokens)
    if is_divided or (pitch != width and source.length > 2):
        copy = floats(scratch + task.copy, values_tag)
        if task.passes and count > 0:
            _copy(source, batch, values, pitch, copy)
        values = copy
        pitch = width
    if count < 0 or not task.shares:
        return bool(count >= 0)

    if updates is not None:
        update = unpack(Update, updates, task.number)
        if not task.share:
            count_step(update)
    rows = integers(at_rows)
    starts = integers(at_starts)
    rule = task.rule
    row_bytes = width * tag.itemsize
    past_cache = task.past_cache != 0
    # A dense gradient is shared out by its rows, since most work is to clear them; else by tokens.
    total, marks = (source.size, rows) if rule == DENSE else (starts[count], starts)
    low = total * task.share // task.shares
    high = total * (task.share + 1) // task.shares
    addresses = at_order, at_bags, source.scales, source.winners
    for g in range(_first_from(marks, count, low), _first_from(marks, count, high)):
        row = rows[g]
        out = memory + thread * room
        if updates is None and rule == DENSE:
            out = source.table + row * row_bytes
            clear(source.table + low * row_bytes, out, past_cache)
            low = row + 1
        elif rule == SCATTERED:
            out = source.table + row * row_bytes
        elif rule == SPARSE:
            out = source.table + task.sums + g * row_bytes
            integers(source.table)[g] = row
        terms = values, pitch, addresses, starts[count], width, row
        column = 0
        begin = starts[g]
        end = starts[g + 1]
        while column + WIDE <= width:
            wide = _sum(terms, begin, end, column, WIDE, zeros(tag, WIDE))
            stream(floats(out, tag), column, WIDE, wide, past_cache)
            column += WIDE
        while column < width:
            few = _sum(terms, begin, end, column, width - column, zeros(tag, LANES))
            stream(floats(out, tag), column, width - column, few, past_cache)
            column += LANES
        if updates is not None:
            later = rows[g + ROWS_AHEAD if g + ROWS_AHEAD < count else g]
            step(update, floats(out, tag), width, row, later)
    if rule == DENSE:
        clear(source.table + low * row_bytes, source.table + high * row_bytes, past_cache)
    return True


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
    values, pitch, (at_order, at_bags, at_scales, at_winners), tokens, width, row = terms
    order = integers(at_order)
    bags = integers(at_bags)
    scales = floats(at_scales, zero)
    total = zero
    previous = -1
    while begin < end:
        block = zero
        stop = begin + BLOCK if begin + BLOCK < end else end
        while begin < stop:
            ahead = begin + _TOKENS_AHEAD
            own = order[begin]
            later = order[ahead if ahead < tokens else begin]
            if at_scales:
                prefetch(values, bags[later] * pitch + column, left, zero)
                block += load(values, bags[own] * pitch + column, left, zero) * scales[own]
            else:
                prefetch(values, later * pitch + column, left, zero)
                lanes = load(values, own * pitch + column, left, zero)
                if not at_winners:
                    block += lanes
                elif own != previous:
                    at = own * width + column
                    previous = own
                    block += where_equal(integers(at_winners), at, left, row, lanes)
            begin += 1
        total += block
    return total


@part
def _copy(source: Source, batch: int, values: Floats, pitch: int, out: Floats) -> None:
    """Copy a table's columns to where they are close together, and divide them for a mean."""
    ids = integers(source.ids)
    width = source.width
    zero = zeros(out, LANES)
    stop = 0
    for bag in range(batch):
        start = stop
        stop = end_of_bag(source, batch, bag)
        size = stop - start if source.mode == _MEAN else 1
        if source.mode == _MEAN and source.skipped >= 0:
            for token in range(start, stop):
                size -= ids[token] == source.skipped
        for column in range(0, width, LANES):
            prefetch(values, (bag + ROWS_AHEAD) * pitch + column, width - column, zero)
            lanes = load(values, bag * pitch + column, width - column, zero)
            lanes = lanes / float(size) if size > 1 else lanes
            store(out, bag * width + column, width - column, lanes)


@part
def _first_from(ascending: Integers, count: int, value: int) -> int:
    low = 0
    high = count
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
