"""Sparse gradients of sharded tables, as parts of the buffers that they arrived in.

To make a sparse DTensor takes longer than to update a small table, so one is made only for whoever
reads a `.grad`.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from netwright.embedding._bags import Table, as_sparse
from netwright.embedding._cpu._buffers import empty_like
from netwright.embedding._cpu._jit import TAGS
from netwright.embedding._cpu._rows import add_pairs, pack_listed


class Rows(NamedTuple):
    """Ascending ids of one table and a row for each, at these addresses in two flat tensors."""

    at_ids: int
    at_values: int
    length: int
    table: Table
    all_ids: Tensor
    all_values: Tensor

    def packed(self) -> bytes:
        at_ids, at_values, length, table, _, _ = self
        return pack_listed(at_ids, at_values, length, table.size, table.width)

    def ids(self) -> Tensor:
        return _part(self.all_ids, self.at_ids, 1, self.length)

    def values(self) -> Tensor:
        return _part(self.all_values, self.at_values, self.length, self.table.width)

    def sparse(self) -> Tensor:
        return as_sparse(self.ids(), self.values(), self.table[:2])

    def gradient(self) -> Tensor:
        """Return them dense or sparse, as the table asks, in memory of their own."""
        return self.sparse().clone() if self.table.sparse else self.sparse().to_dense()


class RowSums(dict[Tensor, Rows]):
    """Gradients by weight. They add up to the bits that sparse tensors would."""

    def __iadd__(self, other: Self) -> Self:
        pairs: dict[tuple[torch.dtype, bool], dict[Tensor, tuple[Rows, Rows]]] = {}
        for weight, rows in other.items():
            if (own := self.setdefault(weight, rows)) is not rows:
                kind = rows.table.dtype, rows.all_values.is_cpu
                pair = (own, rows) if rows.table.sparse else (rows, own)  # a dense one goes first
                pairs.setdefault(kind, {})[weight] = pair
        for (_, is_cpu), alike in pairs.items():
            add = _added if is_cpu else _added_with_torch
            self.update(zip(alike, add([*alike.values()]), strict=True))
        return self

    def divide(self, divisor: int) -> None:
        for values in {id(rows.all_values): rows.all_values for rows in self.values()}.values():
            values.div_(divisor)


def _added(pairs: Sequence[tuple[Rows, Rows]]) -> Iterator[Rows]:
    """Yield each pair's sum, as rows of the first one's table."""
    most = [min(one.length + other.length, one.table.size) for one, other in pairs]
    tables = [one.table for one, _ in pairs]
    like = pairs[0][0]
    ids = empty_like(like.all_ids, sum(most))
    values = empty_like(like.all_values, _elements(most, tables))
    at_ids = ids.data_ptr()
    at_values = values.data_ptr()
    lengths = array("q", bytes(8 * len(pairs)))
    packed = b"".join([rows.packed() for pair in pairs for rows in pair])
    add_pairs(packed, lengths, at_ids, at_values, TAGS[values.dtype])
    values = values[: _elements(lengths, tables)]
    for length, table in zip(lengths, tables, strict=True):
        yield Rows(at_ids, at_values, length, table, ids, values)
        at_ids += 8 * length
        at_values += length * table.width * table.dtype.itemsize


def _added_with_torch(pairs: Sequence[tuple[Rows, Rows]]) -> Iterator[Rows]:
    for one, other in pairs:
        total = (one.sparse() + other.sparse()).coalesce()
        ids = total.indices().flatten()
        values = total.values().flatten()
        yield Rows(ids.data_ptr(), values.data_ptr(), len(ids), one.table, ids, values)


def _elements(lengths: Sequence[int], tables: Sequence[Table]) -> int:
    return sum([length * table.width for length, table in zip(lengths, tables, strict=True)])


def _part(flat: Tensor, address: int, rows: int, columns: int) -> Tensor:
    start = (address - flat.data_ptr()) // flat.itemsize
    return flat[start : start + rows * columns].view(rows, columns)
