"""What a graph's structure says about the values of its activations."""

import onnx_ir as ir

from netwright._onnx.walk import reads

_NORMALISING = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_NORMALISING |= {"GroupNormalization", "InstanceNormalization", "Softmax"}
_NORMALISING |= {"SkipLayerNormalization", "EmbedLayerNormalization"}
_GROWING = {"ReduceSum", "CumSum", "Exp", "Loop", "Scan"}
_RECTIFYING = {"Relu", "Clip", "Gelu", "HardSwish", "Mish", "Swish", "Mul"}  # Mul ends GELU, SiLU
_RECTIFYING |= {"BiasGelu", "FastGelu", "QuickGelu"}
_KEEPING_BOUNDS = {"Reshape", "Flatten", "Transpose", "Identity", "Dropout", "MaxPool"}


def normalised(graph: ir.Graph) -> set[ir.Value]:
    """Return the values whose size does not follow the inputs', as a normalisation lies between."""
    free = {
        value
        for value in graph.inputs
        if not value.is_initializer() and (value.dtype is None or value.dtype.is_floating_point())
    }
    found: set[ir.Value] = set()
    for node in graph:
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _NORMALISING or _divides_by_spread(node):
            found.add(node.outputs[0])
            free.update(node.outputs[1:])
        elif node.op_type in _GROWING or not free.isdisjoint(reads(node)):
            free.update(node.outputs)
        elif not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def _divides_by_spread(node: ir.Node) -> bool:
    """Recognise a normalisation that is spelled out: x / sqrt(mean(...) + epsilon)."""
    if node.op_type == "Div":
        roots = _producers(node, "Sqrt", first=1)
    elif node.op_type == "Mul":
        inverses = _producers(node, "Reciprocal") + _producers(node, "Div")
        roots = [root for inverse in inverses for root in _producers(inverse, "Sqrt")]
    else:
        return False
    sums = [found for root in roots for found in _producers(root, "Add")]
    return any(_producers(found, "ReduceMean") for found in roots + sums)


def _producers(node: ir.Node, op_type: str, first: int = 0) -> list[ir.Node]:
    found = [value.producer() for value in node.inputs[first:] if value is not None]
    return [producer for producer in found if producer and producer.op_type == op_type]


def may_be_rectified(value: ir.Value | None) -> bool:
    """Say whether a value may come from an activation function that has a lowest result."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in _KEEPING_BOUNDS:
            return node.op_type in _RECTIFYING
        value = node.inputs[0]
    return False
