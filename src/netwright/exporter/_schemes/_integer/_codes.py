"""What the integer schemes share: codes that cannot saturate, activation ranges, and smoothing.

Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which saturate. They cannot if the
two weights of a pair add up to 128 at most, and then a file computes the same on every processor.
MatMulInteger pairs neighbouring inputs, so one weight may take the room that its neighbour leaves,
which nearly halves the step. Where the pairing is not known, each weight has 7 bits. Unsigned
weights are safe too, but ONNX Runtime's kernels for them are barely faster than float32.

Smoothing (Xiao et al. 2023) divides each channel of an activation by a factor, and multiplies the
weights that read it by the same factor. The product is unchanged, and small channels get finer
steps at the price of coarser weights.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import constant_of
from netwright.exporter._schemes._gptq import Compensation, to_codes
from netwright.exporter._schemes._scheme import Description, Quantised
from netwright.exporter._schemes._weights import Statistic

MOST_COLUMNS = 1 << 15  # longer sums of products could overflow 32 bits
STRENGTHS = (0.0, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)  # of smoothing: the exponents tried
_HALF = 64  # of what a pair of codes may add up to
_SMALLEST_STEP = 1e-30
_SIGMAS = 4.0


@dataclass(frozen=True)
class IntegerCodes(Quantised):
    """A smoothed weight, which is `codes * scales`, and what corrects its bias."""

    codes: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # float32 [rows]
    correction: np.ndarray  # [rows]; the mean of what the layer's output has lost
    computes_in: str

    def describe(self) -> Description:
        size = self.codes.nbytes + self.scales.nbytes
        return Description("int8 per channel", size, self.computes_in)


class Grid(NamedTuple):
    """How an activation is stored as uint8."""

    step: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        low = min(low, 0.0)
        high = max(high, 0.0)
        if high - low < _SMALLEST_STEP:  # the samples never reach it
            return cls(1 / 32, 128)
        zero = int(np.clip(round(255 * -low / (high - low)), low < 0, 255 - (high > 0)))
        return cls(max(high / max(255 - zero, 1), -low / max(zero, 1)), zero)

    @property
    def operands(self) -> tuple[np.float32, np.uint8]:
        return np.float32(self.step), np.uint8(self.zero)


class Ranges(Statistic):
    """Each channel's extremes, mean and mean square. What is not finite counts as 0."""

    def __init__(self, value: ir.Value, axis: int, channels: int) -> None:
        self.values = [value]
        self._axis = axis
        self._count = 0
        self.low, self.high, self.mean, self.square = np.zeros((4, channels))

    @property
    def key(self) -> Hashable:
        return self.values[0], self._axis

    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        if not (array := arrays[0]).size:
            return
        before = int(np.prod(array.shape[: self._axis]))
        array = array.reshape(before, len(self.low), -1)
        low = array.min((0, 2))
        high = array.max((0, 2))
        if not np.isfinite([low, high]).all():
            return self.add([finite(arrays[0])], batches, rng)
        count = array.size // len(self.low)
        self._count += count
        with np.errstate(over="ignore"):
            sums = finite(np.array([array.sum((0, 2)), np.einsum("ncp,ncp->c", array, array)]))
        self.mean += (sums[0] - count * self.mean) / self._count
        self.square += (sums[1] - count * self.square) / self._count
        self.low = np.minimum(self.low, low)
        self.high = np.maximum(self.high, high)
        return None

    @property
    def variance(self) -> np.ndarray:
        return np.asarray(np.maximum(self.square - self.mean**2, 0))

    @property
    def peaks(self) -> np.ndarray:
        """Return each channel's size. Few samples miss the tails, so the spread counts too."""
        likely = np.abs(self.mean) + _SIGMAS * np.sqrt(self.variance)
        return np.asarray(np.maximum.reduce([self.high, -self.low, likely]))

    def grid(self, factors: np.ndarray, headroom: float) -> Grid:
        """Return the grid that holds every channel, once it is divided by its factor."""
        low = (self.low / factors).min()
        high = (self.high / factors).max()
        return Grid.over(float(low) * headroom, float(high) * headroom)


def smoothing(sizes: np.ndarray, strength: float) -> np.ndarray:
    """Return the factors for channels of these sizes. The largest is 1.

    A channel that is quiet on the samples may not be on other inputs, so none gets a tiny factor.
    """
    if not (active := sizes[sizes > 0]).size:
        return np.ones(len(sizes), np.float32)
    floored = np.maximum(sizes, np.median(active) / 4)
    return np.asarray((floored / floored.max()) ** strength, np.float32)


class Noise:
    """Predicts the squared error in a layer's output, for any smoothing of its input."""

    def __init__(
        self,
        blocks: np.ndarray,
        squares: np.ndarray,
        gptq: Compensation | None,
        *,
        in_pairs: bool = False,
    ) -> None:
        """`blocks` is the weight as [groups, rows, channels, taps]; `squares` is by channel."""
        self._peaks = blocks[..., 0] if in_pairs else np.abs(blocks).max(3)
        self._in_pairs = in_pairs
        self.norms = np.einsum("grct,grct->gc", blocks, blocks, dtype=np.float64).ravel()
        self._exposure = squares * blocks.shape[3]  # what an error in a channel's weights costs
        if gptq is not None:
            left = gptq.costs.reshape(len(squares), -1).sum(1)
            self._exposure = left * self._exposure.sum() / gptq.plain_costs().sum()

    def of_weights(self, factors: np.ndarray) -> float:
        by_group = factors.reshape(len(self._peaks), 1, -1)
        steps = _steps(self._peaks * by_group, self._in_pairs).astype(np.float64)
        exposure = (self._exposure / factors**2).reshape(len(steps), -1).sum(1)
        return float(np.square(steps).sum(1) @ exposure) / 12

    def of_activations(self, factors: np.ndarray, squared_step: float) -> float:
        return squared_step * float(self.norms @ factors**2) / 12


def quantised_rows(
    matrix: np.ndarray,
    factors: np.ndarray,
    gptq: Compensation | None,
    *,
    in_pairs: bool = False,
    least: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quantise `matrix * factors` with a scale for each row, which is at least `least`.

    Return the codes, the scales, and what was lost of `matrix`.
    """
    smoothed = matrix * factors
    scales = np.maximum(_steps(smoothed, in_pairs), np.maximum(least, _SMALLEST_STEP))
    scales = scales.astype(np.float32)
    middle = _lent(smoothed / scales[:, None]) if in_pairs else 0
    steps = scales[:, None] / factors
    codes = to_codes(matrix, steps, middle - _HALF, middle + _HALF, gptq)[0]
    return codes.astype(np.int8), scales, matrix - codes * steps


def _steps(rows: np.ndarray, in_pairs: bool) -> np.ndarray:
    """Return the least step with which each row's codes fit."""
    peaks = np.abs(rows).max(-1)
    if not in_pairs:
        return np.asarray(peaks / _HALF)
    sums = np.abs(rows[..., :-1:2] + rows[..., 1::2]).max(-1, initial=0)
    return np.asarray(np.maximum(peaks, sums) / (2 * _HALF - 1))


def _lent(levels: np.ndarray) -> np.ndarray:
    """Return by how much each code's range moves. Those of a pair move in opposite directions."""
    even = np.pad(levels, [(0, 0), (0, levels.shape[1] % 2)])
    moves = np.rint((even[:, ::2] - even[:, 1::2]) / 2).clip(1 - _HALF, _HALF - 1)
    return np.stack([moves, -moves], 2).reshape(even.shape)[:, : levels.shape[1]]


def finite(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(array, nan=0.0, posinf=0.0, neginf=0.0))


def fixed_array(value: ir.Value | None) -> np.ndarray | None:
    """Return a finite constant, which older exporters may pass through Identity nodes."""
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    tensor = constant_of(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    return np.asarray(tensor.numpy()) if np.isfinite(tensor.numpy()).all() else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the standard operator that alone reads a value, in the same graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    ((node, _),) = uses
    return node if node.graph is value.graph and not node.domain else None
