"""Signs that a node which runs at another length still has the old length baked in.

Running cannot show that: `sum / 12` and a loop that was unrolled for 12 steps run at any length.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netwright.graph._shapes.sizes import Axis, Pair, Source

Operands = Sequence[Pair | None]


def picks_last(node: ir.Node, inputs: Operands) -> bool:
    """Say whether a node reads the last position of the old length by its number."""
    picks: list[tuple[Axis, float]] = []
    if node.op_type == "Gather" and (axis := _growing(inputs, _axis(node))):
        picks = [(axis, number) for number in _numbers(inputs, 1)]
    elif node.op_type == "Slice":
        picks = _bounds(inputs, 1)
    return any(1 < number == axis.old - 1 for axis, number in picks)


def is_doubtful(node: ir.Node, inputs: Operands, result: Pair, sources: Sequence[Source]) -> bool:
    """Say whether a node has a number that the exporter may have computed from the length."""
    grown = inputs[0].axes if inputs and inputs[0] is not None else []
    match node.op_type:
        case "Mul" | "Div" if result.is_freed:
            factors = [n[0] for n in (_numbers(inputs, 0), _numbers(inputs, 1)) if len(n) == 1]
            lengths = [source.axis.old for source in sources if source.axis.old > 2]
            return any(np.isclose([f / n, f * n], 1).any() for f in factors for n in lengths)
        case "Gather" | "GatherElements" if _growing(inputs, _axis(node)):
            return max(_numbers(inputs, 1), default=0) > 0
        case "GatherND" | "ScatterND" if grown:
            return max(_numbers(inputs, 1), default=0) > 1
        case "Slice":
            return any(1 < n <= axis.old for axis, n in _bounds(inputs, 1) + _bounds(inputs, 2))
        case "Resize" if grown:
            return len(result.axes) < len(grown)
        case "MaxPool" | "AveragePool" | "LpPool":  # its window may have been the whole length
            return any(axis.old == 1 for axis in result.axes)
        case "Reshape" if grown:  # it splits the length, and either factor could be what grows
            known = {source.axis[1:] for source in sources}
            shortest = min(axis.old for axis in grown)
            is_split = any(a[1:] not in known and a.old < shortest for a in result.axes)
            return is_split and -1 not in _numbers(inputs, 1) and bool(_numbers(inputs, 1))
    return False


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", 0)


def _bounds(inputs: Operands, position: int) -> list[tuple[Axis, float]]:
    """Return a Slice's constant starts or ends, along the axes that follow the length."""
    bounds = _numbers(inputs, position)
    pairs = zip(_numbers(inputs, 3) or range(len(bounds)), bounds, strict=False)
    return [(axis, bound) for n, bound in pairs if (axis := _growing(inputs, int(n)))]


def _growing(inputs: Operands, position: int) -> Axis | None:
    """Return an axis of the first input, if it follows the length."""
    data = inputs[0]
    found = (a for a in data.axes if a.position == position % len(data.shape)) if data else ()
    return next(iter(found), None)


def _numbers(inputs: Operands, position: int) -> list[float]:
    """Return an operand's contents, if they follow neither the inputs nor the length."""
    pair = inputs[position] if position < len(inputs) else None
    if pair is None or pair.is_fed or not isinstance(pair.old, np.ndarray):
        return []
    is_small = pair.old.size == 1 or pair.old.dtype.kind in "iu"
    return pair.old.ravel().tolist() if is_small and pair.is_same else []
