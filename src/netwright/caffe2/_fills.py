"""The operators that spell out a tensor, to and from that tensor."""

import math

import numpy as np
import onnx_ir as ir

from netwright._onnx.arguments import tensor as from_array
from netwright.caffe2._schema import Argument, OperatorDef, Proto, copied
from netwright.errors import ConversionError

_Type = ir.DataType
DTYPES = {1: _Type.FLOAT, 2: _Type.INT32, 4: _Type.STRING, 5: _Type.BOOL, 6: _Type.UINT8}
DTYPES |= {7: _Type.INT8, 8: _Type.UINT16, 9: _Type.INT16, 10: _Type.INT64}
DTYPES |= {12: _Type.FLOAT16, 13: _Type.DOUBLE}

_BYTES = "GivenTensorByteStringToUInt8Fill"
# The dtype of each fill, and the field of its `values`.
_FILLS = {
    "GivenTensorFill": (_Type.FLOAT, "floats"),
    "GivenTensorDoubleFill": (_Type.DOUBLE, "floats"),
    "GivenTensorBoolFill": (_Type.BOOL, "ints"),
    "GivenTensorInt16Fill": (_Type.INT16, "ints"),
    "GivenTensorIntFill": (_Type.INT32, "ints"),
    "GivenTensorInt64Fill": (_Type.INT64, "ints"),
    "GivenTensorStringFill": (_Type.STRING, "strings"),
    _BYTES: (_Type.UINT8, "strings"),
    "Int8GivenTensorFill": (_Type.UINT8, "s"),
    "Int8GivenIntTensorFill": (_Type.INT32, "ints"),
}
_FILL_OF_DTYPE = {dtype: name for name, (dtype, _) in reversed(_FILLS.items())}
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])  # one of `floats` on the wire
_FLOATS_TAG = 5 << 3 | 5


def _layout(op: Proto) -> tuple[ir.DataType, str] | None:
    if op.type not in _FILLS or op.input or len(op.output) != 1:
        return None
    for argument in op.arg:
        if argument.name == "dtype" and op.type == "GivenTensorFill":
            name = _FILL_OF_DTYPE.get(DTYPES.get(argument.i, _Type.UNDEFINED))
            return None if name in (None, _BYTES) else _FILLS[str(name)]
    return _FILLS[op.type]


def _named(op: Proto, name: str) -> Proto:
    return next((argument for argument in op.arg if argument.name == name), Argument(name=name))


def read(op: Proto) -> tuple[ir.TensorProtocol, Proto] | None:
    """Return a fill's tensor, and the fill without its values; None for any other operator."""
    if (layout := _layout(op)) is None:
        return None
    dtype, field = layout
    shape = list(_named(op, "shape").ints)
    values = _named(op, "values")
    data = getattr(values, field)
    if dtype == _Type.UINT8:
        if field == "strings" and len(data) > 1:
            raise _damaged(op, f"has {len(data):,} strings of bytes, not one")
        array = np.frombuffer(data if field == "s" else b"".join(data), np.uint8)
    elif field == "floats":
        wire = Argument(floats=data).SerializeToString()
        array = np.frombuffer(wire, _TAGGED_FLOAT)["value"].astype(dtype.numpy())
    elif field == "ints":
        wide = np.array(data, np.int64)
        if ((array := wide.astype(dtype.numpy())) != wide).any():
            raise _damaged(op, f"has values outside {array.dtype}")
    else:
        array = np.array(list(data), object)
    if min(shape, default=0) < 0 or len(shape) > 32 or array.size != math.prod(shape):
        raise _damaged(op, f"has shape {shape[:8]}, but {array.size:,} values in `{field}`")
    values.ClearField(field)
    return from_array(array.reshape(shape)), copied(op)


def _damaged(op: Proto, problem: str) -> ConversionError:
    return ConversionError(f"the {op.type} of {op.output[0]!r} {problem}. Export the net again.")


def write(blob: str, tensor: ir.TensorProtocol, loaded: Proto | None) -> Proto:
    """Return the fill of a tensor: the loaded one with its values back, or a new one."""
    shape = list(tensor.shape.numpy())
    dtype = tensor.dtype
    if dtype not in _FILL_OF_DTYPE:
        raise ConversionError(
            f"weight {blob!r} is {dtype.numpy()}, for which Caffe2 has no fill. Store it as "
            "float32, int32 or uint8."
        )
    if loaded is None or (layout := _layout(loaded)) is None or layout[0] != dtype:
        op = OperatorDef(output=[blob], type=_FILL_OF_DTYPE[dtype])
        layout = _FILLS[op.type]
        if shape == [1, 1] and dtype == _Type.FLOAT and tensor.tobytes() == bytes(4):
            op.type = "ConstantFill"  # as a given tensor it would be taken for a placeholder
            op.arg.add(name="shape", ints=shape)
            return op
    else:
        op = copied(loaded)
        op.output[0] = blob
    for name, is_needed in ("shape", shape or loaded is None), ("values", tensor.size):
        if is_needed and all(argument.name != name for argument in op.arg):
            op.arg.add(name=name)
    _named(op, "shape").ints[:] = shape
    _fill(_named(op, "values"), layout[1], tensor, blob)
    return op


def _fill(values: Proto, field: str, tensor: ir.TensorProtocol, blob: str) -> None:
    if field == "s":
        values.s = tensor.tobytes()
    elif tensor.dtype == _Type.UINT8:
        values.strings.append(tensor.tobytes())
    elif isinstance(tensor, ir.StringTensor):
        values.strings.extend(tensor.string_data())
    elif field == "ints":
        values.ints.extend(tensor.numpy().astype(np.int64).ravel().tolist())
    else:
        array = tensor.numpy().ravel()
        wire = np.empty(tensor.size, _TAGGED_FLOAT)
        wire["tag"] = _FLOATS_TAG
        wire["value"] = array
        if array.itemsize > 4 and not np.array_equal(wire["value"], array, equal_nan=True):
            raise ConversionError(
                f"weight {blob!r} is float64, which Caffe2 stores at float32 precision. Round it "
                "first, with astype('float32')."
            )
        values.MergeFromString(wire.tobytes())


def placeholder(blob: str) -> Proto:
    """Return the fill by which Caffe2's mobile exporter stands in for an input."""
    arguments = [Argument(name="shape", ints=[1, 1]), Argument(name="values", floats=[0.0])]
    return OperatorDef(output=[blob], type="GivenTensorFill", arg=arguments)


def is_placeholder(op: Proto) -> bool:
    return list(_named(op, "shape").ints) == [1, 1] and op.type != "ConstantFill" and is_zero(op)


def is_zero(op: Proto) -> bool:
    """Say whether an operator makes float zeros out of nothing."""
    if op.input or len(op.output) != 1 or _named(op, "dtype").i > 1:
        return False
    if op.type == "ConstantFill":
        return not _named(op, "value").f and not _named(op, "value").HasField("i")
    return op.type == "GivenTensorFill" and not any(_named(op, "values").floats)
