"""The constant tensors of a model, and which of them are the same."""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir
import xxhash

from netwright._onnx.proto.external import chunks
from netwright._onnx.type_names import dtype_text
from netwright._onnx.walk import constant_of


def constants(graphs: Iterable[ir.Graph]) -> dict[ir.Value, ir.TensorProtocol]:
    """Return the initializers and the Constant nodes' values."""
    return {
        value: tensor
        for graph in graphs
        for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs))
        if (tensor := constant_of(value)) is not None
    }


def dtype_name(tensor: ir.TensorProtocol) -> str:
    return dtype_text(tensor.dtype)


def digest(tensor: ir.TensorProtocol) -> bytes:
    if tensor.dtype == ir.DataType.STRING:
        return xxhash.xxh3_128_digest(repr(tensor.numpy().tolist()).encode())
    hasher = xxhash.xxh3_128()
    for chunk in chunks(tensor):
        hasher.update(chunk)
    return hasher.digest()


def duplicates(tensors: dict[ir.Value, ir.TensorProtocol]) -> dict[ir.Value, ir.Value]:
    """Map each value to the first one with the same bytes, where that is another."""
    alike = defaultdict(list)
    for value, tensor in tensors.items():
        alike[tensor.dtype, tensor.shape.numpy()].append(value)
    found = {}
    for values in (values for values in alike.values() if len(values) > 1):
        first: dict[bytes, ir.Value] = {}
        for value in values:
            if (original := first.setdefault(digest(tensors[value]), value)) is not value:
                found[value] = original
    return found
