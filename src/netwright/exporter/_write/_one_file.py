"""Write a model with its weights as one file, holding one weight at a time.

Protobuf would hold them all three times over. So it serialises only what stands around the large
weights, and the file has the bytes that it would have given.
"""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from netwright._onnx import storage
from netwright._onnx.proto import external
from netwright._onnx.walk import copy_model

_LARGE = 1 << 20  # bytes

Pieces = list[bytes | ir.TensorProtocol]


def write(model: ir.Model, file: Path) -> int:
    """Return the file's size."""
    model = copy_model(model)
    large: list[ir.TensorProtocol] = []
    for value in model.graph.initializers.values():
        tensor = value.const_value
        is_raw = isinstance(tensor, ir.Tensor | external.StoredTensor)
        if tensor is not None and is_raw and tensor.nbytes >= _LARGE:
            value.const_value = _stand_in(tensor, len(large))
            large.append(tensor)

    proto = storage.inlined(model)
    weights: list[Pieces] = []
    for weight in proto.graph.initializer:
        if weight.external_data:
            tensor = large[int(weight.external_data[0].value)]
            weight.ClearField("external_data")
            weight.ClearField("data_location")
            weights.append(_with(weight, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [[tensor]]))
        else:
            weights.append([weight.SerializeToString(deterministic=True)])
    graph = _with(proto.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, weights)
    with file.open("wb") as stream:
        for piece in _with(proto, onnx.ModelProto.GRAPH_FIELD_NUMBER, [graph]):
            stream.writelines([piece] if isinstance(piece, bytes) else external.chunks(piece))
        return stream.tell()


def _stand_in(tensor: ir.TensorProtocol, number: int) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        str(number),
        None,
        None,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def _with(message: Message, number: int, values: list[Pieces]) -> Pieces:
    """Serialise a message with these values, serialised already, in the field of this number."""
    fields = message.ListFields()
    before = type(message)(**{f.name: value for f, value in fields if f.number < number})
    after = type(message)(**{f.name: value for f, value in fields if f.number > number})
    pieces: Pieces = [before.SerializeToString(deterministic=True)]
    for value in values:
        length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in value)
        pieces += [_varint(number << 3 | 2) + _varint(length), *value]
    return [*pieces, after.SerializeToString(deterministic=True)]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
