"""Batches of inputs: checked against a net, or made up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import name_of
from netwright._wording import suggestion
from netwright.errors import ArgumentError


def real_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that must be fed. Old models list their weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def type_text(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType):
        return str(value.type or "of unknown type")
    dtype = "string" if value.dtype == ir.DataType.STRING else value.type.dtype.numpy().name
    if value.shape is None:
        return dtype
    dims = (dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape)
    return f"{dtype} [{', '.join(map(str, dims))}]"


def checked(model: ir.Model, feeds: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the feeds as arrays, or explain how they differ from the net's inputs."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    required = real_inputs(model)

    def refusal(problem: str) -> ArgumentError:
        takes = ", ".join(f"{value.name!r} {type_text(value)}" for value in required)
        return ArgumentError(f"{where}: {problem} The net takes {takes or 'no inputs'}.")

    if not isinstance(feeds, Mapping):
        raise refusal(f"it is a {type(feeds).__name__}. Give a dict of arrays by input name.")
    for name in feeds:
        if name not in inputs:
            raise refusal(f"{name!r} is not an input. {suggestion(name, map(name_of, required))}")
    if missing := [v.name for v in required if v.name not in feeds and not _is_optional(v)]:
        raise refusal(f"{' and '.join(map(repr, missing))} must be given too.")
    arrays = dict(feeds)
    for name, feed in feeds.items():
        value = inputs[name]
        if not isinstance(value.type, ir.TensorType):
            continue
        dtype = value.type.dtype.numpy()
        array = arrays[name] = np.asarray(feed)
        if dtype.kind == "O" and array.dtype.kind in "OSU":
            try:  # ONNX Runtime would take bytes for their repr
                texts = [s.decode() if isinstance(s, bytes) else str(s) for s in array.flat]
            except UnicodeDecodeError:
                raise refusal(f"{name!r} has bytes that are not UTF-8. Decode them.") from None
            array = arrays[name] = np.array(texts, object).reshape(array.shape)
        elif not hasattr(feed, "dtype") and np.can_cast(array.dtype, dtype, "same_kind"):
            array = arrays[name] = np.asarray(feed, dtype)  # Python numbers have no width
        if array.dtype != dtype:
            raise refusal(f"{name!r} is {array.dtype}. Convert it with astype({dtype.name!r}).")
        if value.shape is not None and not _fits(array.shape, value.shape):
            raise refusal(f"{name!r} has shape {list(array.shape)}. Reshape it.")
    return arrays


def _is_optional(value: ir.Value) -> bool:
    return isinstance(value.type, ir.OptionalType)


def _fits(shape: Sequence[int], declared: ir.Shape) -> bool:
    return len(shape) == len(declared) and all(
        size == dim or not isinstance(dim, int) or dim < 0
        for size, dim in zip(shape, declared, strict=True)
    )


def generated(
    model: ir.Model,
    rng: np.random.Generator,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    free_size: int = 16,
) -> dict[str, np.ndarray] | None:
    """Make up a batch of normal floats and of ones, if every input is a tensor of known rank."""
    feeds = {}
    for value in real_inputs(model):
        shape = (shapes or {}).get(name_of(value))
        if shape is None and value.shape is not None:
            shape = [
                dim if isinstance(dim, int) and dim >= 0 else free_size if axis else 2
                for axis, dim in enumerate(value.shape)
            ]
        if shape is None or not isinstance(value.type, ir.TensorType):
            return None
        dtype = value.type.dtype
        if dtype == ir.DataType.STRING:
            array = np.full(shape, "a")
        elif dtype == ir.DataType.UINT8:
            array = rng.integers(256, size=shape)
        else:
            array = rng.standard_normal(shape) if dtype.is_floating_point() else np.ones(shape)
        feeds[name_of(value)] = np.asarray(array).astype(dtype.numpy())
    return feeds
