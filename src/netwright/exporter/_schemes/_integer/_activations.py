"""What a graph's structure says about the values of its activations."""

import onnx_ir as ir

from netwright._onnx.walk import constant_of

_NORMALISING = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_NORMALISING |= {"GroupNormalization", "InstanceNormalization", "Softmax"}
_NORMALISING |= {"SkipLayerNormalization", "EmbedLayerNormalization"}
_RECTIFYING = {"Relu", "Clip", "Gelu", "HardSwish", "Mish", "Swish", "Mul"}  # Mul ends GELU, SiLU
_RECTIFYING |= {"BiasGelu", "FastGelu", "QuickGelu"}
_KEEPING_BOUNDS = {"Reshape", "Flatten", "Transpose", "Identity", "Dropout", "MaxPool"}


def is_normalised(value: ir.Value | None) -> bool:
    """Say whether a value is a normalisation's result, but for constant factors and shifts.

    No input can take that far from the range that samples show. What later layers compute from it
    can go several times as far, as attention does on text of another kind.
    """
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in _NORMALISING or _divides_by_spread(node):
            return value is node.outputs[0]
        varying = [given for given in node.inputs if constant_of(given) is None]
        if node.op_type in ("Mul", "Add") and len(varying) == 1:
            value = varying[0]
        elif node.op_type in _KEEPING_BOUNDS:
            value = node.inputs[0]
        else:
            return False
    return False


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
