"""Store rounded weights in a net, with the standard operators that restore them.

ONNX Runtime folds Cast, Gather and Mul when it loads a file, so the net then runs as floats do.
It holds every intermediate until it has folded them all, so each step here costs memory at load,
and the layout is chosen to need few. DequantizeLinear is not used: before MatMul it is fused
into a kernel that rounds activations too, and elsewhere it runs again on every call.

Codes that are no whole bytes are split into planes of 8, 4, 2 and 1 bits. A table turns each byte
of a plane into its codes, shaped so that all planes come out as [..., 2, 2, 2] and can be summed.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright._onnx.types import to_ir
from netwright._onnx.walk import copy_model, name_of, nested_graphs, prune
from netwright.exporter._rounding import Rounded
from netwright.exporter._weights import Weight
from netwright.graph import Net


def restored(model: ir.Model, chosen: Mapping[Weight, Rounded]) -> ir.Model:
    """Return a copy of the model that stores the chosen weights rounded."""
    net = Net(copy_model(model))
    index, types = net._survey()
    old_values, restorer = set(index.values.values()), _Restorer()
    for weight, rounded in chosen.items():
        lookups = net.consumers(weight.name)
        shapes = [
            to_ir(types.of(n.inputs[1]))[1]
            for n in lookups
            if weight.lookups and n.inputs[1:] and n.inputs[1]
        ]
        if len(weight.lookups) == len(lookups) and None not in shapes:
            # A table stays small in memory: only the rows that are looked up get restored.
            for node, shape in zip(lookups, shapes, strict=True):
                build = partial(restorer.build, weight, rounded, node.inputs[1], len(shape or ()))
                net.reroute(node.outputs[0], build)
        else:
            net.reroute(weight.name, partial(restorer.build, weight, rounded, None, 0))
    result = net.ir
    prune(result)
    _name(result, old_values, restorer.names)
    return result


class _Restorer:
    def __init__(self) -> None:
        self.names: dict[ir.Value, str] = {}
        self._shared: dict[tuple[object, ...], ir.Value] = {}

    def build(
        self,
        weight: Weight,
        rounded: Rounded,
        ids: ir.Value | None,
        rank: int,
        op: Any,
        old: ir.Value,
    ) -> ir.Value:
        """Restore a weight, or its rows at `ids`, which has `rank` axes."""

        def stored(part: str, array: np.ndarray) -> ir.Value:
            if (weight, part) not in self._shared:
                value = self._shared[weight, part] = op._constant(np.ascontiguousarray(array), "q")
                self.names[value] = f"{weight.name}.{part}"
            value = self._shared[weight, part]
            return value if ids is None else op.Gather(value, ids)

        def reshaped(value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
            result: ir.Value = op.Reshape(value, shape if ids is None else (0,) * rank + shape[1:])
            return result

        shape, dtype = weight.tensor.shape.numpy(), weight.tensor.dtype
        if not rounded.format.block:
            result = op.Cast(
                stored("half", weight.array(rounded.codes).astype(np.float16)), to=dtype
            )
        else:
            codes, scales = _in_stored_order(weight, rounded)
            if rounded.format.bits in (8, 16):
                result, view = op.Cast(stored("codes", codes), to="float32"), codes.shape
            else:
                view = codes.shape
                codes, scales = _in_eights(codes), _in_eights(scales)
                planes = [
                    op.Gather(
                        self._table(op, *kind), op.Cast(stored(f"bits{kind[0]}", plane), to="int32")
                    )
                    for kind, plane in _planes(codes, rounded.format.bits)
                ]
                result = op.Sum(*planes) if len(planes) > 1 else planes[0]
            scale = stored("scales", scales)
            result = op.Mul(result, op.Cast(scale, to="float32") if scales.itemsize < 4 else scale)
            if codes.size > weight.tensor.size:
                result = reshaped(result, (*view[:-1], view[-1] + -view[-1] % 8))
                last = len(view) - 1 + (0 if ids is None else rank - 1)
                result = op.Slice(result, starts=[0], ends=[view[-1]], axes=[last])
            if (view if codes.size > weight.tensor.size else codes.shape) != shape:
                result = reshaped(result, tuple(shape))
            if dtype != ir.DataType.FLOAT:
                result = op.Cast(result, to=dtype)
        self.names[result] = name_of(old)
        return result  # type: ignore[no-any-return]

    def _table(self, op: Any, width: int, shift: int, is_signed: bool) -> ir.Value:
        """Return what each of a plane's 256 bytes adds to the codes that it holds."""
        key = width, shift, is_signed
        if key not in self._shared:
            fields = (np.arange(256)[:, None] >> np.arange(0, 8, width)) & (2**width - 1)
            if is_signed:
                fields -= (fields >> (width - 1)) << width
            table = op.Cast(fields.astype(np.int8).reshape(256, *_twos(8 // width)), to="float32")
            self._shared[key] = op.Mul(table, 2**shift) if shift else table
        return self._shared[key]


def _in_stored_order(weight: Weight, rounded: Rounded) -> tuple[np.ndarray, np.ndarray]:
    """Return codes in the weight's own element order, and scales that broadcast against them."""
    codes, scales, shape = rounded.codes, rounded.scales, weight.tensor.shape.numpy()
    has_blocks = scales.shape[1] > 1
    if weight.is_transposed:
        codes = codes.T.reshape(-1, rounded.format.block, weight.rows) if has_blocks else codes.T
        return codes, scales.T[:, None] if has_blocks else scales.T
    if has_blocks:
        return codes.reshape(*scales.shape, -1), scales[..., None]
    if rounded.format.bits in (8, 16) and shape[0] == weight.rows:
        return codes.reshape(shape), scales.reshape(-1, *[1] * (len(shape) - 1))
    return codes, scales


def _twos(count: int) -> tuple[int, ...]:
    return (2,) * (count.bit_length() - 1)


def _in_eights(array: np.ndarray) -> np.ndarray:
    """Split the last axis into [n, 2, 2, 2], padding it. An axis that broadcasts still does."""
    if array.shape[-1] == 1:
        return array[..., None, None, None]
    padded = np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, -array.shape[-1] % 8)])
    return padded.reshape(*array.shape[:-1], -1, 2, 2, 2)


def _planes(codes: np.ndarray, bits: int) -> Iterator[tuple[tuple[int, int, bool], np.ndarray]]:
    """Yield each plane's width, shift and signedness with its bytes, from the top bits down."""
    shift = bits
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        is_signed, shift = shift == bits, shift - width
        fields = ((codes >> shift) & (2**width - 1)).astype(np.uint8).reshape(-1, 8 // width)
        plane = np.zeros(len(fields), np.uint8)
        for number in range(8 // width):
            plane |= fields[:, number] << (number * width)
        yield (width, shift, is_signed), plane.reshape(*codes.shape[:-3], *_twos(width))


def _name(model: ir.Model, old: set[ir.Value], wanted: Mapping[ir.Value, str]) -> None:
    """Name stored parts after their weight, and results as before; all else gets a short name."""
    values = [
        value
        for graph in nested_graphs(model.graph)
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(v for n in graph for v in n.outputs),
        )
    ]
    taken = set(map(name_of, values))
    short = (name for number in itertools.count() if (name := f"q{number}") not in taken)
    for value in dict.fromkeys(values):
        if value not in old and not value.is_graph_output():
            value.name = (
                wanted[value] if wanted.get(value, name_of(value)) not in taken else next(short)
            )
            taken.add(value.name)
