"""Blocked weights that stay small while they run, for layers that are bound by memory.

The file has DequantizeLinear before MatMul, which ONNX Runtime fuses into MatMulNBits. That kernel
reads 4-bit or 8-bit codes, and quantises the activations to int8 in the same blocks. A runtime
without it, such as the WebAssembly build, dequantises the weights at every call, which is slow.

Below 8 bits each block has a zero point, and a range that is searched for. Widths that no kernel
reads are stored packed, and widened when the file is loaded. A table that also serves as the output
layer is stored once: a lookup dequantises only its rows, and the kernel gets a transposed copy.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import computed_from_inputs, name_of
from netwright.exporter._schemes._cost import BYTE, NODE, model_time, pass_time, product_time
from netwright.exporter._schemes._folded import Folded, some_rows
from netwright.exporter._schemes._gptq import Compensation, inverse, to_codes
from netwright.exporter._schemes._moments import Moments, compensation_of, moments_of
from netwright.exporter._schemes._scheme import Description, Format, Quantised, Scheme
from netwright.exporter._schemes._weights import Statistic, Weight

_WIDTHS = (2, 3, 4, 5, 6, 8)
_BLOCKS = (128, 64, 32, 16)
_FEW_ROWS = 2
_NODE_BYTES = 60
_ROWS_AT_ONCE = 2048
_CACHED_ELEMENTS = 1 << 15
_BLOCK_BYTES = 6  # the kernel's time for each block, as if it read that many bytes
_NARROWEST = {2: 0.45, 3: 0.62, 4: 0.78, 5: 0.87, 6: 0.93, 7: 0.96}  # of a block's whole range


class Blocked(Scheme):
    kernel = "MatMulNBits"
    opset = 21
    loss_unit = Folded.loss_unit

    @property
    def worth_of_size(self) -> float:
        # 5 and 6 bits run as 8 do. Time alone would mix 4 and 8: a little faster, and much larger.
        return 0.7 if self._is_worth_it else super().worth_of_size

    def formats(self, weight: Weight) -> Sequence[Format]:
        if not self._is_worth_it or not _fits(weight):
            return []
        blocks = [block for block in _BLOCKS if not weight.columns % block]
        return [Format(self, bits, block) for bits in _WIDTHS for block in blocks[:3]]

    def fixed(self, weight: Weight, bits: int) -> Format | None:
        if bits > 8 or not (formats := self.formats(weight)):
            return None
        format = Format(self, bits, max(f.block for f in formats if f.block <= 32))
        if bits == 8 and any(self._rows(p.node, weight.rows) > _FEW_ROWS for p in weight.products):
            return None  # whole integer products are faster
        return format if self.time(weight, format) < super().time(weight, format) else None

    @cached_property
    def _is_worth_it(self) -> bool:
        """Say whether reading weights takes much time: one layer is no cause for opset 21."""
        read = 0
        model = self.workload.model
        dynamic = computed_from_inputs(model.graph)
        for node in model.graph:
            if node.op_type in ("MatMul", "Gemm") and node.inputs[1] not in dynamic:
                left, result = map(self.workload.shape, (node.inputs[0], node.outputs[0]))
                if left and result and self._rows(node, result[-1]) <= 4 * _FEW_ROWS:
                    read += 4 * left[-1] * result[-1]
        return read * BYTE > model_time(self.workload) / 4

    def _rows(self, node: ir.Node, width: int) -> int:
        return max(1, math.prod(self.workload.shape(node.outputs[0]) or ()) // max(width, 1))

    def size(self, weight: Weight, format: Format) -> int:
        steps = 4 + 4 * format.bits.bit_count() * (format.bits not in (4, 8))
        nodes = steps * (1 + len(weight.lookups))
        return _bytes(weight, format) + nodes * _NODE_BYTES

    def time(self, weight: Weight, format: Format) -> float:
        """With many rows the kernel is no faster than float32, and slower in small blocks."""
        size = weight.tensor.size
        seconds = 0.0
        reading = size * ((0.5 if format.bits <= 4 else 1) + _BLOCK_BYTES / format.block) * BYTE
        for node, _, _ in weight.uses:
            if node in weight.lookups:
                seconds += pass_time(self._rows(node, weight.columns) * weight.columns, 8)
                continue
            rows = self._rows(node, weight.rows)
            each = product_time(rows + 1024, weight) - product_time(1024, weight)
            seconds += 2 * NODE + math.hypot(reading, each * (0.9 + 16 / format.block))
        return seconds

    def needs(self, weight: Weight, formats: Sequence[Format]) -> Iterable[Statistic]:
        return [*moments_of(weight), Peaks(weight)]

    def losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        rows = some_rows(weight)
        gptq = compensation_of(weight)
        grids = [_grid(rows, format, gptq) for format in formats]
        spread = [_spread(*grid, format) for grid, format in zip(grids, formats, strict=True)]
        steps, low, high = map(np.concatenate, zip(*spread, strict=True))
        by_row = to_codes(np.tile(rows, (len(formats), 1)), steps, low, high, gptq)[1]
        return np.asarray(by_row.reshape(len(formats), -1).sum(1))

    def unprobed_losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        """The kernel quantises its input too."""
        gptq = compensation_of(weight)
        moments = weight.statistic(Moments)
        peaks = weight.statistic(Peaks)
        if gptq is None or moments is None or peaks is None:
            return super().unprobed_losses(weight, formats)
        unit = np.trace(moments.matrix()) / moments.count / gptq.plain_costs().sum()
        rows = some_rows(weight)
        return np.array([peaks.loss(rows, format.block) / unit for format in formats])

    def quantise(self, weight: Weight, format: Format) -> Quantised:
        matrix = weight.matrix()
        gptq = compensation_of(weight)
        codes = np.empty(matrix.shape, np.int8 if format.bits == 8 else np.uint8)
        grids = []
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            rows = np.ascontiguousarray(matrix[start : start + _ROWS_AT_ONCE])
            grids.append(_grid(rows, format, gptq))
            found = to_codes(rows, *_spread(*grids[-1], format), gptq)[0]
            codes[start : start + len(rows)] = found + np.repeat(grids[-1][1], format.block, axis=1)
        scales, zeros = map(np.concatenate, zip(*grids, strict=True))
        return Blocks(weight, format, codes, scales.astype(np.float16), zeros.astype(np.uint8))

    def rewrite(self, model: ir.Model, chosen: Sequence[Quantised]) -> None:
        with Rewriter(model) as op:
            for quantised in chosen:
                assert isinstance(quantised, Blocks)
                _Nodes(op, quantised).add()


class Peaks(Statistic):
    """The mean squared peak of each block of the input, which sets its int8 step."""

    def __init__(self, weight: Weight) -> None:
        self.values = [product.activation for product in weight.products]
        blocks = [block for block in _BLOCKS if not weight.columns % block]
        self._sums = {block: np.zeros(weight.columns // block) for block in blocks}
        self._count = 0

    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        for array in filter(np.size, arrays):
            vectors = array.reshape(-1, array.shape[-1])
            some = np.square(vectors[rng.permutation(len(vectors))[:32]])
            # A first token can be a thousand times larger than the rest, and bears its own error.
            heights = some.max(1, keepdims=True)
            usual = np.quantile(heights, 0.9, method="lower")
            some *= np.divide(usual, heights, out=np.ones_like(heights), where=heights > usual)
            for block, sums in self._sums.items():
                sums += some.reshape(len(some), len(sums), block).max(2).sum(0)
            self._count += len(some)

    def loss(self, rows: np.ndarray, block: int) -> float:
        """Return the mean squared error that quantising the input adds to these rows' outputs."""
        noise = self._sums[block] / max(self._count, 1) / (12 * 127**2)
        return float(noise @ np.square(rows).sum(0).reshape(-1, block).sum(1))


@dataclass(frozen=True)
class Blocks(Quantised):
    codes: np.ndarray  # [rows, columns]; signed at 8 bits
    scales: np.ndarray  # [rows, blocks]
    zeros: np.ndarray  # [rows, blocks]; all 0 at 8 bits

    def stand_in(self) -> np.ndarray:
        values = self.codes.astype(np.float32)
        blocks = values.reshape(*self.scales.shape, -1)
        blocks -= self.zeros[..., None]
        blocks *= self.scales.astype(np.float32)[..., None]
        return self.weight.array(values)

    def describe(self) -> Description:
        precision = f"int{self.format.bits} in blocks of {self.format.block}"
        return Description(precision, _bytes(self.weight, self.format), "int8")


def _fits(weight: Weight) -> bool:
    """Say whether float32 MatMuls, and maybe lookups, are all that read it."""
    if weight.tensor.dtype != ir.DataType.FLOAT or len(weight.tensor.shape) != 2:
        return False
    products = [use for use in weight.uses if use.node not in weight.lookups]
    is_plain = all(
        use.position == 1
        and use.node.op_type in ("MatMul", "Gemm")
        and not use.node.attributes.get_int("transA", 0)
        and use.node.inputs[0] is not None
        and use.node.inputs[0].const_value is None
        and use.node.inputs[1] is not None
        and use.node.inputs[1].dtype in (None, ir.DataType.FLOAT)
        for use in products
    )
    if not products or weight.has_other_uses or not is_plain:
        return False
    matrix = weight.matrix()
    return bool(2**-9 < max(matrix.max(), -matrix.min()) < 6e4)  # scales are float16


def _bytes(weight: Weight, format: Format) -> int:
    zero = 0 if format.bits == 8 else 1 if format.bits > 4 or weight.lookups else 0.5
    return int(weight.tensor.size * (format.bits / 8 + (2 + zero) / format.block))


def _grid(
    matrix: np.ndarray, format: Format, gptq: Compensation | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's scale, which float16 holds exactly, and its zero point."""
    blocks = matrix.reshape(len(matrix), -1, format.block)
    if format.bits == 8:
        scales = _half(np.abs(blocks).max(2) / np.float32(127))
        return scales, np.zeros_like(scales)
    costs = np.ones(matrix.shape[1], np.float32) if gptq is None else gptq.costs
    step = max(1, _CACHED_ELEMENTS // matrix.shape[1])
    found = [
        _searched(blocks[start : start + step], costs.reshape(-1, format.block), format.bits)
        for start in range(0, len(blocks), step)
    ]
    scales, zeros = map(np.concatenate, zip(*found, strict=True))
    return scales, zeros


def _searched(blocks: np.ndarray, costs: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Try narrower ranges, and keep for each block the one whose weighted error is least."""
    top = 2**bits - 1
    blocks = np.ascontiguousarray(blocks.transpose(2, 0, 1))  # so that NumPy's loops are long
    costs = np.ascontiguousarray(np.broadcast_to(costs.T[:, None], blocks.shape))
    low = np.minimum(blocks.min(0), 0)
    high = np.maximum(blocks.max(0), 0)
    factors = np.linspace(1.02, _NARROWEST[bits], 12 if bits <= 4 else 6, dtype=np.float32)
    scales = _half(factors[:, None, None] * (high - low) / top)
    inverses = inverse(scales)
    zeros = np.rint(top / 2 - (high + low) / 2 * inverses).clip(0, top)
    errors = np.empty_like(scales)
    exact = np.empty_like(blocks)
    codes = np.empty_like(blocks)
    for error, scale, zero in zip(errors, inverses, zeros, strict=True):
        np.multiply(blocks, scale, out=exact)
        exact += zero
        exact -= np.rint(exact, out=codes).clip(0, top, out=codes)
        exact *= exact
        exact *= costs
        exact.sum(0, out=error)
    best = (errors * scales * scales).argmin(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _half(scales: np.ndarray) -> np.ndarray:
    return scales.clip(2**-24, None).astype(np.float16).astype(np.float32)


def _spread(
    scales: np.ndarray, zeros: np.ndarray, format: Format
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each element's step, and its lowest and highest code counted from the zero point."""
    low = -zeros - (127 if format.bits == 8 else 0)
    high = low + (254 if format.bits == 8 else 2**format.bits - 1)
    steps, low, high = (np.repeat(array, format.block, axis=1) for array in (scales, low, high))
    return steps, low, high


class _Nodes:
    """The nodes of one weight."""

    def __init__(self, op: Rewriter, blocks: Blocks) -> None:
        self.op = op
        self.blocks = blocks
        self.weight = blocks.weight
        self.bits = blocks.format.bits
        self.block = blocks.format.block
        self._stored: dict[str, ir.Value] = {}

    def add(self) -> None:
        op = self.op
        for use in self.weight.uses:
            node = op.existing(name_of(use.node.outputs[0])).producer()
            assert node is not None
            first, second = node.inputs[:2]
            assert second is not None
            if use.node in self.weight.lookups:
                op.replace(node.outputs[0], self._rows(second))
            elif node.op_type == "MatMul":
                op.replace(second, self._matrix(), consumers=[node])
            else:
                result = op.MatMul(first, self._matrix())
                alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
                result = result if alpha == 1 else op.Mul(result, alpha)
                if (bias := next(iter(node.inputs[2:]), None)) is not None:
                    result = op.Add(result, bias if beta == 1 else op.Mul(bias, beta))
                op.replace(node.outputs[0], result)

    def _constant(self, part: str, array: np.ndarray, ids: ir.Value | None = None) -> ir.Value:
        if part not in self._stored:
            name = f"{self.weight.name}.{part}"
            self._stored[part] = self.op.constant(np.ascontiguousarray(array), name)
        return self._stored[part] if ids is None else self.op.Gather(self._stored[part], ids)

    def _matrix(self) -> ir.Value:
        """Return the weight as [columns, rows], from constants that nothing else reads."""
        op = self.op
        blocks = self.blocks
        kind = ir.DataType.UINT4 if self.bits <= 4 else ir.DataType.UINT8
        is_shared = len(self.weight.uses) > 1

        def transposed(part: str, array: np.ndarray) -> ir.Value:
            if is_shared:
                return op.Transpose(self._constant(part, array), perm=[1, 0])
            is_nibbles = self.bits <= 4 and array.dtype == np.uint8
            return self._constant(part, array.T.astype(kind.numpy()) if is_nibbles else array.T)

        def narrowed(value: ir.Value) -> ir.Value:
            return op.Cast(value, to=kind) if op.dtype_of(value) != kind else value

        scales = op.Cast(transposed("scales", blocks.scales), to="float32")
        if self.bits == 8:
            codes = transposed("codes", blocks.codes)
            return op.DequantizeLinear(codes, scales, axis=0, block_size=self.block)
        if self.bits == 4 and not is_shared:
            codes = transposed("codes", blocks.codes)
        else:
            codes = narrowed(op.Transpose(self._unpacked(None), perm=[1, 0]))
        zeros = narrowed(transposed("zeros", blocks.zeros))
        return op.DequantizeLinear(codes, scales, zeros, axis=0, block_size=self.block)

    def _unpacked(self, ids: ir.Value | None) -> ir.Value:
        """Return the codes of all rows, or of those at `ids`, from planes of 4, 2 and 1 bits."""
        op = self.op
        codes = self.blocks.codes
        shift = self.bits
        result = None
        for width in (width for width in (4, 2, 1) if self.bits & width):
            shift -= width
            places = np.arange(0, 8, width, dtype=np.uint8)[:, None]
            fields = ((codes >> shift) & (2**width - 1)).reshape(len(codes), len(places), -1)
            plane = np.bitwise_or.reduce(fields << places, axis=1, keepdims=True)
            part = op.BitShift(
                self._constant(f"bits{width}", plane, ids), places, direction="RIGHT"
            )
            part = op.Reshape(op.BitwiseAnd(part, 2**width - 1), [-1, self.weight.columns])
            if result is not None:
                part = op.BitwiseOr(op.BitShift(result, width, direction="LEFT"), part)
            result = part
        assert result is not None
        return result

    def _rows(self, ids: ir.Value) -> ir.Value:
        op = self.op
        blocks = self.blocks
        columns = self.weight.columns

        def floats(value: ir.Value, last: int) -> ir.Value:
            return op.Cast(op.Reshape(value, [-1, columns // self.block, last]), to="float32")

        if self.bits == 8:
            values = floats(self._constant("codes", blocks.codes, ids), self.block)
        else:
            zeros = floats(self._constant("zeros", blocks.zeros, ids), 1)
            values = op.Sub(floats(self._unpacked(ids), self.block), zeros)
        scales = op.Cast(self._constant("scales", blocks.scales), to="float32")  # at load
        values = op.Mul(values, op.Reshape(op.Gather(scales, ids), [-1, columns // self.block, 1]))
        return op.Reshape(values, op.Concat(op.Shape(ids), [columns], axis=0), allowzero=1)
