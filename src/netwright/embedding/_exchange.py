"""The traffic of one call of sharded tables: its distinct rows, and their gradients.

A rank adds up the same numbers in the same order as an unsharded call does. However many tables
there are, the call takes three all-to-alls (counts, ids and rows), and its backward pass one.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from netwright._private.torch import local_of
from netwright.embedding._bags import (
    BadLookupError,
    Bags,
    Table,
    Tables,
    Terms,
    exact_dtype,
    indices_of,
    tables_of,
)
from netwright.embedding._cpu import _buffers
from netwright.embedding._cpu._forward import gather_into
from netwright.embedding._cpu._plan import scatter_rows
from netwright.embedding._cpu._routing import Counts, Routes, running_starts
from netwright.embedding._gradient import summed


class Exchange:
    """Every rank makes one at the same time, or else calls `fail`."""

    def __init__(self, bags: Bags, routes: Routes) -> None:
        self.weights = bags.weights
        self._held = [*map(local_of, bags.weights)]
        self._tables = _of_holder(bags.tables, *map(len, self._held))
        device = self._held[0].device
        self._bounds = routes.bounds
        relative = routes.starts - routes.bounds[:-1, None]
        header = _swap_headers(np.c_[np.diff(routes.bounds), routes.counts, relative], device, None)
        self._lengths = header[:, 0]
        self._counts, starts = np.hsplit(header[:, 1:], 2)

        asked = routes.rows.new_empty(self._counts.sum(), device=device)
        _swap(asked, routes.rows.to(device), self._counts.sum(1), routes.counts.sum(1))
        # The requests come by rank. The kernels take them by table.
        totals = self._counts.sum(0).tolist()
        self._ids = asked[self._by_table(running_starts(self._counts), 1)].split_with_sizes(totals)
        starts = starts + running_starts(self._lengths)[:, None]
        self._positions = self._by_table(starts, self._tables.widths).split_with_sizes(totals)

    def fetch(self, bags: Bags, slots: list[Tensor]) -> Bags:
        """Return the same lookup in the rows that it needs, which come from their holders."""
        answers = self._empty(self._lengths.sum())
        if not gather_into(answers, self._tables, self._held, self._ids, self._positions, False):
            for weight, ids, positions in zip(self._held, self._ids, self._positions, strict=True):
                answers[indices_of(positions, weight.shape[1])] = weight[ids]
        rows = self._empty(self._bounds[-1])
        rows[: self._bounds[0]] = 0
        _swap(rows[self._bounds[0] :], answers, np.diff(self._bounds), self._lengths)

        tables = _of_fetched(bags.tables, (len(rows) // min(bags.tables.widths)).bit_length())
        matrices = {width: _as_matrix(rows, width) for width in set(tables.widths)}
        weights = [matrices[width] for width in tables.widths]
        slots = slots if rows.is_cpu else [each.to(rows.device) for each in slots]
        return Bags(tables, weights, slots, bags.offsets, bags.factors, bags.batch)

    def send_back(self, terms: Terms | None, places: Sequence[int]) -> Tensor:
        """Sum this rank's gradient of each fetched row, and return what the ranks send here."""
        sums = self._empty(self._bounds[-1])
        if terms and sums.is_cpu:
            scatter_rows(terms, places, sums)
        elif terms:
            for gradient in summed(terms, places):
                _as_matrix(sums, gradient.shape[1])[gradient.indices()[0]] = gradient.values()
        received = self._empty(self._lengths.sum())
        _swap(received, sums[self._bounds[0] :], self._lengths, np.diff(self._bounds))
        return received

    def terms(self, received: Tensor, rank: int | None) -> Terms:
        """Return the terms of this rank's rows: those from one rank, or else the mean of all."""
        ids: Sequence[Tensor] = self._ids
        positions: Sequence[Tensor] = self._positions
        if rank is not None:
            counts = self._counts.T.tolist()
            ids = [t.split_with_sizes(n)[rank] for t, n in zip(ids, counts, strict=True)]
            positions = [
                t.split_with_sizes(n)[rank] for t, n in zip(positions, counts, strict=True)
            ]
        tokens = [*map(Tensor.numel, ids)]
        scale = 1 / len(self._counts) if rank is None else 1
        scales = received.new_full([sum(tokens)], scale, dtype=exact_dtype(received.dtype))
        nothing = [None] * len(ids)
        return Terms(
            self._tables,
            received[None],
            ids,
            nothing,
            scales.split_with_sizes(tokens),
            nothing,
            positions,
        )

    def _by_table(self, starts: Counts, steps: int | list[int]) -> Tensor:
        """For each table, then each rank, count from its start in its table's steps."""
        counts = self._counts.T.ravel()
        strides = np.broadcast_to(steps, starts.shape).T.ravel()
        bases = starts.T.ravel() - running_starts(counts) * strides
        numbers = bases.repeat(counts) + np.arange(counts.sum()) * strides.repeat(counts)
        return torch.from_numpy(numbers).to(self._held[0].device)

    def _empty(self, size: int) -> Tensor:
        like = self._held[0]
        return _buffers.empty((int(size),), like.dtype) if like.is_cpu else like.new_empty(size)


def fail(error: Exception, tables: int, device: torch.device) -> None:
    """Take the place of an `Exchange` on a rank whose arguments are wrong. All ranks raise."""
    _swap_headers(np.full((dist.get_world_size(), 1 + 2 * tables), -1), device, error)


def _swap_headers(header: Counts, device: torch.device, error: Exception | None) -> Counts:
    sent = torch.from_numpy(header).to(device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    header = received.cpu().numpy()
    if header[:, 0].min() < 0:
        messages = [None] * len(header)
        dist.all_gather_object(messages, str(error))
        rank = header[:, 0].argmin()
        raise BadLookupError(f"Rank {rank}: {messages[rank]}") from error
    return header


def _swap(received: Tensor, sent: Tensor, received_sizes: Counts, sent_sizes: Counts) -> None:
    dist.all_to_all_single(received, sent, received_sizes.tolist(), sent_sizes.tolist())


def _as_matrix(flat: Tensor, width: int) -> Tensor:
    return flat.as_strided((len(flat) // width, width), (width, 1))


@functools.lru_cache(256)
def _of_holder(tables: Tables, *sizes: int) -> Tables:
    each = zip(tables.each, sizes, strict=True)
    return tables_of(*(Table(size, *table[1:4], sparse=table.sparse) for table, size in each))


@functools.lru_cache(256)
def _of_fetched(tables: Tables, bits: int) -> Tables:
    """Their size is rounded up, so that plans can be kept."""
    return tables_of(
        *(t._replace(size=1 << bits, skipped=min(t.skipped, 0), sparse=True) for t in tables.each)
    )
