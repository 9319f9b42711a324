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
from netwright._onnx.index import Index
from netwright._onnx.types import Types, text, to_ir
from netwright._onnx.walk import add_weight, name_of, opset_of
from netwright._wording import suggestion
from netwright.errors import GraphError

_FIRST_OPSET = 18  # for a model that has no standard operator yet


class InvalidNodeError(GraphError):
    """A node does not fit its schema. `call` shows its operands, and `reason` says why."""

    call = reason = ""


class Builder:
    """`op.Name(*inputs, **attributes)` makes a node, and returns its output.

    An input is a value, an array, or Python numbers, which take their operand's dtype. An input
    may be given by keyword, so `op.Unsqueeze(x, axes=[1])` is right in every opset. `_outputs=2`
    asks for a tuple of outputs, and `_domain="com.microsoft"` for another domain's operator.

    Subclasses say where names come from, and where types are kept.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.stem = ""
        self.nodes: dict[str, ir.Node] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return functools.partial(self.apply, op_type)

    def apply(self, op_type: str, /, *inputs: object, **keywords: object) -> ir.Value:
        """Do what `op.Name` does, for a name that is computed."""
        outputs = tuple(self.node(op_type, *inputs, **keywords).outputs)  # type: ignore[arg-type]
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
        name = self._node_name(stem)
        node = self.nodes[name] = ir.Node(
            _domain, op_type, values, attributes, outputs=outputs, name=name
        )
        inferred = {} if schema is None else self._check(schema, node)
        for value in outputs:
            self._note(value, inferred.get(name_of(value), onnx.TypeProto()))
        return node

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        """Make an initializer. Its name is numbered if it is taken."""
        tensor = arguments.tensor(data) if isinstance(data, np.ndarray) else data
        value = self.value(name or f"{self.stem}_constant")
        value.const_value = tensor
        value.type = ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        return value

    def value(self, stem: str) -> ir.Value:
        """Return a new value with a name that nothing else has."""
        raise NotImplementedError

    def existing(self, tensor: str | ir.Value) -> ir.Value:
        """Return the value that an operand stands for."""
        assert isinstance(tensor, ir.Value)
        return tensor

    def dtype_of(self, value: ir.Value) -> ir.DataType | None:
        return ir.DataType(self._type_of(value).tensor_type.elem_type) or None

    def shape_of(self, value: ir.Value) -> ir.Shape | None:
        return to_ir(self._type_of(value))[1]

    def declare(
        self, value: ir.Value, dtype: ir.DataType, shape: Sequence[int | str | None] | None = None
    ) -> ir.Value:
        """State the type of an output that ONNX cannot infer, so that its readers are checked."""
        self._note(value, onnx.helper.make_tensor_type_proto(dtype.value, shape))
        return value

    def _node_name(self, stem: str) -> str:
        return f"{stem}_{len(self.nodes)}"

    def _type_of(self, value: ir.Value) -> onnx.TypeProto:
        return inference.declared_type(value)

    def _note(self, value: ir.Value, found: onnx.TypeProto) -> None:
        value.type, value.shape = to_ir(found)

    def _bind(
        self, domain: str, op_type: str, inputs: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[OpSchema | None, tuple[object, ...], Sequence[ir.Attr]]:
        """Return an operator's schema if it has one, its inputs by position, and its attributes."""
        if domain:
            given = {name: item for name, item in keywords.items() if item is not None}
            return None, tuple(inputs), ir.convenience.convert_attributes(given)  # type: ignore[arg-type]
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
                values[position] = self._operand(np.array(item), f"{stem}_{position}")
        if numbers := [p for p, item in enumerate(inputs) if p not in values and item is not None]:
            dtypes = {position: self.dtype_of(value) for position, value in values.items()}
            for position in numbers:
                array = arguments.numbers(schema, position, inputs[position], dtypes)
                values[position] = self._operand(array, f"{stem}_{position}")
        return [values.get(position) for position in range(len(inputs))]

    def _operand(self, array: np.ndarray, stem: str) -> ir.Value:
        return self.constant(array, stem)

    def _check(self, schema: OpSchema, node: ir.Node) -> Mapping[str, onnx.TypeProto]:
        """Return the types of a node's outputs, or refuse it."""
        given = [value for value in node.inputs if value is not None]
        types = {name_of(value): self._type_of(value) for value in given}
        data = {name_of(v): found for v in given if (found := inference.shape_data(v)) is not None}
        proto = ir.serde.serialize_node(node)
        try:
            if all(found.WhichOneof("value") for found in types.values()):
                return onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
            context = onnx.checker.C.CheckerContext()
            context.ir_version = onnx.IR_VERSION
            context.opset_imports = {"": self.opset}
            onnx.checker.check_node(proto, context)
        except inference.InferenceErrors as error:
            call = f"{node.op_type}({', '.join(text(types[name_of(value)]) for value in given)})"
            reason = inference.reason(error)
            refusal = InvalidNodeError(
                f"{call} is not valid: {reason}. It takes {arguments.signature(schema)}."
            )
            refusal.call = call
            refusal.reason = reason
            raise refusal from None
        return {}


class ModelBuilder(Builder):
    """Builds on a model's tensors, which may be given by name too, and leaves the model alone."""

    def __init__(self, index: Index, types: Types, stem: str) -> None:
        super().__init__(opset_of(index.model) or _FIRST_OPSET)
        self.index = index
        self.types = types
        self.stem = stem[:80]
        self.values: dict[str, ir.Value] = {}

    def value(self, stem: str) -> ir.Value:
        name = self.index.fresh(stem, besides=self.values)
        value = self.values[name] = ir.Value(name=name)
        return value

    def existing(self, tensor: str | ir.Value) -> ir.Value:
        if isinstance(tensor, ir.Value) and self.values.get(name_of(tensor)) is tensor:
            return tensor
        return self.index.value(tensor)

    def add_weights(self) -> None:
        """Put the constants that were made since the last call into the model."""
        for name, value in self.values.items():
            if value.const_value is not None and value.graph is None:
                add_weight(self.index.model, value)
                self.index.values[name] = value

    def _node_name(self, stem: str) -> str:
        return self.index.fresh(stem, self.index.nodes, self.nodes)

    def _type_of(self, value: ir.Value) -> onnx.TypeProto:
        return self.types.of(value)

    def _note(self, value: ir.Value, found: onnx.TypeProto) -> None:
        self.types.note(value, found)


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
