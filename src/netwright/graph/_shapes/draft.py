"""A model whose nodes can be written in another way, and put back as they were."""

from collections.abc import Sequence

import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.index import Index
from netwright._onnx.passes import drop_unused_constants
from netwright._onnx.types import Types
from netwright._onnx.walk import bodies, detach, is_used, reads
from netwright.graph._shapes.rewrites import Option


class Draft:
    """`op` builds the nodes that options need. They stay in the model until `finish`."""

    def __init__(self, model: ir.Model) -> None:
        self.op = Builder(Types(Index(model)), "sized")
        self.op.types.infer_once()
        self._model = model
        self._placed: set[ir.Node] = set()
        self._inputs: dict[ir.Node, Sequence[ir.Value | None]] = {}
        self._attributes: dict[ir.Node, dict[str, ir.Attr]] = {}

    def old_nodes(self, graph: ir.Graph) -> list[ir.Node]:
        return [node for node in graph if node not in self._placed]

    def old_inputs(self, node: ir.Node) -> Sequence[ir.Value | None]:
        return self._inputs.get(node, node.inputs)

    def old_reads(self, node: ir.Node) -> list[ir.Value]:
        found = list(filter(None, self.old_inputs(node)))
        for body in bodies(node):
            inner = [value for own in self.old_nodes(body) for value in self.old_reads(own)]
            found += [value for value in inner if value.graph is not body]
        return found

    def write(self, node: ir.Node, option: Option) -> None:
        self.restore(node)
        if not option.inputs and not option.attributes:
            return
        made = {position: build() for position, build in option.inputs.items()}
        self._place(node)
        self._inputs[node] = tuple(node.inputs)
        self._attributes[node] = dict(node.attributes)
        for position, value in made.items():
            node.replace_input_with(position, value)
        for name, number in option.attributes.items():
            node.attributes[name] = ir.AttrInt64(name, number)

    def restore(self, node: ir.Node) -> None:
        if node in self._inputs:
            for position, value in enumerate(self._inputs.pop(node)):
                node.replace_input_with(position, value)
            node.attributes.data = self._attributes.pop(node)

    def finish(self) -> None:
        """Drop what was built for options that were given up, and the constants now unread."""
        for node in reversed(self.op.nodes.values()):
            if not any(map(is_used, node.outputs)):
                detach(node)
        replaced = [value for inputs in self._inputs.values() for value in inputs]
        drop_unused_constants(self._model, [*self.op.values.values(), *replaced])

    def _place(self, reader: ir.Node) -> None:
        """Add the nodes that were built since the last call. Sizes go where all can read them."""
        main = self._model.graph
        self.op.add_weights()
        for node in self.op.nodes.values():
            if node not in self._placed and all(v.graph is not None for v in reads(node)):
                is_outer = all(value.graph is main for value in reads(node))
                graph = main if is_outer or reader.graph is None else reader.graph
                self.op.index.insert_early(graph, [node])
                self._placed.add(node)
