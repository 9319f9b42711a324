"""Build an ONNX graph in which every value's dtype and rank are known as soon as it exists."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx import arguments, inference, types
from netwright._onnx.feeds import type_text
from netwright._onnx.walk import name_of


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


class Emitter:
    """`g.Name(*inputs, **attributes)` adds a node. Python numbers are constants.

    Integers are int64, and floats have the dtype of the node's last tensor operand.
    """

    def __init__(self, opset: int, taken: set[str]) -> None:
        self.opset, self.stem, self._taken = opset, "", taken
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset})

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self._node, op_type)

    def _value(self) -> ir.Value:
        name = f"{self.stem}/{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return ir.Value(name=name)

    def constant(self, data: Any, name: str | None = None) -> ir.Value:
        tensor = arguments.tensor(data) if isinstance(data, np.ndarray) else data
        value = ir.Value(name=name) if name else self._value()
        value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        self.graph.register_initializer(value)
        return value

    def _node(
        self, op_type: str, *inputs: Any, outputs: int | None = None, **attributes: Any
    ) -> Any:
        like = [item for item in inputs if isinstance(item, ir.Value)][-1:]
        values = [self._operand(item, *like) for item in inputs]
        results = [self._value() for _ in range(outputs or 1)]
        node = ir.Node(
            "", op_type, values, ir.convenience.convert_attributes(attributes), outputs=results
        )
        given = [value for value in values if value is not None]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(op_type, self.opset),
                ir.serde.serialize_node(node),
                {name_of(value): inference.declared_type(value) for value in given},
                {name_of(v): data for v in given if (data := inference.shape_data(v)) is not None},
            )
        except (*inference.InferenceErrors, ValueError) as error:
            operands = ", ".join(map(type_text, given))
            raise UnsupportedError(f"as {op_type}({operands}): {inference.reason(error)}") from None
        for value in results:
            value.type, value.shape = types.to_ir(inferred[name_of(value)])
        self.graph.append(node)
        return results if outputs else results[0]

    def _operand(self, item: Any, like: ir.Value | None = None) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        if isinstance(item, float) and like is not None:
            return self.constant(np.array(item, dtype(like).numpy()))
        return self.constant(np.asarray(item, None if hasattr(item, "dtype") else np.int64))

    def cast(self, value: ir.Value, to: ir.DataType) -> Any:
        return value if value.dtype == to else self.Cast(value, to=to.value)

    def sizes(self, value: ir.Value, start: int = 0, end: int | None = None) -> Any:
        """Return some of a value's sizes, as a constant if they are."""
        if None not in (known := dims(value)[start:end]):
            return self.constant(np.array(known, np.int64))
        whole = self.Shape(value)
        return (
            whole if len(known) == rank(value) else self.Slice(whole, [start], [start + len(known)])
        )

    def reshape(self, value: ir.Value, shape: Any, known: Sequence[Any]) -> Any:
        """Reshape to a computed shape, of which inference could not tell what is `known`."""
        result = self.Reshape(value, shape)
        result.shape = ir.Shape(known)
        return result

    def reshape_like(self, value: ir.Value, like: ir.Value) -> Any:
        return self.reshape(value, self.sizes(like), list(like.shape or ()))

    def matrix(self, value: ir.Value, axis: int) -> Any:
        """Merge the axes before `axis`, and those from it on, as Caffe2 does for a product."""
        axis = positive(axis, rank(value))
        return value if (axis, rank(value)) == (1, 2) else self.Flatten(value, axis=axis)

    def unsqueeze(self, value: ir.Value, start: int, count: int) -> Any:
        return self.Unsqueeze(value, list(range(start, start + count))) if count > 0 else value

    def channels_first(self, value: ir.Value) -> Any:
        return self.Transpose(value, perm=[0, rank(value) - 1, *range(1, rank(value) - 1)])

    def channels_last(self, value: ir.Value) -> Any:
        return self.Transpose(value, perm=[0, *range(2, rank(value)), 1])
