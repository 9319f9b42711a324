"""A tensor whose bytes lie in other files, in pieces that are checked to fill it exactly."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from netwright.archive._table import SHARDED, Count
from netwright.archive._types._dtypes import TORCH_NAMES, Dtype, raw_dtype
from netwright.archive._types._registry import Branch, add

_FILE = re.compile(r"(\w[\w.=+ -]*/)*\w[\w.=+ -]*\.safetensors")  # it cannot leave the folder
_Positive = Annotated[int, msgspec.Meta(gt=0)]


class Piece(NamedTuple):
    """A box of a tensor, which a file of the folder holds under `key`.

    On the first axis it has every `step`th row.
    """

    file: str
    key: str
    offsets: list[Count]
    sizes: list[_Positive]
    step: _Positive = 1

    @staticmethod
    def file_of(rank: int, token: str) -> str:
        """Name a rank's file. `token` is new for each save, so no index finds another's shards."""
        return f"rank-{rank:05d}-{token}.safetensors"

    @property
    def ranges(self) -> list[range]:
        """Its indices in the whole tensor, on each axis."""
        steps = itertools.chain([self.step], itertools.repeat(1))
        axes = zip(self.offsets, self.sizes, steps, strict=False)
        return [range(offset, offset + size * step, step) for offset, size, step in axes]


@dataclass(eq=False)
class Sharded:
    """A tensor that lies in pieces."""

    dtype: str
    shape: list[int]
    pieces: list[Piece]

    @property
    def numpy_dtype(self) -> Dtype:
        return raw_dtype(self.dtype)


def _split(sharded: Sharded) -> tuple[object, ...]:
    rows = [[*piece[: 4 if piece.step == 1 else 5]] for piece in sharded.pieces]
    return sharded.dtype, sharded.shape, rows


def build_sharded(items: list[Any]) -> Sharded:
    dtype, shape, pieces = msgspec.convert(items, tuple[str, list[Count], list[Piece]])
    if dtype not in TORCH_NAMES or len(shape) > 64:
        raise ValueError("no tensor has its dtype and shape")
    for piece in pieces:
        if not _FILE.fullmatch(piece.file):
            raise ValueError(f"{piece.file!r:.100} is not the name of a shard")
        axes = zip(piece.ranges, piece.offsets, piece.sizes, shape, strict=True)
        if any(indices[-1] >= size for indices, _, _, size in axes):
            raise ValueError("one of its pieces lies outside it")
    volume = sum(math.prod(piece.sizes) for piece in pieces)
    if volume != math.prod(shape) or (shape and _overlap(pieces, shape[0])):
        raise ValueError(f"its pieces do not add up to the shape {shape}")
    return Sharded(dtype, shape, pieces)


def _overlap(pieces: list[Piece], rows: int) -> bool:
    steps = {piece.step for piece in pieces if piece.sizes[0] > 1} or {1}
    if len(pieces) < 2 or len(steps) > 1:
        return len(steps) > 1
    (step,) = steps
    boxes = []
    for piece in pieces:  # with the rows ordered by their remainder, each piece is a plain box
        row, remainder = divmod(piece.offsets[0], step)
        boxes.append([remainder * (rows // step + 1) + row, *piece.offsets[1:], *piece.sizes])
    starts, sizes = np.hsplit(np.array(sorted(boxes), np.uint64), 2)
    stops = starts + sizes
    for own, end in enumerate(starts[:, 0].searchsorted(stops[:, 0])):
        later = slice(own + 1, end)  # those that begin before this one ends, on the first axis
        if ((starts[later] < stops[own]) & (stops[later] > starts[own])).all(1).any():
            return True
    return False


add(Branch(name=SHARDED, split=_split, build=build_sharded), Sharded)
