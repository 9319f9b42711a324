"""The traffic of one call of sharded tables: its distinct rows, and their gradients.

A rank adds up the same numbers in the same order as an unsharded call does. However many tables
there are, the call takes three all-to-alls (counts, ids and rows), and its backward pass one.

Either pass has one flat buffer: first the rows that this rank needs, as `Routes` lays them out,
then those that the other ranks need from it. What it needs from itself is never sent or copied.
"""

import functools
from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from netwright._private.torch.dtensors import local_of
from netwright.embedding._bags import BadLookupError, Bags, Table, Tables, Terms, tables_of
from netwright.embedding._cpu._buffers import empty_like
from netwright.embedding._cpu._forward import gather_listed
from netwright.embedding._cpu._plan import scatter_rows
from netwright.embedding._cpu._routing import Counts, Routes, running_starts
from netwright.embedding._gradient import summed
from netwright.embedding._row_sums import Rows


class Exchange:
    """Every rank makes one at the same time, or else calls `fail`."""

    def __init__(self, bags: Bags, routes: Routes) -> None:
        self.weights = bags.weights
        self._held = [*map(local_of, bags.weights)]
        self.tables = _of_holder(bags.tables, *[held.shape[0] for held in self._held])
        device = self._held[0].device
        relative = routes.starts - running_starts(routes.lengths)[:, None] - routes.remote.start
        header = _swap_headers(np.column_stack([routes.lengths, routes.counts, relative]), device)
        lengths = header[:, 0]
        self._counts = header[:, 1 : 1 + len(self._held)]
        self._ids = routes.rows.new_empty(int(self._counts.sum()), device=device)
        asked = self._counts.sum(1).tolist(), routes.counts.sum(1).tolist()
        dist.all_to_all_single(self._ids, routes.rows.to(device), *asked)

        self._needed = routes.remote, routes.lengths.tolist()
        self._served = slice(routes.end, routes.end + int(lengths.sum())), lengths.tolist()
        self._starts = header[:, -len(self._held) :] + running_starts(lengths)[:, None] + routes.end
        self._starts[dist.get_rank()] = routes.starts[dist.get_rank()]

    def fetch(self, bags: Bags, slots: Sequence[Tensor]) -> Bags:
        """Return the same lookup in the rows that it needs, which come from their holders."""
        buffer = empty_like(self._held[0], self._served[0].stop)
        buffer[: self._needed[0].start] = 0
        requests = [*chain(*self._requests(buffer))]
        held = self._held * len(self._counts)
        if not gather_listed(held, b"".join(map(Rows.packed, requests)), buffer.nbytes, False):
            for weight, rows in zip(held, requests, strict=True):
                torch.index_select(weight.detach(), 0, rows.ids()[0], out=rows.values())
        _swap(buffer, self._needed, self._served)

        widths = bags.tables.widths
        tables = _of_fetched(bags.tables, (self._served[0].start // min(widths)).bit_length())
        matrices = {width: _as_matrix(buffer, width) for width in set(widths)}
        weights = [matrices[width] for width in widths]
        return Bags(tables, weights, slots, bags.offsets, bags.factors, bags.batch)

    def send_back(self, terms: Terms | None, places: Sequence[int]) -> list[list[Rows]]:
        """Sum this rank's gradient of each fetched row. Return what each rank has for its own."""
        buffer = empty_like(self._held[0], self._served[0].stop)
        if terms and buffer.is_cpu:
            scatter_rows(terms, places, buffer)
        elif terms:
            for gradient in summed(terms, places):
                _as_matrix(buffer, gradient.shape[1])[gradient.indices()[0]] = gradient.values()
        _swap(buffer, self._served, self._needed)
        return self._requests(buffer)

    def _requests(self, buffer: Tensor) -> list[list[Rows]]:
        """Return the rows that each rank has asked of each table."""
        at_ids = self._ids.data_ptr() + 8 * running_starts(self._counts)
        at_values = buffer.data_ptr() + buffer.itemsize * self._starts
        return [
            [*map(Rows, *of_rank, self.tables, repeat(self._ids), repeat(buffer))]
            for of_rank in np.array([at_ids, at_values, self._counts]).swapaxes(0, 1).tolist()
        ]


def fail(error: Exception, tables: int, device: torch.device) -> None:
    """Take the place of an `Exchange` on a rank whose arguments are wrong. All ranks raise."""
    _swap_headers(np.full((dist.get_world_size(), 1 + 2 * tables), -1), device, error)


def _swap_headers(header: Counts, device: torch.device, error: Exception | None = None) -> Counts:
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


def _swap(buffer: Tensor, into: tuple[slice, list[int]], out_of: tuple[slice, list[int]]) -> None:
    """Each side is a part of the buffer, with the length of each rank's share of it."""
    dist.all_to_all_single(buffer[into[0]], buffer[out_of[0]], into[1], out_of[1])


def _as_matrix(flat: Tensor, width: int) -> Tensor:
    return flat.as_strided((len(flat) // width, width), (width, 1))


@functools.lru_cache(256)
def _of_holder(tables: Tables, *sizes: int) -> list[Table]:
    return [table._replace(size=size) for table, size in zip(tables.each, sizes, strict=True)]


@functools.lru_cache(256)
def _of_fetched(tables: Tables, bits: int) -> Tables:
    """Their size is rounded up, so that plans can be kept."""
    return tables_of(
        *(t._replace(size=1 << bits, skipped=min(t.skipped, 0), sparse=True) for t in tables.each)
    )
