"""Walks over a model. They recurse into nested graphs only, never along a chain of nodes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import onnx_ir as ir

from netwright._collector import collector_paused

Dim = int | str | None  # a size, or a free axis with or without a name
Setter = Callable[[ir.TensorProtocol], None]

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "Sampling", "BiasDropout", "BitmaskDropout"}
    | {f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like")}
)
_GRAPH = ir.AttributeType.GRAPH
_GRAPHS = ir.AttributeType.GRAPHS


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def dims_of(value: ir.Value) -> list[Dim]:
    """Return a value's declared axes. Some exporters write a free one as -1."""
    return [(d if d >= 0 else None) if isinstance(d, int) else d.value for d in value.shape or ()]


def bodies(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type is _GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif attribute.type is _GRAPHS and not attribute.is_ref():
            found += attribute.value
    return found


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield a graph and then every graph inside it."""
    yield graph
    for node in graph:
        for body in bodies(node):
            yield from nested_graphs(body)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield every graph of a model, those of its functions too."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from nested_graphs(graph)


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Return every node of a model, those of its functions too."""
    return [node for graph in all_graphs(model) for node in graph]


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each value that a graph or a graph inside it defines, once."""
    for inner in nested_graphs(graph):
        yield from inner.inputs
        yield from (value for value in inner.initializers.values() if not value.is_graph_input())
        yield from (value for node in inner for value in node.outputs)


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the values that its bodies capture."""
    found = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        found += [value for inner in body for value in reads(inner) if value.graph is not body]
    return found


def ancestors(outputs: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> set[ir.Value]:
    """Return the values that `outputs` are computed from, and themselves."""
    found: set[ir.Value] = set()
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value not in stop and (node := value.producer()) is not None:
                pending += reads(node)
    return found


def detach(node: ir.Node) -> None:
    """Take a node out of its graph, so that neither it nor its bodies count as consumers."""
    for inner in (node, *(n for body in bodies(node) for n in body.all_nodes())):
        for position in range(len(inner.inputs)):
            inner.replace_input_with(position, None)
    if node.graph is not None:
        node.graph.remove(node)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def hold(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Make a value a constant, which declares its tensor's type."""
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def add_weight(model: ir.Model, value: ir.Value) -> None:
    """Make a value an initializer of the main graph, and an input where the IR version asks it."""
    model.graph.register_initializer(value)
    if model.ir_version < 4:
        model.graph.inputs.append(value)


def drop_weight(value: ir.Value) -> None:
    assert value.graph is not None
    graph = value.graph
    if value.is_graph_input():
        graph.inputs.remove(value)
    del graph.initializers[name_of(value)]


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer or of a Constant node."""
    if value is None:
        return None
    if (node := value.producer()) is None:
        return value.const_value
    if node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
        return None
    (attribute,) = node.attributes.values()
    if attribute.is_ref():
        return None
    if attribute.type is ir.AttributeType.TENSOR:
        return attribute.as_tensor()
    return ir.convenience.get_const_tensor(value)


def is_random(model: ir.Model, node: ir.Node) -> bool:
    """Say whether a node, or one in its bodies or its function, draws random numbers."""
    if node.op_type in RANDOM_OPERATORS:
        return True
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = constant_of(node.inputs[2])
        return training is None or bool(training.numpy().any())
    inner = bodies(node)
    if (function := model.functions.get(node.op_identifier())) is not None:
        inner.append(function.graph)
    return any(is_random(model, child) for graph in inner for child in graph)


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return the values of a graph that depend on `sources`, and themselves."""
    found = set(sources)
    for node in graph:
        if not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def computed_from_inputs(graph: ir.Graph) -> set[ir.Value]:
    return computed_from(graph, (value for value in graph.inputs if not value.is_initializer()))


def tensor_slots(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, Setter]]:
    """Yield each tensor that a model stores, with a function that puts another in its place."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, partial(setattr, value, "const_value")
        for node in graph:
            for name, attribute in list(node.attributes.data.items()):
                if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.value, partial(_set_attribute, node, name, attribute)


def _set_attribute(node: ir.Node, name: str, old: ir.Attr, tensor: ir.TensorProtocol) -> None:
    same = tensor is old.value
    node.attributes[name] = old if same else ir.AttrTensor(name, tensor, old.doc_string)


@collector_paused()
def copy_model(model: ir.Model) -> ir.Model:
    """Copy the structure. Tensors are shared, since nothing ever writes to one."""
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy
