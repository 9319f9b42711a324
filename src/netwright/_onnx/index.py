"""Find tensors and nodes by name, and tell their order, in constant time."""

import itertools
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from netwright._collector import collector_paused
from netwright._onnx.walk import bodies, name_of
from netwright._wording import suggestion
from netwright.errors import GraphError

# Places sort as nodes run. A node put in after another extends that one's place.
Place = tuple[int, ...]

_GIVEN_NAMES = "netwright.given_names"
_FORMER_MODEL = "netwright.former_model"
_LONGEST_PLACE = 256


class Index:
    """The names of a model's main graph and its bodies, made unique across all of them."""

    @collector_paused()
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values: dict[str, ir.Value] = {}
        self.nodes: dict[str, ir.Node] = {}
        self.owners: dict[ir.Graph, ir.Node] = {}
        self.places: dict[ir.Node, Place] = {}
        self._insertions = itertools.count(1)
        self._suffixes: dict[str, int] = {}
        self._register()
        if not self._is_sorted():
            self.sort()

    def _register(self) -> None:
        graphs = [self.model.graph]
        # The net's inputs and outputs come first, so they keep their names in a clash.
        values = [*graphs[0].inputs, *graphs[0].outputs]
        for graph in graphs:
            values += (*graph.inputs, *graph.initializers.values())
            for number, node in enumerate(graph):
                self.places[node] = (number,)
                values += node.outputs
                for body in bodies(node):
                    self.owners[body] = node
                    graphs.append(body)
        given = self.model.meta.setdefault(_GIVEN_NAMES, {})
        clashing = [v for v in values if v.name and self.values.setdefault(v.name, v) is not v]
        for value in dict.fromkeys(clashing):
            name = self.fresh(name_of(value))
            given[value] = (value.name, name)
            self.values[name] = value
            value.name = name
        unnamed = [
            n for n in self.places if not n.name or self.nodes.setdefault(n.name, n) is not n
        ]
        for node in unnamed:
            first = name_of(node.outputs[0]) if node.outputs else ""
            name = self.fresh(node.name or f"{node.op_type}_{first}", self.nodes)
            given[node] = (node.name, name)
            self.nodes[name] = node
            node.name = name

    def _is_sorted(self) -> bool:
        """Say whether each node follows its producers; refuse a read of nothing."""
        in_order = True
        for node in self.places:
            for value in node.inputs:
                if value is None:
                    continue
                reader = self.lift(node, value.graph)
                if reader is None:
                    raise GraphError(
                        f"node {node.name!r} reads {value.name!r}, which no node, input or "
                        "weight in its scope provides. Export the model again."
                    )
                if (producer := value.producer()) is not None:
                    in_order &= self.places[producer] < self.places[reader]
        for graph in (self.model.graph, *self.owners):
            for value in graph.outputs:
                is_source = value.is_graph_input() or value.is_initializer()
                if not is_source and value.producer() not in self.places:
                    raise GraphError(
                        f"graph {graph.name!r} returns {value.name!r}, which none of its own "
                        "nodes produces. Export the model again."
                    )
        return in_order

    def sort(self) -> None:
        try:
            self.model.graph.sort()
        except ValueError:
            raise GraphError(
                "the graph has a cycle: a node depends on its own output, so it could never run. "
                "Build a tensor only from those computed before its consumers."
            ) from None
        self.renumber()

    def renumber(self) -> None:
        for graph in (self.model.graph, *self.owners):
            self.places.update((node, (number,)) for number, node in enumerate(graph))

    def lift(self, node: ir.Node, graph: ir.Graph | None) -> ir.Node | None:
        """Return the node of `graph` that is `node` or holds it in a body."""
        if node.graph is graph:
            return node
        return next((owner for owner in self.around(node) if owner.graph is graph), None)

    def around(self, item: ir.Value | ir.Node) -> list[ir.Node]:
        """Return the nodes in whose bodies something is, from the inside out."""
        if item.graph not in self.owners:
            return []
        return [self.owners[item.graph], *self.around(self.owners[item.graph])]

    def precedes(self, node: ir.Node, reader: ir.Node) -> bool:
        """Say whether a node runs before another, which may be inside a body."""
        lifted = self.lift(reader, node.graph)
        return lifted is not None and self.places[node] < self.places[lifted]

    def insert(self, graph: ir.Graph, after: ir.Node | None, nodes: Sequence[ir.Node]) -> None:
        """Put nodes right after another, or first."""
        if after is not None and len(self.places[after]) > _LONGEST_PLACE:
            self.renumber()
        base = (*((-1,) if after is None else self.places[after]), -next(self._insertions))
        if after is not None:
            graph.insert_after(after, nodes)
        elif len(graph):
            graph.insert_before(graph[0], nodes)
        else:
            graph.extend(nodes)
        for number, node in enumerate(nodes):
            self.places[node] = (*base, number)
            self.nodes[name_of(node)] = node
            self.values.update((name_of(value), value) for value in node.outputs)

    def insert_early(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
        """Put nodes right after the last one of the graph whose outputs they read."""
        sources = [source for node in nodes for source in node.predecessors()]
        local = [source for source in sources if source.graph is graph]
        self.insert(graph, max(local, key=self.places.__getitem__, default=None), nodes)

    def forget(self, node: ir.Node) -> None:
        for body in bodies(node):
            del self.owners[body]
            for value in (*body.inputs, *body.initializers.values()):
                self.values.pop(name_of(value), None)
            for inner in body:
                self.forget(inner)
        del self.places[node], self.nodes[name_of(node)]
        for value in node.outputs:
            if self.values.get(name_of(value)) is value:
                del self.values[name_of(value)]

    def rename(self, value: ir.Value, name: str) -> None:
        if self.values.get(name_of(value)) is value:
            del self.values[name_of(value)]
        value.name = name
        self.values[name] = value

    def take_name(self, new: ir.Value, old: ir.Value) -> None:
        name = name_of(old)
        self.rename(old, self.fresh(f"{name}_before"))
        self.rename(new, name)

    def fresh(
        self, name: str, among: Container[str] | None = None, besides: Container[str] = ()
    ) -> str:
        """Return `name`, numbered if a tensor (or one of `among`) has it already."""
        taken = self.values if among is None else among
        if name not in taken and name not in besides:
            return name
        for number in itertools.count(self._suffixes.get(name, 1)):
            if (candidate := f"{name}_{number}") not in taken and candidate not in besides:
                break
        self._suffixes[name] = number
        return candidate

    def value(self, tensor: str | ir.Value) -> ir.Value:
        name = str(getattr(tensor, "name", tensor))
        if (found := self.values.get(name)) is None:
            hint = suggestion(name, self.values)
            if name in self.nodes:
                hint = f"That is a node, which writes {[v.name for v in self.nodes[name].outputs]}."
            raise GraphError(f"the net has no tensor named {name!r}. {hint}")
        if not (isinstance(tensor, str) or found is tensor or self._was_ours(tensor)):
            raise GraphError(f"tensor {name!r} belongs to another net. Give its name instead.")
        return found

    def top_value(self, tensor: str | ir.Value) -> ir.Value:
        """Return a tensor of the main graph."""
        value = self.value(tensor)
        if value.graph in self.owners:
            raise GraphError(
                f"tensor {value.name!r} exists only inside node {self.owners[value.graph].name!r}."
                " Choose a tensor of the main graph, such as that node's output."
            )
        return value

    def node(self, node: str | ir.Node) -> ir.Node:
        name = str(getattr(node, "name", node))
        if isinstance(node, ir.Node) and not self._was_ours(node):
            if node in self.places:
                return node
            raise GraphError(
                f"node {name!r} was removed, or belongs to another net. "
                "Give a node of this net, or its name."
            )
        if name not in self.nodes:
            hint = suggestion(name, self.nodes)
            if name in self.values:
                hint = "That is a tensor; `producer` and `consumers` give its nodes."
            raise GraphError(f"the net has no node named {name!r}. {hint}")
        return self.nodes[name]

    def _was_ours(self, item: object) -> bool:
        return getattr(item, "meta", {}).get(_FORMER_MODEL) is self.model

    def supersede(self, other: ir.Model) -> None:
        """Take the contents of an edited copy. Old nodes and values then stand for their names."""
        for item in (*self.values.values(), *self.places):
            item.meta[_FORMER_MODEL] = self.model  # type: ignore[attr-defined]
        self.model.graph = other.graph
        self.model.ir_version = other.ir_version
        self.model.functions.clear()
        self.model.functions.update(other.functions)
        keep_given_names(self.model)


def unused_name(name: str, taken: Container[str]) -> str:
    """Return `name`, with a number after it if it is taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(new for new in itertools.chain([name], numbered) if new not in taken)


def keep_given_names(model: ir.Model) -> None:
    """Write the names that loading gave from now on: an edit may rely on their being unique."""
    model.meta[_GIVEN_NAMES] = {}


@contextmanager
def original_names(model: ir.Model) -> Iterator[None]:
    """Take back the names that loading gave, so that an unedited net is written as it came."""
    given = model.meta.get(_GIVEN_NAMES, {})
    changed = [(item, old, new) for item, (old, new) in given.items() if item.name == new]
    for item, old, _ in changed:
        item.name = old
    try:
        yield
    finally:
        for item, _, new in changed:
            item.name = new
