"""What a lookup and its gradient consist of, and the checks of ids and offsets.

A call may have many tables, so its parts are lists with an item for each. Ids and offsets are
contiguous int64, and the ids may have any shape. Without offsets, bags are equally long. With
them, bag `b` starts at `offsets[b]`, and the last bag ends with the ids.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.errors import ArgumentError

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MODES = {"sum": 0, "mean": 1, "max": 2}  # PyTorch's numbers


class BadLookupError(ArgumentError, IndexError, RuntimeError):
    """Ids or offsets do not fit their table. It is also each of the errors that PyTorch raises."""


class Table(NamedTuple):
    """A layer's settings. `name` is for messages, and `skipped` is `padding_idx` or -1."""

    size: int
    width: int
    dtype: torch.dtype
    name: str
    skipped: int = -1
    strategy: str = "auto"
    sparse: bool = False
    by_frequency: bool = False
    mode: str = "sum"
    include_last_offset: bool = False


class Tables:
    """The settings of one call's tables, which have one dtype, laid out once for all such calls."""

    def __init__(self, each: tuple[Table, ...]) -> None:
        self.each = each
        self.dtype = each[0].dtype
        self.places = range(len(each))
        self.sizes = [table.size for table in each]
        self.widths = [table.width for table in each]
        self.modes = [MODES[table.mode] for table in each]
        self.skipped = [table.skipped for table in each]
        *self.columns, self.width = itertools.accumulate(self.widths, initial=0)
        self.any_max = MODES["max"] in self.modes
        self.any_mean = MODES["mean"] in self.modes
        self.any_by_frequency = any(table.by_frequency for table in each)
        self.capacities = (0,) * len(each)  # the tokens that the last backward plan had room for
        self.any_last_offset = any(table.include_last_offset for table in each)


@functools.lru_cache(256)
def tables_of(*each: Table) -> Tables:
    return Tables(each)


class Bags(NamedTuple):
    """A lookup of `batch` bags in each table. `factors` are per-sample weights."""

    tables: Tables
    weights: Sequence[Tensor]
    ids: Sequence[Tensor]
    offsets: Sequence[Tensor | None]
    factors: Sequence[Tensor | None]
    batch: int


class Terms(NamedTuple):
    """Tables' gradients that are not summed yet.

    `values` has a row for each bag, and the tables' columns side by side. A token contributes its
    bag's row: divided by the bag's size for a mean, and times its own of `scales`. For a maximum,
    it contributes only where `winners` has its id, and only if it is the bag's first with that id.
    """

    tables: Tables
    values: Tensor
    ids: Sequence[Tensor]
    offsets: Sequence[Tensor | None]
    scales: Sequence[Tensor | None]
    winners: Sequence[Tensor | None]


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def bags_for(
    tables: Tables,
    weights: Sequence[Tensor],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    factors: Sequence[Tensor | None],
) -> Bags:
    """Return the bags that layers' arguments describe. Ids past a last offset are in none."""
    if tables.any_last_offset:
        ids, offsets, factors = zip(*map(_trimmed, tables.each, ids, offsets, factors), strict=True)
    ids = [(t if t.dtype is torch.int64 else t.long()).contiguous() for t in ids]
    offsets = [t if t is None else t.long().contiguous() for t in offsets]
    factors = [t if t is None else t.contiguous() for t in factors]
    batches = [(i if o is None else o).shape[0] for i, o in zip(ids, offsets, strict=True)]
    if batches.count(batches[0]) < len(batches):
        check_batches([table.name for table in tables.each], batches)
    return Bags(tables, weights, ids, offsets, factors, batches[0])


def _trimmed(
    table: Table, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if offsets is None or not table.include_last_offset:
        return ids, offsets, factors
    if not len(offsets):
        raise BadLookupError(
            f"{table.name} got no offsets. With include_last_offset, give one more than bags."
        )
    end = int(offsets[-1])
    offsets = offsets[:-1]
    if not 0 <= end <= (ids.numel() if len(offsets) else 0):
        raise BadLookupError(_offsets_message(table, len(offsets), end, ids.numel()))
    return ids[:end], offsets, None if factors is None else factors[:end]


def as_sparse(rows: Tensor, sums: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        rows, sums, shape, device=sums.device, is_coalesced=True, check_invariants=False
    )


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def starts_of(ids: Tensor, offsets: Tensor | None, batch: int) -> Tensor:
    """Return the offset of each bag."""
    if offsets is not None:
        return offsets
    return torch.arange(batch, device=ids.device) * (ids.numel() // max(batch, 1))


def bag_of_each(ids: Tensor, offsets: Tensor | None, batch: int) -> Tensor:
    """Return the bag that each token is in."""
    later = starts_of(ids, offsets, batch)[1:]
    begun = later.new_zeros(ids.numel() + 1).index_add(0, later, torch.ones_like(later))
    return begun[:-1].cumsum(0)


def check_batches(names: Sequence[str], batches: Sequence[int]) -> None:
    for name, batch in zip(names, batches, strict=True):
        if batch != batches[0]:
            raise BadLookupError(
                f"{name} got a batch of {batch} bags. {names[0]} got {batches[0]}. Give every "
                "table one bag for each sample."
            )


def check_ids(table: Table, ids: Tensor) -> None:
    outside = (ids < 0) | (ids >= table.size)
    if outside.any():
        raise BadLookupError(
            f"{table.name} got id {ids[outside][0]}, which is out of range for its "
            f"{table.size:,} rows. Give ids from 0 to {table.size - 1:,}."
        )


def check_bags(table: Table, ids: Tensor, offsets: Tensor | None) -> None:
    check_ids(table, ids)
    if offsets is None:
        return
    if not len(offsets) and ids.numel():
        raise BadLookupError(
            f"{table.name} got {ids.numel():,} ids and no offsets. Give the start of each bag."
        )
    wrong = offsets > ids.numel()
    wrong[:1] |= offsets[:1] != 0
    wrong[1:] |= offsets[1:] < offsets[:-1]
    if wrong.any():
        place = int(wrong.nonzero()[0])
        raise BadLookupError(_offsets_message(table, place, int(offsets[place]), ids.numel()))


def _offsets_message(table: Table, place: int, offset: int, tokens: int) -> str:
    return (
        f"{table.name} got offsets[{place}] = {offset} for {tokens:,} ids. Give offsets that "
        "start at 0, never decrease and do not exceed the number of ids."
    )
