"""Many replacements in one model, for code that knows they keep every type.

Each new node is checked, but nothing is undone after a failure: rewrite a copy. The model stays
as it was until the block ends, so one rewrite never hides a pattern from the next.

    with Rewriter(model) as op:
        codes = op.constant(array, "w.codes")
        op.replace("w", op.Mul(op.Cast(codes, to="float32"), 0.01))
"""

from collections.abc import Iterable
from typing import Self

import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.index import Index, keep_given_names
from netwright._onnx.passes import prune
from netwright._onnx.types import Types
from netwright._onnx.walk import constant_of, detach, name_of


class Rewriter(Builder):
    """A builder whose nodes go into the model when its `with` block ends.

    Needs: a valid model. Changes: the model, in place. It imports the new nodes' domains, sorts
    the nodes, and drops what no output depends on. What is computed from constants alone goes into
    the main graph, so rewrites in different subgraphs can share it.
    """

    def __init__(self, model: ir.Model) -> None:
        super().__init__(Types(Index(model)))
        self._replacements: list[tuple[ir.Value, ir.Value, set[ir.Node] | None]] = []

    def __enter__(self) -> Self:
        return self

    def replace(
        self, old: str | ir.Value, new: ir.Value, consumers: Iterable[ir.Node] | None = None
    ) -> None:
        """Make what reads `old` read `new`, which takes its name. `new` may be made from `old`.

        With `consumers`, only those nodes change, and both values keep their names.
        """
        readers = None if consumers is None else set(consumers)
        self._replacements.append((self.existing(old), new, readers))

    def value(self, stem: str) -> ir.Value:
        """Generated names are short, since a file repeats each several times."""
        return super().value("q" if stem.startswith("_") else stem)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            return
        model = self.index.model
        sources = [self._new_ancestors(new) for _, new, _ in self._replacements]
        self._place(sources)
        for (old, new, readers), own in zip(self._replacements, sources, strict=True):
            for node, position in old.uses():
                if node not in own and (readers is None or node in readers):
                    node.replace_input_with(position, new)
            if readers is None:
                self._succeed(old, new)
        self.index.sort()
        prune(model)
        keep_given_names(model)

    def _new_ancestors(self, value: ir.Value) -> set[ir.Node]:
        found = set()
        pending = [value]
        for current in pending:
            node = current.producer()
            if node is not None and node.graph is None and node not in found:
                found.add(node)
                pending += filter(None, node.inputs)
        return found

    def _place(self, sources: list[set[ir.Node]]) -> None:
        model = self.index.model
        homes: dict[ir.Node, ir.Graph] = {}
        for (old, _, _), nodes in zip(self._replacements, sources, strict=True):
            for node in nodes:  # one that two graphs share goes into the main graph
                assert old.graph is not None
                homes[node] = old.graph if homes.get(node, old.graph) is old.graph else model.graph
        fixed: set[ir.Value] = set()
        self.add_weights()
        for node in self.nodes.values():
            if node not in homes:
                detach(node)
                continue
            given = list(filter(None, node.inputs))
            if all(v in fixed or _is_weight_of(model.graph, v) for v in given):
                fixed.update(node.outputs)
                homes[node] = model.graph
            self._insert(homes[node], node)
            model.opset_imports.setdefault(node.domain, 1 if node.domain else self.opset)

    def _insert(self, graph: ir.Graph, node: ir.Node) -> None:
        self.index.insert_early(graph, [node])
        node.name = ""

    def _succeed(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name of `old`, and its place among the outputs."""
        graph = old.graph
        assert graph is not None
        is_named = self.values.get(name_of(new)) is not new or new.is_graph_output()
        if old.is_graph_output():
            if is_named or new.graph is not graph:
                copy = ir.node("Identity", [new], outputs=[self.value("q")], name="")
                self._insert(graph, copy)
                new = copy.outputs[0]
            graph.outputs[:] = [new if value is old else value for value in graph.outputs]
            new.type, new.shape = old.type, old.shape
        elif is_named:
            return
        if old.is_initializer() or not old.is_graph_input():
            self.index.take_name(new, old)


def _is_weight_of(graph: ir.Graph, value: ir.Value) -> bool:
    return value.graph is graph and constant_of(value) is not None
