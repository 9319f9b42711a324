"""One edit in progress. If anything in it fails, every step is taken back."""

from collections.abc import Callable, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx.index import keep_given_names
from netwright._onnx.types import Types
from netwright._onnx.walk import add_weight, detach, drop_weight, name_of, opset_of
from netwright.errors import GraphError
from netwright.graph._builder import NetBuilder
from netwright.graph._dialect import Dialect

Build = Callable[..., Any]
Use = tuple[ir.Node, int]
_Types = tuple[onnx.TypeProto, onnx.TypeProto]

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
    def __init__(self, types: Types, dialect: Dialect, what: str, stem: str = "") -> None:
        self.types = types
        self.index = types.index
        self.graph = types.index.model.graph
        self.is_onnx = dialect.is_onnx
        self.op = NetBuilder(types, dialect, stem)
        self._what = what
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            keep_given_names(self.index.model)
            return
        for step in reversed(self._undo):
            step()
        for node in self.op.nodes.values():
            detach(node)
        if isinstance(error, GraphError):
            error.args = (f"cannot {self._what}: {error}",)

    def on_failure(self, undo: Callable[..., object], *arguments: object) -> None:
        self._undo.append(partial(undo, *arguments))

    def assign(self, item: object, name: str, value: object) -> None:
        self.on_failure(setattr, item, name, getattr(item, name))
        setattr(item, name, value)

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

    def register(self, value: ir.Value) -> None:
        """Make a new input or weight known by its name."""
        self.index.values[name_of(value)] = value
        self.on_failure(self.index.values.pop, name_of(value))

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
                    add_weight(index.model, value)
                    self.on_failure(drop_weight, value)
                    self.register(value)
            elif not self._is_visible(value, graph):
                raise GraphError(
                    f"{value.name!r} exists only inside node {index.owners[value.graph].name!r}. "
                    "Use tensors of the same graph, or of one around it."
                )
            elif (producer := value.producer()) is not None:
                producers.add(producer)
        if nodes:
            local = [producer for producer in producers if producer.graph is graph]
            index.insert(graph, max(local, key=index.places.__getitem__, default=None), nodes)
            for node in nodes:
                self.on_failure(index.forget, node)
            if self.is_onnx and not opset_of(index.model):
                index.model.opset_imports[""] = self.op.opset
                self.on_failure(index.model.opset_imports.pop, "")
        owners = [index.owners[graph]] if graph in index.owners else []
        return all(
            index.precedes(producer, reader)
            for producer in producers
            for reader in (readers if producer.graph is graph else (*readers, *owners))
        )

    def _is_visible(self, value: ir.Value, graph: ir.Graph) -> bool:
        owner = self.index.owners.get(graph)
        return value.graph is graph or bool(owner and self.index.lift(owner, value.graph))

    def substitute(self, *swaps: Swap) -> None:
        """Apply swaps of values of one graph together, and follow any change of type."""
        graph = swaps[0].old.graph
        assert graph is not None
        readers = list(dict.fromkeys(node for swap in swaps for node, _ in swap.uses))
        changes = self._type_changes(swaps, readers) if self.is_onnx else []
        in_order = self.place(graph, [swap.new for swap in swaps], readers)
        for old, new, uses, is_output in swaps:
            for node, position in uses:
                node.replace_input_with(position, new)
                self.on_failure(node.replace_input_with, position, old)
            if is_output:
                self.set_ends(graph.outputs, [new if v is old else v for v in graph.outputs])
                self.assign(new, "type", old.type)
                self.assign(new, "shape", old.shape)
        if not in_order:
            self._sort()
        if changes:
            sources = [p for swap in swaps if swap.is_output and (p := swap.new.producer())]
            self.types.recheck([*sources, *readers], *changes[0])

    def _type_changes(self, swaps: Sequence[Swap], readers: Sequence[ir.Node]) -> list[_Types]:
        """Return the types before and after the swaps that matter, a change of dtype first."""
        changes: list[_Types] = []
        for old, new, _, _ in swaps:
            before = self.types.of(old)
            after = self.types.of(new)
            if not is_harmless(before, after, readers) and _original(old) is not _original(new):
                self.types.infer_once()
                is_cast = before.tensor_type.elem_type != after.tensor_type.elem_type
                changes.insert(0 if is_cast else len(changes), (before, after))
        return changes

    def rename(self, value: ir.Value, name: str) -> None:
        self.on_failure(self.index.rename, value, name_of(value))
        self.index.rename(value, name)

    def set_ends(self, ends: MutableSequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """Replace a graph's inputs or outputs."""
        self.on_failure(ends.__setitem__, slice(None), list(ends))
        ends[:] = values

    def _sort(self) -> None:
        self.on_failure(self.index.renumber)
        for graph in (self.graph, *self.index.owners):
            self.on_failure(graph.extend, list(graph))
        self.index.sort()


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
