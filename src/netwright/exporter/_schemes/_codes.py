"""Signed codes with their scales, and the Cast, Gather and Mul nodes that dequantise them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright.exporter._schemes._planes import in_eights, planes, table
from netwright.exporter._schemes._scheme import Description, Quantised
from netwright.exporter._schemes._weights import Weight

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
    with Rewriter(model) as op:
        nodes = _Nodes(op)
        for quantised in chosen:
            weight = quantised.weight
            readers = op.existing(weight.name).consumers()
            is_table = len(weight.lookups) == len(readers) and all(
                node.inputs[1] and op.shape_of(node.inputs[1]) is not None for node in readers
            )
            if is_table and quantised.format.block and keeps_packed(weight):
                for node in readers:
                    op.replace(node.outputs[0], nodes.dequantised(quantised, node.inputs[1]))
            else:
                op.replace(weight.name, nodes.dequantised(quantised, None))


class _Nodes:
    def __init__(self, op: Rewriter) -> None:
        self._op = op
        self._shared: dict[object, ir.Value] = {}

    def dequantised(self, quantised: Codes, ids: ir.Value | None) -> ir.Value:
        """Return the weight, or its rows at `ids`."""
        weight = quantised.weight
        if quantised.format.block:
            result = self._scaled(quantised, ids)
        else:
            halves = weight.array(quantised.codes).astype(np.float16)
            result = self._stored(f"{weight.name}.half", halves, ids)
        dtype = weight.tensor.dtype
        return result if dtype == ir.DataType.FLOAT else self._op.Cast(result, to=dtype)

    def _scaled(self, quantised: Codes, ids: ir.Value | None) -> ir.Value:
        op = self._op
        name = quantised.weight.name
        kept = () if ids is None else (0,) * len(op.shape_of(ids) or ())

        def reshaped(value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
            return op.Reshape(value, shape if ids is None else kept + shape[1:])

        codes, scales = quantised.in_stored_order()
        view = codes.shape
        if quantised.format.bits in (8, 16):
            levels = op.Cast(self._stored(f"{name}.codes", codes, ids), to="float32")
        else:
            codes = in_eights(codes)
            scales = in_eights(scales)
            levels = self._unpacked(name, codes, quantised.format.bits, ids)
        result = op.Mul(levels, self._stored(f"{name}.scales", scales, ids))

        if codes.size > math.prod(view):  # the last axis was padded to eights
            result = reshaped(result, (*view[:-1], view[-1] + -view[-1] % 8))
            last = len(view) - 1 + (0 if ids is None else len(kept) - 1)
            result = op.Slice(result, starts=[0], ends=[view[-1]], axes=[last])
        else:
            view = codes.shape
        shape = tuple(quantised.weight.tensor.shape.numpy())
        return result if view == shape else reshaped(result, shape)

    def _unpacked(self, name: str, codes: np.ndarray, bits: int, ids: ir.Value | None) -> ir.Value:
        op = self._op
        # Planes that are added as bytes take less memory, where the opset has that Add.
        as_bytes = bits.bit_count() > 1 and bits < 8 and op.opset >= 14
        parts = []
        for kind, plane in planes(codes, bits):
            stored = self._stored(f"{name}.bits{kind[0]}", plane, ids)
            parts.append(op.Gather(self._table(*kind, as_bytes), op.Cast(stored, to="int32")))
        if as_bytes:
            return op.Cast(reduce(op.Add, parts), to="float32")
        return op.Sum(*parts) if len(parts) > 1 else parts[0]

    def _stored(self, name: str, array: np.ndarray, ids: ir.Value | None) -> ir.Value:
        op = self._op
        if name not in self._shared:
            value = op.constant(np.ascontiguousarray(array), name)
            # Widened at load: WebGPU runs nothing in float16 without `shader-f16`.
            is_half = array.dtype == np.float16
            self._shared[name] = op.Cast(value, to="float32") if is_half else value
        return self._shared[name] if ids is None else op.Gather(self._shared[name], ids)

    def _table(self, width: int, shift: int, is_signed: bool, as_bytes: bool) -> ir.Value:
        """Return what each of a plane's 256 bytes adds to the codes that it holds."""
        op = self._op
        key = width, shift, is_signed, as_bytes
        if as_bytes and key not in self._shared:
            self._shared[key] = op.constant(table(width, is_signed) << shift, "q")
        elif key not in self._shared:
            fields = op.Cast(table(width, is_signed), to="float32")
            self._shared[key] = op.Mul(fields, 2**shift) if shift else fields
        return self._shared[key]
