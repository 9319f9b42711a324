"""ONNX's type and shape inference on a skeleton of the model, which has no large weights."""

from collections.abc import Container
from dataclasses import dataclass

import onnx
import onnx.parser
import onnx_ir as ir

from netwright._onnx.proto import maps
from netwright._onnx.proto.serde import SparseTensor
from netwright._onnx.walk import constant_of, name_of, opset_of

InferenceErrors = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)
_LARGEST_SHAPE_DATA = 256
# Before opset 14, inference gives up on a Reshape to a computed shape, although its rank is plain.
_NEW_RESHAPE = onnx.parser.parse_function(
    '<domain: "netwright", opset_import: ["": 14]> Reshape (x, to) => (y) { y = Reshape(x, to) }'
)


def infer(
    model: ir.Model, *, strict: bool, stale: Container[ir.Value] = (), keep_dtypes: bool = False
) -> dict[str, onnx.TypeProto]:
    """Return each tensor's type by name, disregarding what `stale` values declare."""
    skeleton = onnx.ModelProto(ir_version=max(model.ir_version, 4))
    skeleton.opset_import.extend(opset_ids(model))
    skeleton.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    if old_reshape := 5 <= opset_of(model) < 14:
        skeleton.opset_import.add(domain=_NEW_RESHAPE.domain, version=1)
        skeleton.functions.append(_NEW_RESHAPE)
    _Skeleton(model.graph, stale, keep_dtypes, old_reshape).fill(skeleton.graph, model.graph)
    inferred = onnx.shape_inference.infer_shapes(
        skeleton, check_type=strict, strict_mode=strict, data_prop=strict
    )
    types = {}
    graphs = [inferred.graph]
    for graph in graphs:
        for info in (*graph.value_info, *graph.input, *graph.output):
            if info.type.WhichOneof("value"):
                types[info.name] = info.type
        for node in graph.node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return types


def is_valid(model: ir.Model) -> bool:
    try:
        infer(model, strict=True)
    except InferenceErrors:
        return False
    return True


def opset_ids(model: ir.Model) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]


def declared_type(value: ir.Value) -> onnx.TypeProto:
    return maps.to_proto(value.type, value.shape)


def tensor_type(tensor: ir.TensorProtocol) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(tensor.dtype.value, tensor.shape.numpy())


def shape_data(value: ir.Value | None) -> onnx.TensorProto | None:
    """Return a constant's contents if inference might read them, as it does a Reshape's shape."""
    tensor = constant_of(value)
    if value is None or tensor is None or tensor.size > _LARGEST_SHAPE_DATA:
        return None
    if isinstance(tensor, ir.ExternalTensor | SparseTensor):
        tensor = ir.Tensor(tensor.numpy(), tensor.dtype)
    proto = ir.serde.serialize_tensor(tensor)
    proto.name = name_of(value)
    return proto


def reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    for noise in ("[ShapeInferenceError] ", "[TypeInferenceError] ", "Inference error(s): "):
        text = text.replace(noise, "")
    return text.rstrip(". ")


@dataclass
class _Skeleton:
    main: ir.Graph
    stale: Container[ir.Value]
    keep_dtypes: bool
    old_reshape: bool

    def fill(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        for value in graph.inputs:
            self.declare(proto.input.add(), value)
        for value in graph.initializers.values():
            self.add_constant(proto, value)
        if graph is not self.main:  # inference does not read the constants of outer scopes
            for value in dict.fromkeys(v for n in graph for v in n.inputs if v is not None):
                if value.graph is not graph and (data := shape_data(value)) is not None:
                    proto.initializer.append(data)
        for node in graph:
            if node.op_type == "Constant" and constant_of(node.outputs[0]) is not None:
                self.add_constant(proto, node.outputs[0])
                continue
            added = proto.node.add(
                op_type=node.op_type,
                name=node.name,
                domain=node.domain,
                overload=node.overload or None,
                input=[value.name or "" if value else "" for value in node.inputs],
                output=[value.name or "" for value in node.outputs],
            )
            if self.old_reshape and node.op_type == "Reshape" and not node.domain:
                added.domain = _NEW_RESHAPE.domain
            for attribute in node.attributes.data.values():
                if attribute.type is ir.AttributeType.GRAPH:
                    body = added.attribute.add(name=attribute.name, type=onnx.AttributeProto.GRAPH)
                    self.fill(body.g, attribute.value)
                else:
                    ir.serde.serialize_attribute_into(added.attribute.add(), attribute)
            for value in node.outputs:
                if value.type is not None and not value.is_graph_output():
                    self.declare(proto.value_info.add(), value)
        for value in graph.outputs:
            self.declare(proto.output.add(), value)

    def add_constant(self, proto: onnx.GraphProto, value: ir.Value) -> None:
        if (data := shape_data(value)) is not None:
            proto.initializer.append(data)
        if (tensor := constant_of(value)) is not None and not value.is_graph_input():
            proto.value_info.add(name=value.name, type=tensor_type(tensor))

    def declare(self, info: onnx.ValueInfoProto, value: ir.Value) -> None:
        info.name = name_of(value)
        if (tensor := constant_of(value)) is not None:
            info.type.CopyFrom(tensor_type(tensor))
        elif value not in self.stale:
            info.type.CopyFrom(declared_type(value))
        elif self.keep_dtypes and value.type is not None:
            info.type.CopyFrom(maps.to_proto(value.type))
