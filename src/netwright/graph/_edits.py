"""The edits of `Net`. Each makes all its checks before it renames or drops anything."""

import inspect
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx import agreement, arguments, inference, type_names, types
from netwright._onnx.feeds import real_inputs, type_text
from netwright._onnx.index import Index
from netwright._onnx.proto import serde
from netwright._onnx.walk import (
    Dim,
    constant_of,
    copy_model,
    detach,
    dims_of,
    drop_weight,
    is_used,
    name_of,
    reads,
)
from netwright.errors import GraphError
from netwright.graph import _shapes
from netwright.graph._change import Build, Change, Swap, Use, is_harmless

_Item = TypeVar("_Item")


def reroute(
    change: Change, tensor: str | ir.Value, build: Build, consumers: Iterable[str | ir.Node] | None
) -> int:
    index = change.index
    old = index.value(tensor)
    uses = list(old.uses()) if consumers is None else _chosen_uses(index, old, consumers)
    is_output = consumers is None and old.is_graph_output()
    if not uses and not is_output:
        raise GraphError("nothing would read the result. Choose a tensor that has consumers.")
    if is_output and old in real_inputs(index.model):
        raise GraphError(
            "it is both an input and an output, and one name cannot stand for two tensors. "
            "Pass consumers=, or use add_output."
        )
    new = change.build(build, old)
    if new is old:
        raise GraphError(
            "the function returned the tensor itself. Return what an `op` makes of it."
        )
    if is_output:
        new = change.own(new)
    change.substitute(Swap(old, new, uses, is_output))
    if is_output:
        index.take_name(new, old)
    return len({node for node, _ in uses}) + is_output


def _chosen_uses(index: Index, value: ir.Value, consumers: Iterable[str | ir.Node]) -> list[Use]:
    uses: dict[Use, None] = {}
    for node in map(index.node, as_list(consumers)):
        own = [use for use in value.uses() if index.lift(use.node, node.graph) is node]
        if not own:
            raise GraphError(
                f"node {node.name!r} does not read it. "
                f"Its consumers are {[consumer.name for consumer in value.consumers()]}."
            )
        uses |= dict.fromkeys(own)
    return list(uses)


def add_output(change: Change, name: str, build: Build, inputs: Iterable[str | ir.Value]) -> None:
    index = change.index
    graph = change.graph
    _check_new_name(index, name)
    new = change.own(change.build(build, *map(index.top_value, as_list(inputs))))
    change.place(graph, [new])
    change.set_ends(graph.outputs, [*graph.outputs, new])
    if change.is_onnx:
        change.types.declare([new])
    index.rename(new, name)


def replace_input(
    change: Change,
    tensor: str | ir.Value,
    build: Build,
    name: str | None,
    dtype: object,
    shape: Sequence[Dim] | None,
) -> ir.Model | None:
    """Return a copy to take the model's place, if an axis became free."""
    index = change.index
    graph = change.graph
    old = _input(index, tensor)
    old_name = name_of(old)
    name = old_name if name is None else name
    if name != old_name:
        _check_new_name(index, name)
    elif old.is_graph_output():
        raise GraphError("it is an output too, which keeps the name. Give the new input another.")
    shape = None if shape is None else _dims(shape)
    unedited = None if shape is None or not change.is_onnx else copy_model(index.model)
    fresh = change.op.value(name)
    fresh.type = old.type if dtype is None else ir.TensorType(arguments.data_type(dtype))
    fresh.shape = old.shape if shape is None else ir.Shape(shape)
    new = change.own(change.build(build, fresh))
    fixed = None
    if change.is_onnx:
        before = change.types.of(old)
        after = change.types.of(new)
        if types.contradict(types.to_ir(before), types.to_ir(after)):
            raise GraphError(
                f"the function gives {type_names.text(after)}, but the net reads "
                f"{type_names.text(before)} there. Cast, transpose or resize the new input to that."
            )
        change.types.infer_once()
        fixed = _as_before(change.types.of(fresh), before, after)
        change.on_failure(change.types.snapshot())
    position = graph.inputs.index(old)
    change.set_ends(graph.inputs, [*graph.inputs[:position], fresh, *graph.inputs[position:]])
    change.register(fresh)
    change.substitute(Swap.everywhere(old, new))
    change.set_ends(graph.inputs, [value for value in graph.inputs if value is not old])
    change.on_failure(index.values.__setitem__, old_name, index.values.pop(old_name))
    if name != old_name:
        change.rename(new, old_name)
    change.rename(fresh, name)
    if fixed is None or shape is None:
        if unedited is not None:
            agreement.check_loads(index.model, unedited)
        return None
    copy = copy_model(index.model)  # in which the axes are freed as `set_shape` would
    copy.graph.inputs[position].shape = fixed
    built = dict.fromkeys(change.op.nodes, _shapes.FIXED)  # the user wrote these for any size
    return _shapes.with_shape(copy, name, shape, built)


def _as_before(fed: onnx.TypeProto, old: onnx.TypeProto, new: onnx.TypeProto) -> ir.Shape | None:
    """Return a new input's shape with the sizes that the old input had, if it frees any."""
    pairs = zip(old.tensor_type.shape.dim, new.tensor_type.shape.dim, strict=False)
    sizes = {b.dim_param: a.dim_value for a, b in pairs if a.dim_value > 0 and b.dim_param}
    dims = fed.tensor_type.shape.dim
    shape = types.to_ir(fed)[1]
    if shape is None or not any(dim.dim_param in sizes for dim in dims):
        return None
    return ir.Shape(sizes.get(dim.dim_param, own) for dim, own in zip(dims, shape, strict=True))


def set_shape(
    change: Change, tensor: str | ir.Value, shape: object, constants: _shapes.Statements | None
) -> ir.Model:
    model = change.index.model
    with_axis = [value for value in real_inputs(model) if tensor in dims_of(value)]
    if with_axis and tensor not in change.index.values:
        shape = [shape if dim == tensor else dim for dim in dims_of(with_axis[0])]
        tensor = with_axis[0]
    value = _input(change.index, tensor)
    if not isinstance(value.type, ir.TensorType):
        raise GraphError(f"it is {type_text(value)}, and only a tensor has axes. Choose another.")
    return _shapes.with_shape(model, name_of(value), _dims(shape), constants)


def _input(index: Index, tensor: str | ir.Value) -> ir.Value:
    if (value := index.value(tensor)) not in (inputs := real_inputs(index.model)):
        raise GraphError(f"it is not an input. The inputs are {[v.name for v in inputs]}.")
    return value


def _dims(shape: object) -> list[Dim]:
    if isinstance(shape, Iterable) and not isinstance(shape, str | bytes):
        dims = [dim.value if isinstance(dim, ir.SymbolicDim) else dim for dim in shape]
        dims = [int(dim) if isinstance(dim, np.integer) else dim for dim in dims]
        if all(0 <= d < 2**63 if isinstance(d, int) else isinstance(d, str | None) for d in dims):
            return dims
    raise GraphError(f"the shape is {shape!r}. Give sizes and names, as in ['N', 224, 224, 3].")


def replace(change: Change, item: str | ir.Node, build: Build) -> None:
    index = change.index
    node = index.node(item)
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    _check_takes(build, [None if value is None else value.name for value in inputs])
    result = build(change.op, *inputs)
    results = list(result) if isinstance(result, tuple | list) else [result]
    if len(results) > len(node.outputs):
        raise GraphError(
            f"the function returned {len(results)} tensors, but the node writes "
            f"{[value.name for value in node.outputs]}. Return one for each."
        )
    given = {old: new for old, new in zip(node.outputs, results, strict=False) if new is not None}
    missing = [value.name for value in node.outputs if is_used(value) and value not in given]
    if missing or not given:
        raise GraphError(
            f"the function returned nothing for {missing or node.outputs[0].name}, which the net "
            "needs. Return a tensor for each of the node's outputs, several as a tuple."
        )
    successors: dict[ir.Value, ir.Value] = {}
    for old, new in zip(given, change.keep(list(given.values())), strict=True):
        successors[old] = (
            change.own(new, list(successors.values())) if old.is_graph_output() else new
        )
    built = list(change.op.nodes.values())
    if not set(node.outputs).isdisjoint(
        [*successors.values(), *(v for n in built for v in n.inputs)]
    ):
        raise GraphError("the function reads the node's own output. To build on that, use reroute.")
    swaps = [Swap.everywhere(old, new) for old, new in successors.items()]
    change.substitute(*swaps)
    _drop(index, node)
    for old, new, _, _ in sorted(swaps, key=lambda swap: swap.is_output):  # an output's name wins
        if new.producer() in built and old.name:
            index.rename(new, old.name)


def _check_takes(build: Build, inputs: Sequence[str | None]) -> None:
    try:
        signature = inspect.signature(build)
    except (TypeError, ValueError):  # it does not say
        return
    try:
        signature.bind("op", *inputs)
    except TypeError:
        raise GraphError(
            f"the node reads {list(inputs)}, but the function takes {signature}. Take `op` and "
            "then each of those, or write `lambda op, x, *rest: ...`."
        ) from None


def remove(change: Change, item: str | ir.Node) -> None:
    index = change.index
    node = index.node(item)
    if used := [value.name for value in node.outputs[1:] if is_used(value)]:
        raise GraphError(f"its other outputs {used} are in use. Reroute those first.")
    successor = None
    if node.outputs and is_used(old := node.outputs[0]):
        given = [value for value in node.inputs if value is not None]
        if not given:
            raise GraphError(f"it has no input to stand in for {old.name!r}. Reroute that first.")
        new = next((value for value in given if constant_of(value) is None), given[0])
        if old.is_graph_output():
            if new.producer() is None or new.graph is not old.graph or new.is_graph_output():
                if node.op_type in ("Identity", "Copy"):
                    raise GraphError(f"output {old.name!r} needs it for a name of its own.")
                new = change.own(new)
            successor = new
        change.substitute(Swap.everywhere(old, new))
    _drop(index, node)
    if successor is not None:
        index.rename(successor, name_of(node.outputs[0]))


def _drop(index: Index, node: ir.Node) -> None:
    """Take out a node that nothing reads, and the weights that only it read."""
    sources = reads(node)
    index.forget(node)
    detach(node)
    for value in dict.fromkeys(sources):
        is_plain = value.graph is index.model.graph or not value.is_graph_input()
        if value.is_initializer() and not is_used(value) and is_plain:
            drop_weight(value)
            del index.values[name_of(value)]


def rename(index: Index, old: str | ir.Value | ir.Node, new: str) -> None:
    if isinstance(old, ir.Node) or (old not in index.values and old in index.nodes):
        node = index.node(old)
        if new != node.name:
            _check_new_name(index, new, of_node=True)
            index.nodes[new] = index.nodes.pop(name_of(node))
            node.name = new
    elif new != (value := index.value(old)).name:
        _check_new_name(index, new)
        serde.rename_mentions(index.model, name_of(value), new)
        index.rename(value, new)


def _check_new_name(index: Index, name: object, *, of_node: bool = False) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError(f"{name!r} is not a name. Give a string that is not empty.")
    if name in (index.nodes if of_node else index.values):
        kind = "node" if of_node else "tensor"
        raise GraphError(f"a {kind} is named {name!r} already. Choose another name.")


def expose(change: Change, tensor: str | ir.Value) -> None:
    value = change.index.top_value(tensor)
    if not value.is_graph_output():
        if change.is_onnx:
            change.types.declare([value])
        change.graph.outputs.append(value)


def weight(index: Index, name: str | ir.Value) -> tuple[ir.Value, ir.TensorProtocol]:
    value = index.value(name)
    if (tensor := constant_of(value)) is None:
        source = f"computed by node {node.name!r}" if (node := value.producer()) else "an input"
        raise GraphError(f"{value.name!r} is {source}, not a weight. Choose one of net.weights.")
    return value, tensor


def set_weight(change: Change, name: str | ir.Value, array: np.ndarray) -> None:
    value, old = weight(change.index, name)
    new = arguments.tensor(np.array(array))
    if new.dtype != old.dtype:
        raise GraphError(
            f"it is {old.dtype.numpy()}, and the array is {new.dtype.numpy()}. "
            f"Convert the array with astype({old.dtype.numpy().name!r})."
        )
    before = inference.tensor_type(old)
    after = inference.tensor_type(new)
    harmless = not change.is_onnx or is_harmless(before, after, value.consumers())
    if not harmless:
        change.types.infer_once()
    if (node := value.producer()) is None:
        change.assign(value, "const_value", new)
    else:
        change.assign(node.attributes, "data", {"value": ir.AttrTensor("value", new)})
    if value.type is not None:
        change.assign(value, "shape", ir.Shape(new.shape.numpy()))
    if not harmless:
        change.types.recheck([*value.consumers(), *change.index.around(value)[:1]], before, after)


def as_list(items: Iterable[_Item]) -> list[_Item]:
    """Take one name or node for a list of one."""
    return [items] if isinstance(items, str | ir.Node | ir.Value) else list(items)  # type: ignore[list-item]
