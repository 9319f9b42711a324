"""Multiply once with the blocked weights that read the same activation, such as Q, K and V."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import constant_of, name_of
from netwright.exporter._fusions._patterns import inputs_of, source_of


def pack_projections(model: ir.Model) -> None:
    alike: dict[object, list[ir.Node]] = {}
    for node in model.graph:
        if node.op_type == "MatMul" and (kind := _kind(node.inputs[1])):
            alike.setdefault((node.inputs[0], kind), []).append(node)
    if not (groups := [nodes for nodes in alike.values() if len(nodes) > 1]):
        return
    with Rewriter(model) as op:
        for nodes in groups:
            weights = [inputs_of(node.inputs[1], "DequantizeLinear") for node in nodes]
            parts = [_side_by_side(op, values) for values in zip(*weights, strict=True)]
            weight = op.DequantizeLinear(*parts, axis=0, block_size=_kind(nodes[0].inputs[1])[0])
            widths = [[*(op.shape_of(scales) or ())][1] for _, scales, *_ in weights]
            product = op.MatMul(nodes[0].inputs[0], weight)
            split = op.node("Split", product, widths, axis=-1, _outputs=len(nodes))
            for node, result in zip(nodes, split.outputs, strict=True):
                op.replace(node.outputs[0], result)


def _kind(weight: ir.Value | None) -> tuple[object, ...]:
    """Return what weights must share to be packed, from their block on; or nothing."""
    parts = inputs_of(weight, "DequantizeLinear", axis=0)
    node = weight and weight.producer()
    if not parts or not node or not (block := node.attributes.get_int("block_size")):
        return ()
    return block, *((part.dtype, part.is_initializer()) for part in parts)


def _side_by_side(op: Rewriter, values: Sequence[ir.Value]) -> ir.Value:
    """Concat takes no 4-bit tensors, so those are joined here, or before they are narrowed."""
    if all(tensors := [constant_of(value) for value in values]):
        array = np.hstack([tensor.numpy() for tensor in filter(None, tensors)])
        return op.constant(array, f"{name_of(values[0])}.packed")
    if all(sources := [source_of(value, "Cast") for value in values]):
        return op.Cast(_side_by_side(op, [*filter(None, sources)]), to=op.dtype_of(values[0]))
    return op.Concat(*values, axis=1)
