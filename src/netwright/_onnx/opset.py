"""Move a model to another version of ONNX's standard operators.

Only nodes whose operator changed in between are touched, one at a time, so names, metadata,
functions and weights on disk stay as they are. Each goes to ONNX's own converter. Where that has
no rule for going back, a newer operator is replaced by its definition, or loses the arguments that
it does not use. Anything else is refused, naming the node.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes.common import InlinePass

from netwright._onnx import inference
from netwright._onnx.index import Index, keep_given_names
from netwright._onnx.passes import drop_unused_constants, set_ir_version
from netwright._onnx.types import Types
from netwright._onnx.walk import (
    add_weight,
    all_graphs,
    bodies,
    copy_model,
    detach,
    name_of,
    opset_of,
)
from netwright.errors import GraphError

NEWEST = onnx.defs.onnx_opset_version()
_Errors = (RuntimeError, onnx.version_converter.ConvertError, *inference.InferenceErrors)
# Before this opset, operators changed their meaning without changing their arguments.
_STABLE_FROM = 11
# Values of attributes that came later than the attribute, with the opset that brought them.
_LATER_VALUES = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}


def converted(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy of a model in another opset, with the IR version that goes with it.

    Needs: a valid model. Changes: nothing. A function is inlined only if its body must change.
    The result passes ONNX's type inference if the model did; `agreement` compares it by running.
    """
    if (
        isinstance(opset, bool)
        or not isinstance(opset, int | np.integer)
        or not 7 <= opset <= NEWEST
    ):
        raise GraphError(f"the opset is {opset!r}. Choose a whole number from 7 to {NEWEST}.")
    result, old, opset = copy_model(model), opset_of(model), int(opset)
    if old == opset:
        return result
    old = old or opset
    if result.functions:
        InlinePass(lambda f: not all(_stays(n, old, opset) for n in f.all_nodes()))(result)
    keep_given_names(result)
    index = Index(result)
    types = Types(index)
    types.infer_once()
    changing = [node for node in index.places if not _stays(node, old, opset)]
    plans = [(node, _plan(node, types, old, opset)) for node in changing]
    _import(result, opset)
    sources = [value for node in changing for value in node.inputs]
    for node, graph in plans:
        _splice(index, node, graph)
    drop_unused_constants(result, sources)
    if types.is_strict:
        try:
            inference.infer(result, strict=True)
        except inference.InferenceErrors as error:
            raise GraphError(
                f"in opset {opset} it would not be valid: {inference.reason(error)}. "
                "Choose an opset closer to its own."
            ) from None
    return result


def _import(model: ir.Model, opset: int) -> None:
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports.pop("ai.onnx", None)
        imports[""] = opset
    for node in (node for graph in all_graphs(model) for node in graph):
        node.version = None
    needed = onnx.helper.find_min_ir_version_for(inference.opset_ids(model), ignore_unknown=True)
    if model.functions:
        needed = max(needed, 10 if any(overload for *_, overload in model.functions) else 8)
    set_ir_version(model, max(needed, min(model.ir_version, 4)))


def _stays(node: ir.Node, old: int, new: int) -> bool:
    """Say whether a node means the same in both opsets, as it is."""
    if node.domain or not onnx.defs.has(node.op_type, old):
        return True  # ONNX Runtime has a few operators of its own in the standard domain
    if not onnx.defs.has(node.op_type, new):
        return False
    before, after = (onnx.defs.get_schema(node.op_type, opset) for opset in (old, new))
    if before.since_version == after.since_version:
        return True
    if bodies(node):
        return node.op_type != "Scan" or min(old, new) > 8
    is_same = _arguments(node.op_type, old) == _arguments(node.op_type, new)
    return is_same and min(old, new) >= _STABLE_FROM and not _later_values(node, new)


@functools.cache
def _arguments(op_type: str, opset: int) -> object:
    schema = onnx.defs.get_schema(op_type, opset)
    ends = [
        [(formal.name, formal.option) for formal in side]
        for side in (schema.inputs, schema.outputs)
    ]
    defaults = {name: str(item.default_value) for name, item in schema.attributes.items()}
    return ends, defaults, schema.deprecated


def _later_values(node: ir.Node, opset: int) -> list[str]:
    texts = [a for a in node.attributes.values() if a.type is ir.AttributeType.STRING]
    return [f"{a.name}={a.value!r}" for a in texts if _LATER_VALUES.get(a.value, 0) > opset]


def _plan(node: ir.Node, types: Types, old: int, new: int) -> ir.Graph:
    """Return a graph that computes a node's outputs from its inputs in the new opset."""
    if later := _later_values(node, new):
        raise _refusal(node, new, f"that opset has no {later[0]}")
    if bodies(node):
        raise _refusal(node, new, "its inputs changed their meaning")
    alone = _alone(node, types, old)
    try:
        return ir.serde.deserialize_graph(onnx.version_converter.convert_version(alone, new).graph)
    except _Errors as error:
        reason = str(error).strip().rpartition("failed: ")[2].rstrip(". ")
    if new < old:
        with contextlib.suppress(*_Errors):
            if _simplify(alone, new):
                alone.opset_import[0].version = new
                return ir.serde.deserialize_graph(alone.graph)
            if (expanded := _expanded(alone)) is not None:
                with contextlib.suppress(GraphError):
                    return converted(ir.serde.deserialize_model(expanded), new).graph
    if not onnx.defs.has(node.op_type, new):
        reason = "that opset has no such operator"
    elif "No Adapter" in reason:
        reason = "ONNX has no rule for converting it as it is used here"
    raise _refusal(node, new, reason)


def _refusal(node: ir.Node, opset: int, reason: str) -> GraphError:
    return GraphError(
        f"{node.op_type} node {node.name!r} cannot be written in opset {opset}: {reason}. Choose "
        "an opset closer to the net's own, or build that node from others with net.replace."
    )


def _alone(node: ir.Node, types: Types, opset: int) -> onnx.ModelProto:
    """Return a model of one node, with the types and small constants that a rule may need."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.add(domain="", version=opset)
    graph = model.graph
    graph.name = "node"
    graph.node.append(ir.serde.serialize_node(node))
    for value in dict.fromkeys(filter(None, node.inputs)):
        is_default = value.is_graph_input() and types.model.ir_version >= 4  # it may be fed
        if not is_default and (data := inference.shape_data(value)) is not None:
            graph.initializer.append(data)
            graph.value_info.add(name=value.name, type=types.of(value))
        else:
            graph.input.add(name=value.name, type=types.of(value))
    for value in node.outputs:
        if value.name:
            graph.output.add(name=value.name, type=types.of(value))
    return model


def _simplify(model: onnx.ModelProto, opset: int) -> bool:
    """Drop what a lone node does not use and an older opset lacks. Say whether that suffices."""
    node, now = model.graph.node[0], model.opset_import[0].version
    if opset < _STABLE_FROM or not onnx.defs.has(node.op_type, opset):
        return False
    before, after = (onnx.defs.get_schema(node.op_type, version) for version in (now, opset))
    data = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    unused = {name for name, value in given.items() if value == _default(before, name)}
    inputs = list(node.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    if node.op_type == "Reshape" and inputs[1] in data and data[inputs[1]].all():
        unused.add("allowzero")
    if node.op_type == "Split":
        dims = _tensor_types(model)[inputs[0]].shape.dim
        if dims and (size := dims[given.get("axis", 0)].dim_value) and not size % len(node.output):
            unused.add("num_outputs")
    gone = given.keys() - after.attributes.keys()
    names = [[formal.name for formal in s.inputs[: len(inputs)]] for s in (before, after)]
    defaults = [
        {n: _default(s, n) for n in after.attributes if n not in given} for s in (before, after)
    ]
    if not gone <= unused or names[0] != names[1] or defaults[0] != defaults[1]:
        return False
    kept = [attribute for attribute in node.attribute if attribute.name not in gone]
    model.graph.node[0].CopyFrom(
        onnx.NodeProto(op_type=node.op_type, input=inputs, output=node.output, attribute=kept)
    )
    return True


def _tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    return {i.name: i.type.tensor_type for i in (*model.graph.input, *model.graph.value_info)}


def _default(schema: OpSchema, name: str) -> object:
    found = schema.attributes.get(name)
    if found is None or not found.default_value.type:
        return None
    return onnx.helper.get_attribute_value(found.default_value)


def _expanded(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return a lone node's model with the operator's definition in its place, if it has one."""
    node, opset = model.graph.node[0], model.opset_import[0].version
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    make, (first, *others), (output, *_) = onnx.helper.make_node, node.input, node.output
    types = _tensor_types(model)
    if node.op_type == "CastLike" and types[others[0]].elem_type:
        nodes = [make("Cast", [first], [output], to=types[others[0]].elem_type)]
    elif node.op_type == "Shape":
        bounds = {"start": given.get("start", 0), "end": given.get("end", 2**62)}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array([bound], np.int64), f"{output}_{name}")
            for name, bound in bounds.items()
        )
        nodes = [
            make("Shape", [first], [f"{output}_all"]),
            make("Slice", [f"{output}_{name}" for name in ("all", *bounds)], [output]),
        ]
    else:
        schema = onnx.defs.get_schema(node.op_type, opset)
        model.opset_import[0].version = schema.since_version  # its oldest definition
        node.attribute.extend(
            item.default_value
            for name, item in schema.attributes.items()
            if name not in given and item.default_value.type
        )
        result = onnx.inliner.inline_selected_functions(
            model, [("", node.op_type)], inline_schema_functions=True
        )
        return None if any(n.op_type == node.op_type for n in result.graph.node) else result
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _splice(index: Index, node: ir.Node, graph: ir.Graph) -> None:
    """Put a graph's nodes in the place of the node whose inputs and outputs it has, by name."""
    assert node.graph is not None
    outer, nodes = node.graph, list(graph)
    given = {name_of(value): value for value in node.inputs if value is not None}
    results = {name_of(value): value for value in node.outputs if value.name}
    inputs, weights = list(graph.inputs), list(graph.initializers.values())
    for ends in (graph.inputs, graph.outputs, graph.initializers):
        ends.clear()
    graph.remove(nodes)
    for value in dict.fromkeys((*inputs, *weights)):
        if value.name in given:
            value.replace_all_uses_with(given[name_of(value)])
        elif value.uses():
            index.rename(value, index.fresh(f"{node.name}_{value.name}"))
            add_weight(index.model, value)
    for value in _outputs(nodes):
        if (old := results.get(name_of(value))) is None:
            value.type = value.shape = None
            index.rename(value, index.fresh(f"{node.name}_{value.name}"))
            continue
        value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
        value.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(value, replace_graph_outputs=True)
    heir = next(n for n in reversed(nodes) if any(v.name in results for v in n.outputs))
    for new in nodes:
        new.version, new.doc_string = None, node.doc_string
        new.name = (
            node.name if new is heir else index.fresh(f"{node.name}_{new.op_type}", index.nodes)
        )
        new.metadata_props.update(node.metadata_props)
        index.nodes[name_of(new)] = new
    outer.insert_before(node, nodes)
    detach(node)


def _outputs(nodes: Sequence[ir.Node]) -> Iterator[ir.Value]:
    for node in nodes:
        yield from (value for value in node.outputs if value.name)
