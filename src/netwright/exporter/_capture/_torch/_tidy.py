"""Passes over what torch's ONNX exporter wrote. They keep the outputs, up to float error."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from netwright._onnx.walk import bodies, name_of


def tidy(model: ir.Model) -> None:
    """Optimise, with weights under their state dict's names and no trace of the source files.

    Needs: a model as torch exported it, unoptimised. Changes: the model, in place.
    """
    passes.CommonSubexpressionEliminationPass()(model)
    for weight in list(model.graph.initializers.values()):
        _fold_transpose(weight)
    for node in list(model.graph.all_nodes()):
        _divide(node)
    optimizer.optimize_ir(model)
    for node in list(model.graph.all_nodes()):
        _widen(node)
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


def _widen(node: ir.Node) -> None:
    """Compute in float32 and round the result, as PyTorch does where code asks for bfloat16."""
    narrow, wide = ir.DataType.BFLOAT16, ir.DataType.FLOAT
    if node.op_type == "Cast" or bodies(node):
        return
    inputs = [(n, v) for n, v in enumerate(node.inputs) if v is not None and v.dtype == narrow]
    for position, value in inputs:
        node.prepend(cast := ir.node("Cast", [value], {"to": wide}))
        node.replace_input_with(position, cast.outputs[0])
    for value in node.outputs:
        if inputs and value.dtype == narrow:
            readers, value.type = value.uses(), ir.TensorType(wide)
            node.append(cast := ir.node("Cast", [value], {"to": narrow}))
            cast.outputs[0].dtype = narrow
            for reader, position in readers:
                reader.replace_input_with(position, cast.outputs[0])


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
