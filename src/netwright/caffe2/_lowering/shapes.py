"""Operators that only move elements."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from netwright._onnx.walk import dims_of
from netwright.caffe2._lowering.emitter import (
    Emitter,
    UnsupportedError,
    dims,
    dtype,
    positive,
    rank,
    shaped,
)
from netwright.caffe2._lowering.registry import FLAG, ORDER, Call, Lowered, lowers

_END = 2**62


def _integers(g: Emitter, call: Call, name: str, given: Value | None) -> Value | np.ndarray:
    """Return an argument that may come as an input: an array if it is constant, else a value."""
    if (given is None) == (call[name] is None):
        raise UnsupportedError(f"{name} given twice, or not at all")
    if given is None:
        return np.array(call[name], np.int64)
    if given.const_value is not None:
        return given.const_value.numpy().astype(np.int64)
    if rank(given) != 1 or dims(given)[0] is None:
        raise UnsupportedError(f"{name} from an input of varying length")
    return g.cast(given, ir.DataType.INT64)


@lowers("Reshape", (1, 2), shape=list)
def _reshape(g: Emitter, call: Call, x: Value, given: Value | None = None) -> Lowered:
    shape = _integers(g, call, "shape", given)
    y = g.Reshape(x, shape)
    if isinstance(shape, Value):
        shaped(y, [None] * (dims(shape)[0] or 0))
    kind = ir.DataType.INT64 if given is None else dtype(given)
    return [y, g.cast(g.Shape(x), kind) if call.wants(1) else None]


@lowers("Shape", axes=list)
def _shape(g: Emitter, call: Call, x: Value) -> Value:
    return g.Gather(g.Shape(x), call["axes"]) if call["axes"] else g.Shape(x)


@lowers("Flatten", axis=int)
def flatten(g: Emitter, call: Call, x: Value) -> Value:
    return g.Flatten(x, axis=call.get("axis", 1))


@lowers("FlattenToVec")
def _flatten_to_vector(g: Emitter, call: Call, x: Value) -> Value:
    return g.Reshape(x, [-1])


@lowers("ExpandDims Squeeze", 1, "dims", dims=list)
def _squeeze(g: Emitter, call: Call, x: Value) -> Value:
    return (g.Squeeze if call.type == "Squeeze" else g.Unsqueeze)(x, sorted(set(call["dims"])))


@lowers("Transpose", axes=list)
def _transpose(g: Emitter, call: Call, x: Value) -> Value:
    return g.Transpose(x, perm=list(call["axes"] or reversed(range(rank(x))))) if rank(x) else x


@lowers("NHWC2NCHW NCHW2NHWC")
def _layout(g: Emitter, call: Call, x: Value) -> Value:
    return g.channels_first(x) if call.type == "NHWC2NCHW" else g.channels_last(x)


def _axis(call: Call, count: int) -> tuple[int, bool]:
    """Return the axis of a Concat or Split, and whether it is one of its own."""
    if call["axis"] is None:
        return positive(3 if call.is_nhwc else 1, count), False
    is_new = bool(call["add_axis"])
    return positive(call["axis"], count + (is_new and "Concat" in call.type)), is_new


@lowers("Concat DepthConcat", (1, 10_000), axis=int, order=ORDER, add_axis=FLAG)
def _concat(g: Emitter, call: Call, *inputs: Value) -> Lowered:
    axis, is_new = _axis(call, rank(inputs[0]))
    parts = [g.Unsqueeze(x, [axis]) if is_new else x for x in inputs]
    sizes = None
    if call.wants(1):
        sizes = g.Concat(*(g.sizes(x, axis, axis + 1) for x in parts), axis=0)
        sizes = g.cast(sizes, ir.DataType.INT32)
    return [g.Concat(*parts, axis=axis), sizes]


@lowers("Split DepthSplit", (1, 2), axis=int, order=ORDER, add_axis=FLAG, split=list)
def _split(g: Emitter, call: Call, x: Value, given: Value | None = None) -> Lowered:
    axis, is_own = _axis(call, rank(x))
    count = len(call.wanted)
    sizes: dict[str, object] = {"num_outputs": count} if g.opset >= 18 else {}
    if given is not None or call["split"]:
        sizes = {"split": _integers(g, call, "split", given)}
    elif (dims(x)[axis] or 0) % count:
        raise UnsupportedError(f"{count} equal parts of {dims(x)[axis]}")
    parts = g.node("Split", x, axis=axis, _outputs=count, **sizes).outputs
    for part in parts:
        if part.shape is None:
            shaped(part, [None if n == axis else dim for n, dim in enumerate(dims_of(x))])
    return [g.Squeeze(part, [axis]) if is_own else part for part in parts]


@lowers("Slice", (1, 3), starts=list, ends=list)
def _slice(
    g: Emitter, call: Call, x: Value, starts: Value | None = None, ends: Value | None = None
) -> Value:
    """A negative position counts from one past the end, so -1 is the end itself."""
    bounds: list[object] = []
    for bound in _integers(g, call, "starts", starts), _integers(g, call, "ends", ends):
        if isinstance(bound, Value):
            inside = g.Where(g.Less(bound, 0), g.Add(bound, 1), bound)
            bounds.append(g.Where(g.Equal(bound, -1), _END, inside))
        else:
            bounds.append(np.where(bound == -1, _END, bound + (bound < 0)))
    y = g.Slice(x, *bounds)
    return shaped(y, [None] * rank(x)) if y.shape is None else y
