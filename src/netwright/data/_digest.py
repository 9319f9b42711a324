"""A hash of a value's contents that is the same in every process, on every machine.

Digests are stored in states, so what goes into one never changes. Memory addresses, the order of
a set or of a dict's keys, and an object's private attributes do not count.
"""

import dataclasses
import re
import struct
from collections.abc import Callable, Mapping, Set
from contextlib import suppress

import numpy as np
import torch
import xxhash

_DEEPEST = 8  # also ends a cycle
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
# webdataset notes where it read a sample from, which may change between restarts.
_LOCATIONS = frozenset({"__url__", "__local_path__"})
_PACKED = {int: "q", float: "d"}

Update = Callable[[bytes], None]


def digest(value: object, previous: int = 0) -> int:
    """Return 63 bits that depend on `value`, and on the digest of whatever came before it."""
    hasher = xxhash.xxh3_64(seed=previous)
    _feed(hasher.update, value, _DEEPEST)
    return hasher.intdigest() >> 1


def attributes(value: object) -> dict[str, object]:
    """Return what an object's `__dict__` and slots hold, without running its properties."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def _feed(update: Update, value: object, depth: int) -> None:
    if isinstance(value, str):
        update(value.encode("utf-8", "surrogatepass") + b"\0")
    elif isinstance(value, bytes | bytearray | memoryview):
        update(b"%d:" % len(value))
        update(bytes(value))
    elif value is None or type(value) in (int, float, bool):
        update(b"%r," % (value,))
    elif isinstance(value, torch.Tensor):
        _feed_tensor(update, value)
    elif not depth:
        update(b"...")
    elif isinstance(value, list | tuple):
        _feed_sequence(update, value, depth)
    elif isinstance(value, Mapping):
        for key in sorted(value.keys() - _LOCATIONS, key=str):
            _feed(update, key, depth - 1)
            _feed(update, value[key], depth - 1)
        update(b"}")
    elif isinstance(value, Set):
        _feed(update, sorted(map(digest, value)), depth)
    elif hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        _feed_array(update, np.asarray(value), depth)  # also images and data frames
    else:
        _feed_object(update, value, depth)


def _feed_sequence(update: Update, items: list[object] | tuple[object, ...], depth: int) -> None:
    update(b"[%d:" % len(items))
    if items and (code := _PACKED.get(type(items[0]))) and len(set(map(type, items))) == 1:
        with suppress(struct.error):  # an integer beyond 64 bits
            return update(struct.pack(f"<{len(items)}{code}", *items))
    for item in items:
        _feed(update, item, depth - 1)


def _feed_tensor(update: Update, tensor: torch.Tensor) -> None:
    if tensor.is_nested or tensor.is_meta:
        return
    with suppress(TypeError):  # raised for the layouts and dtypes that NumPy lacks
        return _feed_array(update, tensor.numpy(force=True), 0)
    plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    _feed_array(update, plain.reshape(-1).contiguous().view(torch.uint8).numpy(force=True), 0)


def _feed_array(update: Update, array: np.ndarray, depth: int) -> None:
    update(b"%r" % (array.shape,))
    if array.dtype.hasobject or array.dtype.names:  # whose bytes hold addresses, or gaps
        _feed(update, array.tolist(), depth)
    else:
        update(array.tobytes())


def _feed_object(update: Update, value: object, depth: int) -> None:
    fields = {} if callable(value) else attributes(value)
    if public := {name: item for name, item in fields.items() if not name.startswith("_")}:
        # A sample may point back at its dataset, so other objects are entered only a little.
        _feed(update, public, depth if dataclasses.is_dataclass(value) else min(depth, 3))
    else:
        _feed(update, _ADDRESS.sub("", repr(value)), 0)
