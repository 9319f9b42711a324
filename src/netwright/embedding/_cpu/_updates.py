"""The optimizers' CPU kernel. A step passes once over each row, and rows are independent.

The backward kernel calls the same `step`, so an update has the same bits there.
"""

from typing import NamedTuple

import torch

from netwright.embedding._cpu._jit import TAGS, Tag, kernel, packer, part, spread, unpack
from netwright.embedding._cpu._rows import Listed
from netwright.embedding._cpu._simd import (
    Floats,
    add_lanes,
    floats,
    integers,
    load,
    prefetch,
    sqrt,
    store,
    zeros,
)
from netwright.embedding._cpu._vector_ir import LANES

# What becomes of a row's summed gradient: it is kept in one of three layouts, or it is applied.
# `SCATTERED` is `DENSE` with the other rows left as they are.
DENSE, SPARSE, SCATTERED, ADAM, ADAGRAD, ROWWISE_ADAGRAD = range(6)
ROWS_AHEAD = 8  # between the request for a row and its use
_SINGLE = TAGS[torch.float32]


class Update(NamedTuple):
    """An optimizer's rule, with the addresses and numbers that it needs for one table."""

    rule: int
    table: int
    squares: int
    means: int
    counter: int  # a float32 that counts the steps, or 0
    rate: float
    eps: float
    sign: float
    gain: float
    square_gain: float


pack_update = packer(Update)


@kernel
def update_all(
    threads: int, shares: int, updates: bytes, gradients: bytes, count: int, tag: Tag
) -> None:
    """Apply `count` coalesced `Listed`. Each task takes one of `shares` of every table's rows."""
    spread(_update_share, threads, shares, (shares, updates, gradients, count, tag))


@part
def _update_share(
    share: int, thread: int, shares: int, updates: bytes, gradients: bytes, count: int, tag: Tag
) -> bool:
    for place in range(count):
        update = unpack(Update, updates, place)
        at_ids, at_values, length, _, width = unpack(Listed, gradients, place)
        if not share:
            count_step(update)
        rows = integers(at_ids)
        stop = length * (share + 1) // shares
        for g in range(length * share // shares, stop):
            gradient = floats(at_values + g * width * tag.itemsize, tag)
            later = rows[g + ROWS_AHEAD if g + ROWS_AHEAD < stop else g]
            step(update, gradient, width, rows[g], later)
    return True


@part
def count_step(update: Update) -> None:
    if update.counter:
        floats(update.counter, _SINGLE)[0] += 1


@part
def step(update: Update, gradient: Floats, width: int, row: int, later: int) -> None:
    """Update `row` of the table by the one row at `gradient`, and start to fetch row `later`."""
    rate = update.rate
    eps = update.eps
    zero = zeros(gradient, LANES)
    table = floats(update.table, gradient)
    squares = floats(update.squares, gradient)
    first = row * width
    ahead = (later - row) * width
    one = zeros(gradient, 1)
    if update.rule == ROWWISE_ADAGRAD:
        total = zero
        prefetch(squares, later, 1, one)
        for column in range(0, width, LANES):
            prefetch(table, first + column + ahead, 1, one)
            slope = load(gradient, column, width - column, zero)
            total += slope * slope
        sum_ = one + (add_lanes(load(squares, row, 1, one)) + add_lanes(total) / width)
        store(squares, row, 1, sum_)
        scale = add_lanes((one + rate) / (sqrt(sum_) + eps))
        for column in range(0, width, LANES):
            at = first + column
            left = width - column
            change = load(gradient, column, left, zero) * scale
            store(table, at, left, load(table, at, left, zero) - change)
        return
    means = floats(update.means, gradient)
    is_adam = update.rule == ADAM
    sign = update.sign
    gain = update.gain
    square_gain = update.square_gain
    for column in range(0, width, LANES):
        at = first + column
        left = width - column
        prefetch(table, at + ahead, 1, one)
        prefetch(squares, at + ahead, 1, one)
        slope = load(gradient, column, left, zero)
        square = load(squares, at, left, zero)
        if is_adam:
            prefetch(means, at + ahead, 1, one)
            slope = slope * sign
            mean = load(means, at, left, zero)
            square += (slope * slope - square) * square_gain
            slope = mean + (slope - mean) * gain
            store(means, at, left, slope)
        else:
            square += slope * slope
        store(squares, at, left, square)
        store(table, at, left, load(table, at, left, zero) - slope / (sqrt(square) + eps) * rate)
