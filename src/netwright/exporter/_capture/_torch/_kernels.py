"""Work around the kernels of ONNX Runtime that give other results than PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import ancestors, bodies, constant_of, copy_model

_FLOAT = ir.DataType.FLOAT
_MIXING = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def mend(model: ir.Model) -> None:
    """Needs: an optimised model, with its types. Changes: the model, in place."""
    nodes = list(model.graph.all_nodes())
    mixed = {node.outputs[0] for node in nodes if node.op_type in _MIXING}
    poles = [node.inputs[-1] for node in nodes if node.op_type in ("Log", "Div", "Reciprocal")]
    sensitive = ancestors(filter(None, poles), stop=mixed)
    with Rewriter(model) as op:
        for node in nodes:
            is_harmless = node.op_type == "Sigmoid" and node.outputs[0] not in sensitive
            if node.op_type in _REMEDIES and not is_harmless:
                attributes = {name: item.value for name, item in node.attributes.items()}
                if new := _REMEDIES[node.op_type](op, node, *node.inputs, **attributes):
                    op.replace(node.outputs[0], new)
    for node in list(model.graph.all_nodes()):
        _widen(node)


def plain_pooling(model: ir.Model) -> ir.Model:
    """Return the model without what takes a NaN through MaxPool, since it breaks integer chains."""
    if not any(map(_is_guarded_pool, model.graph)):
        return model
    model = copy_model(model)
    with Rewriter(model) as op:
        for node in filter(_is_guarded_pool, model.graph):
            op.replace(node.outputs[0], node.predecessors()[0].outputs[0])
    return model


def _is_guarded_pool(node: ir.Node) -> bool:
    nodes = [node, *node.predecessors()]
    nodes += nodes[-1].predecessors()[:1]
    if [n.op_type for n in nodes] != ["Add", "MaxPool", "AveragePool", "Clip"]:
        return False
    bounds = map(constant_of, nodes[-1].inputs[1:])
    return [bound and bound.numpy().item() for bound in bounds] == [0, 0]


def _cast(op: Rewriter, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    return x if op.dtype_of(x) == dtype else op.Cast(x, to=dtype)


def _is_float(op: Rewriter, x: ir.Value) -> bool:
    return (dtype := op.dtype_of(x)) is not None and dtype.is_floating_point()


def _open_clip(op: Rewriter, node: ir.Node, x: ir.Value, *bounds: Any) -> ir.Value | None:
    """Write a Clip with one bound as Max or Min: for the other, it takes the largest finite."""
    given = list(filter(None, bounds))
    return op.apply("Max" if bounds[0] else "Min", x, *given) if len(given) == 1 else None


def _small_sigmoid(op: Rewriter, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """Write out a sigmoid ahead of a logarithm or a divisor: the kernel gives 0 below -18."""
    if (dtype := op.dtype_of(x)) == ir.DataType.DOUBLE:
        return None
    return _cast(op, op.Reciprocal(op.Add(op.Exp(op.Neg(_cast(op, x, _FLOAT))), 1)), dtype)


def _nans(op: Rewriter, x: ir.Value) -> ir.Value:
    """Return NaN where `x` has it, and 0 elsewhere."""
    return op.Clip(_cast(op, x, _FLOAT), 0, 0)


def _extreme(
    op: Rewriter, node: ir.Node, x: ir.Value, *others: Any, **attributes: Any
) -> ir.Value | None:
    """Give NaN for a maximum or minimum over a NaN, which the kernels skip, by adding a sum."""
    if not _is_float(op, x):
        return None
    nans = _nans(op, x)
    if node.op_type == "MaxPool":
        attributes.pop("storage_order", None)
        if set(dilations := attributes.pop("dilations", [1])) == {1}:
            total = op.AveragePool(nans, count_include_pad=1, **attributes)
        else:
            total = op.LpPool(nans, p=1, dilations=dilations, **attributes)
    else:
        total = op.ReduceSum(nans, *others, **attributes)
    return op.Add(node.outputs[0], _cast(op, total, op.dtype_of(x)))


def _place_of_extreme(
    op: Rewriter, node: ir.Node, x: ir.Value, **attributes: Any
) -> ir.Value | None:
    """Point at a NaN, as PyTorch does."""
    if not _is_float(op, x):
        return None
    best = math.inf if node.op_type == "ArgMax" else -math.inf
    return op.apply(node.op_type, op.Where(op.IsNaN(x), best, x), **attributes)


def _scattered_extreme(
    op: Rewriter, node: ir.Node, x: ir.Value, index: ir.Value, updates: ir.Value, **attributes: Any
) -> ir.Value | None:
    if attributes.get("reduction") not in ("max", "min") or not _is_float(op, x):
        return None
    adding = attributes | {"reduction": "add"}
    total = op.ScatterElements(_nans(op, x), index, _nans(op, updates), **adding)
    return op.Add(node.outputs[0], _cast(op, total, op.dtype_of(x)))


def _accumulation(
    op: Rewriter,
    node: ir.Node,
    x: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    reduction: str = "none",
) -> ir.Value | None:
    """Accumulate by ScatterElements. ScatterND's threads race where an index repeats."""
    if reduction == "none":
        return None
    shape = op.Shape(x)
    numbers = op.Range(np.int64(0), op.Size(x), np.int64(1))
    places = op.GatherND(op.Reshape(numbers, shape, allowzero=1), index)
    flat = (op.Reshape(value, [-1]) for value in (x, places, updates))
    return op.Reshape(op.ScatterElements(*flat, reduction=reduction), shape, allowzero=1)


# Each takes a node with its inputs and attributes, and returns a better first output, or None.
_REMEDIES: dict[str, Callable[..., ir.Value | None]] = {
    "Clip": _open_clip,
    "Sigmoid": _small_sigmoid,
    "MaxPool": _extreme,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ArgMax": _place_of_extreme,
    "ArgMin": _place_of_extreme,
    "ScatterElements": _scattered_extreme,
    "ScatterND": _accumulation,
}


def _widen(node: ir.Node) -> None:
    """Compute in float32 and round the result, as PyTorch does where code asks for bfloat16."""
    narrow = ir.DataType.BFLOAT16
    if node.op_type == "Cast" or bodies(node):
        return
    inputs = [(n, v) for n, v in enumerate(node.inputs) if v is not None and v.dtype == narrow]
    for position, value in inputs:
        cast = ir.node("Cast", [value], {"to": _FLOAT})
        node.prepend(cast)
        node.replace_input_with(position, cast.outputs[0])
    for value in node.outputs:
        if inputs and value.dtype == narrow:
            cast = ir.node("Cast", [None], {"to": narrow}, outputs=[ir.Value(type=value.type)])
            value.replace_all_uses_with(cast.outputs[0])
            value.type = ir.TensorType(_FLOAT)
            cast.replace_input_with(0, value)
            node.append(cast)
