"""Take a net apart, and put two halves together. Each works on copies."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from netwright._onnx import types as _types
from netwright._onnx.feeds import real_inputs, type_text
from netwright._onnx.index import Index, keep_given_names, unused_name
from netwright._onnx.passes import prune
from netwright._onnx.proto.serde import TRAINING_INFO
from netwright._onnx.walk import (
    add_weight,
    bodies,
    computed_from,
    copy_model,
    detach,
    drop_weight,
    is_random,
    is_used,
    name_of,
    reads,
)
from netwright.errors import GraphError
from netwright.graph._dialect import dialect_of

# Marks a predict net's input that the init net must provide. It is saved with the input.
_FROM_INIT = "netwright.from_init"
# ONNX Runtime's own operators depend on their inputs alone; of any other domain we cannot know.
_PURE_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def cut(model: ir.Model, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> ir.Model:
    index = copied(model)
    graph = index.model.graph
    named = [index.value(name) for name in (*(inputs or ()), *(outputs or ()))]
    if named and (chain := _bodies_around(index, named)):
        outputs = list(map(name_of, chain[0].outputs)) if outputs is None else outputs
        index = _flattened(index, chain, [*named, *chain[0].outputs])
    fed = real_inputs(index.model)
    starts = fed if inputs is None else _distinct(index, inputs, "inputs")
    ends = list(graph.outputs) if outputs is None else _distinct(index, outputs, "outputs")
    if not ends:
        raise GraphError("a cut needs an output. Name one in outputs.")
    _declare(index, [*([] if inputs is None else starts), *([] if outputs is None else ends)])
    graph.outputs[:] = ends
    new_inputs = [value if value in fed else _as_input(index, value) for value in starts]
    graph.inputs[:] = [*new_inputs, *(value for value in graph.inputs if value.is_initializer())]
    prune(index.model)
    if missing := [value.name for value in fed if is_used(value) and value not in new_inputs]:
        raise GraphError(
            f"the outputs {[value.name for value in graph.outputs]} also depend on {missing}. "
            "Add those to inputs, or cut at tensors further on."
        )
    if inputs is None and outputs is not None:
        graph.inputs[:] = [value for value in graph.inputs if is_used(value)]
    return index.model


def _bodies_around(index: Index, values: Sequence[ir.Value]) -> list[ir.Graph]:
    """Return the subgraphs that the deepest value lies in, from the inside out."""
    deepest = max(values, key=lambda value: len(index.around(value)))
    graphs = [deepest.graph, *(node.graph for node in index.around(deepest))]
    for value in values:
        if value.graph not in graphs:
            raise GraphError(
                f"{deepest.name!r} and {value.name!r} are in different subgraphs, of nodes "
                f"{index.around(deepest)[0].name!r} and {index.around(value)[0].name!r}. "
                "Cut inside one branch or body at a time."
            )
    return [graph for graph in graphs if graph in index.owners]


def _flattened(index: Index, chain: Sequence[ir.Graph], needed: Sequence[ir.Value]) -> Index:
    """Put subgraphs' contents in the place of their nodes. What a loop carries becomes an input."""
    model = index.model
    types = _types.Types(index)
    for value in (*needed, *(value for graph in chain for value in graph.inputs)):
        value.type, value.shape = _types.to_ir(types.of(value))
    outermost = index.owners[chain[-1]]
    later = computed_from(model.graph, outermost.outputs)
    if after := [value.name for value in needed if value in later]:
        raise GraphError(
            f"{after} come after node {outermost.name!r}, inside which the cut has other tensors. "
            "Cut either inside that node or around it."
        )
    model.graph.outputs.clear()
    for graph in chain:
        owner = index.owners[graph]
        nodes = list(graph)
        fed = [value for value in graph.inputs if not value.is_initializer()]
        weights = list(graph.initializers.values())
        for ends in (graph.inputs, graph.outputs, graph.initializers):
            ends.clear()
        graph.remove(nodes)
        assert owner.graph is not None
        owner.graph.insert_before(owner, nodes)
        model.graph.inputs.extend(fed)
        for value in weights:
            add_weight(model, value)
    model.graph.outputs[:] = dict.fromkeys(needed)
    prune(model)
    return Index(model)


def copied(model: ir.Model) -> Index:
    copy = copy_model(model)
    copy.meta.pop(TRAINING_INFO, None)  # it describes the whole net
    keep_given_names(copy)
    return Index(copy)


def _distinct(index: Index, names: Sequence[str], role: str) -> list[ir.Value]:
    values = [index.top_value(name) for name in names]
    if len(set(values)) < len(values):
        raise GraphError(f"{role} has a tensor twice: {[v.name for v in values]}. Name each once.")
    return values


def _declare(index: Index, values: Iterable[ir.Value]) -> None:
    if dialect_of(index.model).is_onnx:
        _types.Types(index).declare(v for v in values if v.type is None or v.shape is None)


def _as_input(index: Index, value: ir.Value) -> ir.Value:
    """Return a new value that has taken the name and the consumers of `value`."""
    name = name_of(value)
    new = ir.Value(
        name=name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props),
    )
    new.meta.update(value.meta)
    value.replace_all_uses_with(new, replace_graph_outputs=True)
    if value.is_initializer():
        drop_weight(value)
    else:  # its node may stay, for the sake of another output
        index.rename(value, index.fresh(f"{name}_unused"))
    index.values[name] = new
    return new


def split_init(model: ir.Model) -> tuple[ir.Model, ir.Model]:
    if not (dialect := dialect_of(model)).is_onnx:
        return dialect.split(model)
    whole = copied(model)
    graph = whole.model.graph
    constants = dict.fromkeys(graph.initializers.values())
    once = set()
    for node in graph:
        if all(value in constants for value in reads(node)) and _is_pure(whole.model, node):
            once.add(node)
            constants |= dict.fromkeys(node.outputs)
    needed = {value for node in graph if node not in once for value in reads(node)}
    handed = [value for value in constants if value in needed or value.is_graph_output()]
    _declare(whole, handed)
    _declare_scan_outputs(whole)

    init = copied(whole.model)
    init.model.graph.outputs[:] = [init.values[name_of(value)] for value in handed]
    for node in graph:
        if node not in once:
            detach(init.nodes[name_of(node)])
    init.model.graph.inputs.clear()
    init.model.ir_version = max(init.model.ir_version, 4)  # before, weights had to be inputs

    for node in once:
        detach(node)
    for value in handed:
        new = _as_input(whole, value)
        graph.inputs.append(new)
        new.metadata_props[_FROM_INIT] = "1"
    for value in list(graph.initializers.values()):
        drop_weight(value)
    return init.model, whole.model


def _declare_scan_outputs(index: Index) -> None:
    """ONNX Runtime needs their shapes, and cannot infer them once axes are no longer constants."""
    types = _types.Types(index)
    for node in index.model.graph.all_nodes():
        if node.op_type == "Scan":
            for value in (value for value in bodies(node)[0].outputs if value.shape is None):
                value.type, value.shape = _types.to_ir(types.of(value))


def _is_pure(model: ir.Model, node: ir.Node) -> bool:
    known = node.domain in _PURE_DOMAINS or node.op_identifier() in model.functions
    return known and not is_random(model, node)


def complete(init: ir.Model, predict: ir.Model) -> ir.Model:
    dialect = dialect_of(predict)
    other = dialect_of(init)
    if dialect.name != other.name:
        raise GraphError(
            f"the init net is {other.name} and the predict net {dialect.name}. "
            "Give two nets of one kind."
        )
    init = copied(init).model
    predict = copied(predict).model
    if inputs := [value.name for value in real_inputs(init)]:
        raise GraphError(
            f"the init net has inputs {inputs[:5]}, but an init net has none. "
            "If the two are swapped, give the init net first."
        )
    if not dialect.is_onnx:
        return dialect.join(init, predict)
    provided = {name_of(value): value for value in init.graph.outputs}
    wanted = {name_of(value): value for value in real_inputs(predict)}
    if problems := _mismatches(init, predict, provided, wanted):
        raise GraphError(
            f"the init net does not fit the predict net: {'; '.join(problems[:10])}. "
            "Give the two halves of one split."
        )
    predict.ir_version = max(init.ir_version, predict.ir_version)
    predict.metadata_props.update(init.metadata_props | predict.metadata_props)
    move_in(init, predict, {wanted[name]: value for name, value in provided.items()})
    number_clashes(predict)
    return predict


def move_in(front: ir.Model, back: ir.Model, sources: dict[ir.Value, ir.Value]) -> None:
    """Move a net to the start of another, in place of some of its inputs."""
    graph = back.graph
    nodes = list(front.graph)
    front.graph.outputs.clear()
    front.graph.remove(nodes)
    for weight in list(front.graph.initializers.values()):
        drop_weight(weight)
        if (other := graph.initializers.get(name_of(weight))) is not None:
            taken = {*graph.initializers, *front.graph.initializers}
            renamed = weight if other.is_graph_output() else other
            renamed.name = unused_name(name_of(weight), taken)
        graph.register_initializer(weight)
    graph.extend([*nodes, *graph])  # which moves its own nodes to the end
    for value, source in sources.items():
        value.replace_all_uses_with(source, replace_graph_outputs=True)
    graph.inputs[:] = [value for value in graph.inputs if value not in sources]
    back.functions.update(front.functions | back.functions)
    back.opset_imports.update(front.opset_imports | back.opset_imports)


def number_clashes(model: ir.Model) -> None:
    """Number the names that clash. Inputs have the first claim, and then outputs."""
    Index(model)
    keep_given_names(model)


def _mismatches(
    init: ir.Model, predict: ir.Model, provided: dict[str, ir.Value], wanted: dict[str, ir.Value]
) -> list[str]:
    problems = [f"nothing reads its output {name!r}" for name in provided if name not in wanted]
    for name, value in wanted.items():
        if (source := provided.get(name)) is None:
            if _FROM_INIT in value.metadata_props:
                problems.append(f"it does not provide {name!r}")
        elif _types.contradict((source.type, source.shape), (value.type, value.shape)):
            problems.append(f"it gives {name!r} as {type_text(source)}, not {type_text(value)}")
    for domain, version in init.opset_imports.items():
        if (theirs := predict.opset_imports.get(domain, version)) != version:
            problems.append(f"its opset of {domain or 'ai.onnx'} is {version}, not {theirs}")
    for key in init.functions.keys() & predict.functions.keys():
        ours, other = (ir.serde.serialize_function(m.functions[key]) for m in (init, predict))
        if ours != other:
            problems.append(f"it defines function {key[1]!r} differently")
    return problems
