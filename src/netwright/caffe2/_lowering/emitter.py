"""Build an ONNX graph in which every value's dtype and rank are known as soon as it exists."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.index import Index
from netwright._onnx.inference import declared_type
from netwright._onnx.types import Types, to_ir
from netwright._onnx.walk import Dim, dims_of
from netwright.errors import GraphError


class UnsupportedError(Exception):
    """Why one operator cannot be converted, as a phrase."""


def dims(value: ir.Value) -> list[int | None]:
    """Return a value's sizes, with None for those that vary."""
    if value.shape is None:
        raise UnsupportedError("a tensor whose rank depends on the data")
    return [dim if isinstance(dim, int) else None for dim in value.shape]


def rank(value: ir.Value) -> int:
    return len(dims(value))


def dtype(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def shaped(value: ir.Value, known: Sequence[Dim]) -> ir.Value:
    """State what inference could not tell of a value's shape."""
    value.shape = ir.Shape(known)
    return value


def positive(axis: int, count: int) -> int:
    if not -count <= axis < count:
        raise UnsupportedError(f"axis {axis} of a tensor with {count} axes")
    return axis % count


class _Declared(Types):
    """Keeps types in the values themselves, where lowerings read and refine them."""

    def of(self, value: ir.Value) -> onnx.TypeProto:
        return declared_type(value)

    def note(self, value: ir.Value, found: onnx.TypeProto) -> None:
        value.type, value.shape = to_ir(found)


class Emitter(Builder):
    """A builder that appends to a new graph, with the shape arithmetic that lowerings share."""

    def __init__(self, model: ir.Model, reserved: Mapping[str, ir.Value]) -> None:
        super().__init__(_Declared(Index(model)))
        self.index.values |= reserved
        self.graph = model.graph

    def node(self, op_type: str, /, *inputs: object, **keywords: object) -> ir.Node:
        try:
            node = super().node(op_type, *inputs, **keywords)  # type: ignore[arg-type]
        except GraphError as error:
            cause = str(error).rpartition(". ")[0]  # without the remedy, which is for an edit
            raise UnsupportedError(f"operands that ONNX refuses ({cause})") from None
        self.graph.append(node)
        return node

    def existing(self, tensor: str | ir.Value) -> ir.Value:
        assert isinstance(tensor, ir.Value)
        return tensor

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        value = super().constant(data)
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        return value if value.dtype == to else self.Cast(value, to=to.value)

    def sizes(self, value: ir.Value, start: int = 0, end: int | None = None) -> ir.Value:
        """Return some of a value's sizes, as a constant if they are."""
        if None not in (known := dims(value)[start:end]):
            return self.constant(np.array(known, np.int64))
        whole = self.Shape(value)
        return (
            whole if len(known) == rank(value) else self.Slice(whole, [start], [start + len(known)])
        )

    def reshape_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        return shaped(self.Reshape(value, self.sizes(like)), dims_of(like))

    def matrix(self, value: ir.Value, axis: int) -> ir.Value:
        """Merge the axes before `axis`, and those from it on, as Caffe2 does for a product."""
        axis = positive(axis, rank(value))
        return value if (axis, rank(value)) == (1, 2) else self.Flatten(value, axis=axis)

    def unsqueeze(self, value: ir.Value, start: int, count: int) -> ir.Value:
        return self.Unsqueeze(value, list(range(start, start + count))) if count > 0 else value

    def channels_first(self, value: ir.Value) -> ir.Value:
        return self.Transpose(value, perm=[0, rank(value) - 1, *range(1, rank(value) - 1)])

    def channels_last(self, value: ir.Value) -> ir.Value:
        return self.Transpose(value, perm=[0, *range(2, rank(value)), 1])
