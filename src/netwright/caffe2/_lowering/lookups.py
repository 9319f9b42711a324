"""Operators that look rows up in a table."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from netwright._onnx.walk import dims_of
from netwright.caffe2._lowering.emitter import Emitter, UnsupportedError, dtype, rank, shaped
from netwright.caffe2._lowering.registry import FLAG, Call, lowers

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64
_SCATTER_OPSET = 16
# What a unit of a float32's significand is worth, by the sign and exponent bits above it.
_UNITS = (
    np.outer([1, -1], 2.0 ** (np.maximum(np.arange(256), 1) - 150.0)).astype(np.float32).ravel()
)


@lowers("Gather BatchGather", 2, axis=int, wrap_indices=FLAG, match_outer=FLAG, dense_gradient=FLAG)
def _gather(g: Emitter, call: Call, table: Value, indices: Value) -> Value:
    axis = call.get("axis", int(call.type == "BatchGather"))
    if call["match_outer"] and axis > 0:
        positions = g.Unsqueeze(g.cast(indices, _INT64), [rank(indices)])
        return g.GatherND(table, positions, batch_dims=axis)
    return g.Gather(table, indices, axis=axis)


@lowers("Fused8BitRowwiseQuantizedToFloat")
def _unfuse(g: Emitter, call: Call, rows: Value) -> Value:
    """Each row is bytes, then a float32 scale and bias. ONNX cannot cast bits, so add them up."""
    if dtype(rows) != ir.DataType.UINT8:
        raise UnsupportedError("a fused table that is not uint8")
    numbers = g.cast(g.Slice(rows, [-8], [2**62], [-1]), _INT64)
    terms = []
    for start in 0, 4:
        bits = g.MatMul(g.Slice(numbers, [start], [start + 4], [-1]), 256 ** np.arange(4)[:, None])
        top = g.Div(bits, 2**23)
        leading = g.Mul(g.cast(g.Greater(g.Mod(top, 256), 0), _INT64), 2**23)
        significand = g.cast(g.Add(g.Mod(bits, 2**23), leading), _FLOAT)
        terms.append(g.Mul(significand, g.Gather(_UNITS, top)))
    return g.Add(g.Mul(g.cast(g.Slice(rows, [0], [-8], [-1]), _FLOAT), terms[0]), terms[1])


@lowers(
    "SparseLengthsSum SparseLengthsMean "
    "SparseLengthsSumFused8BitRowwise SparseLengthsMeanFused8BitRowwise",
    3,
)
def _pooled(g: Emitter, call: Call, table: Value, indices: Value, lengths: Value) -> Value:
    sums = _segment_sums(g, _rows(g, call, table, indices), lengths)
    if "Mean" not in call.type:
        return sums
    return g.Div(sums, g.unsqueeze(g.Max(g.cast(lengths, _FLOAT), 1.0), 1, rank(sums) - 1))


@lowers(
    "SparseLengthsWeightedSum SparseLengthsWeightedSumFused8BitRowwise", 4, grad_on_weights=FLAG
)
def _weighted(
    g: Emitter, call: Call, table: Value, weights: Value, indices: Value, lengths: Value
) -> Value:
    rows = _rows(g, call, table, indices)
    return _segment_sums(g, g.Mul(rows, g.unsqueeze(weights, 1, rank(rows) - 1)), lengths)


def _rows(g: Emitter, call: Call, table: Value, indices: Value) -> Value:
    if rank(indices) != 1:
        raise UnsupportedError(f"indices of {rank(indices)} axes, not one")
    rows = g.Gather(table, indices)
    return _unfuse(g, call, rows) if "Fused" in call.type else g.cast(rows, _FLOAT)


def _segment_sums(g: Emitter, rows: Value, lengths: Value) -> Value:
    if g.opset < _SCATTER_OPSET:
        raise UnsupportedError(f"opset {g.opset}, since it needs opset={_SCATTER_OPSET}")
    # A row's segment is the number of segments that end at or before it.
    ends = g.CumSum(g.cast(lengths, _INT64), 0)
    blank = g.Expand([0], g.Add(g.sizes(rows, 0, 1), 1))
    marks = g.ScatterElements(blank, ends, g.Expand([1], g.sizes(ends)), reduction="add")
    segments = g.unsqueeze(g.Slice(g.CumSum(marks, 0), [0], [-1]), 1, rank(rows) - 1)
    zeros = g.Expand(np.float32(0), g.Concat(g.sizes(lengths), g.sizes(rows, 1), axis=0))
    sums = g.ScatterElements(zeros, g.Expand(segments, g.sizes(rows)), rows, reduction="add")
    return shaped(sums, dims_of(lengths) + dims_of(rows)[1:])
