"""Make a model smaller without changing a bit of what it computes."""

import numpy as np
import onnx_ir as ir

from netwright._onnx.index import Index
from netwright._onnx.passes import prune, with_outputs
from netwright._onnx.proto.serde import SparseTensor
from netwright._onnx.runtime import Session
from netwright._onnx.storage import stored_size
from netwright._onnx.tensors import constants, digest, duplicates
from netwright._onnx.walk import (
    ancestors,
    computed_from_inputs,
    constant_of,
    detach,
    drop_weight,
    is_random,
    name_of,
    nested_graphs,
    tensor_slots,
)
from netwright.errors import GraphError

_SMALLEST = 256  # bytes; below, a rewrite costs about what it saves


def shrink(model: ir.Model) -> dict[str, str]:
    """Drop what is dead, keep equal or transposed weights once, and fold QuantizeLinear.

    Return the name of the weight that stands in for each one that went.
    """
    merged = {}
    prune(model)
    _fold_quantisers(model)
    index = Index(model)  # unique names let a weight move out of its subgraph
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for copy, original in duplicates(_replaceable(model, root)).items():
            if copy.is_graph_output():
                continue
            if root is model.graph and copy.graph is not original.graph:
                if original.is_graph_output() and original.graph is not root:
                    continue
                hoist(model, original)
            if original.graph in (copy.graph, model.graph):
                copy.replace_all_uses_with(original)
                merged[name_of(copy)] = name_of(original)
    prune(model)
    transposed = _share_transposes(model, index)
    return {name: transposed.get(kept, kept) for name, kept in merged.items()} | transposed


def _fold_quantisers(model: ir.Model) -> None:
    """Store the codes of each weight that only QuantizeLinear reads, as after training with it."""
    nodes = [node for node in model.graph if node.op_type == "QuantizeLinear" and not node.domain]
    if not nodes:
        return
    certain = _replaceable(model, model.graph)
    dynamic = computed_from_inputs(model.graph)
    sources = {n: ancestors(n.outputs) for n in nodes if n.outputs[0] not in dynamic}
    inside = {value.producer() for values in sources.values() for value in values}

    def is_fixed(value: ir.Value) -> bool:
        node = value.producer()
        return value in certain or (node is not None and not is_random(model, node))

    def freed(values: set[ir.Value]) -> int:
        own = [v for v in values if v in certain and inside.issuperset(v.consumers())]
        return sum(certain[value].nbytes for value in own)

    gains = {n.outputs[0]: freed(own) for n, own in sources.items() if all(map(is_fixed, own))}
    codes = [v for v, gain in gains.items() if gain >= _SMALLEST and not v.is_graph_output()]
    if not codes:
        return
    part = with_outputs(model, codes)
    part.graph.inputs[:] = [value for value in part.graph.inputs if value.is_initializer()]
    try:
        arrays = Session(part, optimise=False).run({})
    except GraphError:
        return
    for value in codes:
        if (tensor := ir.tensor(arrays[name_of(value)])).nbytes < gains[value]:
            _to_weight(model, value, tensor)
    prune(model)


def _replaceable(model: ir.Model, root: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    """Return the weights whose values are certain: a caller can feed one that is an input."""
    return {
        value: tensor
        for value, tensor in constants(nested_graphs(root)).items()
        if not (value.is_graph_input() and model.ir_version >= 4)
        and not isinstance(tensor, SparseTensor)
    }


def hoist(model: ir.Model, value: ir.Value) -> None:
    """Turn a Constant's output, or a subgraph's weight, into a weight of the main graph."""
    if value.is_initializer() and value.graph is model.graph:
        return
    tensor = constant_of(value)
    assert tensor is not None
    _to_weight(model, value, tensor)


def _to_weight(model: ir.Model, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if (node := value.producer()) is None:
        drop_weight(value)
    else:
        _release(node, value)
        detach(node)
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())
    model.graph.register_initializer(value)
    if model.ir_version < 4:
        model.graph.inputs.append(value)


def _release(node: ir.Node, value: ir.Value) -> None:
    """Part a value from its producer, which onnx-ir allows only while nothing reads it."""
    uses = value.uses()
    for reader, position in uses:
        reader.replace_input_with(position, None)
    node.resize_outputs(0)
    for reader, position in uses:
        reader.replace_input_with(position, value)


def _share_transposes(model: ir.Model, index: Index) -> dict[str, str]:
    merged = {}
    matrices = {
        value: tensor
        for value, tensor in _replaceable(model, model.graph).items()
        if len(tensor.shape) == 2
        and tensor.dtype.name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8")
        and tensor.nbytes >= _SMALLEST
        and not value.is_graph_output()
    }
    kept: dict[tuple[object, ...], list[ir.Value]] = {}
    # A table that is looked up stays as it is, since transposing it would take a copy in memory.
    for value in sorted(matrices, key=lambda v: all(n.op_type != "Gather" for n in v.consumers())):
        tensor = matrices[value]
        array = matrices[value].numpy()
        for other in kept.get((tensor.dtype, array.shape[::-1], array[:, 0].tobytes()), ()):
            if digest(ir.Tensor(np.ascontiguousarray(array.T))) == digest(matrices[other]):
                hoist(model, other)
                node = ir.node("Transpose", [other])
                value.replace_all_uses_with(node.outputs[0])
                name = name_of(value)
                drop_weight(value) if (old := value.producer()) is None else detach(old)
                node.outputs[0].name = name
                merged[name] = name_of(other)
                index.insert(model.graph, None, [node])
                break
        else:
            kept.setdefault((tensor.dtype, array.shape, array[0].tobytes()), []).append(value)
    return merged


def repack(model: ir.Model, *, only_if_smaller: bool) -> None:
    """Store every tensor's values as raw bytes."""
    for tensor, put in tensor_slots(model):
        is_coded = isinstance(tensor, ir.serde.TensorProtoTensor) and not tensor.raw.raw_data
        if is_coded and not (only_if_smaller and tensor.nbytes > stored_size(tensor)):
            put(
                ir.Tensor(
                    tensor.numpy(),
                    tensor.dtype,
                    name=tensor.name,
                    doc_string=tensor.doc_string,
                    metadata_props=dict(tensor.metadata_props),
                )
            )
