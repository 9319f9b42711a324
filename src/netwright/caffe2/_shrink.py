"""Store weights as bytes, which three operators of the oldest Caffe2 turn back into floats."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.index import Index
from netwright._onnx.walk import copy_model, detach, drop_weight, is_used
from netwright.caffe2._origins import DOMAIN, Blob, Step, blob_of, remember, step_of

_MIDDLE = 128


class ByteWeight(NamedTuple):
    codes: np.ndarray  # int8, in the weight's shape
    scales: np.ndarray  # one for each slice along the leading axes, or along the last
    is_trailing: bool


def quantisable(model: ir.Model) -> set[str]:
    weights = model.graph.initializers.items()
    return {name for name, value in weights if value.dtype == ir.DataType.FLOAT}


def shrunk(model: ir.Model, chosen: Mapping[str, ByteWeight]) -> ir.Model:
    """Return a copy with the chosen weights quantised, and without unused init operators.

    Needs: a Caffe2 net, and names from `quantisable`. Changes: nothing.
    """
    model = copy_model(model)
    index = Index(model)
    graph = model.graph
    for node in reversed(graph):
        if (step := step_of(node)) and step.is_init and not any(map(is_used, node.outputs)):
            detach(node)
    for name, value in list(graph.initializers.items()):
        if name in chosen:
            _dequantise(index, value, chosen[name])
        elif not is_used(value):
            drop_weight(value)
    return model


def _dequantise(index: Index, weight: ir.Value, stored: ByteWeight) -> None:
    graph = index.model.graph
    name = str(weight.name)
    origin = step_of(weight)
    blob = blob_of(weight) or Blob(name, name)
    step = Step(origin is None or origin.is_init, None, -1)

    def new(suffix: str, array: np.ndarray | None = None) -> ir.Value:
        value = ir.Value()
        index.rename(value, index.fresh(f"{name}_{suffix}"))
        if array is not None:
            value.const_value = ir.Tensor(array)
            remember(value, Step(step.is_init))
            graph.register_initializer(value)
        return value

    codes = stored.codes
    scales = stored.scales
    if not stored.is_trailing:
        leading = np.cumprod(codes.shape).tolist().index(scales.size) + 1
        scales = scales.reshape(codes.shape[:leading])
    drop_weight(weight)
    value = new("uint8", (codes.astype(np.int16) + _MIDDLE).astype(np.uint8))
    nodes = []
    for kind, operands, arguments in (
        ("Cast", [], {"to": 1}),
        ("Add", [new("offset", np.array([-_MIDDLE], np.float32))], {"broadcast": 1}),
        ("Mul", [new("scales", scales)], {"broadcast": 1, "axis": int(stored.is_trailing)}),
    ):
        node = ir.node(kind, [value, *operands], arguments, domain=DOMAIN, outputs=[new(kind)])
        remember(node, step)
        nodes.append(node)
        (value,) = node.outputs
    weight.replace_all_uses_with(value, replace_graph_outputs=True)
    value.name = name
    remember(value, blob)
    graph.insert_before(graph[0], nodes)
