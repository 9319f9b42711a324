"""Merge the traces of two paths through a module into one graph.

The two lists of nodes are aligned as a diff aligns lines. A node that both have stays in the main
graph, once, and an If before it computes those of its inputs that differ. So the layers before,
between and after a module's branches are quantised like any others.
"""

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.tape import Tape

from netwright._onnx.walk import ancestors, bodies, detach, values_of

Pair = tuple[ir.Value, ir.Value]  # what the other path reads, and what the model reads


def merge(model: ir.Model, other: ir.Model, test: Callable[[Tape], ir.Value]) -> None:
    """Make the model compute as `other` does where the value that `test` builds is true.

    Needs: models with the same inputs and types of outputs. Changes: both; names may repeat.
    """
    graph = model.graph
    declared = [(value.name, value.shape) for value in graph.outputs]
    own, theirs = map(_with_end, (graph, other.graph))
    _absorb(model, other)
    twins = list(_twins(theirs, own))
    unplaced = {*own, *theirs}.difference(*twins)
    chosen: dict[Pair, ir.Value] = {}
    for new, old in twins:
        pairs = [(a, b) for a, b in zip(new.inputs, old.inputs, strict=True) if a and b]
        if fresh := [p for p in dict.fromkeys(pairs) if p[0] is not p[1] and p not in chosen]:
            tape = Tape()
            then, otherwise = (_body(graph, side, unplaced) for side in zip(*fresh, strict=True))
            results = [ir.Value(type=b.type, shape=_common(a, b)) for a, b in fresh]
            branches = {"then_branch": then, "else_branch": otherwise}
            tape.op_multi_out("If", [test(tape)], branches, outputs=results)
            old.prepend(tape.nodes)
            chosen |= zip(fresh, results, strict=True)
        for position, pair in enumerate(zip(new.inputs, old.inputs, strict=True)):
            if pair in chosen:
                old.replace_input_with(position, chosen[pair])
        for a, b in zip(new.outputs, old.outputs, strict=True):
            b.shape = _common(a, b)
            a.replace_all_uses_with(b)
        detach(new)
    for node in graph:
        _expose(node)
    for value, (name, shape) in zip(filter(None, own[-1].inputs), declared, strict=True):
        value.name = name
        value.shape = value.shape or shape
        graph.outputs.append(value)
    detach(own[-1])


def make_names_unique(model: ir.Model) -> None:
    """Rename what `merge` left with one name. Inputs and outputs keep theirs."""
    passes.NameFixPass()(model)
    taken: set[str | None] = set()
    for value in values_of(model.graph):  # that pass lets branches reuse names, as no runtime does
        while value.name in taken:
            value.name = f"{value.name}_"
        taken.add(value.name)


def _with_end(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes, with one more that reads the outputs in place of the graph."""
    graph.append(ir.node("End", list(graph.outputs), num_outputs=0))
    graph.outputs.clear()
    return list(graph)


def _absorb(model: ir.Model, other: ir.Model) -> None:
    """Move the other model's nodes in, and those of its weights that this one lacks."""
    graph = model.graph
    source = other.graph
    ir.convenience.replace_all_uses_with(source.inputs, graph.inputs)
    nodes = list(source)
    source.remove(nodes)
    graph.extend(nodes)
    for name in list(source.initializers):
        weight = source.initializers.pop(name)
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)
    graph.opset_imports.update(source.opset_imports)
    passes.DeduplicateHashedInitializersPass()(model)


def _twins(*paths: list[ir.Node]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Yield, in order, the nodes of the two paths that do the same to whatever they read."""
    first, second = ([_signature(node) for node in nodes[:-1]] for nodes in paths)
    for a, b, size in difflib.SequenceMatcher(None, first, second).get_matching_blocks():
        # The last block is empty, and marks the two ends.
        yield from ((paths[0][a + n], paths[1][b + n]) for n in range(size or 1))


def _signature(node: ir.Node) -> object:
    if bodies(node):  # they read more than its inputs
        return node
    inputs = (v if v is None or v.is_initializer() else (v.type,) for v in node.inputs)
    attributes = map(ir.serde.serialize_attribute, node.attributes.values())
    return node.op_identifier(), len(node.outputs), *inputs, *map(str, attributes)


def _common(first: ir.Value, second: ir.Value) -> ir.Shape | None:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)])


def _body(graph: ir.Graph, results: Sequence[ir.Value], unplaced: set[ir.Node]) -> ir.Graph:
    """Take the unplaced nodes that these values need out of the graph, as a branch."""
    needed = unplaced & {value.producer() for value in ancestors(results)}
    nodes = [node for node in graph if node in needed]
    graph.remove(nodes)
    unplaced.difference_update(nodes)
    body = ir.Graph([], [], nodes=nodes, name="path")
    for value in results:
        _add_output(body, value.type, "Identity", [value])
    return body


def _add_output(body: ir.Graph, kind: ir.TypeProtocol | None, *node: Any) -> None:
    body.outputs.append(Tape(body).op(*node, output=ir.Value(type=kind)))


def _expose(choice: ir.Node) -> None:
    """Make an If return what later branches read of one of its own. The other gives a filler."""
    for body, other in itertools.permutations(bodies(choice), 2):
        inside = set(body.all_nodes())
        for value in [value for node in body for value in node.outputs]:
            if readers := [use for use in value.uses() if use.node not in inside]:
                _add_output(body, value.type, "Identity", [value])
                if isinstance(value.type, ir.SequenceType):
                    _add_output(other, value.type, "SequenceEmpty", [], {"dtype": value.dtype})
                else:
                    filler = {"value": ir.tensor([0], dtype=value.dtype)}
                    _add_output(other, value.type, "Constant", [], filler)
                choice.resize_outputs(len(body.outputs))
                choice.outputs[-1].type = value.type
                for reader, position in readers:
                    reader.replace_input_with(position, choice.outputs[-1])
