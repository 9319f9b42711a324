"""The dtypes and shapes of a net's inputs, which Caffe2's files do not record."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx import arguments
from netwright._onnx.walk import dims_of, is_used, name_of
from netwright._wording import suggestion
from netwright.errors import ArgumentError, ConversionError

Dims = list[int | str]
Declared = dict[str, tuple[ir.DataType, Dims | None]]

_Type = ir.DataType
_KEEP_SHAPE = {"Relu", "Tanh", "Sigmoid", "LeakyRelu", "Scale", "Clip", "Copy", "StopGradient"}
_KEEP_SHAPE |= {"Dropout", "Int8Quantize", "Add", "Sub", "Mul", "Div", "Sum", "SpatialBN", "PRelu"}
_TAKE_SIZES = ("Reshape", "Slice", "Split", "ResizeNearest")
_OF_IMAGES = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LRN", "PadImage", "ResizeNearest"}
_OF_IMAGES |= {"NCHW2NHWC", "NHWC2NCHW", "Int8Conv", "Int8ConvRelu", "Int8MaxPool"}


def declared(
    model: ir.Model, batches: Sequence[Mapping[str, object]], shapes: Mapping[str, Sequence[int]]
) -> Declared:
    """Describe each input by the batches, else by `shapes`, else by what reads it.

    First axes, and axes that differ among the batches, may vary. A weight that is given becomes
    an input, as feeding it does in Caffe2.
    """
    graph = model.graph
    values = {name_of(value): value for value in graph.inputs}
    for name in (*shapes, *(name for batch in batches for name in batch)):
        if name not in values and name not in graph.initializers:
            raise ArgumentError(f"{name!r} is no input of the net. {suggestion(name, values)}")
    found: Declared = {}
    dims: Dims | None
    for name in dict.fromkeys((*values, *shapes, *(batches[0] if batches else ()))):
        value = values.get(name) or graph.initializers[name]
        if arrays := [np.asarray(batch[name]) for batch in batches if name in batch]:
            found[name] = _dtype(name, arrays[0], value), _dims(value, [a.shape for a in arrays])
            continue
        if name in shapes:
            dims = _dims(value, [shapes[name]])
        elif value.shape is not None or is_used(value):
            dims = _implied_dims(value)
        else:
            continue
        found[name] = value.dtype or _dtype_by_use(value), dims
    return found


def _dtype(name: str, array: np.ndarray, value: ir.Value) -> ir.DataType:
    if array.dtype.kind in "OSU":
        return _Type.STRING
    if array.dtype == np.float64 and _rank_by_use(value) is not None:
        raise ConversionError(
            f"the sample's {name!r} is float64, but the net reads float32 there. "
            "Convert it with astype('float32')."
        )
    return arguments.data_type(array.dtype)


def _dims(value: ir.Value, shapes: Sequence[Sequence[int]]) -> Dims:
    dims: Dims = []
    for axis, size in enumerate(shapes[0]):
        varies = any(list(other[axis : axis + 1]) != [size] for other in shapes)
        is_batch = axis == 0 and not (len(shapes[0]) == 1 and _lists_sizes(value))
        dims.append(f"{value.name}_{axis}" if varies or is_batch else int(size))
    return dims


def _implied_dims(value: ir.Value) -> Dims | None:
    known = dims_of(value)
    if value.shape is None:
        if (rank := _rank_by_use(value)) is None:
            return None
        known = [None] * rank
    return [f"{value.name}_{axis}" if dim is None else dim for axis, dim in enumerate(known)]


def _lists_sizes(value: ir.Value) -> bool:
    """Say whether a vector has an entry for each axis or part of something, not for each sample."""
    pending = [value]
    for current in pending:
        for node, position in current.uses():
            if "input_as_shape" in node.attributes or (position and node.op_type in _TAKE_SIZES):
                return True
            if node.op_type in (*_KEEP_SHAPE, "Cast", "Concat"):
                pending += [v for v in node.outputs[:1] if v not in pending]
    return False


def _dtype_by_use(value: ir.Value) -> ir.DataType:
    for node, position in value.uses():
        kind = node.op_type
        from_end = len(node.inputs) - position
        if kind.startswith("SparseLengths") and from_end <= 2:
            return _Type.INT32 if from_end == 1 else _Type.INT64
        if position and kind in ("Gather", "BatchGather", "Reshape", "Slice", "Split"):
            return _Type.INT64
        if kind in ("Not", "And", "Or") or (kind == "Where" and not position):
            return _Type.BOOL
    return _Type.FLOAT


def _rank_by_use(value: ir.Value) -> int | None:
    pending = [value]
    for current in pending:
        for node, position in current.uses():
            kind = node.op_type
            if kind.startswith("SparseLengths") and position:
                return 1
            if position:
                continue
            if kind in _OF_IMAGES:
                kernels = node.attributes.get("kernels")
                if kernels and kernels.type is ir.AttributeType.INTS:
                    return 2 + len(kernels.value)
                return 4
            if kind in ("FC", "Int8FC") and "axis" not in node.attributes:
                return 2  # Caffe2 would flatten any rank to this one
            if kind in _KEEP_SHAPE:
                pending += node.outputs[:1]
    return None
