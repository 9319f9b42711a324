"""Which parts of two nets differ: inputs, outputs, opsets, metadata, weights and nodes."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

import onnx_ir as ir

from netwright._onnx.distance import distance
from netwright._onnx.feeds import real_inputs, type_text
from netwright._onnx.tensors import constants, digest, dtype_name
from netwright._onnx.walk import all_graphs, bodies, name_of
from netwright.graph._dialect import dialect_of

_Parts = dict[tuple[str, str], tuple[str | None, ir.TensorProtocol | None]]


class Difference(TypedDict):
    kind: str
    name: str
    a: str | None  # a description of the part, or None on a side that lacks it
    b: str | None
    distance: NotRequired[float]  # of two weights of one type and shape


def differences(a: ir.Model, b: ir.Model) -> Iterator[Difference]:
    """Yield each part that differs, with a description of it on each side that has it."""
    parts_a = _parts(a)
    parts_b = _parts(b)
    for kind, name in parts_a | parts_b:
        left, right = (parts.get((kind, name), (None, None)) for parts in (parts_a, parts_b))
        found = Difference(kind=kind, name=name, a=left[0], b=right[0])
        if left[0] != right[0]:
            yield found
        elif left[1] is not None and right[1] is not None and digest(left[1]) != digest(right[1]):
            found["distance"] = distance(left[1].numpy(), right[1].numpy())
            yield found


def _parts(model: ir.Model) -> _Parts:
    parts: _Parts = {}
    for kind, values in ("input", real_inputs(model)), ("output", model.graph.outputs):
        for number, value in enumerate(values):
            parts[kind, name_of(value)] = f"number {number}, {type_text(value)}", None
    for domain, version in model.opset_imports.items():
        parts["opset", domain or "ai.onnx"] = str(version), None
    for key, text in model.metadata_props.items():
        parts["metadata", key] = repr(text), None
    for graph in all_graphs(model):
        scope = "" if graph is model.graph else f"{graph.name}/"
        weights = constants([graph])
        for value, tensor in weights.items():
            text = f"{dtype_name(tensor)} {list(tensor.shape.numpy())}"
            if not dialect_of(model).is_onnx:  # an Int8 weight's scale and zero point
                text += "".join(f" {key}={note}" for key, note in value.metadata_props.items())
            parts["weight", scope + name_of(value)] = text, tensor
        for node in graph:  # matched by what they write, since their own names mean nothing
            if not any(value in weights for value in node.outputs):
                written = ", ".join(map(name_of, node.outputs)) or name_of(node)
                parts["node", scope + written] = _node_text(node), None
    return parts


def _node_text(node: ir.Node) -> str:
    arguments = [name_of(value) if value else "" for value in node.inputs]
    for name, attribute in sorted(node.attributes.items()):
        if attribute.is_ref():
            arguments.append(f"{name}=@{attribute.ref_attr_name}")
        elif attribute.type is ir.AttributeType.TENSOR:
            arguments.append(f"{name}=<tensor {digest(attribute.value).hex()[:8]}>")
        elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            arguments.append(f"{name}={attribute.value!r}")
    for body in bodies(node):
        ends = (", ".join(map(name_of, side)) for side in (body.inputs, body.outputs))
        arguments.append("<{}: {} -> {}>".format(body.name, *ends))
    return f"{node.op_type}({', '.join(arguments)})"
