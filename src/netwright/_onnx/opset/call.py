"""A node as its operator and its arguments by name, which is how most changes of form vanish.

An attribute that became an input keeps its name, so the builder writes it in either form. An
argument that the other opset lacks may be left out only if it has no effect.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from netwright._onnx.builder import Builder
from netwright._onnx.walk import constant_of
from netwright.errors import GraphError

_RENAMED = {"k": "K", "value": "constant_value", "mean": "input_mean", "var": "input_var"}
_RENAMED |= {new: old for old, new in _RENAMED.items()}
# What an argument without a default must be, to have no effect.
_NEUTRAL = {"dilations": 1, "steps": 1, "training_mode": 0}
_HARMLESS = ("seed", "sorted")  # without them, the result is one that they allow too
_NEGATIVE_AXES_FROM = 11
_PLAIN = (int, float, str, tuple, list)


class Call:
    """`op` builds in the new opset. Rules change `kind` and `arguments`, and then `build`."""

    def __init__(self, op: Builder, node: ir.Node, old: int) -> None:
        self.op = op
        self.node = node
        self.kind = node.op_type
        self.old = old
        self.new = op.opset
        self._schema = onnx.defs.get_schema(node.op_type, old)
        formals = self._schema.inputs
        is_variadic = any(f.option == OpSchema.FormalParameterOption.Variadic for f in formals)
        self._positional = list(node.inputs) if is_variadic else []
        self.arguments: dict[str, Any] = {
            name: item.value if isinstance(item.value, _PLAIN) else item
            for name, item in node.attributes.items()
        }
        for formal, value in zip(formals, node.inputs, strict=False):
            if value is not None and not is_variadic:
                self.arguments[formal.name] = value

    @property
    def data(self) -> ir.Value:
        """The first input."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def crosses(self, version: int) -> bool:
        return min(self.old, self.new) < version <= max(self.old, self.new)

    def get(self, name: str) -> Any:
        """Return an argument or its default. An input is an array, or None unless constant."""
        item = self.arguments.get(name, self._default(name))
        if not isinstance(item, ir.Value):
            return item
        may_be_fed = item.is_graph_input() and self.op.index.model.ir_version >= 4
        tensor = None if may_be_fed else constant_of(item)
        return None if tensor is None else tensor.numpy()

    def rank(self) -> int:
        if (shape := self.op.shape_of(self.data)) is None:
            raise GraphError("that needs the rank of its input, which is not known")
        return len(shape)

    def build(self) -> Sequence[ir.Value]:
        schema = onnx.defs.get_schema(self.kind, self.new)
        known = {*schema.attributes, *(formal.name for formal in schema.inputs)}
        keywords: dict[str, Any] = {}
        for name, item in self.arguments.items():
            own = name if name in known else _RENAMED.get(name, name)
            if own in schema.attributes:
                keywords[own] = self._attribute(name, str(schema.attributes[own].type))
            elif own in known:
                keywords[own] = item
            elif not self._is_neutral(name):
                raise GraphError(f"that opset has no {name}, and here it has an effect")
        count = max(number for number, value in enumerate(self.node.outputs, 1) if value.name)
        if count > schema.max_output:
            raise GraphError(f"that opset has no output {count}")
        return self.op.node(self.kind, *self._positional, _outputs=count, **keywords).outputs

    def _default(self, name: str) -> Any:
        found = self._schema.attributes.get(name)
        if found is None or not found.default_value.type:
            return None
        default = onnx.helper.get_attribute_value(found.default_value)
        return default.decode() if isinstance(default, bytes) else default

    def _is_neutral(self, name: str) -> bool:
        neutral = _NEUTRAL.get(name, self._default(name))
        item = self.get(name)
        if name in _HARMLESS or (isinstance(item, np.ndarray) and not item.size):
            return True
        return item is not None and bool(np.all(np.equal(item, neutral)))

    def _attribute(self, name: str, kind: str) -> object:
        if (item := self.get(name)) is None:
            raise GraphError(f"that opset takes only a constant as {name}")
        if isinstance(self.arguments[name], ir.Value):
            if item.dtype.kind == "f" and (item.astype(np.float32) != item).any():
                raise GraphError(f"that opset holds {name} only as float32")
            item = (item.ravel().tolist() or None) if kind.endswith("S") else item.item()
        if name in ("axis", "axes") and self.new < _NEGATIVE_AXES_FROM and np.min(item or 0) < 0:
            added = np.size(item) if self.kind in ("Unsqueeze", "OneHot") else 0
            return np.mod(item, self.rank() + added).tolist()
        return item
