"""ONNX Runtime's CPU kernels take no bfloat16, so such a model computes in float32.

float32 holds every bfloat16 value exactly, and weights that stay exact are stored narrow again.
"""

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.runtime import Session
from netwright._onnx.tensors import constants
from netwright._onnx.walk import all_graphs, copy_model, tensor_slots, values_of
from netwright.errors import GraphError
from netwright.exporter._schemes._codes import FOLDING_LIMIT

_NARROW = ir.DataType.BFLOAT16
_WIDE = ir.DataType.FLOAT
_SMALLEST = 256  # bytes; below, the Cast costs more than it saves


def computing_in_float32(model: ir.Model) -> ir.Model | None:
    """Return a copy without any bfloat16, if the model has some and cannot be loaded as it is."""
    if all(tensor.dtype != _NARROW for tensor, _ in tensor_slots(model)):
        return None
    try:
        Session(model, optimise=False)
    except GraphError:
        copy = copy_model(model)
    else:
        return None
    for tensor, put in tensor_slots(copy):
        if tensor.dtype == _NARROW:
            put(_wide(tensor))
    for graph in all_graphs(copy):
        for value in values_of(graph):
            if isinstance(value.type, ir.TensorType) and value.dtype == _NARROW:
                value.type = ir.TensorType(_WIDE)
        for node in graph:
            for name in {"to", "dtype"} & node.attributes.keys():
                if node.attributes[name].value == _NARROW:
                    node.attributes[name] = ir.AttrInt64(name, _WIDE)
    return copy


def with_wide_weights(model: ir.Model) -> ir.Model | None:
    """Return a copy in which each weight that is only cast to float32 is that, if there is one."""
    if all(tensor.dtype != _NARROW for tensor, _ in tensor_slots(model)):
        return None
    copy = copy_model(model)
    for value, tensor in constants([copy.graph]).items():
        casts = value.consumers()
        is_cast = all(n.op_type == "Cast" and n.attributes.get_int("to") == _WIDE for n in casts)
        is_end = any(v.is_graph_output() for v in (value, *(n.outputs[0] for n in casts)))
        if tensor.dtype == _NARROW and value.is_initializer() and is_cast and not is_end:
            value.const_value = _wide(tensor)
            value.type = ir.TensorType(_WIDE)
            for node in casts:
                node.outputs[0].replace_all_uses_with(value)
    return copy


def store_narrow(model: ir.Model) -> None:
    """Store as bfloat16 the float32 weights that it holds exactly. Changes: the model, in place."""
    with Rewriter(model) as op:
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            if tensor is None or tensor.dtype != _WIDE or value.is_graph_input():
                continue
            if _SMALLEST <= tensor.nbytes <= FOLDING_LIMIT:
                narrow = (array := tensor.numpy()).astype(_NARROW.numpy())
                if np.array_equal(narrow.astype(np.float32), array):
                    stored = op.constant(narrow, f"{name}.bfloat16")
                    op.replace(value, op.Cast(stored, to="float32"))


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
