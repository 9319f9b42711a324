"""Plan and launch the CPU kernel: sum many tables' gradients, or update many tables, at once.

A table is one task, so that its sort and its sums stay in one core's cache, and the costliest
goes first. One that would hold up the other threads is only grouped then, and shared out after.
A plan is kept, and serves every later step whose token counts round up to the same powers of two.
"""

import functools
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwright.embedding import _backward, _buffers
from netwright.embedding._backward import Task
from netwright.embedding._bags import Tables, Terms, check_ids, check_offsets
from netwright.embedding._grouping import Source, digits, scratch_bytes
from netwright.embedding._jit import (
    TAGS,
    TASKS_PER_THREAD,
    Records,
    addresses,
    thread_count,
    threads_for,
)
from netwright.embedding._lanes import CACHE_LINE
from netwright.embedding._updates import ADAGRAD, ADAM, DENSE, ROWWISE_ADAGRAD, SPARSE, Target

Fields = tuple[int, int, *tuple[float, ...]]  # those of a `Target`, which takes longer to make

# How often each rule moves a touched row to or from memory.
_MOVES = {DENSE: 0, SPARSE: 1, ADAM: 6, ADAGRAD: 4, ROWWISE_ADAGRAD: 2}
_GROUPING_COST = 64  # grouping a token takes as long as moving about this many bytes
_SOURCES, _TARGETS, _TASKS = Records(Source), Records(Target), Records(Task)
_NO_SOURCES = _SOURCES.of_columns(tokens=[0])
_NO_STEP = (0,) * (len(Target._fields) - 4)
_ALIGNING = CACHE_LINE // 2  # any multiple of this many rows is a whole number of cache lines


class _Plan(NamedTuple):
    """Rounds of tasks with their threads, the bytes of scratch, and each thread's `room` in it."""

    rounds: list[tuple[int, Sequence[Task]]]
    scratch: int
    room: int


def sum_rows(terms: Terms, places: Sequence[int]) -> list[tuple[Tensor | None, Tensor]]:
    """Return a sparse table's touched rows [1, n] and their sums, or None and a dense table."""
    dtype, tables, end = terms.tables.dtype, terms.tables.each, 0
    spans = []  # sparse gradients share one buffer, with room for every token to be a new row
    for place in places:
        table, tokens = tables[place], terms.ids[place].numel()
        most = (tokens if tokens < table.size else table.size) + _ALIGNING if table.sparse else 0
        most -= most % _ALIGNING
        spans.append((table, end, end + 8 * most))
        end += most * (8 + table.width * dtype.itemsize)
    memory, base = _buffers.raw(end)
    dense = [None if t.sparse else _buffers.empty((t.size, t.width), dtype) for t, _, _ in spans]
    targets: list[Fields] = [
        (SPARSE, table.width, base + sums, base + rows, *_NO_STEP)
        if whole is None
        else (DENSE, table.width, whole.data_ptr(), 0, *_NO_STEP)
        for (table, rows, sums), whole in zip(spans, dense, strict=True)
    ]
    counts, view = apply_terms(targets, terms, places), _buffers.view
    return [
        (
            view(memory, rows, (1, count), torch.int64),
            view(memory, sums, (count, table.width), dtype),
        )
        if whole is None
        else (None, whole)
        for (table, rows, sums), whole, count in zip(spans, dense, counts, strict=True)
    ]


def apply_terms(targets: list[Fields], terms: Terms, places: Sequence[int]) -> list[int]:
    """Sum the terms of each place for its target, and return how many rows each has."""
    tables, values, ids, offsets, scales, winners = terms
    first, itemsize, tokens = values.data_ptr(), values.itemsize, [*map(Tensor.numel, ids)]
    pitch, batch = values.stride(0), values.size(0)
    sources = _SOURCES.of_columns(
        values=[first + column * itemsize for column in tables.columns],
        pitch=repeat(pitch),
        batch=repeat(batch),
        ids=map(Tensor.data_ptr, ids),
        tokens=tokens,
        offsets=addresses(offsets),
        scales=addresses(scales),
        winners=addresses(winners),
        size=tables.sizes,
        mode=tables.modes,
        skipped=tables.skipped,
    )
    work = [(t[0], p, (tokens[p] - 1).bit_length()) for t, p in zip(targets, places, strict=True)]
    column_bytes = itemsize << (batch - 1).bit_length()
    plan = _plan_terms(tables, tuple(work), pitch, column_bytes, thread_count())
    counts = _run(plan, sources, targets, [0] * len(targets), values.dtype, tables.dtype)
    if -1 in counts:  # changed since the lookup, in a way that autograd cannot see
        place = places[counts.index(-1)]
        check_offsets(tables.each[place], ids[place], offsets[place])
        check_ids(tables.each[place], ids[place])
    return counts


def apply_sums(targets: list[Fields], counts: list[int], dtype: torch.dtype) -> None:
    """Take steps whose gradients are summed already, and have `counts` rows: at least one."""
    work = [
        (t[0], t[1], (count - 1).bit_length()) for t, count in zip(targets, counts, strict=True)
    ]
    plan = _plan_sums(tuple(work), dtype.itemsize, thread_count())
    _run(plan, _NO_SOURCES, targets, counts, dtype, dtype)


def _run(
    plan: _Plan,
    sources: Sequence[Source],
    targets: list[Fields],
    counts: list[int],
    values_dtype: torch.dtype,
    dtype: torch.dtype,
) -> list[int]:
    _memory, base = _buffers.raw(plan.scratch) if plan.scratch else (None, 0)
    found = np.array(counts, np.int64)
    args = sources, _TARGETS.of_rows(targets), found, base, plan.room
    for threads, tasks in plan.rounds:
        _backward.run(threads, tasks, *args, TAGS[values_dtype], TAGS[dtype])
    counts = found.tolist()
    return counts


@functools.lru_cache(256)
def _plan_terms(
    tables: Tables,
    work: tuple[tuple[int, int, int], ...],
    pitch: int,
    column_bytes: int,
    threads: int,
) -> _Plan:
    """`work` has each target's rule, its table's place, and the bits in its count of tokens."""
    tasks, costs, needs = [], [], []
    for target, (rule, place, magnitude) in enumerate(work):
        table, tokens = tables.each[place], 1 << magnitude
        row_bytes = table.width * tables.dtype.itemsize
        rows = table.size if rule == DENSE else min(table.size, tokens) * _MOVES[rule]
        passes, bits = digits(table.size, tokens, table.strategy)
        copy = _whole_lines(scratch_bytes(tokens, bits))
        copied = column_bytes * table.width if table.mode == "mean" or pitch != table.width else 0
        costs.append(rows * row_bytes + tokens * (row_bytes // 2 + _GROUPING_COST) + copied)
        needs.append(copy + _whole_lines(copied))
        tasks.append(Task(target, place, passes, bits, 0, 1, 0, 0, copy, rule in (DENSE, SPARSE)))
    room = _whole_lines(max(tables.widths) * tables.dtype.itemsize) + CACHE_LINE
    return _share_out(tasks, costs, needs, room, threads)


@functools.lru_cache(256)
def _plan_sums(work: tuple[tuple[int, int, int], ...], itemsize: int, threads: int) -> _Plan:
    """`work` has each target's rule, its width, and the bits in its count of rows."""
    costs = [(_MOVES[rule] + 1) * width * itemsize << magnitude for rule, width, magnitude in work]
    tasks = [Task(target, 0, 0, 0, 0, 1, 0, 0, 0, False) for target in range(len(work))]
    return _share_out(tasks, costs, [0] * len(work), 0, threads)


def _share_out(
    tasks: list[Task], costs: list[int], needs: list[int], room: int, available: int
) -> _Plan:
    """Order whole tables' tasks by cost, split the large ones, and give each its scratch."""
    total = sum(costs)
    threads = threads_for(total, available)
    largest_whole = total if threads == 1 else total // (2 * threads)
    stride = max([n for n, cost in zip(needs, costs, strict=True) if cost <= largest_whole] or [0])
    start, end = threads * room, threads * (room + stride)
    first: list[Task] = []
    second: list[Task] = []
    for cost, need, task in sorted(zip(costs, needs, tasks, strict=True), reverse=True):
        if total <= 2 * _buffers.LARGER_THAN_CACHE:
            task = task._replace(past_cache=False)
        if cost <= largest_whole:
            first.append(task._replace(scratch=start, stride=stride))
            continue
        task, shares = task._replace(scratch=end), -(-TASKS_PER_THREAD * threads * cost // total)
        if task.passes:
            first.append(task._replace(shares=0))
        (second if task.passes else first).extend(
            task._replace(passes=0, share=share, shares=shares) for share in range(shares)
        )
        end += need
    rounds = [(min(threads, len(some)), _TASKS.of_rows(some)) for some in (first, second) if some]
    return _Plan(rounds, end, room)


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE
