"""The `op` that an edit's function gets: it checks each new node, and leaves the net alone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from netwright._onnx import arguments, inference
from netwright._onnx.index import Index
from netwright._onnx.types import Types, text
from netwright._onnx.walk import name_of, opset_of
from netwright._wording import suggestion
from netwright.errors import GraphError
from netwright.graph._dialect import dialect_of

_FIRST_OPSET = 18  # for a net that has no standard operator yet


class Builder:
    """`op.Name(*inputs, **attributes)` makes a node, and returns its output.

    An input is a tensor, a tensor's name, an array, or Python numbers. An input may be given by
    keyword too, so `op.Unsqueeze(x, axes=[1])` is right in every opset. `_outputs=2` asks for a
    tuple of that many outputs.
    """

    def __init__(self, index: Index, types: Types, stem: str) -> None:
        self._index, self._types, self._stem = index, types, stem[:80]
        self._dialect = dialect_of(index.model)
        self._opset = opset_of(index.model) or _FIRST_OPSET
        self._nodes: dict[str, ir.Node] = {}
        self._values: dict[str, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return functools.partial(self._build, op_type)

    def _build(self, op_type: str, /, *inputs: object, _outputs: int = 1, **keywords: Any) -> Any:
        stem = f"{self._stem}_{op_type}"
        if self._dialect.is_onnx:
            schema = _schema(op_type, self._opset)
            inputs, attributes = arguments.split(schema, inputs, keywords)
        else:
            schema, attributes = None, self._dialect.attributes(op_type, len(inputs), keywords)
        values = self._inputs(schema, inputs, stem)
        outputs = [self._value(stem) for _ in range(_outputs)]
        name = self._index.fresh(stem, self._index.nodes, self._nodes)
        node = ir.Node(
            self._dialect.domain, op_type, values, attributes, outputs=outputs, name=name
        )
        self._nodes[name] = node
        if schema is not None:
            self._check(schema, node)
        return outputs[0] if _outputs == 1 else tuple(outputs)

    def _value(self, stem: str) -> ir.Value:
        name = self._index.fresh(stem, besides=self._values)
        value = self._values[name] = ir.Value(name=name)
        return value

    def _existing(self, tensor: str | ir.Value) -> ir.Value:
        if isinstance(tensor, ir.Value) and self._values.get(name_of(tensor)) is tensor:
            return tensor
        return self._index.value(tensor)

    def _constant(self, array: np.ndarray, stem: str) -> ir.Value:
        value = self._value(stem)
        value.const_value = tensor = arguments.tensor(array)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
        return value

    def _inputs(
        self, schema: OpSchema | None, inputs: Sequence[object], stem: str
    ) -> list[ir.Value | None]:
        values: dict[int, ir.Value] = {}
        for position, item in enumerate(inputs):
            if isinstance(item, str | ir.Value):
                values[position] = self._existing(item)
            elif hasattr(item, "dtype"):
                values[position] = self._constant(np.array(item), f"{stem}_{position}")
        if numbers := [p for p, item in enumerate(inputs) if p not in values and item is not None]:
            dtypes = {position: self._dtype(value) for position, value in values.items()}
            for position in numbers:
                array = arguments.numbers(schema, position, inputs[position], dtypes)
                values[position] = self._constant(array, f"{stem}_{position}")
        return [values.get(position) for position in range(len(inputs))]

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        if not self._dialect.is_onnx:
            return value.dtype
        return ir.DataType(self._types.of(value).tensor_type.elem_type) or None

    def _check(self, schema: OpSchema, node: ir.Node) -> None:
        given = [value for value in node.inputs if value is not None]
        types = {name_of(value): self._types.of(value) for value in given}
        data = {name_of(v): found for v in given if (found := inference.shape_data(v)) is not None}
        proto = ir.serde.serialize_node(node)
        inferred: Mapping[str, onnx.TypeProto] = {}
        try:
            if all(found.WhichOneof("value") for found in types.values()):
                inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
            else:
                context = onnx.checker.C.CheckerContext()
                context.ir_version = self._index.model.ir_version
                context.opset_imports = {"": self._opset}
                onnx.checker.check_node(proto, context)
        except inference.InferenceErrors as error:
            operands = ", ".join(text(types[name_of(value)]) for value in given)
            raise GraphError(
                f"{node.op_type}({operands}) is not valid: {inference.reason(error)}. "
                f"It takes {arguments.signature(schema)}."
            ) from None
        for value in node.outputs:
            self._types.note(value, inferred.get(name_of(value), onnx.TypeProto()))


@functools.cache
def _schema(op_type: str, opset: int) -> OpSchema:
    if onnx.defs.has(op_type, opset) and not onnx.defs.get_schema(op_type, opset).deprecated:
        return onnx.defs.get_schema(op_type, opset)
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    if later := [s.since_version for s in schemas if s.name == op_type and s.since_version > opset]:
        raise GraphError(
            f"{op_type} needs opset {min(later)}, but the net has opset {opset}. Build it from "
            f"older operators, or raise the opset first: nw.export(net, path, opset={min(later)})."
        )
    names = sorted({s.name for s in schemas} - {op_type})
    raise GraphError(f"opset {opset} has no operator {op_type!r}. {suggestion(op_type, names)}")
