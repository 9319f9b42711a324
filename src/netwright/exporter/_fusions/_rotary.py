"""Fuse a rotary position embedding, `x * cos + rotate_half(x) * sin`, into ONNX Runtime's operator.

That operator looks its angles up by position. Here the model's own cosines and sines are the table,
with a row for each token, so any rule for the angles stays as it is.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import constant_of
from netwright.exporter._fusions._patterns import inputs_of, joined, source_of


class _Rotation(NamedTuple):
    value: ir.Value  # [batch, heads, length, width]
    cosines: ir.Value  # [batch or 1, 1, length, width]
    sines: ir.Value
    width: int


def fuse_rotary_embeddings(model: ir.Model) -> None:
    results = (node.outputs[0] for node in model.graph)
    if not (found := {result: own for result in results if (own := rotation_of(result))}):
        return
    with Rewriter(model) as op:
        rotary = Rotary(op)
        for result, rotation in found.items():
            op.replace(result, rotary.apply(rotation.value, rotation))


class Rotary:
    """Makes the fused nodes. Those with the same angles share their tables."""

    def __init__(self, op: Rewriter) -> None:
        self._op = op
        self._operands: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}

    def apply(self, value: ir.Value, rotation: _Rotation) -> ir.Value:
        """Rotate `rotation.value`, or the same with its heads merged into the last axis."""
        op = self._op
        half = rotation.width // 2
        if (angles := (rotation.cosines, rotation.sines)) not in self._operands:
            tables = [op.Reshape(op.Slice(own, [0], [half], [3]), [-1, half]) for own in angles]
            self._operands[angles] = [self._rows(rotation.cosines, value), *tables]
        fused = op.RotaryEmbedding(value, *self._operands[angles], _domain="com.microsoft")
        return op.declare(fused, ir.DataType.FLOAT)

    def _rows(self, angles: ir.Value, value: ir.Value) -> ir.Value:
        """Return each token's row of the table, as [batch, length]."""
        op = self._op
        own, wanted = (op.Gather(op.Shape(v), np.array([0, -2])) for v in (angles, value))
        rows = op.Range(np.int64(0), op.ReduceProd(own, keepdims=0), np.int64(1))
        return op.Expand(op.Reshape(rows, own), wanted)


def rotation_of(result: ir.Value) -> _Rotation | None:
    match [inputs_of(term, "Mul") for term in inputs_of(result, "Add")]:
        case [[value, cosines], [rotated, sines]]:
            pass
        case _:
            return None
    width = value.shape[3] if value.shape is not None and len(value.shape) == 4 else None
    if not isinstance(width, int) or width % 2 or value.dtype != ir.DataType.FLOAT:
        return None
    if not (_is_doubled(cosines, width) and _is_doubled(sines, width)):
        return None
    match joined(rotated, -1):
        case [negated, first] if _columns(first, value, width) == range(width // 2):
            if _columns(source_of(negated, "Neg"), value, width) == range(width // 2, width):
                return _Rotation(value, cosines, sines, width)
    return None


def _columns(part: ir.Value | None, whole: ir.Value, width: int) -> range | None:
    inputs = inputs_of(part, "Slice")
    operands = inputs[1:]
    known = [tensor.numpy().tolist() for tensor in map(constant_of, operands) if tensor is not None]
    if inputs[:1] != [whole] or len(known) < len(operands):
        return None
    match known:
        case [[start], [stop], [3 | -1]] | [[start], [stop], [3 | -1], [1]]:
            return range(width)[start:stop]
    return None


def _is_doubled(angles: ir.Value, width: int) -> bool:
    """Say whether all heads share the angles, and the second half of them repeats the first."""
    shape = angles.shape
    if shape is None or len(shape) != 4 or (shape[1], shape[3]) != (1, width):
        return False
    while not (parts := joined(angles, -1)):
        node = angles.producer()
        if node is None or node.domain or (source := node.inputs[0]) is None:
            return False
        operands = [constant_of(value) for value in node.inputs[1:]]
        is_scalar = all(tensor is not None and tensor.size == 1 for tensor in operands)
        is_as_wide = (
            source.shape is not None and len(source.shape) > 0 and source.shape[-1] == width
        )
        if node.op_type not in ("Cos", "Sin", "Mul", "Cast", "Unsqueeze"):
            return False
        if not (is_scalar and is_as_wide):
            return False
        angles = source
    return len(parts) == 2 and parts[0] is parts[1]
