"""Passes over what torch's ONNX exporter wrote. They keep the outputs, up to float error."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

from netwright._onnx.walk import name_of
from netwright._private.onnxscript import sound_rules
from netwright.exporter._capture._torch import _kernels

_RSQRT = ["Reciprocal", "Sqrt"]


def _no_op(name: str, number: int) -> pattern.RewriteRule:
    def target(op: Any, x: Any) -> Any:
        return getattr(op, name)(x, pattern.Constant(number, rel_tol=0, abs_tol=0))

    return pattern.RewriteRule(target, lambda op, x: op.Identity(x))


_NO_OPS = [
    *_no_op("Add", 0).commute(),
    *_no_op("Mul", 1).commute(),
    _no_op("Div", 1),
    rules.dropout_zero_rule,
    rules.dropout_inference_rule,
]


def tidy(model: ir.Model) -> None:
    """Optimise, with weights under their state dict's names and no trace of the source files.

    Needs: a model as torch exported it, unoptimised. Changes: the model, in place.
    """
    passes.InlinePass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    for weight in list(model.graph.initializers.values()):
        _fold_transpose(weight)
    for node in list(model.graph.all_nodes()):
        _divide(node)
    with sound_rules(_NO_OPS):
        optimizer.optimize_ir(model)
    _kernels.mend(model)
    passes.NameFixPass()(model)
    taken = set(ir.convenience.create_value_mapping(model.graph))
    for name, weight in list(model.graph.initializers.items()):
        if (short := name.removeprefix("module.")) not in taken:
            weight.name = short
    passes.ClearMetadataAndDocStringPass()(model)
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()


def _fold_transpose(weight: ir.Value) -> None:
    """Store a Linear's weight as MatMul reads it. The optimiser would, under a made-up name."""
    if [node.op_type for node in weight.consumers()] != ["Transpose"]:
        return
    node = weight.consumers()[0]
    if node.outputs[0].is_graph_output() or weight.is_graph_output():
        return
    assert weight.const_value is not None
    assert node.graph is not None
    array = weight.const_value.numpy().transpose(node.attributes.get_ints("perm"))
    weight.const_value = ir.tensor(np.ascontiguousarray(array), name=name_of(weight))
    weight.shape = ir.Shape(array.shape)
    node.outputs[0].replace_all_uses_with(weight)
    node.graph.remove(node, safe=True)


def _divide(node: ir.Node) -> None:
    """Write `x * rsqrt(y)` as `x / sqrt(y)`, from which ONNX Runtime fuses an RMS norm."""
    inverse = node.inputs[1].producer() if node.op_type == "Mul" and node.inputs[1] else None
    if inverse and [n.op_type for n in (inverse, *inverse.predecessors())] == _RSQRT:
        node.op_type = "Div"
        node.replace_input_with(1, inverse.inputs[0])
