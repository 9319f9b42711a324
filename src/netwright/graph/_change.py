"""One edit in progress. If anything in it fails, every step is taken back."""

from collections.abc import Callable, MutableSequence, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx.index import Index, keep_given_names
from netwright._onnx.types import Types
from netwright._onnx.walk import add_weight, detach, drop_weight, name_of, opset_of
from netwright.errors import GraphError
from netwright.graph._builder import NetBuilder
from netwright.graph._dialect import dialect_of

Build = Callable[..., Any]
Use = tuple[ir.Node, int]

# Their outputs' shapes depend on the contents of a float input.
_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")


class Swap(NamedTuple):
    """Some uses of a value, and its place among its graph's outputs, go to another."""

    old: ir.Value
    new: ir.Value
    uses: Sequence[Use]
    is_output: bool

    @classmethod
    def everywhere(cls, old: ir.Value, new: ir.Value) -> Self:
        return cls(old, new, list(old.uses()), old.is_graph_output())


class Change:
    def __init__(self, index: Index, types: Types, what: str, stem: str) -> None:
        self.index = index
        self.types = types
        self.what = what
        self.op = NetBuilder(index, types, stem)
        self.undo = ExitStack()
        self.is_onnx = dialect_of(index.model).is_onnx

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.undo.pop_all()
            keep_given_names(self.index.model)
            return
        self.undo.close()
        for node in self.op.nodes.values():
            detach(node)
        if isinstance(error, GraphError):
            error.args = (f"cannot {self.what}: {error}",)

    def build(self, build: Build, *operands: ir.Value) -> ir.Value:
        """Call the user's function, and keep the nodes that its result needs."""
        return self.keep([build(self.op, *operands)])[0]

    def keep(self, results: Sequence[object]) -> list[ir.Value]:
        """Return a function's results as values, and drop the new nodes that none of them needs."""
        values = []
        for result in results:
            if isinstance(result, np.ndarray | np.generic):
                result = self.op.constant(np.array(result))
            if not isinstance(result, str | ir.Value):
                raise GraphError(
                    f"the function returned {type(result).__name__}. Return one tensor, as in "
                    "`lambda op, x: op.Relu(x)`."
                )
            values.append(self.op.existing(result))
        for name, node in reversed(list(self.op.nodes.items())):
            if not any(output in values or output.uses() for output in node.outputs):
                detach(self.op.nodes.pop(name))
        return values

    def own(self, value: ir.Value, taken: Sequence[ir.Value] = ()) -> ir.Value:
        """Return `value` if a new node makes it, or else a copy that is free to take any name."""
        if value.producer() in self.op.nodes.values() and value not in taken:
            return value
        return self.op.node("Identity" if self.is_onnx else "Copy", value).outputs[0]

    def place(
        self, graph: ir.Graph, results: Sequence[ir.Value], readers: Sequence[ir.Node] = ()
    ) -> bool:
        """Add the new nodes to `graph`. Say whether they come before all of `readers`."""
        index = self.index
        nodes = list(self.op.nodes.values())
        producers = set()
        for value in dict.fromkeys([*(v for node in nodes for v in node.inputs if v), *results]):
            if value.graph is None:
                if value.const_value is not None:
                    self._add_weight(value)
            elif not self._is_visible(value, graph):
                raise GraphError(
                    f"{value.name!r} exists only inside node {index.owners[value.graph].name!r}. "
                    "Use tensors of the same graph, or of one around it."
                )
            elif (producer := value.producer()) is not None:
                producers.add(producer)
        if nodes and self.is_onnx and not opset_of(index.model):
            index.model.opset_imports[""] = self.op.opset
            self.undo.callback(index.model.opset_imports.pop, "")
        if nodes:
            local = [producer for producer in producers if producer.graph is graph]
            index.insert(graph, max(local, key=index.places.__getitem__, default=None), nodes)
            for node in nodes:
                self.undo.callback(index.forget, node)
        owners = [index.owners[graph]] if graph in index.owners else []
        return all(
            index.precedes(producer, reader)
            for producer in producers
            for reader in (readers if producer.graph is graph else (*readers, *owners))
        )

    def _is_visible(self, value: ir.Value, graph: ir.Graph) -> bool:
        owner = self.index.owners.get(graph)
        return value.graph is graph or bool(owner and self.index.lift(owner, value.graph))

    def _add_weight(self, value: ir.Value) -> None:
        add_weight(self.index.model, value)
        self.index.values[name_of(value)] = value
        self.undo.callback(self.index.values.pop, name_of(value))
        self.undo.callback(drop_weight, value)

    def substitute(self, *swaps: Swap) -> None:
        """Apply swaps of values of one graph together, and follow any change of type."""
        graph = swaps[0].old.graph
        assert graph is not None
        readers = list(dict.fromkeys(node for swap in swaps for node, _ in swap.uses))
        changes = []
        for old, new, _, _ in swaps if self.is_onnx else ():
            before = self.types.of(old)
            after = self.types.of(new)
            if not is_harmless(before, after, readers) and _original(old) is not _original(new):
                changes.append((before, after))
                self.types.infer_once()
        in_order = self.place(graph, [swap.new for swap in swaps], readers)
        for old, new, uses, is_output in swaps:
            for node, position in uses:
                node.replace_input_with(position, new)
                self.undo.callback(node.replace_input_with, position, old)
            if is_output:
                self.set_ends(graph.outputs, [new if v is old else v for v in graph.outputs])
                new.type = old.type
                new.shape = old.shape
        if not in_order:
            self._sort()
        if changes:
            sources = [p for swap in swaps if swap.is_output and (p := swap.new.producer())]
            changes.sort(
                key=lambda pair: pair[0].tensor_type.elem_type == pair[1].tensor_type.elem_type
            )
            self.types.recheck([*sources, *readers], *changes[0])

    def rename(self, value: ir.Value, name: str) -> None:
        self.undo.callback(self.index.rename, value, name_of(value))
        self.index.rename(value, name)

    def set_ends(self, ends: MutableSequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """Replace a graph's inputs or outputs."""
        self.undo.callback(ends.__setitem__, slice(None), list(ends))
        ends[:] = values

    def _sort(self) -> None:
        index = self.index
        self.undo.callback(index.renumber)
        for graph in (index.model.graph, *index.owners):
            self.undo.callback(graph.extend, list(graph))
        index.sort()


def is_harmless(before: onnx.TypeProto, after: onnx.TypeProto, readers: Sequence[ir.Node]) -> bool:
    """Say whether all types further on stay as they are, whatever a tensor's new contents."""
    tensor = before.tensor_type
    if before != after or not tensor.HasField("shape"):
        return False
    if len(tensor.shape.dim) > 1:
        return True
    is_integer = tensor.elem_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32)
    return not is_integer and not any(node.op_type in _SIZED_BY_FLOATS for node in readers)


def _original(value: ir.Value) -> ir.Value:
    """Follow a copy back to what it copies."""
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value
