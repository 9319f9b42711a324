"""Passes over what torch's ONNX exporter wrote. They keep the outputs, up to float error."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.tape import Tape
from onnxscript import optimizer
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

from netwright._onnx.walk import ancestors, bodies, name_of
from netwright._private.onnxscript import sound_rules

_MIXING = ("MatMul", "Gemm", "Conv", "ConvTranspose")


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
    _keep_small_sigmoids(model)
    with sound_rules(_NO_OPS):
        optimizer.optimize_ir(model)
    for node in list(model.graph.all_nodes()):
        _open_clip(node)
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


def _open_clip(node: ir.Node) -> None:
    """Write a Clip with one bound as Max or Min: for the other, it takes the largest finite."""
    bounds = [value for value in node.inputs[1:] if value is not None]
    if node.op_type == "Clip" and len(bounds) == 1:
        node.op_type = "Min" if node.inputs[1] is None else "Max"
        node.replace_input_with(1, bounds[0])
        node.resize_inputs(2)


def _widen(node: ir.Node) -> None:
    """Compute in float32 and round the result, as PyTorch does where code asks for bfloat16."""
    narrow = ir.DataType.BFLOAT16
    wide = ir.DataType.FLOAT
    if node.op_type == "Cast" or bodies(node):
        return
    inputs = [(n, v) for n, v in enumerate(node.inputs) if v is not None and v.dtype == narrow]
    for position, value in inputs:
        cast = ir.node("Cast", [value], {"to": wide})
        node.prepend(cast)
        node.replace_input_with(position, cast.outputs[0])
    for value in node.outputs:
        if inputs and value.dtype == narrow:
            readers = value.uses()
            value.type = ir.TensorType(wide)
            cast = ir.node("Cast", [value], {"to": narrow})
            node.append(cast)
            cast.outputs[0].dtype = narrow
            for reader, position in readers:
                reader.replace_input_with(position, cast.outputs[0])


def _keep_small_sigmoids(model: ir.Model) -> None:
    """Write out each sigmoid ahead of a logarithm or a divisor: ONNX Runtime's is 0 below -18."""
    nodes = list(model.graph.all_nodes())
    mixed = {node.outputs[0] for node in nodes if node.op_type in _MIXING}
    poles = [node.inputs[-1] for node in nodes if node.op_type in ("Log", "Div", "Reciprocal")]
    sensitive = ancestors(filter(None, poles), stop=mixed)
    for node in nodes:
        if (
            node.op_type == "Sigmoid"
            and node.outputs[0] in sensitive
            and node.outputs[0].dtype != ir.DataType.DOUBLE
        ):
            tape = Tape()
            x = node.inputs[0]
            wide = tape.op("Cast", [x], {"to": ir.DataType.FLOAT})
            one = tape.op("CastLike", [tape.op("Constant", [], {"value_int": 1}), wide])
            total = tape.op("Add", [tape.op("Exp", [tape.op("Neg", [wide])]), one])
            node.replace_input_with(0, tape.op("CastLike", [tape.op("Reciprocal", [total]), x]))
            node.op_type = "Identity"
            node.prepend(tape.nodes)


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
