"""Plan and launch the CPU backward kernel, which sums or applies many tables' gradients at once.

A table is one task, so that its sort and its sums stay in one core's cache, and the costliest
goes first. One that would hold up the other threads is only grouped then, and shared out after.
A plan is kept, and serves every later step that has about as many tokens.
"""

import functools
from array import array
from collections.abc import Iterable, Sequence
from itertools import repeat, starmap
from operator import le
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.embedding._bags import Tables, Terms, as_sparse, check_bags
from netwright.embedding._cpu import _backward, _buffers
from netwright.embedding._cpu._backward import Task
from netwright.embedding._cpu._grouping import digits, scratch_bytes
from netwright.embedding._cpu._jit import TAGS, packer, thread_count, threads_and_tasks
from netwright.embedding._cpu._sources import pack_sources
from netwright.embedding._cpu._updates import (
    ADAGRAD,
    ADAM,
    DENSE,
    ROWWISE_ADAGRAD,
    SCATTERED,
    SPARSE,
)
from netwright.embedding._cpu._vector_ir import CACHE_LINE

# How often each rule moves a touched row to or from memory.
MOVES = {DENSE: 1, SPARSE: 1, SCATTERED: 1, ADAM: 6, ADAGRAD: 4, ROWWISE_ADAGRAD: 2}
_GROUPING_COST = 64  # grouping a token takes as long as moving about this many bytes
_pack_task = packer(Task)


class _Plan(NamedTuple):
    """The arguments of `run`, and the layout of the one buffer that sparse gradients share."""

    rounds: tuple[int, int, int, int]
    tasks: bytes
    scratch: int
    room: int
    spans: list[tuple[int, int, int]]  # for each, its place and the offsets of its rows and sums
    buffer: int


def sum_rows(terms: Terms, places: Sequence[int]) -> list[Tensor]:
    """Return the gradients of the tables at these places."""
    tables = terms.tables
    tokens, plan = _planned(terms, places, None)
    memory, base = _buffers.raw(plan.buffer)
    starts = [0] * len(tokens)
    dense = {}
    for place, rows, sums in plan.spans:
        starts[place] = base + rows
        if sums < 0:
            dense[place] = _buffers.empty(tables.each[place][:2], tables.dtype)
            starts[place] = dense[place].data_ptr()
    counts = _run(plan, terms, tokens, starts, None)
    return [
        dense[place]
        if sums < 0
        else as_sparse(
            _buffers.view(memory, rows, (1, count), torch.int64),
            _buffers.view(memory, sums, (count, tables.widths[place]), tables.dtype),
            tables.each[place][:2],
        )
        for (place, rows, sums), count in zip(plan.spans, counts, strict=True)
    ]


def apply_terms(terms: Terms, places: Sequence[int], rules: Sequence[int], updates: bytes) -> None:
    """Sum the terms of each place, and apply them by its `Update`, which has this rule."""
    tokens, plan = _planned(terms, places, tuple(rules))
    _run(plan, terms, tokens, repeat(0), updates)


def scatter_rows(terms: Terms, places: Sequence[int], out: Tensor) -> None:
    """Write each touched row's sum to that row of `out`, seen as a matrix of its table's width."""
    tokens, plan = _planned(terms, places, (SCATTERED,) * len(places))
    _run(plan, terms, tokens, repeat(out.data_ptr()), None)


def _planned(
    terms: Terms, places: Sequence[int], rules: tuple[int, ...] | None
) -> tuple[list[int], _Plan]:
    """Return each table's number of tokens, and a plan with room for them."""
    tables = terms.tables
    values = terms.values
    tokens = [*map(Tensor.numel, terms.ids)]
    capacities = tables.capacities
    if not all(map(le, tokens, capacities)) or sum(capacities) > 2 * sum(tokens):
        capacities = tables.capacities = tuple(
            kept if count <= kept <= 2 * count else _buffers.rounded_up(count)
            for count, kept in zip(tokens, capacities, strict=True)
        )
    column_bytes = _buffers.rounded_up(values.shape[0]) * values.itemsize
    return tokens, _plan(tables, tuple(places), rules, capacities, column_bytes, thread_count())


def _run(
    plan: _Plan, terms: Terms, tokens: list[int], starts: Iterable[int], updates: bytes | None
) -> Sequence[int]:
    """Launch the kernel, and return how many rows each planned table has."""
    tables, values, ids, offsets, *optional = terms
    batch = values.shape[0]
    counts = array("q", bytes(8 * len(plan.spans)))
    sources = pack_sources(tables, starts, batch, tokens, ids, offsets, *optional)
    scratch = _buffers.take(plan.scratch)
    tags = TAGS[values.dtype], TAGS[tables.dtype]
    job = values.data_ptr(), batch, values.stride()[0], scratch.address, plan.room
    are_valid = _backward.run(plan.rounds, job, plan.tasks, sources, updates, counts, *tags)
    _buffers.give_back(scratch)
    if not are_valid:  # changed since the lookup, in a way that autograd cannot see
        place = plan.spans[counts.index(-1)][0]
        check_bags(tables.each[place], ids[place], offsets[place])
    return counts


@functools.lru_cache(256)
def _plan(
    tables: Tables,
    places: tuple[int, ...],
    rules: tuple[int, ...] | None,
    capacities: tuple[int, ...],
    column_bytes: int,
    threads: int,
) -> _Plan:
    """Without `rules`, each gradient is kept, dense or sparse as its table asks."""
    work = []
    spans = []
    end = written = 0
    for number, place in enumerate(places):
        table = tables.each[place]
        tokens = capacities[place]
        rule = rules[number] if rules else SPARSE if table.sparse else DENSE
        row_bytes = table.width * tables.dtype.itemsize
        rows = table.size if rule == DENSE else min(table.size, tokens)
        sums = _whole_lines(8 * rows)
        spans.append((place, end, end + sums if rule == SPARSE else -1))
        end += sums + _whole_lines(rows * row_bytes) if rule == SPARSE else 0
        written += 0 if rules else rows * row_bytes
        passes, bits = digits(table.size, tokens, table.strategy)
        copy = _whole_lines(scratch_bytes(tokens, passes, bits))
        cost = rows * row_bytes * MOVES[rule] + tokens * (row_bytes // 2 + _GROUPING_COST)
        need = copy + _whole_lines(column_bytes * table.width)
        work.append((cost, need, Task(place, number, rule, sums, passes, bits, copy)))
    past_cache = written > _buffers.LARGER_THAN_CACHE
    work = [(cost, need, task._replace(past_cache=past_cache)) for cost, need, task in work]
    room = _whole_lines(max(tables.widths) * tables.dtype.itemsize) + CACHE_LINE
    return _Plan(*_share_out(work, room, threads), room, spans, end)


def _share_out(
    work: list[tuple[int, int, Task]], room: int, available: int
) -> tuple[tuple[int, int, int, int], bytes, int]:
    """Order tables' tasks by cost, split the large ones, and give each the scratch it needs."""
    total = sum(cost for cost, _, _ in work)
    threads, tasks = threads_and_tasks(total, available)
    largest_whole = total if threads == 1 else total // (2 * threads)
    stride = max((need for cost, need, _ in work if cost <= largest_whole), default=0)
    start = threads * room
    end = threads * (room + stride)
    first: list[Task] = []
    second: list[Task] = []
    for cost, need, task in sorted(work, reverse=True):
        if cost <= largest_whole:
            first.append(task._replace(scratch=start, stride=stride))
            continue
        shares = -(-tasks * cost // total)
        first.append(task._replace(scratch=end, shares=0))
        second += [
            task._replace(scratch=end, passes=0, share=share, shares=shares)
            for share in range(shares)
        ]
        end += need
    rounds = min(threads, len(first)), len(first), min(threads, len(second)), len(second)
    return rounds, b"".join(starmap(_pack_task, first + second)), end


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE
