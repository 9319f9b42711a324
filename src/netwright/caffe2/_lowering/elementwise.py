"""Operators that work element by element, and constants."""

import functools

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from netwright._onnx.walk import dims_of
from netwright.caffe2._fills import DTYPES
from netwright.caffe2._lowering.emitter import Emitter, UnsupportedError, dims, dtype, rank, shaped
from netwright.caffe2._lowering.registry import FLAG, ORDER, Call, lowers
from netwright.caffe2._schema import DATA_TYPES

_RENAMED = {"Negative": "Neg", "EQ": "Equal", "LT": "Less", "GT": "Greater"}
_CODES = {name: code for code, name in DATA_TYPES.items()}


@lowers("Relu Tanh Sigmoid Not Abs Exp Log Sqrt Negative Softsign")
def _unary(g: Emitter, call: Call, x: Value) -> Value:
    return g.apply(_RENAMED.get(call.type, call.type), x)


@lowers("Copy Alias StopGradient EnsureCPUOutput CopyFromCPUInput")
@lowers("Dropout", 1, "is_test", is_test=(1,), ratio=float)
def _copy(g: Emitter, call: Call, x: Value) -> Value:
    return x


@lowers("LeakyRelu Elu", alpha=float)
def _leaky(g: Emitter, call: Call, x: Value) -> Value:
    return g.apply(call.type, x, alpha=call.get("alpha", 1.0 if call.type == "Elu" else 0.01))


@lowers("Scale", scale=float)
def _scale(g: Emitter, call: Call, x: Value) -> Value:
    if not dtype(x).is_floating_point():
        raise UnsupportedError("an input that is not floating point")
    return g.Mul(x, call.get("scale", 1.0))


@lowers("Clip", min=float, max=float)
def _clip(g: Emitter, call: Call, x: Value) -> Value:
    return g.Clip(x, call["min"], call["max"])


@lowers("Sum Max Min", (1, 1000))
def _fold(g: Emitter, call: Call, *inputs: Value) -> Value:
    return functools.reduce(
        functools.partial(g.apply, "Add" if call.type == "Sum" else call.type), inputs
    )


@lowers(
    "Add Sub Mul Div And Or EQ LT GT",
    2,
    broadcast=FLAG,
    axis=int,
    axis_str=tuple("NCHW"),
    order=ORDER,
)
def _binary(g: Emitter, call: Call, a: Value, b: Value) -> Value:
    """With `broadcast`, B's axes line up with A's from `axis` on; otherwise as in NumPy."""
    axis = call.get("axis", -1)
    if call["axis_str"]:
        axis = call.get("order", "NCHW").index(call["axis_str"])
    if not call["broadcast"]:
        if axis != -1:
            raise UnsupportedError("an axis without broadcast=1")
    elif all(size == 1 for size in dims(b)):
        b = g.Reshape(b, []) if rank(b) > rank(a) else b
    elif axis != -1:
        if not 0 <= axis <= rank(a) - rank(b):
            raise UnsupportedError(f"axis={axis} for operands of {rank(a)} and {rank(b)} axes")
        b = g.unsqueeze(b, rank(b), rank(a) - axis - rank(b))
    return g.apply(_RENAMED.get(call.type, call.type), a, b)


@lowers("Where", 3, broadcast_on_rows=FLAG)
def _where(g: Emitter, call: Call, condition: Value, a: Value, b: Value) -> Value:
    if call["broadcast_on_rows"]:
        condition = g.unsqueeze(condition, 1, rank(a) - 1)
    if dtype(a) == ir.DataType.BOOL:  # ONNX Runtime has no Where for them
        return g.Or(g.And(condition, a), g.And(g.Not(condition), b))
    return g.Where(condition, a, b)


def _data_type(code: int | str) -> ir.DataType:
    number = _CODES.get(code.upper(), 0) if isinstance(code, str) else code
    if number not in DTYPES:
        raise UnsupportedError(f"data type {code!r}")
    return DTYPES[number]


@lowers("Cast", 1, "to", to=object, from_type=object)
def _cast(g: Emitter, call: Call, x: Value) -> Value:
    if ir.DataType.STRING in (to := _data_type(call["to"]), dtype(x)):
        raise UnsupportedError("a cast to or from strings, which ONNX spells differently")
    return g.cast(x, to)


@lowers(
    "ConstantFill",
    (0, 1),
    shape=list,
    extra_shape=list,
    input_as_shape=FLAG,
    value=object,
    dtype=int,
)
def _constant_fill(g: Emitter, call: Call, like: Value | None = None) -> Value:
    kind = _data_type(call.get("dtype", 10 if isinstance(call["value"], int) else 1))
    is_text = kind == ir.DataType.STRING
    value = call.get("value", "" if is_text else 0)
    if isinstance(value, tuple) or isinstance(value, str) != is_text:
        raise UnsupportedError(f"value={value!r:.40} for {kind.numpy()}")
    scalar = (
        np.array(value.encode(errors="surrogateescape"), object)
        if is_text
        else np.array(value).astype(kind.numpy())
    )
    if like is None:
        return g.Expand(scalar, call.get("shape", ()))
    known = dims_of(like)
    if call["input_as_shape"]:
        known = [None] * (dims(like)[0] or 0)
    shape = g.cast(like, ir.DataType.INT64) if call["input_as_shape"] else g.sizes(like)
    if extra := call.get("extra_shape", ()):
        shape = g.Concat(shape, extra, axis=0)
    return shaped(g.Expand(scalar, shape), [*known, *extra])
