"""A table and its bags as the CPU kernels see them: one record of addresses and sizes."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import floordiv
from typing import NamedTuple

from torch import Tensor

from netwright.embedding._bags import Tables
from netwright.embedding._cpu._jit import packer, part
from netwright.embedding._cpu._simd import integers


class Source(NamedTuple):
    """An address is 0 for None. `table` is the weights in a lookup, and else their gradient."""

    table: int
    ids: int
    tokens: int
    length: int  # of each bag, if there are no offsets
    offsets: int
    scales: int
    winners: int
    size: int
    width: int
    column: int
    mode: int
    skipped: int


_pack = packer(Source)


def pack_sources(
    tables: Tables,
    starts: Iterable[int],
    batch: int,
    tokens: Sequence[int],
    ids: Sequence[Tensor],
    *optional: Sequence[Tensor | None] | None,
) -> bytes:
    """Return each table's `Source`. `optional` is the offsets, scales and winners."""
    bags = map(Tensor.data_ptr, ids), tokens, map(floordiv, tokens, repeat(batch or 1))
    settings = tables.sizes, tables.widths, tables.columns, tables.modes, tables.skipped
    return b"".join(map(_pack, starts, *bags, *map(_addresses, optional), *settings))


def _addresses(tensors: Sequence[Tensor | None] | None) -> Iterable[int]:
    return [0 if t is None else t.data_ptr() for t in tensors] if tensors else repeat(0)


@part
def end_of_bag(source: Source, batch: int, bag: int) -> int:
    """Return the token after the last of a bag, unchecked. The bag before the first is -1."""
    if not source.offsets:
        return (bag + 1) * source.length
    return integers(source.offsets)[bag + 1] if bag + 1 < batch else source.tokens
