"""Refuse a ModelProto that no runtime could read, so that later code can trust what it holds.

This is the part of ONNX's checker that needs no types. Unlike that checker, it accepts operators
that ONNX does not know, nodes out of order and repeated names.
"""

import functools
import graphlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from netwright.errors import GraphError

Body = onnx.GraphProto | onnx.FunctionProto

_MOST_AXES = 64  # NumPy's limit
_LATEST_VERSION = 2**31 - 1
_DTYPES = {dtype.value: dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}
_VALUE_FIELDS = [f"{kind}_data" for kind in ("float", "double", "int32", "int64", "uint64", "raw")]
_CONTENTS = {AttributeProto.TENSOR: "t", AttributeProto.GRAPH: "g"}


class _Signature(NamedTuple):
    fewest_inputs: int
    fewest_outputs: int
    needed_inputs: tuple[int, ...]
    attributes: dict[str, int]
    needed_attributes: frozenset[str]


def bodies(proto: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, the functions, and every graph inside those."""
    pending: list[Body] = [proto.graph, *proto.functions]
    for graph in pending:
        yield graph
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    pending.append(attribute.g)
                pending += attribute.graphs


def check(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph") or proto.ir_version <= 0:
        raise GraphError("it is not an ONNX model: it has no graph or no IR version.")
    if problem := next(_problems(proto), None):
        raise GraphError(f"it is not valid ONNX: {problem[:400]}. Export the model again.")


def _problems(proto: onnx.ModelProto) -> Iterator[str]:
    opsets = {item.domain: item.version for item in proto.opset_import}
    opsets.setdefault("", opsets.get("ai.onnx", 0))
    for item in (*proto.opset_import, *(i for f in proto.functions for i in f.opset_import)):
        yield from _not_text([item.domain])
        if not 0 <= item.version <= _LATEST_VERSION:
            yield f"it imports version {item.version} of domain {item.domain!r}"
    yield from _not_text(text for item in proto.metadata_props for text in (item.key, item.value))
    yield from _not_text([proto.producer_name, proto.producer_version, proto.doc_string])
    yield from _recursion(proto)
    for function in proto.functions:
        for name in _undefined(function, set(function.input)):
            yield f"function {function.name!r} needs {name!r}, which nothing before provides"
    for graph in bodies(proto):
        yield from _not_text([graph.name, graph.doc_string])
        if isinstance(graph, onnx.GraphProto):
            for info in (*graph.input, *graph.output, *graph.value_info):
                yield from _not_text([info.name, info.doc_string])
                yield from (f"{info.name!r} {problem}" for problem in _type(info.type))
            ends: list[Any] = [*graph.input, *graph.output, *graph.initializer]
            if not all(end.name for end in ends):
                yield f"graph {graph.name!r} has an input, output or weight without a name"
            for tensor in graph.initializer:
                yield from (f"weight {tensor.name!r} {problem}" for problem in _tensor(tensor))
            for sparse in graph.sparse_initializer:
                yield from (f"weight {sparse.values.name!r} {p}" for p in _sparse(sparse))
        else:
            yield from _not_text([graph.domain, *graph.input, *graph.output])
        for node in graph.node:
            yield from _not_text([node.op_type, node.domain, node.name, *node.input, *node.output])
            for problem in _node(node, opsets.get(node.domain, 0)):
                name = node.name or "".join(node.output[:1])
                yield f"{node.op_type} node {name!r} {problem}"


def _not_text(texts: Iterable[str | bytes]) -> Iterator[str]:
    """protobuf hands out bytes for a string that is not UTF-8."""
    return (f"{text[:40]!r} is not UTF-8 text" for text in texts if isinstance(text, bytes))


def _recursion(proto: onnx.ModelProto) -> Iterator[str]:
    calls = {
        (f.domain, f.name, f.overload): {
            (node.domain, node.op_type, node.overload)
            for graph in bodies(onnx.ModelProto(functions=[f]))
            for node in graph.node
        }
        for f in proto.functions
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        yield f"function {error.args[1][0][1]!r} never returns: the functions call each other"


def _undefined(graph: Body, known: set[str]) -> Iterator[str]:
    """Yield what a function reads too early. `Index` sorts and checks the main graph."""
    for node in graph.node:
        yield from (name for name in node.input if name and name not in known)
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = [value.name for value in body.input] + [t.name for t in body.initializer]
            yield from _undefined(body, known.union(own))
        known.update(node.output)
    ends = (end if isinstance(end, str) else end.name for end in graph.output)
    yield from (name for name in ends if name not in known)


def _type(proto: onnx.TypeProto) -> Iterator[str]:
    tensor = proto.tensor_type
    if tensor.elem_type and tensor.elem_type not in _DTYPES:
        yield f"has the unknown data type {tensor.elem_type}"
    if len(tensor.shape.dim) > _MOST_AXES:
        yield f"has {len(tensor.shape.dim):,} axes"
    yield from _not_text([proto.denotation, *(dim.dim_param for dim in tensor.shape.dim)])


def _tensor(tensor: TensorProto) -> Iterator[str]:
    yield from _not_text([tensor.name, tensor.doc_string])
    dims = list(tensor.dims)
    dtype = _DTYPES.get(tensor.data_type)
    if dtype is None:
        yield f"has the unknown data type {tensor.data_type}"
    elif min(dims, default=0) < 0 or len(dims) > _MOST_AXES or _is_vast(dims):
        yield f"has shape {dims[:8]}"
    elif tensor.HasField("segment"):
        yield "is stored in segments, which nothing reads"
    elif tensor.data_location == TensorProto.EXTERNAL:
        record = {item.key: item.value for item in tensor.external_data}
        yield from _not_text(record.values())
        numbers = [record.get(key, "0") for key in ("offset", "length")]
        if not record.get("location") or dtype.is_string() or not all(map(str.isdecimal, numbers)):
            yield f"has the external data record {record}"
    elif tensor.HasField("raw_data") and not dtype.is_string():
        needed = math.ceil(math.prod(dims) * dtype.bitwidth / 8)
        if (found := len(tensor.raw_data)) != needed:
            yield f"has {found:,} bytes, but its shape {dims} needs {needed:,}"
    else:
        needed = math.prod(dims) * (2 if dtype.name.startswith("COMPLEX") else 1)
        if not dtype.is_string() and dtype.bitwidth in (2, 4):  # packed into bytes
            needed = math.ceil(needed * dtype.bitwidth / 8)
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        if stray := [name for name in _VALUE_FIELDS if name != field and getattr(tensor, name)]:
            yield f"is {dtype.name}, but has values in {stray[0]}"
        elif (found := len(getattr(tensor, field))) != needed:
            yield f"has {found:,} values in {field}, but its shape {dims} needs {needed:,}"


def _is_vast(dims: Iterable[int]) -> bool:
    """Even an empty array cannot have sizes whose product overflows."""
    return math.prod(dim or 1 for dim in dims) >= 2**56


def _sparse(sparse: onnx.SparseTensorProto) -> Iterator[str]:
    if TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        yield "is sparse and in external data, which is not supported"
    yield from _tensor(sparse.values)
    yield from _tensor(sparse.indices)
    named = onnx.SparseTensorProto.FromString(sparse.SerializeToString())
    named.values.name = "values"
    try:
        onnx.checker.check_sparse_tensor(named)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        yield f"is no sparse tensor: {error}".rstrip(".")
    if math.prod(sparse.dims) >= 2**34:
        yield f"has shape {list(sparse.dims)[:8]}, which no memory holds as a dense tensor"


def _node(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    if not all(item.configuration_id for item in node.device_configurations):
        yield "has a device configuration without a name"
    signature = _signature(node.domain, node.op_type, opset)
    for attribute in node.attribute:
        yield from _not_text([attribute.name, attribute.ref_attr_name])
        if attribute.ref_attr_name:
            continue
        wanted = signature.attributes.get(attribute.name) if signature else None
        if wanted not in (None, attribute.type) or not attribute.type:
            found, right = map(AttributeProto.AttributeType.Name, (attribute.type, wanted or 0))
            yield f"has attribute {attribute.name!r} as {found}" + bool(wanted) * f", not {right}"
        if attribute.type in _CONTENTS and not attribute.HasField(_CONTENTS[attribute.type]):
            yield f"has nothing in attribute {attribute.name!r}"
        if attribute.type == AttributeProto.TENSOR:
            yield from (f"has a tensor that {problem}" for problem in _tensor(attribute.t))
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            yield from (f"has a tensor that {p}" for p in _sparse(attribute.sparse_tensor))
    if not node.op_type:
        yield "has no operator"
    if signature is None:
        return
    if len(node.output) < signature.fewest_outputs:
        yield f"has {len(node.output)} outputs, but needs {signature.fewest_outputs}"
    if len(node.input) < signature.fewest_inputs:
        yield f"has {len(node.input)} inputs, but needs {signature.fewest_inputs}"
    if any(not node.input[position] for position in signature.needed_inputs):
        yield "leaves out an input that it needs"
    if missing := signature.needed_attributes.difference(a.name for a in node.attribute):
        yield f"lacks attribute {min(missing)!r}"
    if node.op_type == "Constant" and (
        len(node.attribute) != 1 or node.attribute[0].name not in signature.attributes
    ):
        yield f"has attributes {[a.name for a in node.attribute]}, but needs exactly one value"


@functools.lru_cache(maxsize=1024)
def _signature(domain: str, op_type: str, opset: int) -> _Signature | None:
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return _Signature(
        schema.min_input,
        schema.min_output,
        tuple(n for n, formal in enumerate(schema.inputs) if formal.option == single),
        {name: item.type.value for name, item in schema.attributes.items()},  # type: ignore[attr-defined]
        frozenset(name for name, item in schema.attributes.items() if item.required),
    )
