"""What a kernel does with a row's summed gradient: keep it, or take an optimizer's step.

A step passes once over its row, and asks for a later row meanwhile. Rows are independent.
"""

from typing import NamedTuple

from netwright.embedding._jit import part
from netwright.embedding._lanes import (
    LANES,
    Floats,
    add_lanes,
    floats,
    load,
    prefetch,
    sqrt,
    store,
    zeros,
)

DENSE, SPARSE, ADAM, ADAGRAD, ROWWISE_ADAGRAD = range(5)


class Target(NamedTuple):
    """A rule, with the addresses and numbers that it needs.

    `out` is the gradient for `DENSE` and `SPARSE`, and the table for a step. `SPARSE` lists its
    rows at `rows`. A step finds a gradient that is summed already in `rows` and `sums`, and adds
    one to the float32 at `counter`, if there is one.
    """

    rule: int
    width: int
    out: int
    rows: int
    sums: int
    squares: int
    means: int
    counter: int
    rate: float
    eps: float
    sign: float
    gain: float
    square_gain: float


@part
def step(target: Target, gradient: Floats, row: int, later: int) -> None:
    """Update `row` of the table by the one row at `gradient`."""
    width, rate, eps, zero = target.width, target.rate, target.eps, zeros(gradient, LANES)
    table, squares = floats(target.out, gradient), floats(target.squares, gradient)
    first, ahead, one = row * width, (later - row) * width, zeros(gradient, 1)
    if target.rule == ROWWISE_ADAGRAD:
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
            at, left = first + column, width - column
            change = load(gradient, column, left, zero) * scale
            store(table, at, left, load(table, at, left, zero) - change)
        return
    means, is_adam = floats(target.means, gradient), target.rule == ADAM
    sign, gain, square_gain = target.sign, target.gain, target.square_gain
    for column in range(0, width, LANES):
        at, left = first + column, width - column
        prefetch(table, at + ahead, 1, one)
        prefetch(squares, at + ahead, 1, one)
        slope, square = load(gradient, column, left, zero), load(squares, at, left, zero)
        if is_adam:
            prefetch(means, at + ahead, 1, one)
            slope, mean = slope * sign, load(means, at, left, zero)
            square += (slope * slope - square) * square_gain
            slope = mean + (slope - mean) * gain
            store(means, at, left, slope)
        else:
            square += slope * slope
        store(squares, at, left, square)
        store(table, at, left, load(table, at, left, zero) - slope / (sqrt(square) + eps) * rate)
