"""Between ModelProto and onnx-ir, keeping what onnx-ir would drop and adding nothing.

onnx-ir has no sparse tensors, so one crosses it wrapped in a marked dense tensor.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import onnx
import onnx_ir as ir

from netwright._collector import collector_paused
from netwright._onnx.index import original_names
from netwright._onnx.proto import maps, validation
from netwright._onnx.walk import tensor_slots, values_of
from netwright.errors import GraphError

TRAINING_INFO = "netwright.training_info"
_DECLARED_WEIGHTS = "netwright.declared_weights"
_IS_ANNOTATED = "netwright.is_annotated"
_ANNOTATION = "quant_parameter_tensor_names"  # where onnx-ir keeps one, in a value's `meta`
_SPARSE_MARK = "netwright.sparse"
_LOGGER = logging.getLogger("onnx_ir.serde")
_Attribute = onnx.AttributeProto


class SparseTensor(ir.serde.TensorProtoTensor):
    """A sparse tensor that reads as a dense one, and is written as it came."""

    def numpy(self) -> np.ndarray:
        sparse = onnx.SparseTensorProto.FromString(self.raw.raw_data)
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()


@collector_paused()
def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Read a proto that the caller gives up: it is changed, and its tensors are shared."""
    validation.check(proto)
    declared = set()
    has_sparse = is_annotated = False
    for graph in validation.bodies(proto):
        for kind in _containers(graph):
            maps.wrap(kind)
        has_sparse |= _wrap_sparse(graph)
        if isinstance(graph, onnx.GraphProto):
            declared |= {t.name for t in graph.initializer} & {v.name for v in graph.value_info}
            is_annotated |= bool(graph.quantization_annotation)
    _LOGGER.addFilter(
        _never
    )  # it logs the faults that we then refuse, with raw names from the file
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, KeyError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).partition(" Original declaration")[0][:300]
        raise GraphError(f"it is not valid ONNX: {reason} Export the model again.") from None
    finally:
        _LOGGER.removeFilter(_never)
    model.meta[_DECLARED_WEIGHTS] = declared
    model.meta[_IS_ANNOTATED] = is_annotated
    for value in values_of(model.graph):
        if value.type is None:  # a shape cannot be written without a type
            value.shape = None
    model.meta[TRAINING_INFO] = list(proto.training_info)
    if has_sparse:
        for tensor, put in tensor_slots(model):
            if tensor.doc_string == _SPARSE_MARK:
                put(SparseTensor(tensor.raw))
    return model


def _never(record: logging.LogRecord) -> bool:
    return False


def rename_mentions(model: ir.Model, old: str, new: str) -> None:
    """Follow a tensor's new name where onnx-ir keeps it as text: in annotations and training."""
    names = {old: new}
    if model.meta.get(_IS_ANNOTATED, True):
        for value in values_of(model.graph):
            if notes := value.meta.get(_ANNOTATION):
                value.meta[_ANNOTATION] = {key: names.get(own, own) for key, own in notes.items()}
    model.meta[TRAINING_INFO] = copy.deepcopy(model.meta.get(TRAINING_INFO, []))
    for info in model.meta[TRAINING_INFO]:
        for binding in (*info.initialization_binding, *info.update_binding):
            binding.key = names.get(binding.key, binding.key)
        for node in info.algorithm.node:
            node.input[:] = [names.get(name, name) for name in node.input]


@collector_paused()
def to_proto(
    model: ir.Model, substitute: Callable[[ir.TensorProtocol], ir.TensorProtocol] | None = None
) -> onnx.ModelProto:
    """Write a model, with `substitute(tensor)` in the place of each tensor."""
    has_sparse = False
    with ExitStack() as undo:
        undo.enter_context(original_names(model))
        for tensor, put in list(tensor_slots(model)):
            has_sparse |= isinstance(tensor, SparseTensor)
            if substitute and (other := substitute(tensor)) is not tensor:
                undo.callback(put, tensor)
                put(other)
        proto = ir.serde.serialize_model(model)
    proto.training_info.extend(model.meta.get(TRAINING_INFO, ()))
    declared = model.meta.get(_DECLARED_WEIGHTS, ())
    for graph in validation.bodies(proto):
        if isinstance(graph, onnx.GraphProto) and graph.initializer:
            # onnx-ir repeats each weight's type as a declaration.
            repeated = {t.name for t in graph.initializer if t.name not in declared}
            kept = [v for v in graph.value_info if v.name not in repeated or v.metadata_props]
            del graph.value_info[:]
            graph.value_info.extend(kept)
        for kind in _containers(graph):
            maps.unwrap(kind)
        if has_sparse:
            _unwrap_sparse(graph)
    return proto


def _containers(graph: validation.Body) -> Iterator[onnx.TypeProto]:
    """Yield the types in a graph that are not tensors."""
    ends = (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()
    kinds = [info.type for info in (*ends, *graph.value_info)]
    kinds += [a.tp for node in graph.node if node.op_type == "Optional" for a in node.attribute]
    return (kind for kind in kinds if not kind.HasField("tensor_type"))


def _wrapped(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=sparse.values.name,
        dims=sparse.dims,
        data_type=sparse.values.data_type,
        doc_string=_SPARSE_MARK,
        raw_data=sparse.SerializeToString(),
    )


def _wrap_sparse(graph: validation.Body) -> bool:
    found = False
    if isinstance(graph, onnx.GraphProto) and graph.sparse_initializer:
        graph.initializer.extend(map(_wrapped, graph.sparse_initializer))
        found = True
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == _Attribute.SPARSE_TENSOR and not attribute.ref_attr_name:
                attribute.t.CopyFrom(_wrapped(attribute.sparse_tensor))
                attribute.type = _Attribute.TENSOR
                found = True
    return found


def _unwrap_sparse(graph: validation.Body) -> None:
    if isinstance(graph, onnx.GraphProto):
        wrapped = [n for n, t in enumerate(graph.initializer) if t.doc_string == _SPARSE_MARK]
        for number in wrapped:
            sparse = graph.sparse_initializer.add()
            sparse.ParseFromString(graph.initializer[number].raw_data)
            sparse.values.name = graph.initializer[number].name
        for number in reversed(wrapped):
            del graph.initializer[number]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == _Attribute.TENSOR and attribute.t.doc_string == _SPARSE_MARK:
                attribute.sparse_tensor.ParseFromString(attribute.t.raw_data)
                attribute.ClearField("t")
                attribute.type = _Attribute.SPARSE_TENSOR
