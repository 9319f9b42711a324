"""Codecs for NumPy's arrays, scalars, dtypes and generators."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from netwright.archive._file._memory import View
from netwright.archive._table import Shape
from netwright.archive._types._dtypes import from_spec, raw_dtype, to_spec
from netwright.archive._types._registry import (
    BY_CLASS,
    Branch,
    Unsavable,
    add,
    add_record,
    add_text,
)

ARRAY = "numpy.ndarray"
BIT_GENERATORS: dict[str, type] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _array(array: np.ndarray) -> object:
    spec = to_spec(array.dtype)
    if array.dtype.kind in "OT":
        return _OBJECTS if array.dtype.kind == "O" else _STRINGS
    if array.dtype.hasobject:
        raise Unsavable("its records hold Python objects. Save those fields on their own.")
    address = array.__array_interface__["data"][0]
    return View(ARRAY, array, spec, array.itemsize, array.shape, array.strides, address, {})


def _fill_objects(array: np.ndarray, items: list[object]) -> None:
    shape, *values = items
    array.resize(_shape(shape, len(values)), refcheck=False)
    array.reshape(-1)[:] = np.fromiter(values, object, len(values))


def _build_strings(items: list[object]) -> np.ndarray:
    shape, *values = items
    return np.array(msgspec.convert(values, list[str]), "T").reshape(_shape(shape, len(values)))


def _shape(stored: object, count: int) -> Shape:
    shape: Shape = msgspec.convert(stored, Shape)
    if math.prod(shape) != count:
        raise ValueError(f"{count} objects cannot fill the shape {shape}")
    return shape


def _split_objects(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, *array.flat


def _split_scalar(scalar: np.generic) -> tuple[object, object]:
    """Return the dtype, and the value as a Python number where that keeps every bit."""
    spec = to_spec(scalar.dtype)
    is_number = scalar.dtype.kind in "biuf" and scalar.itemsize <= 8 and scalar == scalar
    if scalar.dtype.hasobject:
        raise Unsavable("its record holds Python objects. Save those fields on their own.")
    return spec, scalar.item() if is_number else scalar.tobytes()


def _build_scalar(spec: object, value: object) -> object:
    dtype = raw_dtype(spec)
    if isinstance(value, bytes):
        return np.frombuffer(bytearray(value), dtype).reshape(())[()]
    if dtype.kind not in "biuf" or not isinstance(value, int | float):
        raise ValueError(f"its value is no {dtype}")
    return np.array(value, dtype).reshape(())[()]


def with_state(state: dict[str, Any], seed: object = 0) -> np.random.BitGenerator:
    name = state["bit_generator"]
    # NumPy takes these positions on trust, and would read outside its buffers.
    positions = state["state"].get("pos", 0), state.get("buffer_pos", 0)
    if not (0 <= positions[0] <= 624 and 0 <= positions[1] <= 4):
        raise ValueError(f"{name} cannot stand at position {max(positions, key=abs)}")
    generator: np.random.BitGenerator = BIT_GENERATORS[name](seed)
    generator.state = state
    return generator


def build_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(with_state(state))
    generator.set_state(state)
    return generator


def build_seed_sequence(state: dict[str, Any]) -> np.random.SeedSequence:
    if state["pool_size"] > 1024:
        raise ValueError(f"a pool of {state['pool_size']:,} words is too large")
    for words in state["entropy"], state["spawn_key"]:  # NumPy splits them in quadratic time
        if np.size(words) > 1 << 16 or any(int(n) >> (1 << 16) for n in np.ravel(words)):
            raise ValueError("its entropy is too long")
    return np.random.SeedSequence(**state)


def _split_random_state(generator: np.random.RandomState) -> list[object]:
    state = generator.get_state(legacy=False)
    if state["bit_generator"] not in BIT_GENERATORS:
        raise Unsavable(f"{state['bit_generator']} is not NumPy's own. Save its state instead.")
    return [state]


_OBJECTS = add(
    Branch(
        name="numpy.objects",
        split=_split_objects,
        shell=lambda: np.empty(0, "O"),
        fill=_fill_objects,
    )
)
_STRINGS = add(Branch(name="numpy.strings", split=_split_objects, build=_build_strings))
BY_CLASS[np.ndarray] = BY_CLASS[np.memmap] = _array

_DTYPE = add_text(
    "numpy.dtype",
    np.dtype,
    lambda dtype: json.dumps(to_spec(dtype)),
    lambda text: from_spec(json.loads(text)),
)
_SCALAR = Branch(
    name="numpy.scalar", split=_split_scalar, build=lambda items: _build_scalar(*items)
)


def add_dtypes(dtypes: list[np.dtype[np.generic]]) -> None:
    add(_DTYPE, *map(type, dtypes))
    add(_SCALAR, *(dtype.type for dtype in dtypes if dtype.kind not in "OTSU"))


add_dtypes([*(np.dtype(cls) for cls in np.sctypeDict.values()), np.dtype("T")])
add_text("numpy.str", np.str_, str.__str__, np.str_)
add_record("numpy.bytes", np.bytes_, lambda v: [bytes(memoryview(v))], lambda v: np.bytes_(v + b""))

add(
    Branch(
        name="numpy.BitGenerator",
        split=lambda generator: (generator.state, generator.seed_seq),
        build=lambda items: with_state(items[0], items[1] or 0),
    ),
    *BIT_GENERATORS.values(),
)
add_record("numpy.SeedSequence", np.random.SeedSequence, lambda s: [s.state], build_seed_sequence)
add_record("numpy.Generator", np.random.Generator, lambda g: [g.bit_generator], np.random.Generator)
add_record("numpy.RandomState", np.random.RandomState, _split_random_state, build_random_state)
