"""A hash of a value's contents that is the same in every process, on every machine.

Digests are stored in states, so what goes into one never changes. Memory addresses, the order of
a set or of a dict's keys, and an object's private attributes do not count, and nor does what
cannot be read.
"""

import dataclasses
import io
import re
import struct
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import xxhash

_DEEPEST = 8  # also ends a cycle
_LARGEST_WHOLE = 2**16
_SAMPLED = 2**12
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
# webdataset notes where it read a sample from, which may change between restarts.
_LOCATIONS = frozenset({"__url__", "__local_path__"})
_BYTES = (bytes, bytearray, memoryview)
_PACKED = {int: "q", float: "d"}


class _Sink(NamedTuple):
    update: Callable[[bytes], None]
    sampled: bool


def digest(value: object, previous: int = 0, *, sampled: bool = False) -> int:
    """Return 63 bits that depend on `value`, and on the digest of whatever came before it.

    `sampled` gives the digest that release 0.2 stored, which reads only part of a large array.
    """
    hasher = xxhash.xxh3_64(seed=previous)
    _feed(_Sink(hasher.update, sampled), value, _DEEPEST)
    return hasher.intdigest() >> 1


def attributes(value: object) -> dict[str, object]:
    """Return what an object's `__dict__` and slots hold, without running its properties."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def _feed(sink: _Sink, value: object, depth: int) -> None:
    try:
        _feed_contents(sink, value, depth)
    except Exception:  # the user's own code, such as a repr; a check must not end the run
        sink.update(b"?")


def _feed_contents(sink: _Sink, value: object, depth: int) -> None:
    if isinstance(value, str):
        sink.update(value.encode("utf-8", "surrogatepass") + b"\0")
    elif isinstance(value, _BYTES):
        sink.update(b"%d:" % len(value))
        sink.update(bytes(value))
    elif value is None or type(value) in (int, float, bool):
        sink.update(b"%r," % (value,))
    elif isinstance(value, torch.Tensor):
        _feed_tensor(sink, value)
    elif not depth:
        sink.update(b"...")
    elif isinstance(value, (list, tuple)):
        _feed_sequence(sink, value, depth)
    elif isinstance(value, (dict, Mapping)):
        for key in sorted(set(value.keys()) - _LOCATIONS, key=str):
            _feed(sink, key, depth - 1)
            _feed(sink, value[key], depth - 1)
        sink.update(b"}")
    elif isinstance(value, io.BytesIO):
        _feed(sink, value.getvalue(), depth)
    elif isinstance(value, Set):
        _feed(sink, sorted(map(digest, value)), depth)
    elif hasattr(type(value), "__array_interface__") or hasattr(type(value), "iloc"):
        # Also PIL's and pandas' objects. Others with `__array__` may stand for a whole file.
        _feed_array(sink, np.asarray(value), depth)
    else:
        _feed_object(sink, value, depth)


def _feed_sequence(sink: _Sink, items: list[object] | tuple[object, ...], depth: int) -> None:
    sink.update(b"[%d:" % len(items))
    if items and (code := _PACKED.get(type(items[0]))):
        with suppress(struct.error, TypeError):  # they are not all numbers that fit
            return sink.update(struct.pack(f"<{len(items)}{code}", *items))
    for item in items:
        _feed(sink, item, depth - 1)


def _feed_tensor(sink: _Sink, tensor: torch.Tensor) -> None:
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # a device, layout or dtype that NumPy lacks, or a gradient
        if tensor.is_nested or tensor.is_meta:
            return
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        array = plain.cpu().flatten().clone().view(torch.uint8).numpy()
    _feed_array(sink, array, 0)


def _feed_array(sink: _Sink, array: np.ndarray, depth: int) -> None:
    sink.update(b"%r" % (array.shape,))
    if sink.sampled and array.size > _LARGEST_WHOLE:
        array = array.flat[:: array.size // _SAMPLED | 1]
    if array.dtype.hasobject or array.dtype.names:  # whose bytes hold addresses, or gaps
        _feed(sink, array.tolist(), depth)
    else:
        sink.update(array.tobytes())


def _feed_object(sink: _Sink, value: object, depth: int) -> None:
    fields = {} if callable(value) else attributes(value)
    if public := {name: item for name, item in fields.items() if not name.startswith("_")}:
        # A sample may point back at its dataset, so other objects are entered only a little.
        _feed(sink, public, depth if dataclasses.is_dataclass(value) else min(depth, 3))
    else:
        _feed(sink, _ADDRESS.sub("", repr(value)), 0)
