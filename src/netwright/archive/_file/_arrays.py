"""Read the entries that some nodes need, and lay arrays and tensors over them.

No array reaches outside its entry, and none takes more memory than the bytes that it lies on.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from netwright.archive._file._container import Entry
from netwright.archive._file._memory import Geometry, dense_strides, extent
from netwright.archive._reader import Reader
from netwright.archive._table import ARRAY_TAGS, Body, Node
from netwright.archive._types._builtins import add_torch_types
from netwright.archive._types._dtypes import NAME_OF_CODE, TORCH_NAMES, raw_dtype
from netwright.archive._types._pieces import Sharded

_ALIGNMENT = 64  # as torch allocates: below 16, a matrix product can round differently
_named_dtype = functools.lru_cache(maxsize=256)(raw_dtype)


class Options(NamedTuple):
    """How to load. `device` may be a function, from where a tensor was to where it goes."""

    device: str | Callable[[str], str] | None = None
    mmap: bool = False
    verify: bool = True
    as_numpy: bool = False
    keep_unknown: bool = False
    without_tensors: bool = False  # each is checked, and stands in the result as a bare object
    merge: Callable[[Sharded], object] | None = None  # gives what stands for a split tensor


def geometry(tag: str, body: Body, entry: Entry) -> Geometry:
    """Return an array node's geometry, checked to lie inside its entry and to suit its type."""
    spec = body["dtype"] if "dtype" in body else NAME_OF_CODE[entry.code]
    dtype = _named_dtype(spec) if type(spec) is str else raw_dtype(spec)
    shape = tuple(body.get("shape", entry.shape))
    offset = body.get("offset", 0)
    strides = tuple(body.get("strides", dense_strides(shape, dtype.itemsize)))
    if entry.size and body.keys() == {"data"}:
        return Geometry(spec, dtype, shape, strides, offset)
    if len(strides) != len(shape) or math.prod(filter(None, shape)) * dtype.itemsize >> 63:
        raise ValueError(f"no array has the shape {list(shape)} and the strides {list(strides)}")
    low, high = extent(shape, strides, dtype.itemsize)
    if offset + low < 0 or offset + high > entry.size:
        raise ValueError(f"it reaches outside the bytes of {entry.name!r}")
    if tag.startswith("torch."):
        if not (type(spec) is str and spec in TORCH_NAMES):
            raise ValueError(f"no tensor has the dtype {dtype}")
        if min(strides, default=0) < 0 or math.gcd(offset, *strides) % dtype.itemsize:
            raise ValueError("its layout is none that a tensor can have")
        if body.get("requires_grad") and "float" not in spec and "complex" not in spec:
            raise ValueError(f"a tensor of {spec} cannot require a gradient")
    return Geometry(spec, dtype, shape, strides, offset)


class _Buffer:
    """The bytes of an entry that no torch tensor uses."""

    def __init__(self, size: int, mapped: memoryview | None) -> None:
        if mapped is None:
            spare = np.empty(size + _ALIGNMENT, np.uint8)
            start = -spare.__array_interface__["data"][0] % _ALIGNMENT
            self._bytes = spare[start : start + size]
        else:
            self._bytes = np.frombuffer(mapped, np.uint8)
        self.memory = self._bytes.data

    def array(self) -> np.ndarray:
        return self._bytes


class Arrays:
    """The memory behind those nodes of an archive that will be built."""

    def __init__(self, reader: Reader, nodes: Iterable[Node], options: Options) -> None:
        self._entries = reader.entries
        self._options = options
        orders = reader.orders
        for_torch: dict[int, bool] = {}
        for tag, body in nodes:
            if type(body) is dict and "data" in body:
                is_tensor = tag in ARRAY_TAGS and tag.startswith("torch.")
                if not (is_tensor and options.without_tensors):
                    is_tensor &= not options.as_numpy
                    for_torch[body["data"]] = for_torch.get(body["data"]) or is_tensor
        if any(for_torch.values()):
            add_torch_types()
            from netwright.archive._types._torch import Storage
        mappable = [i for i in for_torch if i not in orders] if options.mmap else []
        mapped = reader.source.map(mappable, verify=options.verify)
        unread = {}
        self._buffers: dict[int, _Buffer | Storage] = {}
        for index, is_tensor in for_torch.items():
            kind = Storage if is_tensor else _Buffer
            buffer = self._buffers[index] = kind(self._entries[index].size, mapped.get(index))
            if index not in mapped:
                unread[index] = buffer.memory
        reader.source.read(unread, verify=options.verify)
        for index, memory in unread.items():
            if index in orders:
                _rearrange(memory, self._entries[index], orders[index])

    def bytes(self, index: int) -> bytes:
        return bytes(self._buffers[index].memory)

    def build(self, tag: str, body: Body) -> object:
        place = geometry(tag, body, self._entries[body["data"]])
        options = self._options
        if tag.startswith("torch.") and options.without_tensors:
            return object()
        buffer = self._buffers[body["data"]]
        if tag.startswith("torch.") and not isinstance(buffer, _Buffer):
            device = options.device
            saved = body.get("device", "cpu")
            return buffer.tensor(
                tag, body, place, device(saved) if callable(device) else device or saved
            )
        memory = buffer.array()
        if body.get("conj") or body.get("neg"):
            memory = _resolved(memory, place, body)
        return np.ndarray(place.shape, place.dtype, memory, place.offset, place.strides)


def _resolved(memory: np.ndarray, place: Geometry, body: Body) -> np.ndarray:
    """Conjugate or negate a copy of the entry, not the view, which may be far larger."""
    size = place.dtype.itemsize
    copy = memory.copy()
    first = place.offset % size
    values = np.ndarray((len(copy) - first) // size, place.dtype, copy, first)
    if body.get("conj"):
        np.conj(values, out=values)
    if body.get("neg"):
        np.negative(values, out=values)
    return copy


def _rearrange(memory: memoryview, entry: Entry, order: list[int]) -> None:
    stored = np.frombuffer(memory, f"u{raw_dtype(NAME_OF_CODE[entry.code]).itemsize}")
    stored[:] = stored.reshape(entry.shape).transpose(order).ravel()
