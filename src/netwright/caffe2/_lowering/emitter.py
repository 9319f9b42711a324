"""Build an ONNX graph in which every value's dtype and rank are known as soon as it exists."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.builder import Builder, InvalidNodeError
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


def positive(axis: int, count: int) -> int:
    if not -count <= axis < count:
        raise UnsupportedError(f"axis {axis} of a tensor with {count} axes")
    return axis % count


class Emitter(Builder):
    """A builder that appends to a new graph, with the shape arithmetic that lowerings share."""

    def __init__(self, opset: int, taken: set[str]) -> None:
        super().__init__(opset)
        self._taken = taken
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset})

    def node(self, op_type: str, /, *inputs: object, **keywords: object) -> ir.Node:
        try:
            node = super().node(op_type, *inputs, **keywords)  # type: ignore[arg-type]
        except InvalidNodeError as error:
            raise UnsupportedError(f"as {error.call}: {error.reason}") from None
        except GraphError as error:
            raise UnsupportedError(f"as {op_type}: {str(error).partition('. ')[0]}") from None
        self.graph.append(node)
        return node

    def value(self, stem: str) -> ir.Value:
        name = f"{self.stem}/{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return ir.Value(name=name)

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        """Make an initializer. `name` is that of a Caffe2 blob, and is kept as it is."""
        value = super().constant(data)
        value.name = name or value.name
        self.graph.register_initializer(value)
        return value

    def _operand(self, array: np.ndarray, stem: str) -> ir.Value:
        return self.constant(array)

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

    def reshape(
        self, value: ir.Value, shape: object, known: Sequence[int | ir.SymbolicDim | None]
    ) -> ir.Value:
        """Reshape to a computed shape, of which inference could not tell what is `known`."""
        result = self.Reshape(value, shape)
        result.shape = ir.Shape(known)
        return result

    def reshape_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        return self.reshape(value, self.sizes(like), list(like.shape or ()))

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
