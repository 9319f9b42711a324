"""Feed one net's tensors into another's inputs. It works on copies."""

from collections.abc import Iterable, Mapping

import onnx
import onnx_ir as ir

from netwright._onnx import agreement, inference, opset, storage, types
from netwright._onnx.feeds import real_inputs, type_text
from netwright._onnx.index import Index, unused_name
from netwright._onnx.passes import rename_axes, set_ir_version
from netwright._onnx.walk import Dim, all_nodes, dims_of, name_of, opset_of, values_of
from netwright._wording import suggestion
from netwright.errors import GraphError
from netwright.graph import _parts, _shapes


def join(first: ir.Model, second: ir.Model, connect: Mapping[str, str]) -> ir.Model:
    """Return the joined model. `connect` maps inputs of the second to tensors of the first.

    Needs: two ONNX models. Changes: neither.
    """
    parts = first, second
    first, second = _in_one_opset(*(_parts.copied(part).model for part in parts))
    _check_types(first, second, connect)
    were_valid = not any(map(inference.problem, (first, second)))
    second = _in_one_shape(first, second, connect)
    front = Index(first)
    back = Index(second)
    sources = {back.value(name): front.top_value(tensor) for name, tensor in connect.items()}
    inputs = [*first.graph.inputs, *(v for v in second.graph.inputs if v not in sources)]
    ends = list(second.graph.outputs)
    leftover = [value for value in first.graph.outputs if value not in sources.values()]
    for end in dict.fromkeys(ends):
        if end in sources:  # the second net hands an input on, which needs a name of its own
            copy = ir.Value(name=end.name, type=end.type, shape=end.shape)
            second.graph.append(ir.node("Identity", [end], outputs=[copy]))
            ends = [copy if value is end else value for value in ends]
    _separate_functions(first, second)
    first.graph.inputs.clear()
    _parts.move_in(first, second, sources)
    second.graph.inputs[:] = inputs
    second.graph.outputs[:] = [*ends, *leftover]
    _merge_headers(first, second)
    _parts.number_clashes(second)
    if were_valid and (problem := inference.problem(second)):
        raise GraphError(
            f"what the first net gives does not fit further on: {problem}. "
            "Resize it with reroute, or connect another tensor."
        )
    agreement.check_loads(second, *parts)
    return second


def _in_one_opset(first: ir.Model, second: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Raise the older net's opset and IR version to the other's."""
    newest = max(opset_of(first), opset_of(second))
    models = [_in_opset(first, newest, "first"), _in_opset(second, newest, "second")]
    for domain in (first.opset_imports.keys() & second.opset_imports.keys()) - {"", "ai.onnx"}:
        older, newer = sorted(models, key=lambda model: model.opset_imports[domain])
        low = older.opset_imports[domain]
        high = newer.opset_imports[domain]
        for node in all_nodes(older):
            is_foreign = node.domain == domain and node.op_identifier() not in older.functions
            if low < high and is_foreign and not _is_unchanged(node, low, high):
                raise GraphError(
                    f"one net has version {low} of domain {domain!r} and the other {high}, where "
                    f"node {node.name!r} may mean something else. Export both with one version."
                )
        for imports in (older.opset_imports, *(f.opset_imports for f in older.functions.values())):
            if domain in imports:
                imports[domain] = high
    for model in models:
        set_ir_version(model, max(other.ir_version for other in models))
    return models[0], models[1]


def _in_opset(model: ir.Model, version: int, role: str) -> ir.Model:
    if not 0 < opset_of(model) < version:
        return model
    try:
        result = opset.converted(model, version)
        agreement.check_same(model, result)
        return result
    except GraphError as error:
        raise GraphError(f"the {role} net needs opset {version} too, but {error}") from None


def _is_unchanged(node: ir.Node, low: int, high: int) -> bool:
    if not onnx.defs.has(node.op_type, high, node.domain):
        return False
    return bool(onnx.defs.get_schema(node.op_type, high, node.domain).since_version <= low)


def _check_types(first: ir.Model, second: ir.Model, connect: Mapping[str, str]) -> None:
    """Refuse connections that cannot fit, all in one message. Declare each source's type."""
    index = Index(first)
    inputs = {name_of(value): value for value in real_inputs(second)}
    for name, tensor in connect.items():
        if name not in inputs:
            is_swapped = tensor in inputs and name in index.values
            hint = "The keys of connect are its inputs; swap this pair." * is_swapped
            raise GraphError(
                f"the second net has no input {name!r}. {hint or suggestion(name, inputs)}"
            )
    try:
        sources = {name: index.top_value(tensor) for name, tensor in connect.items()}
    except GraphError as error:
        raise GraphError(str(error).replace("the net", "the first net", 1)) from None
    types.Types(index).declare(v for v in sources.values() if v.type is None or v.shape is None)
    problems = [
        f"the first net gives {source.name!r} as {type_text(source)}, but the second reads "
        f"{name!r} as {type_text(inputs[name])}"
        for name, source in sources.items()
        if types.contradict((source.type, source.shape), (inputs[name].type, inputs[name].shape))
    ]
    if problems:
        raise GraphError(
            f"{'; '.join(problems)}. Adapt one side with reroute, replace_input or set_shape."
        )


def _dims(model: ir.Model, name: str) -> list[Dim]:
    return dims_of(Index(model).value(name))


def _axis_names(values: Iterable[ir.Value]) -> set[str]:
    return {dim for value in values for dim in dims_of(value) if dim and isinstance(dim, str)}


def _in_one_shape(first: ir.Model, second: ir.Model, connect: Mapping[str, str]) -> ir.Model:
    """Make connected axes agree. A free batch stays free; any other axis takes the fixed size."""
    ours, theirs = (_axis_names(values_of(model.graph)) for model in (first, second))
    apart = {name: unused_name(name, ours | theirs) for name in sorted(ours & theirs)}
    rename_axes(second, apart)
    known: dict[str, Dim] = {}
    for name, tensor in connect.items():
        given = _dims(first, tensor)
        wanted = _dims(second, name)
        if given and wanted and not isinstance(given[0], int) and isinstance(wanted[0], int):
            second = _with_free_batch(first, second, name, [given[0], *wanted[1:]])
            wanted = _dims(second, name)
        for source, target in zip(given, wanted, strict=False):
            if isinstance(source, str) and isinstance(target, int):
                rename_axes(first, {source: target})
                known = {key: target if dim == source else dim for key, dim in known.items()}
            elif isinstance(target, str) and source is not None:
                other = known.setdefault(target, source)
                if isinstance(other, int) and isinstance(source, int) and other != source:
                    raise GraphError(
                        f"the second net needs one size for its axis {target!r}, but would get "
                        f"{other} and, from {tensor!r}, {source}. Resize one with set_shape."
                    )
    rename_axes(second, known)
    return second


def _with_free_batch(first: ir.Model, second: ir.Model, name: str, dims: list[Dim]) -> ir.Model:
    batch = dims[0]
    try:
        return _shapes.with_shape(second, name, dims)
    except _shapes.UncheckedError:
        return second
    except GraphError as error:
        fed = real_inputs(first)
        may_merge = isinstance(error, _shapes.WrongResultError) and any(
            not isinstance(dim, int) for value in fed for dim in dims_of(value)[:1]
        )
        if batch not in _axis_names(fed) and not may_merge:  # inference could not tell its size
            return second
        raise GraphError(
            f"the first net has a free batch {batch or '?'!r}, which input {name!r} of the second "
            f"cannot take: {error} To keep it, fix the first net's batch with set_shape."
        ) from None


def _separate_functions(first: ir.Model, second: ir.Model) -> None:
    """Rename the second net's functions that clash, unless both nets define them all alike."""
    shared = [key for key in second.functions if key in first.functions]
    protos = [
        [ir.serde.serialize_function(m.functions[k]) for k in shared] for m in (first, second)
    ]
    if protos[0] == protos[1]:
        return
    taken = {name for model in (first, second) for _, name, _ in model.functions}
    nodes = all_nodes(second)
    for key in shared:
        function = second.functions.pop(key)
        function.name = unused_name(function.name, taken)
        taken.add(function.name)
        second.functions[function.identifier()] = function
        for node in nodes:
            if node.op_identifier() == key:
                node.op_type = function.name


def _merge_headers(first: ir.Model, second: ir.Model) -> None:
    storage.add_files(second, storage.files_of(first))
    metadata = second.metadata_props
    for key, text in first.metadata_props.items():
        while metadata.setdefault(key, text) != text:
            key = f"first.{key}"
    second.doc_string = "\n\n".join(
        dict.fromkeys(filter(None, (first.doc_string, second.doc_string)))
    )
