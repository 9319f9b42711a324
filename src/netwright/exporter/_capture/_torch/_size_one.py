"""Join two traces of a module that takes another path when an axis has size 1."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from netwright._onnx.walk import name_of
from netwright.exporter._capture._torch._axes import Axis


def branched(general: ir.Model, special: ir.Model, axes: Sequence[Axis]) -> ir.Model:
    """Return a model that runs `special` when all `axes` have size 1, and otherwise `general`.

    Needs: two models with the same inputs and outputs. Changes: both, whose graphs become the
    branches. Weights that they share are stored once, in the main graph.
    """
    inputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in general.graph.inputs]
    sizes = [
        ir.node("Shape", [inputs[axis.input]], {"start": axis.number, "end": axis.number + 1})
        for axis in axes
    ]
    largest = ir.node("Max", [node.outputs[0] for node in sizes])
    one = ir.node("Constant", [], {"value_int": 1})
    test = ir.node("Equal", [largest.outputs[0], one.outputs[0]])
    bodies = {"then_branch": special.graph, "else_branch": general.graph}
    outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in general.graph.outputs]
    weights: list[ir.Value] = []
    for prefix, body in reversed(bodies.items()):
        for old, new in zip(list(body.inputs), inputs, strict=True):
            old.replace_all_uses_with(new)
        body.inputs.clear()
        for value in body.outputs:
            value.name = f"{prefix}.{value.name}"
        for weight in list(body.initializers.values()):
            body.initializers.pop(name_of(weight))
            weight.name = f"{prefix}.{weight.name}" if body is special.graph else weight.name
            weights.append(weight)
    choice = ir.node("If", test.outputs, bodies, outputs=outputs)
    graph = ir.Graph(
        inputs,
        outputs,
        nodes=[*sizes, largest, one, test, choice],
        initializers=weights,
        opset_imports={**special.opset_imports, **general.opset_imports},
        name=general.graph.name,
    )
    model = ir.Model(graph, ir_version=general.ir_version, producer_name=general.producer_name)
    passes.DeduplicateHashedInitializersPass()(model)
    passes.NameFixPass()(model)
    return model
