"""Passes over what torch's ONNX exporter wrote. They keep the outputs, up to rounding."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from netwright._onnx.walk import name_of


def tidy(model: ir.Model) -> None:
    """Optimise, with weights under their state dict's names and no trace of the source files."""
    passes.CommonSubexpressionEliminationPass()(model)
    for weight in list(model.graph.initializers.values()):
        _fold_transpose(weight)
    for node in list(model.graph.all_nodes()):
        _divide(node)
    optimizer.optimize_ir(model)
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
    if node.op_type != "Mul" or (factor := node.inputs[1]) is None:
        return
    inverse = factor.producer()
    if inverse is None or inverse.op_type != "Reciprocal" or (root := inverse.inputs[0]) is None:
        return
    if (source := root.producer()) is not None and source.op_type == "Sqrt":
        node.op_type = "Div"
        node.replace_input_with(1, root)
