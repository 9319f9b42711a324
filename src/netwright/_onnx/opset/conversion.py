"""Replace each node whose operator changed between two opsets, and leave all else as it is.

So names, metadata, functions and weights on disk stay. An operator that the other opset lacks is
replaced by its definition. What cannot be written there is refused, naming the node.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from netwright._onnx import inference
from netwright._onnx.builder import Builder
from netwright._onnx.index import Index, keep_given_names
from netwright._onnx.opset.call import Call
from netwright._onnx.opset.changes import REVIEWED, RULES, VALUES
from netwright._onnx.passes import drop_unused_constants, inline, set_ir_version
from netwright._onnx.types import Types
from netwright._onnx.walk import (
    all_nodes,
    bodies,
    copy_model,
    detach,
    name_of,
    opset_of,
)
from netwright.errors import GraphError

_OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)


def converted(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy of a model in another opset, with the IR version that goes with it.

    Needs: a valid model. Changes: nothing. A function is inlined only if its body must change.
    The result passes ONNX's type inference if the model did.
    """
    if not isinstance(opset, int | np.integer) or opset not in _OPSETS:
        raise GraphError(f"the opset is {opset!r}. Choose a whole number from 7 to {_OPSETS[-1]}.")
    result = copy_model(model)
    if opset_of(model) == opset:
        return result
    new = int(opset)
    old = opset_of(model) or new

    def must_change(function: ir.Function) -> bool:
        nodes = list(function.all_nodes())
        called = filter(None, (result.functions.get(node.op_identifier()) for node in nodes))
        return not all(_stays(node, old, new) for node in nodes) or any(map(must_change, called))

    if result.functions:
        changing = {key for key, function in result.functions.items() if must_change(function)}
        inline(result, lambda function: function.identifier() in changing)
    keep_given_names(result)
    types = Types(Index(result))
    types.infer_once()
    _import(result, new)
    for node in [node for node in types.index.places if not _stays(node, old, new)]:
        try:
            _replace(node, *_rebuilt(node, types, old))
        except GraphError as error:
            raise GraphError(
                f"{node.op_type} node {node.name!r} cannot be written in opset {new}: "
                f"{str(error).rstrip('.')}. Choose an opset closer to the net's own, or build "
                "that node from others with net.replace."
            ) from None
    if types.is_strict and (problem := inference.problem(result)):
        raise GraphError(
            f"in opset {new} it would not be valid: {problem}. Choose an opset closer to its own."
        )
    return result


def _import(model: ir.Model, opset: int) -> None:
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports.pop("ai.onnx", None)
        imports[""] = opset
    for node in all_nodes(model):
        node.version = None
    needed = onnx.helper.find_min_ir_version_for(inference.opset_ids(model), ignore_unknown=True)
    if model.functions:
        needed = max(needed, 10 if any(overload for *_, overload in model.functions) else 8)
    set_ir_version(model, max(needed, min(model.ir_version, 4)))


def _stays(node: ir.Node, old: int, new: int) -> bool:
    """Say whether a node means the same in both opsets, as it is."""
    if node.domain or not onnx.defs.has(node.op_type, old):
        return True  # ONNX Runtime has a few operators of its own in the standard domain
    if bodies(node) and onnx.defs.has(node.op_type, new):
        return node.op_type != "Scan" or min(old, new) > 8
    if node.op_type == "Constant" and "value" in node.attributes:
        return True
    is_passed_in = any(a.is_ref() and a.type.name == "STRING" for a in node.attributes.values())
    return _is_unchanged(node.op_type, old, new) and not (is_passed_in or _lacking(node, new))


@functools.cache
def _is_unchanged(op_type: str, old: int, new: int) -> bool:
    low, high = sorted((old, new))
    if not onnx.defs.has(op_type, low):
        return False
    since = onnx.defs.get_schema(op_type, high).since_version
    has_rule = op_type in RULES and any(low < version <= high for version in RULES[op_type][0])
    # Opset 11 brought negative axes, and before it, forms say too little.
    is_plain = low >= 11 and not has_rule and since <= REVIEWED
    return since <= low or (is_plain and _form(op_type, low) == _form(op_type, high))


def _form(op_type: str, opset: int) -> object:
    schema = onnx.defs.get_schema(op_type, opset)
    ends = [(formal.name, formal.option) for formal in (*schema.inputs, *schema.outputs)]
    return ends, {name: str(item.default_value) for name, item in schema.attributes.items()}


def _lacking(node: ir.Node, opset: int) -> list[str]:
    """Return the values of a node's attributes that an opset does not have."""
    texts = [(a.name, a.value) for a in node.attributes.values() if isinstance(a.value, str)]
    return ["{}={!r}".format(*text) for text in texts if opset not in VALUES.get(text, [opset])]


def _rebuilt(node: ir.Node, types: Types, old: int) -> tuple[Builder, Sequence[ir.Value | None]]:
    """Return a builder whose nodes compute a node's outputs in the new opset, and those."""
    op = Builder(types, name_of(node))
    try:
        return op, _by_rule(Call(op, node, old))
    except GraphError:
        for unfinished in op.nodes.values():
            detach(unfinished)
        op = Builder(types, name_of(node))
        with contextlib.suppress(GraphError, RuntimeError, *inference.InferenceErrors):
            return op, _by_definition(op, node, old)
        raise


def _by_rule(call: Call) -> Sequence[ir.Value]:
    if lacking := _lacking(call.node, call.new):
        raise GraphError(f"that opset has no {lacking[0]}")
    if onnx.defs.get_schema(call.kind, max(call.old, call.new)).since_version > REVIEWED:
        raise GraphError(f"netwright knows how operators changed only up to opset {REVIEWED}")
    if call.kind in RULES:
        versions, rule = RULES[call.kind]
        if any(map(call.crosses, versions)) and (outputs := rule(call)) is not None:
            return outputs
    if not onnx.defs.has(call.kind, call.new) or bodies(call.node):
        raise GraphError("that opset has no such operator")
    return call.build()


def _by_definition(op: Builder, node: ir.Node, old: int) -> list[ir.Value | None]:
    """Build the nodes by which ONNX defines an operator, each in the new opset."""
    schema = onnx.defs.get_schema(node.op_type, old)
    alone = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    alone.opset_import.add(domain="", version=schema.since_version)  # its oldest definition
    alone.graph.node.append(ir.serde.serialize_node(node))
    alone.graph.node[0].attribute.extend(
        item.default_value
        for name, item in schema.attributes.items()
        if name not in node.attributes and item.default_value.type
    )
    known = {name_of(value): value for value in filter(None, node.inputs)}
    alone.graph.input.extend(_declarations(op.types, known.values()))
    alone.graph.output.extend(_declarations(op.types, node.outputs))
    expanded = onnx.inliner.inline_selected_functions(
        alone, [("", node.op_type)], inline_schema_functions=True
    )
    if any(inner.op_type == node.op_type for inner in expanded.graph.node):
        raise GraphError("it has no definition")
    graph = converted(ir.serde.deserialize_model(expanded), op.opset).graph
    for name, weight in graph.initializers.items():
        assert weight.const_value is not None
        known[name] = op.constant(weight.const_value)
    for inner in graph:
        if bodies(inner):
            raise GraphError("its definition has a loop")
        inputs = [value and known[name_of(value)] for value in inner.inputs]
        attributes: dict[str, Any] = dict(inner.attributes)
        made = op.node(inner.op_type, *inputs, _outputs=len(inner.outputs), **attributes)
        known.update(zip(map(name_of, inner.outputs), made.outputs, strict=True))
    return [known.get(name_of(value)) for value in node.outputs]


def _declarations(types: Types, values: Iterable[ir.Value]) -> list[onnx.ValueInfoProto]:
    return [onnx.helper.make_value_info(v.name, types.of(v)) for v in values if v.name]


def _replace(node: ir.Node, op: Builder, outputs: Sequence[ir.Value | None]) -> None:
    """Put a builder's nodes in a node's place. They take its name, notes and outputs' names."""
    assert node.graph is not None
    index = op.index
    sources = node.inputs
    op.add_weights()
    index.insert(node.graph, node, list(op.nodes.values()))
    for old, new in zip(node.outputs, outputs, strict=False):
        if new is not None:
            op.types.note(new, op.types.of(old))
            new.name = old.name
            new.doc_string = old.doc_string
            new.type, new.shape = old.type, old.shape
            new.meta.update(old.meta)
            new.metadata_props.update(old.metadata_props)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            index.values[name_of(new)] = new
    for made in op.nodes.values():
        made.doc_string = node.doc_string
        made.metadata_props.update(node.metadata_props)
    made.name = node.name
    detach(node)
    drop_unused_constants(index.model, sources)
