"""ONNX's type and shape inference on a skeleton of the model, which has no large weights."""

import functools
import re
from collections.abc import Container
from dataclasses import dataclass

import onnx
import onnx.parser
import onnx_ir as ir
from onnx.defs import OpSchema

from netwright._collector import collector_paused
from netwright._onnx import arguments, type_names
from netwright._onnx.proto import maps
from netwright._onnx.proto.serde import SparseTensor
from netwright._onnx.walk import constant_of, name_of, opset_of
from netwright.errors import GraphError

# An operand's TypeProto, and its TensorProto if it is a small constant, both serialised.
Operand = tuple[bytes, bytes]

InferenceErrors = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)
_LARGEST_SHAPE_DATA = 256
# Before opset 14, inference gives up on a Reshape to a computed shape, although its rank is plain.
_NEW_RESHAPE = onnx.parser.parse_function(
    '<domain: "netwright", opset_import: ["": 14]> Reshape (x, to) => (y) { y = Reshape(x, to) }'
)


@collector_paused()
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


def problem(model: ir.Model) -> str:
    """Return why a model fails strict inference, or nothing."""
    try:
        infer(model, strict=True)
    except InferenceErrors as error:
        return reason(error)
    return ""


@functools.lru_cache(maxsize=256)  # the layers of a net repeat
def output_types(
    schema: OpSchema,
    opset: int,
    operands: tuple[Operand | None, ...],
    attributes: tuple[bytes, ...],
    outputs: int,
) -> list[bytes]:
    """Return the types of one node's outputs, or refuse it. All protos are serialised."""
    node = onnx.NodeProto(
        op_type=schema.name,
        input=[f"input {n}" if operand else "" for n, operand in enumerate(operands)],
        output=[f"output {n}" for n in range(outputs)],
        attribute=map(onnx.AttributeProto.FromString, attributes),
    )
    given = {name: operand for name, operand in zip(node.input, operands, strict=True) if operand}
    types = {name: onnx.TypeProto.FromString(kind) for name, (kind, _) in given.items()}
    data = {name: onnx.TensorProto.FromString(own) for name, (_, own) in given.items() if own}
    found = {}
    try:
        if all(kind.WhichOneof("value") for kind in types.values()):
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        else:
            context = onnx.checker.C.CheckerContext()
            context.ir_version = onnx.IR_VERSION
            context.opset_imports = {"": opset}
            onnx.checker.check_node(node, context)
    except InferenceErrors as error:
        call = f"{schema.name}({', '.join(map(type_names.text, types.values()))})"
        raise GraphError(
            f"{call} is not valid: {reason(error)}. It takes {arguments.signature(schema)}."
        ) from None
    return [found.get(name, onnx.TypeProto()).SerializeToString() for name in node.output]


def opset_ids(model: ir.Model) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]


def declared_type(value: ir.Value) -> onnx.TypeProto:
    return maps.to_proto(value.type, value.shape)


def tensor_type(tensor: ir.TensorProtocol) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(tensor.dtype.value, tensor.shape.numpy())


def shape_data(value: ir.Value, name: str) -> onnx.TensorProto | None:
    """Return a constant's contents if inference might read them, as it does a Reshape's shape."""
    tensor = constant_of(value)
    if tensor is None or tensor.size > _LARGEST_SHAPE_DATA:
        return None
    if isinstance(tensor, ir.ExternalTensor | SparseTensor):
        tensor = ir.Tensor(tensor.numpy(), tensor.dtype)
    proto = ir.serde.serialize_tensor(tensor)
    proto.name = name
    return proto


def reason(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"\[(Shape|Type)InferenceError\] |Inference error\(s\): ", "", line).rstrip(". ")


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
                if (
                    value.graph is not graph
                    and (data := shape_data(value, name_of(value))) is not None
                ):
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
        if (data := shape_data(value, name_of(value))) is not None:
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
