"""The one way to make ONNX nodes: each is checked against its schema as it is made.

A builder only makes nodes and constants. Its owner decides which graph they go into.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from netwright._onnx import arguments, inference
from netwright._onnx.types import Types, to_ir
from netwright._onnx.walk import add_weight, hold, name_of, opset_of
from netwright._wording import suggestion
from netwright.errors import GraphError

_FIRST_OPSET = 18  # for a model that has no standard operator yet


class Builder:
    """`op.Name(*inputs, **attributes)` makes a node, and returns its output.

    An input is a value, the name of one in the model, an array, or Python numbers, which take
    their operand's dtype. An input may be given by keyword, so `op.Unsqueeze(x, axes=[1])` is right
    in every opset. `_outputs=2` asks for a tuple of outputs, and `_domain="com.microsoft"` for
    another domain's operator.
    """

    def __init__(self, types: Types, stem: str = "") -> None:
        self.types = types
        self.index = types.index
        self.opset = opset_of(types.index.model) or _FIRST_OPSET
        self.stem = stem[:80]
        self.nodes: dict[str, ir.Node] = {}
        self.values: dict[str, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return functools.partial(self.apply, op_type)

    def apply(self, op_type: str, /, *inputs: object, **keywords: object) -> ir.Value:
        """Do what `op.Name` does, for a name that is computed."""
        outputs = self.node(op_type, *inputs, **keywords).outputs  # type: ignore[arg-type]
        return outputs[0] if len(outputs) == 1 else outputs  # type: ignore[return-value]

    def node(
        self,
        op_type: str,
        /,
        *inputs: object,
        _outputs: int = 1,
        _domain: str = "",
        **keywords: object,
    ) -> ir.Node:
        """Make a node as `op.Name` does, but return the node."""
        stem = f"{self.stem}_{op_type}"
        schema, inputs, attributes = self._bind(_domain, op_type, inputs, keywords)
        values = self._inputs(schema, inputs, stem)
        outputs = [self.value(stem) for _ in range(_outputs)]
        found = [b""] * _outputs
        if schema is not None:
            operands = tuple(value and self._operand(value) for value in values)
            settings = tuple(
                ir.serde.serialize_attribute(item).SerializeToString() for item in attributes
            )
            found = inference.output_types(schema, self.opset, operands, settings, _outputs)
        for value, serialised in zip(outputs, found, strict=True):
            self.types.note(value, onnx.TypeProto.FromString(serialised))
        name = self.index.fresh(stem, self.index.nodes, self.nodes)
        self.nodes[name] = ir.Node(_domain, op_type, values, attributes, outputs=outputs, name=name)
        return self.nodes[name]

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        """Make an initializer. Its name is numbered if it is taken."""
        value = self.value(name or f"{self.stem}_constant")
        hold(value, arguments.tensor(data) if isinstance(data, np.ndarray) else data)
        return value

    def value(self, stem: str) -> ir.Value:
        """Return a new value with a name that nothing else has."""
        name = self.index.fresh(stem, besides=self.values)
        self.values[name] = ir.Value(name=name)
        return self.values[name]

    def existing(self, tensor: str | ir.Value) -> ir.Value:
        """Return the value that an operand stands for."""
        if not isinstance(tensor, str) and self.values.get(name_of(tensor)) is tensor:
            return tensor
        return self.index.value(tensor)

    def add_weights(self) -> None:
        """Put the constants that were made since the last call into the model."""
        for name, value in self.values.items():
            if value.const_value is not None and value.graph is None:
                add_weight(self.index.model, value)
                self.index.values[name] = value

    def dtype_of(self, value: ir.Value) -> ir.DataType | None:
        return ir.DataType(self.types.of(value).tensor_type.elem_type) or None

    def shape_of(self, value: ir.Value) -> ir.Shape | None:
        return to_ir(self.types.of(value))[1]

    def declare(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """State the dtype of an output that ONNX cannot infer, so that its readers are checked."""
        self.types.note(value, onnx.helper.make_tensor_type_proto(dtype.value, None))
        return value

    def _bind(
        self, domain: str, op_type: str, inputs: tuple[object, ...], keywords: Mapping[str, object]
    ) -> tuple[OpSchema | None, tuple[object, ...], Sequence[ir.Attr]]:
        """Return an operator's schema if it has one, its inputs by position, and its attributes."""
        if domain:  # onnx-ir leaves out those that are None
            return None, inputs, ir.convenience.convert_attributes(keywords)  # type: ignore[arg-type]
        schema = _schema(op_type, self.opset)
        return schema, *arguments.split(schema, inputs, keywords)

    def _inputs(
        self, schema: OpSchema | None, inputs: Sequence[object], stem: str
    ) -> list[ir.Value | None]:
        values: dict[int, ir.Value] = {}
        for position, item in enumerate(inputs):
            if isinstance(item, str | ir.Value):
                values[position] = self.existing(item)
            elif hasattr(item, "dtype"):
                values[position] = self.constant(np.array(item), f"{stem}_{position}")
        if numbers := [p for p, item in enumerate(inputs) if p not in values and item is not None]:
            dtypes = {position: self.dtype_of(value) for position, value in values.items()}
            for position in numbers:
                array = arguments.numbers(schema, position, inputs[position], dtypes)
                values[position] = self.constant(array, f"{stem}_{position}")
        return list(map(values.get, range(len(inputs))))

    def _operand(self, value: ir.Value) -> inference.Operand:
        data = inference.shape_data(value, "")
        return self.types.of(value).SerializeToString(), data.SerializeToString() if data else b""


@functools.cache
def _schema(op_type: str, opset: int) -> OpSchema:
    if onnx.defs.has(op_type, opset) and not onnx.defs.get_schema(op_type, opset).deprecated:
        return onnx.defs.get_schema(op_type, opset)
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    if later := [s.since_version for s in schemas if s.name == op_type and s.since_version > opset]:
        raise GraphError(
            f"{op_type} needs opset {min(later)}, but the net has opset {opset}. Build it from "
            f"older operators, or raise the opset first: net.to_opset({min(later)})."
        )
    names = sorted({s.name for s in schemas} - {op_type})
    raise GraphError(f"opset {opset} has no operator {op_type!r}. {suggestion(op_type, names)}")
