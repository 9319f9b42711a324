"""Fuse a rotary position embedding, `x * cos + rotate_half(x) * sin`, into ONNX Runtime's operator.

That operator looks its angles up by position. Here the model's own cosines and sines are the table,
with a row for each token, so any rule for the angles stays as it is.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import constant_of


class _Rotation(NamedTuple):
    value: ir.Value  # [batch, heads, length, width]
    cosines: ir.Value  # [batch or 1, 1, length, width]
    sines: ir.Value
    width: int


def fuse_rotary_embeddings(model: ir.Model) -> None:
    found = {node: rotation for node in model.graph if (rotation := _rotation(node))}
    if not found:
        return
    with Rewriter(model) as op:

        @cache
        def table(angles: ir.Value, width: int) -> ir.Value:
            return op.Reshape(op.Slice(angles, [0], [width // 2], [3]), [-1, width // 2])

        positions: dict[ir.Value, ir.Value] = {}
        for node, (value, cosines, sines, width) in found.items():
            if cosines not in positions:
                positions[cosines] = _rows(op, cosines, value)
            tables = table(cosines, width), table(sines, width)
            fused = op.RotaryEmbedding(value, positions[cosines], *tables, _domain="com.microsoft")
            op.replace(node.outputs[0], op.declare(fused, ir.DataType.FLOAT))


def _rows(op: Rewriter, angles: ir.Value, value: ir.Value) -> ir.Value:
    """Return each token's row of the table, as [batch, length]."""
    own, wanted = (op.Gather(op.Shape(tensor), np.array([0, 2])) for tensor in (angles, value))
    rows = op.Range(np.int64(0), op.ReduceProd(own, keepdims=0), np.int64(1))
    return op.Expand(op.Reshape(rows, own), wanted)


def _inputs(value: ir.Value | None, op_type: str) -> list[ir.Value]:
    """Return the inputs of the standard operator of this type that makes a value, or none."""
    node = None if value is None else value.producer()
    is_one = node is not None and (node.domain, node.op_type) == ("", op_type)
    return [*filter(None, node.inputs)] if node and is_one else []


def _rotation(node: ir.Node) -> _Rotation | None:
    match [_inputs(term, "Mul") for term in _inputs(node.outputs[0], "Add")]:
        case [[value, cosines], [rotated, sines]]:
            pass
        case _:
            return None
    width = value.shape[3] if value.shape is not None and len(value.shape) == 4 else None
    if not isinstance(width, int) or width % 2 or value.dtype != ir.DataType.FLOAT:
        return None
    if not (_is_doubled(cosines, width) and _is_doubled(sines, width)):
        return None
    match _joined(rotated):
        case [negated, first] if _columns(first, value, width) == range(width // 2):
            second = next(iter(_inputs(negated, "Neg")), None)
            if _columns(second, value, width) == range(width // 2, width):
                return _Rotation(value, cosines, sines, width)
    return None


def _joined(value: ir.Value) -> list[ir.Value]:
    """Return the parts that a value is made of along its last axis."""
    parts = _inputs(value, "Concat")
    node = value.producer()
    last = -1 if value.shape is None else len(value.shape) - 1
    return parts if node and parts and node.attributes.get_int("axis") in (-1, last) else []


def _columns(part: ir.Value | None, whole: ir.Value, width: int) -> range | None:
    inputs = _inputs(part, "Slice")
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
    while not (parts := _joined(angles)):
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
