"""Have ONNX Runtime dequantise a file's weights in turns, so that loading takes little memory.

It folds constants in up to ten passes, and frees a pass's intermediates only when that has ended.
Unpacking a weight makes up to six times its float size in those. So each group of weights waits
behind a gate: the shape of an If, which becomes known one pass after that of the gate before. Once
the file is loaded, nothing is left of the gates. A runtime that folds nothing computes them as [1].
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import computed_from_inputs, name_of, opset_of

_TURNS = 9
_NEXT_SHARE = 0.97  # each turn has less room than the last, whose floats stay
_FEWEST_BYTES = 2**20
_CODES = {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16}
_SCALES = {ir.DataType.FLOAT16, ir.DataType.FLOAT}
_UNFOLDED = {"DequantizeLinear", "Shape"}


def dequantise_in_turns(model: ir.Model) -> None:
    dynamic = computed_from_inputs(model.graph)
    parts = _by_weight(model, dynamic, _CODES)
    scales = _by_weight(model, dynamic, _SCALES)
    sizes = {weight: sum(_size(stored) for stored, _ in own) for weight, own in parts.items()}
    total = sum(sizes.values())
    if total < _FEWEST_BYTES or len(parts) < 2 or opset_of(model) < 11:
        return

    shares = np.cumsum(_NEXT_SHARE ** np.arange(_TURNS))
    ends = total * shares / shares[-1]
    with Rewriter(model) as op:
        # No DequantizeLinear is folded, so no If is resolved early.
        unknown = op.Cast(op.DequantizeLinear(np.uint8(1), np.float32(1)), to="int64")
        gate = op.constant(np.ones(1, np.int64), "turn")
        turn = done = 0
        for weight in sorted(parts, key=sizes.__getitem__, reverse=True):
            if done and done + sizes[weight] / 2 > ends[turn]:
                gate = _next_gate(op, gate, unknown)
                turn += 1
            done += sizes[weight]
            for stored, node in parts[weight] if turn else ():
                op.replace(stored, op.Expand(stored, gate), consumers=[node])
            if 2 * len(parts) <= _TURNS:  # there are turns enough to scale in one of its own
                gate = _next_gate(op, gate, unknown)
                for stored, node in scales.get(weight, ()):
                    op.replace(stored, op.Expand(stored, gate), consumers=[node])


def _by_weight(
    model: ir.Model, dynamic: set[ir.Value], dtypes: set[ir.DataType]
) -> dict[ir.Value, list[tuple[ir.Value, ir.Node]]]:
    """Return stored tensors of these types with their readers, by the weight they become."""
    found: dict[ir.Value, list[tuple[ir.Value, ir.Node]]] = {}
    for stored in model.graph.initializers.values():
        if stored.const_value is not None and stored.const_value.dtype in dtypes:
            for node in _folded_readers(stored, dynamic) if _size(stored) > 2048 else ():
                found.setdefault(_result(node.outputs[0], dynamic), []).append((stored, node))
    return found


def _size(stored: ir.Value) -> int:
    return 0 if stored.const_value is None else stored.const_value.nbytes


def _folded_readers(value: ir.Value, dynamic: set[ir.Value]) -> Iterator[ir.Node]:
    for node in value.consumers():
        is_constant = node.graph is value.graph and node.outputs[0] not in dynamic
        if is_constant and node.op_type not in _UNFOLDED:
            yield node


def _result(value: ir.Value, dynamic: set[ir.Value]) -> ir.Value:
    while (node := next(_folded_readers(value, dynamic), None)) is not None:
        value = node.outputs[0]
    return value


def _next_gate(op: Rewriter, gate: ir.Value, unknown: ir.Value) -> ir.Value:
    def branch() -> ir.Graph:
        result = op.value("q")
        result.type = ir.TensorType(ir.DataType.FLOAT)
        node = ir.node("ConstantOfShape", [gate], outputs=[result], name="")
        return ir.Graph([], [result], nodes=[node], name="turn")

    branches = {"then_branch": branch(), "else_branch": branch()}
    result = op.declare(op.value("q"), ir.DataType.FLOAT)
    node = ir.node("If", [op.Equal(unknown, gate)], branches, outputs=[result])
    op.nodes[name_of(result)] = node  # the builder itself makes no subgraphs
    return op.Shape(result)
