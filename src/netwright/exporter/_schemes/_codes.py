"""Signed codes with their scales, and the Cast, Gather and Mul nodes that dequantise them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.index import Index
from netwright._onnx.passes import prune
from netwright._onnx.types import Types, to_ir
from netwright._onnx.walk import name_of, nested_graphs
from netwright.exporter._schemes._planes import in_eights, planes, table
from netwright.exporter._schemes._scheme import Description, Quantised
from netwright.exporter._schemes._weights import Weight
from netwright.graph import Net

FOLDING_LIMIT = 2**30  # bytes; ONNX Runtime folds no larger constant


@dataclass(frozen=True)
class Codes(Quantised):
    codes: np.ndarray  # [rows, columns]
    scales: np.ndarray  # [rows, blocks]; empty for floats

    def stand_in(self) -> np.ndarray:
        """Return exactly what the nodes in the file compute."""
        values = self.codes.astype(np.float32)
        if self.format.block:
            blocks = values.reshape(*self.scales.shape, -1)
            blocks *= self.scales.astype(np.float32)[..., None]
        return self.weight.array(values)

    def describe(self) -> Description:
        bits = self.format.bits
        block = self.format.block
        scope = "per channel" if block == self.weight.columns else f"in blocks of {block}"
        size = self.codes.size * bits // 8 + self.scales.nbytes
        return Description(f"int{bits} {scope}" if block else "float16", size, self.float_name)

    def notes(self) -> Iterable[str]:
        if 4 * self.codes.size > FOLDING_LIMIT and len(self.weight.lookups) < len(self.weight.uses):
            yield (
                f"{self.weight.name!r} is over 1 GiB as floats, so it is dequantised "
                'at every call, which is slow. Exclude it, or pass optimize="speed"'
            )

    def in_stored_order(self) -> tuple[np.ndarray, np.ndarray]:
        """Return codes in the weight's element order, and scales that broadcast against them."""
        weight = self.weight
        codes = self.codes
        scales = self.scales
        shape = weight.tensor.shape.numpy()
        has_blocks = scales.shape[1] > 1
        if weight.is_transposed:
            codes = codes.T.reshape(-1, self.format.block, weight.rows) if has_blocks else codes.T
            return codes, scales.T[:, None] if has_blocks else scales.T
        if has_blocks:
            return codes.reshape(*scales.shape, -1), scales[..., None]
        if self.format.bits in (8, 16) and shape[0] == weight.rows:
            return codes.reshape(shape), scales.reshape(-1, *[1] * (len(shape) - 1))
        return codes, scales


def add_dequantisers(
    model: ir.Model, chosen: Sequence[Codes], keeps_packed: Callable[[Weight], bool]
) -> None:
    """Store these weights as their codes. Changes: the model, in place."""
    types = Types(Index(model))
    ranks = {}
    for node in model.graph.all_nodes() if any(q.weight.lookups for q in chosen) else ():
        if node.op_type == "Gather" and (ids := node.inputs[1]) is not None:
            shape = to_ir(types.of(ids))[1]
            ranks[node] = None if shape is None else len(shape)
    net = Net(model)
    old_values = set(_values(model))
    nodes = _Nodes()
    for quantised in chosen:
        weight = quantised.weight
        readers = net.consumers(weight.name)
        is_table = len(weight.lookups) == len(readers) and None not in map(ranks.get, readers)
        if is_table and quantised.format.block and keeps_packed(weight):
            for node in readers:
                build = partial(nodes.build, quantised, node.inputs[1], ranks[node] or 0)
                net.reroute(node.outputs[0], build)
        else:
            net.reroute(weight.name, partial(nodes.build, quantised, None, 0))
    prune(model)
    _name(model, old_values, nodes.names)


class _Nodes:
    def __init__(self) -> None:
        self.names: dict[ir.Value, str] = {}
        self._shared: dict[tuple[object, ...], ir.Value] = {}

    def build(
        self, quantised: Codes, ids: ir.Value | None, rank: int, op: Builder, old: ir.Value
    ) -> ir.Value:
        """Dequantise the weight, or its rows at `ids`, which has `rank` axes."""
        weight = quantised.weight
        bits = quantised.format.bits

        def stored(part: str, array: np.ndarray) -> ir.Value:
            if (weight, part) not in self._shared:
                value = op.constant(np.ascontiguousarray(array), "q")
                self.names[value] = f"{weight.name}.{part}"
                # Widened at load: WebGPU runs nothing in float16 without `shader-f16`.
                is_half = array.dtype == np.float16
                self._shared[weight, part] = op.Cast(value, to="float32") if is_half else value
            value = self._shared[weight, part]
            return value if ids is None else op.Gather(value, ids)

        def reshaped(value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
            result: ir.Value = op.Reshape(value, shape if ids is None else (0,) * rank + shape[1:])
            return result

        shape = weight.tensor.shape.numpy()
        dtype = weight.tensor.dtype
        if not quantised.format.block:
            result: ir.Value = stored("half", weight.array(quantised.codes).astype(np.float16))
            result = result if dtype == ir.DataType.FLOAT else op.Cast(result, to=dtype)
        else:
            codes, scales = quantised.in_stored_order()
            if bits in (8, 16):
                result = op.Cast(stored("codes", codes), to="float32")
                view = codes.shape
            else:
                view = codes.shape
                codes = in_eights(codes)
                scales = in_eights(scales)
                # Planes that are added as bytes take less memory, where the opset has that Add.
                as_bytes = bits.bit_count() > 1 and bits < 8 and op.opset >= 14
                parts = [
                    op.Gather(
                        self._table(op, *kind, as_bytes),
                        op.Cast(stored(f"bits{kind[0]}", plane), to="int32"),
                    )
                    for kind, plane in planes(codes, bits)
                ]
                if as_bytes:
                    result = op.Cast(reduce(op.Add, parts), to="float32")
                else:
                    result = op.Sum(*parts) if len(parts) > 1 else parts[0]
            result = op.Mul(result, stored("scales", scales))
            if codes.size > weight.tensor.size:
                result = reshaped(result, (*view[:-1], view[-1] + -view[-1] % 8))
                last = len(view) - 1 + (0 if ids is None else rank - 1)
                result = op.Slice(result, starts=[0], ends=[view[-1]], axes=[last])
            if (view if codes.size > weight.tensor.size else codes.shape) != shape:
                result = reshaped(result, tuple(shape))
            if dtype != ir.DataType.FLOAT:
                result = op.Cast(result, to=dtype)
        self.names[result] = name_of(old)
        return result

    def _table(
        self, op: Builder, width: int, shift: int, is_signed: bool, as_bytes: bool
    ) -> ir.Value:
        """Return what each of a plane's 256 bytes adds to the codes that it holds."""
        key = width, shift, is_signed, as_bytes
        if as_bytes and key not in self._shared:
            self._shared[key] = op.constant(table(width, is_signed) << shift, "q")
        elif key not in self._shared:
            fields = op.Cast(table(width, is_signed), to="float32")
            self._shared[key] = op.Mul(fields, 2**shift) if shift else fields
        return self._shared[key]


def _values(model: ir.Model) -> list[ir.Value]:
    return [
        value
        for graph in nested_graphs(model.graph)
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(v for n in graph for v in n.outputs),
        )
    ]


def _name(model: ir.Model, old: set[ir.Value], wanted: Mapping[ir.Value, str]) -> None:
    """Name stored parts after their weight, and results as before; all else gets a short name."""
    values = _values(model)
    taken = set(map(name_of, values))
    short = (name for number in itertools.count() if (name := f"q{number}") not in taken)
    for value in dict.fromkeys(values):
        if value not in old and not value.is_graph_output():
            value.name = (
                wanted[value] if wanted.get(value, name_of(value)) not in taken else next(short)
            )
            taken.add(value.name)
