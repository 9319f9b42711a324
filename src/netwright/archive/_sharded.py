"""A checkpoint that ranks write together: a folder of their shards, and an index written last.

The index is an archive of the whole state, in which a `Sharded` stands for each split tensor.
Its pieces are checked to fill the tensor exactly.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from netwright._io.files import EmptyFileError
from netwright._io.storage import join
from netwright.archive._arrays import Options, geometry
from netwright.archive._builtins import add_torch_types
from netwright.archive._container import DamageError
from netwright.archive._decode import Decoder
from netwright.archive._dtypes import NAME_OF_CODE, TORCH_NAMES, raw_dtype
from netwright.archive._link import SHARD
from netwright.archive._memory import is_shape, memory_at
from netwright.archive._reader import Reader
from netwright.archive._registry import Branch, add
from netwright.archive._table import SHARDED, Body, Item
from netwright.errors import MissingFileError

if TYPE_CHECKING:
    from torch import Tensor


def shard_name(rank: int, token: str) -> str:
    """`token` is new for each save, so an index never finds the shards of another."""
    return f"rank-{rank:05d}-{token}.safetensors"


class Piece(NamedTuple):
    """A box of a tensor, which that file of the folder holds under `key`."""

    file: str
    key: str
    offsets: list[int]
    sizes: list[int]

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offsets, self.sizes, strict=True))


@dataclass(eq=False)
class Sharded:
    """A tensor that lies in pieces."""

    dtype: str
    shape: list[int]
    pieces: list[Piece]


def _build(items: list[Any]) -> Sharded:
    dtype, shape, rows = items
    pieces = [Piece(*row) for row in rows]
    if dtype not in TORCH_NAMES or not is_shape(shape):
        raise ValueError("it has no dtype or no shape")
    for file, key, offsets, sizes in pieces:
        if not SHARD.fullmatch(file):
            raise ValueError(f"{file!r:.100} is not the name of a shard")
        is_box = type(key) is str and is_shape(offsets) and is_shape(sizes) and all(sizes)
        if not is_box or any(a + n > end for a, n, end in zip(offsets, sizes, shape, strict=True)):
            raise ValueError("one of its pieces lies outside it")
    if sum(math.prod(piece.sizes) for piece in pieces) != math.prod(shape) or _overlap(pieces):
        raise ValueError(f"its pieces do not add up to the shape {shape}")
    return Sharded(dtype, shape, pieces)


def _overlap(pieces: list[Piece]) -> bool:
    if len(pieces) < 2 or not pieces[0].sizes:
        return False
    starts = np.array(sorted([*piece.offsets, *piece.sizes] for piece in pieces), np.uint64)
    starts, sizes = np.hsplit(starts, 2)
    stops = starts + sizes
    for own, end in enumerate(starts[:, 0].searchsorted(stops[:, 0])):
        later = slice(own + 1, end)  # those that begin before this one ends, on the first axis
        if (
            end > own + 1
            and ((starts[later] < stops[own]) & (stops[later] > starts[own])).all(1).any()
        ):
            return True
    return False


add(
    Branch(
        name=SHARDED, split=lambda s: (s.dtype, s.shape, [[*p] for p in s.pieces]), build=_build
    ),
    Sharded,
)


def split_tensors(index: Reader) -> dict[int, Sharded]:
    """Return the split tensors of an index, by node."""
    numbers = [number for number, (tag, _) in enumerate(index.nodes) if tag == SHARDED]
    found = Decoder(index, [[n] for n in numbers], Options(as_numpy=True)).decode()
    return dict(zip(numbers, cast(list[Sharded], found), strict=True))


class Shards(ExitStack):
    """Reads pieces from a folder, opening each rank's file once."""

    def __init__(self, folder: str, *, as_numpy: bool, verify: bool = True) -> None:
        super().__init__()
        self._folder, self._options = folder, Options("cpu", verify=verify, as_numpy=as_numpy)
        self._readers: dict[str, tuple[Reader, dict[str, Item]]] = {}

    def reader(self, file: str) -> Reader:
        if file not in self._readers:
            try:
                reader = self.enter_context(Reader(path := join(self._folder, file)))
            except (MissingFileError, EmptyFileError):
                raise DamageError(
                    f"{self._folder} is damaged: {file} is missing or empty. Copy all of it.",
                    path,
                ) from None
            items = {key: item for key, item in reader.top_level() or () if type(key) is str}
            self._readers[file] = reader, items
        return self._readers[file][0]

    def find(self, piece: Piece, dtype: str | None = None) -> tuple[Reader, Item, Body]:
        """Return a piece's file, item and body, checked to be a tensor of its sizes."""
        reader = self.reader(piece.file)
        item = self._readers[piece.file][1].get(piece.key)
        tag, body = reader.nodes[item[0]] if type(item) is list else ("", "")
        try:
            if tag not in ("torch.Tensor", "torch.Parameter") or not isinstance(body, dict):
                raise ValueError(f"it has no tensor {piece.key!r}")
            place = geometry(tag, body, reader.entries[body["data"]])
            if list(place.shape) != piece.sizes or place.spec != (dtype or place.spec):
                raise ValueError(f"{piece.key!r} is not the piece that the index lists")
        except (ValueError, TypeError, LookupError) as error:
            raise reader.malformed(error) from error
        return reader, item, body

    def read(self, piece: Piece, *, mmap: bool = False) -> Any:
        """Return a piece as a tensor, or as an array."""
        reader, item, _ = self.find(piece)
        return Decoder(reader, [item], self._options._replace(mmap=mmap)).decode()[0]

    def read_into(self, piece: Piece, target: "Tensor") -> bool:
        """Read a piece straight into a tensor, if that is laid out as the file is."""
        reader, _, body = self.find(piece)
        entry = reader.entries[body["data"]]
        is_plain = body.keys() == {"data"} and str(body["data"]) not in reader.orders
        stored = f"torch.{NAME_OF_CODE.get(entry.code)}", entry.shape
        is_dense = target.device.type == "cpu" and target.is_contiguous()
        if not (is_plain and is_dense and stored == (str(target.dtype), tuple(target.shape))):
            return False
        memory = memory_at(target.data_ptr(), target.nbytes)
        reader.read({body["data"]: memory}, verify=self._options.verify)
        return True

    def merging(self, device: str | None) -> Branch:
        """Return a codec that joins each `Sharded` into one tensor."""
        return Branch(
            name=SHARDED, split=iter, build=lambda items: self.merge(_build(items), device)
        )

    def merge(self, sharded: Sharded, device: str | None = None) -> Any:
        """Return a whole tensor, or an array."""
        for piece in sharded.pieces:  # before memory is taken for what the index claims
            self.find(piece, sharded.dtype)
        whole: np.ndarray | Tensor
        if self._options.as_numpy:
            whole = np.empty(sharded.shape, raw_dtype(sharded.dtype))
        else:
            add_torch_types()
            import torch

            whole = torch.empty(sharded.shape, dtype=getattr(torch, sharded.dtype), device=device)
        for piece in sharded.pieces:
            whole[piece.box] = self.read(piece)
        return whole
