"""Weights that are stored small, and dequantised once, when the file is loaded.

Codes are signed and symmetric, with a scale for each block of a row. ONNX Runtime folds Cast,
Gather and Mul when it loads a file, so the net then runs as floats do. It holds every intermediate
until it has folded them all, so each step costs memory at load, and the layout needs few.
DequantizeLinear is not used: before MatMul it is fused into a kernel that quantises activations
too, and elsewhere it runs again on every call.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from netwright.exporter._schemes._codes import Codes, add_dequantisers
from netwright.exporter._schemes._cost import unpacking_share
from netwright.exporter._schemes._gptq import inverse, to_codes
from netwright.exporter._schemes._moments import compensation_of, moments_of
from netwright.exporter._schemes._scheme import Format, Quantised, Scheme
from netwright.exporter._schemes._weights import Statistic, Weight

_BLOCKS = (None, 128, 64, 32, 16)
_LARGEST_UNPACKED = 32 << 20  # bytes
_MOSTLY_LOOKUPS = 0.4
_NODE_BYTES = 70
_ROWS_AT_ONCE = 4096
_CACHED_ELEMENTS = _SAMPLED_ELEMENTS = 1 << 16


class Folded(Scheme):
    """Integers of 2 to 10, 12 or 16 bits, or float16. It fits every weight."""

    stand_in_is_exact = True
    loss_unit = "to_codes on some_rows"

    def formats(self, weight: Weight) -> Sequence[Format]:
        found = [self.format(weight, bits, block) for bits in range(2, 9) for block in _BLOCKS]
        found += [self.format(weight, bits, block) for bits in (9, 10, 12) for block in (None, 64)]
        half = [Format(self, 16)] if self._fits_half(weight) else []
        return [*dict.fromkeys([*found, self.format(weight, 16)]), *half]

    def fixed(self, weight: Weight, bits: int) -> Format | None:
        if bits == 16 and self._fits_half(weight):
            return Format(self, 16)
        return self.format(weight, bits, None if bits >= 8 else 64 if bits > 4 else 32)

    def format(self, weight: Weight, bits: int, block: int | None = None) -> Format:
        """Return the format whose blocks are closest to `block` and divide a row."""
        bits = bits if self.workload.target.has_16_bit_types else min(bits, 12)
        unit = 1 if weight.is_transposed or bits in (8, 16) else 8  # packed codes come in eights
        sizes = [] if block is None else range(block // 2, 2 * block)
        fitting = [size for size in sizes if not weight.columns % size and not size % unit]
        near = min(fitting, key=lambda size: abs(math.log(size / (block or 1))), default=None)
        return Format(self, bits, near or weight.columns)

    def size(self, weight: Weight, format: Format) -> int:
        count = weight.tensor.size
        if not format.block:
            return 2 * count + _NODE_BYTES
        scales = count // format.block * (2 if _has_half_scales(format, weight.columns) else 4)
        if format.bits in (8, 16):
            return count * format.bits // 8 + scales + 3 * _NODE_BYTES
        last = weight.rows if weight.is_transposed else format.block
        packed = count // last * math.ceil(last / 8) * format.bits
        return packed + scales + (3 + 3 * format.bits.bit_count()) * _NODE_BYTES

    def memory(self, weight: Weight, format: Format) -> int:
        is_table = format.block and len(weight.lookups) == len(weight.uses)
        is_packed = is_table and self.keeps_packed(weight)
        return self.size(weight, format) + weight.tensor.nbytes * (not is_packed)

    def _fits_half(self, weight: Weight) -> bool:
        if not self.workload.target.has_16_bit_types or weight.tensor.dtype.itemsize <= 2:
            return False
        matrix = weight.matrix()
        return bool(2**-10 < max(matrix.max(), -matrix.min()) < 6e4)

    def needs(self, weight: Weight, formats: Sequence[Format]) -> Iterable[Statistic]:
        return moments_of(weight) if any(format.block for format in formats) else ()

    def losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        """Measure on some of the rows, with all formats side by side in one pass."""
        rows = some_rows(weight)
        gptq = compensation_of(weight)
        found = {}
        if integers := [format for format in formats if format.block]:
            steps = [np.repeat(_stored(_scales(rows, f), f), f.block, axis=1) for f in integers]
            limits = np.array([2 ** (f.bits - 1) for f in integers], np.float32)
            limits = np.repeat(limits, len(rows))[:, None]
            stacked = np.tile(rows, (len(integers), 1)), np.concatenate(steps, dtype=np.float32)
            by_row = to_codes(*stacked, -limits, limits - 1, gptq)[1]
            found = dict(zip(integers, by_row.reshape(-1, len(rows)).sum(1), strict=True))
        if (half := Format(self, 16)) in formats:
            errors = np.square(rows - rows.astype(np.float16), dtype=np.float64).sum(0)
            found[half] = errors.sum() if gptq is None else errors @ gptq.plain_costs()
        return np.array([found[format] for format in formats], np.float64)

    def quantise(self, weight: Weight, format: Format) -> Codes:
        matrix = weight.matrix()
        if not format.block:
            return Codes(weight, format, matrix.astype(np.float16), np.empty(0))
        pieces = [slice(n, n + _ROWS_AT_ONCE) for n in range(0, len(matrix), _ROWS_AT_ONCE)]
        scales = _stored(np.concatenate([_scales(matrix[rows], format) for rows in pieces]), format)
        codes = np.empty(matrix.shape, np.int8 if format.bits <= 8 else np.int16)
        limit = np.float32(2 ** (format.bits - 1))
        gptq = compensation_of(weight)
        for rows in pieces:
            steps = np.repeat(scales[rows].astype(np.float32), format.block, axis=1)
            codes[rows] = to_codes(matrix[rows], steps, -limit, limit - 1, gptq)[0]
        return Codes(weight, format, codes, scales)

    def rewrite(self, model: ir.Model, chosen: Sequence[Quantised]) -> None:
        codes = [quantised for quantised in chosen if isinstance(quantised, Codes)]
        add_dequantisers(model, codes, self.keeps_packed)

    def keeps_packed(self, weight: Weight) -> bool:
        """Say whether a table stays small in memory, its rows being dequantised after a lookup.

        That would make a model that is nearly all lookups several times slower. There, a table of
        modest size is dequantised once, when the file is loaded.
        """
        return weight.tensor.nbytes > _LARGEST_UNPACKED or not self._is_mostly_lookups

    @cached_property
    def _is_mostly_lookups(self) -> bool:
        tables = others = 0  # bytes; they spare most models the run that finds their shapes
        for value in self.workload.model.graph.initializers.values():
            size = 0 if value.const_value is None else value.const_value.nbytes
            if size <= _LARGEST_UNPACKED and all(n.op_type == "Gather" for n in value.consumers()):
                tables += size
            else:
                others += size
        return tables > others and unpacking_share(self.workload) > _MOSTLY_LOOKUPS


def some_rows(weight: Weight) -> np.ndarray:
    """Return enough evenly spread rows to compare formats on."""
    count = min(weight.rows, max(16, _SAMPLED_ELEMENTS // weight.columns))
    return np.ascontiguousarray(weight.matrix()[np.linspace(0, weight.rows - 1, count).astype(int)])


def _scales(matrix: np.ndarray, format: Format) -> np.ndarray:
    step = max(1, _CACHED_ELEMENTS // matrix.shape[1])
    starts = range(0, len(matrix), step if matrix.flags.c_contiguous else len(matrix))
    return np.concatenate([_searched(matrix[n : n + starts.step], format) for n in starts])


def _searched(matrix: np.ndarray, format: Format) -> np.ndarray:
    blocks = matrix.reshape(len(matrix), -1, format.block)
    low = blocks.min(2)
    high = blocks.max(2)
    limit = 2 ** (format.bits - 1)
    if format.bits >= 8:
        return np.asarray(np.maximum(high, -low) / np.float32(limit - 1))
    # There is one more negative code than positive ones; the scale's sign gives it to the peak.
    widest = np.where(high > -low, high, low) / np.float32(-limit)
    best = widest.copy()
    least = np.full(widest.shape, np.inf, np.float32)
    narrowest = {2: 0.35, 3: 0.5, 4: 0.65, 5: 0.78, 6: 0.88, 7: 0.94}[format.bits]
    for factor in np.linspace(1 + 0.5 / limit, narrowest, 8, dtype=np.float32):
        exact = blocks * inverse(widest * factor)[..., None]
        exact -= np.rint(exact).clip(-limit, limit - 1)
        errors = np.einsum("rbi,rbi->rb", exact, exact) * factor**2
        best = np.where(errors < least, widest * factor, best)
        least = np.minimum(errors, least)
    return np.asarray(best)


def _has_half_scales(format: Format, columns: int) -> bool:
    return format.scheme.workload.target.has_16_bit_types and (
        format.bits < 8 or format.block < columns
    )


def _stored(scales: np.ndarray, format: Format) -> np.ndarray:
    """Keep scales as float16 where they are many and it holds nearly all of them well."""
    sizes = np.abs(scales[scales != 0])
    if not _has_half_scales(format, format.block * scales.shape[1]) or not sizes.size:
        return scales
    if sizes.max() > 6e4 or np.mean(sizes < 2**-18) > 0.05:
        return scales
    half = scales.astype(np.float16)
    # Rounding away from zero neither clips a peak nor wipes out a block of small weights.
    away = np.nextafter(half, np.copysign(np.inf, scales).astype(np.float16))
    return np.where(np.abs(half) < np.abs(scales), away, half)
