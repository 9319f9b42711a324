"""Map types, which onnx-ir lacks. One crosses it as a sequence whose denotation holds the map."""

import copy

import onnx
import onnx_ir as ir

_MARK = "netwright.map:"


def _innermost(proto: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        if proto.denotation.startswith(_MARK):
            break
        proto = getattr(proto, kind).elem_type
    return proto


def wrap(proto: onnx.TypeProto) -> None:
    """Replace a map inside a type by its stand-in."""
    if (inner := _innermost(proto)).HasField("map_type"):
        inner.denotation = _MARK + inner.SerializeToString().hex()
        inner.sequence_type.elem_type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def unwrap(proto: onnx.TypeProto) -> None:
    """Undo `wrap`."""
    if (inner := _innermost(proto)).denotation.startswith(_MARK):
        inner.ParseFromString(bytes.fromhex(inner.denotation.removeprefix(_MARK)))


def to_proto(kind: ir.TypeProtocol | None, shape: ir.Shape | None = None) -> onnx.TypeProto:
    """Return an onnx-ir type as ONNX writes it, empty if it is unknown."""
    proto = onnx.TypeProto()
    if kind is not None:
        ir.serde.serialize_type_into(proto, kind)
        if shape is not None:
            ir.serde.serialize_shape_into(proto, shape)
        unwrap(proto)
    return proto


def from_proto(proto: onnx.TypeProto) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    """Undo `to_proto`. A container of something unknown is unknown."""
    if not proto.HasField("tensor_type"):
        proto = copy.deepcopy(proto)
        wrap(proto)
    try:
        kind = ir.serde.deserialize_type_proto_for_type(proto)
    except ir.serde.SerdeError:
        return None, None
    return kind, ir.serde.deserialize_type_proto_for_shape(proto)
