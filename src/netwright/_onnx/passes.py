"""Passes over a whole model. Each says what it needs and what it changes."""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir
import xxhash
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from netwright._onnx.walk import (
    RANDOM_OPERATORS,
    all_graphs,
    all_nodes,
    bodies,
    constant_of,
    copy_model,
    detach,
    drop_weight,
    is_random,
    is_used,
    name_of,
    nested_graphs,
    values_of,
)
from netwright.errors import GraphError


def prune(model: ir.Model) -> None:
    """Drop the nodes, weights and functions that no output depends on.

    Needs: sorted graphs. Changes: the model, in place; every input that must be fed stays.
    """
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _prune_graph(graph, is_main=graph is model.graph)
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]


def _prune_graph(graph: ir.Graph, *, is_main: bool) -> None:
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for body in bodies(node):
                _prune_graph(body, is_main=False)
        else:
            detach(node)
    for weight in list(graph.initializers.values()):
        if not is_used(weight) and (is_main or not weight.is_graph_input()):
            drop_weight(weight)


def seed_random(model: ir.Model) -> bool:
    """Give each random operator a seed, so that new sessions agree. Say whether there is any.

    Needs: named outputs. Changes: the `seed` attribute of the nodes that have none, in place.
    """
    kinds = RANDOM_OPERATORS | {"Dropout"}
    nodes = [node for node in all_nodes(model) if node.op_type in kinds and not node.domain]
    drawing = [node for node in nodes if is_random(model, node)]
    for node in drawing:
        seed = xxhash.xxh32_intdigest(name_of(node.outputs[0]).encode()) % 2**24
        if "seed" not in node.attributes:
            is_integer = node.op_type == "Dropout"
            node.attributes.add((ir.AttrInt64 if is_integer else ir.AttrFloat32)("seed", seed))
    return bool(drawing)


def drop_unused_constants(model: ir.Model, values: Iterable[ir.Value | None]) -> None:
    """Drop those of `values` that are constants which nothing reads any more.

    Needs: nothing. Changes: the model, in place. Unlike `prune`, it leaves all else alone.
    """
    for value in dict.fromkeys(filter(None, values)):
        if value.graph is None or is_used(value) or constant_of(value) is None:
            continue
        if (node := value.producer()) is not None:
            detach(node)
        elif value.graph is model.graph or not value.is_graph_input():
            drop_weight(value)


def rename_axes(model: ir.Model, names: Mapping[str, int | str | None]) -> None:
    """Give named axes another name, no name or a size, in every shape that the model declares.

    Needs: nothing. Changes: declared shapes, in place.
    """
    for value in values_of(model.graph):
        if value.shape is not None and not value.shape.is_static():
            dims = [
                dim if isinstance(dim, int) else names.get(dim.value or "", dim)
                for dim in value.shape
            ]
            denotations = [value.shape.get_denotation(axis) for axis in range(len(dims))]
            value.shape = ir.Shape(dims, denotations=denotations)


def forget_shapes(model: ir.Model) -> None:
    """Drop each declared size but those of inputs and weights. Graphs' ends keep their ranks.

    Needs: nothing. Changes: declared shapes, in place.
    """
    for graph in all_graphs(model):
        inner = [] if graph is model.graph else list(graph.inputs)
        for value in (*inner, *(value for node in graph for value in node.outputs)):
            if value.shape is not None and constant_of(value) is None:
                is_end = value.is_graph_output() or value.is_graph_input()
                value.shape = ir.Shape([None] * len(value.shape)) if is_end else None


def set_ir_version(model: ir.Model, version: int) -> None:
    """Change the IR version. Before 4 every weight had to be an input, and since then none is.

    Needs: a version of at least 4, or the model's own. Changes: the model, in place.
    """
    if model.ir_version < 4 <= version:
        for graph in nested_graphs(model.graph):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = version


def with_outputs(model: ir.Model, tensors: Iterable[str | ir.Value]) -> ir.Model:
    """Return a pruned copy whose outputs are these tensors, each once. It keeps every input.

    Needs: tensors of the main graph, or their names. Changes: nothing.
    """
    copy = copy_model(model)
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    names = dict.fromkeys(t if isinstance(t, str) else name_of(t) for t in tensors)
    copy.graph.outputs[:] = [values[name] for name in names]
    prune(copy)
    return copy


def inline(model: ir.Model, is_wanted: Callable[[ir.Function], bool] | None = None) -> None:
    """Replace the calls of these functions, or of all, by their nodes."""
    try:
        InlinePass(is_wanted)(model)
    except ValueError as error:
        raise GraphError(
            f"a function cannot be inlined: {error}. Export the model again."
        ) from None
