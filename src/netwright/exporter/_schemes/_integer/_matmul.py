"""MatMul and Gemm in integers: int8 weights times activations that are quantised at run time.

A token's result never depends on the rest of its batch. `PerToken` finds a scale for each token, so
it suits inputs of any size. `Normalised` saves those passes with one calibrated scale, and is
offered only right after a normalisation, which has scaled each token already.

A target that needs the QDQ form gets a MatMul between DequantizeLinear nodes. For the others,
ONNX Runtime fuses MatMulInteger, Cast, Mul and the bias into one kernel, if the scale is itself
the result of a Mul. Constant folding would remove that Mul, so one of its factors comes from a
DequantizeLinear, which is never folded. ONNX Runtime runs a copy of that node for each reader, so
layers share one through an Abs. A weight's several products do not: their Muls would be merged.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import name_of
from netwright.exporter._schemes._cost import NODE, pass_time, product_time
from netwright.exporter._schemes._integer._activations import is_normalised, may_be_rectified
from netwright.exporter._schemes._integer._codes import (
    MOST_COLUMNS,
    STRENGTHS,
    Grid,
    IntegerCodes,
    Noise,
    Ranges,
    finite,
    fixed_array,
    only_reader,
    quantised_rows,
    smoothing,
)
from netwright.exporter._schemes._moments import compensation_of, moments_of
from netwright.exporter._schemes._scheme import Format, Plan, Quantised, Scheme
from netwright.exporter._schemes._weights import Product, Statistic, Weight
from netwright.exporter._schemes._workload import Workload

_NODES_BYTES = 700
_KEPT_TOKENS = 512
_HEADROOM = 1.05
_TINY = 1e-30


@dataclass(frozen=True)
class _Format(Format):
    is_smoothed: bool = False


class _Quantiser(NamedTuple):
    """How an activation becomes uint8. Layers that read the same one share it."""

    factors: np.ndarray | None
    grid: Grid
    least_peak: float = _TINY  # each token is divided by its peak, or by this if it is more
    is_rectified: bool = False  # then only the positive side decides a token's peak
    squared_step: float = 0.0  # of a typical token


class _Tokens(Ranges):
    """The ranges of what a weight multiplies, and some of those vectors."""

    def __init__(self, value: ir.Value, channels: int) -> None:
        super().__init__(value, -1, channels)
        self.kept = np.zeros((1, channels), np.float32)

    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        super().add(arrays, batches, rng)
        tokens = arrays[0].reshape(-1, len(self.low))
        some = rng.permutation(len(tokens))[: math.ceil(_KEPT_TOKENS / batches)]
        self.kept = np.concatenate([self.kept, finite(tokens[some])])

    @cached_property
    def is_rectified(self) -> bool:
        """Say whether many channels stop at one lowest value, as after ReLU or GELU."""
        lowest = self.low.min()
        is_floor = np.mean(self.low <= 0.99 * lowest) > 0.25 and -4 * lowest < self.high.max()
        return bool(is_floor) and may_be_rectified(self.values[0])


class _IntegerMatMul(Scheme):
    kernel = "MatMulInteger"
    loss_unit = "Noise"
    scales_tokens: ClassVar[bool]

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.opset = 13 if workload.target.needs_qdq else 11
        self._in_pairs = not workload.target.needs_qdq  # other runtimes may pair otherwise
        self._readers: dict[ir.Value, dict[Weight, None]] = {}
        self._quantisers: dict[tuple[ir.Value, bool], _Quantiser] = {}

    def fits(self, weight: Weight) -> bool:
        return (
            weight.tensor.dtype == ir.DataType.FLOAT
            and weight.columns <= MOST_COLUMNS
            and bool(weight.products)
            and all(_is_plain(product, self.workload.model) for product in weight.products)
        )

    def formats(self, weight: Weight) -> Sequence[Format]:
        if not self.fits(weight):
            return []
        is_one_token = all(
            self._tokens(p) == 1 and p.node.op_type == "MatMul" for p in weight.products
        )
        if is_one_token and "MatMulNBits" in self.workload.target.kernels:
            return []  # bound by memory, which blocked weights suit better
        if not self._can_smooth(weight):
            return [self._format(weight, False)]
        # A quantiser that several layers share is cheap for each, and two would not be.
        is_shared = len(weight.products[0].activation.uses()) > 1
        return [self._format(weight, own) for own in ([True] if is_shared else [True, False])]

    def _format(self, weight: Weight, is_smoothed: bool) -> Format:
        return _Format(self, 8, weight.columns, is_smoothed)

    def _can_smooth(self, weight: Weight) -> bool:
        return self.workload.is_calibrated and len(weight.uses) - len(weight.lookups) == 1

    def _tokens(self, product: Product) -> int:
        return math.prod((self.workload.shape(product.activation) or ())[:-1])

    def size(self, weight: Weight, format: Format) -> int:
        vectors = 5 * weight.rows + 4 * weight.columns * _is_smoothed(format)
        return weight.tensor.size + vectors + _NODES_BYTES * len(weight.uses)

    def time(self, weight: Weight, format: Format) -> float:
        seconds = 0.0
        for product in weight.products:
            tokens = self._tokens(product)
            seconds += NODE + product_time(tokens, weight, self.workload.target.integer_cost)
            seconds += self._quantiser_time(product, weight, format) / _sharers(product)
            # Without a scale for each token, the kernel adds the bias too, and saves a pass.
            seconds += pass_time(tokens * weight.rows, 1 if self.scales_tokens else -0.5)
        return seconds

    def overhead(self, plan: Plan) -> float:
        """Charge the rest of each quantiser of which the plan's layers pay only their shares."""
        unpaid: dict[tuple[ir.Value, bool], float] = {}
        for weight, format in plan.items():
            for product in weight.products if format.scheme is self else ():
                seconds = self._quantiser_time(product, weight, format)
                key = product.activation, _is_smoothed(format)
                unpaid[key] = unpaid.get(key, seconds) - seconds / _sharers(product)
        return sum(unpaid.values())

    def chains(self, plan: Plan) -> Iterable[list[Weight]]:
        readers: dict[ir.Value, list[Weight]] = {}
        for weight in (weight for weight, format in plan.items() if format.scheme is self):
            readers.setdefault(weight.products[0].activation, []).append(weight)
        return readers.values()

    def _quantiser_time(self, product: Product, weight: Weight, format: Format) -> float:
        passes = 0.8 + _is_smoothed(format)
        if self.scales_tokens:
            passes += 1.8 if may_be_rectified(product.activation) else 2.7
        return pass_time(self._tokens(product) * weight.columns, passes) + NODE * self.scales_tokens

    def needs(self, weight: Weight, formats: Sequence[Format]) -> Iterable[Statistic]:
        if len(weight.products) > 1:
            return moments_of(weight)
        activation = weight.products[0].activation
        self._readers.setdefault(activation, {})[weight] = None
        return [*moments_of(weight), _Tokens(activation, weight.columns)]

    def losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        if (tokens := weight.statistic(_Tokens)) is None:
            return np.ones(len(formats))
        noise = self._noise(weight, tokens)
        quantisers = [self._quantiser(weight, weight.products[0], f) for f in formats]
        return np.array([_loss(noise, quantiser, weight) + _TINY for quantiser in quantisers])

    def _noise(self, weight: Weight, tokens: _Tokens) -> Noise:
        blocks = weight.matrix()[None, :, :, None]
        return Noise(blocks, tokens.square, compensation_of(weight), in_pairs=self._in_pairs)

    def _quantiser(self, weight: Weight, product: Product, format: Format) -> _Quantiser:
        if (tokens := weight.statistic(_Tokens)) is None:
            return _Quantiser(None, Grid(1 / 127, 128))
        key = product.activation, _is_smoothed(format)
        if key not in self._quantisers:
            self._quantisers[key] = (
                self._smoothed(weight, tokens) if key[1] else self._fitted(tokens, None)
            )
        return self._quantisers[key]

    def _smoothed(self, weight: Weight, tokens: _Tokens) -> _Quantiser:
        """Choose the smoothing that leaves the least error in all the layers that read `tokens`."""
        noises = [self._noise(reader, tokens) for reader in self._readers[tokens.values[0]]]
        norms = np.sqrt(np.sum([noise.norms for noise in noises], 0))
        balanced = tokens.peaks / np.maximum(norms, np.median(norms) / 8 + _TINY)
        candidates = [
            self._fitted(tokens, smoothing(sizes, strength))
            for sizes in (tokens.peaks, balanced)
            for strength in STRENGTHS
        ]
        return min(candidates, key=lambda found: sum(_loss(n, found, weight) for n in noises))

    def _fitted(self, tokens: _Tokens, factors: np.ndarray | None) -> _Quantiser:
        divisors = np.ones(len(tokens.low)) if factors is None else factors
        if not self.scales_tokens:
            grid = tokens.grid(divisors, _HEADROOM)
            return _Quantiser(factors, grid, squared_step=grid.step**2)
        kept = tokens.kept / divisors
        if not tokens.is_rectified:
            peaks = np.abs(kept).max(1)
            return _Quantiser(factors, Grid(1 / 127, 128), squared_step=_typical(peaks / 127))
        # The codes below the zero point must reach the lowest value, however small the peak is.
        peaks = kept.max(1)
        depth = float(-tokens.low.min() / divisors.min())
        found = []
        for zero in (4, 8, 12, 16, 24, 32, 48, 64, 96) if depth else (0,):
            least = max(depth * (255 - zero) / max(zero, 1), _TINY)
            step = 1 / (255 - zero)
            typical = _typical(np.maximum(peaks, least) * step)
            found.append(_Quantiser(factors, Grid(step, zero), least, True, typical))
        return min(found, key=lambda quantiser: quantiser.squared_step)

    def quantise(self, weight: Weight, format: Format) -> IntegerCodes:
        factors = _factors(self._quantiser(weight, weight.products[0], format), weight)
        codes, scales, lost = quantised_rows(
            weight.matrix(), factors, compensation_of(weight), in_pairs=self._in_pairs
        )
        tokens = weight.statistic(_Tokens)
        shift = np.zeros(1) if tokens is None else lost @ tokens.mean.astype(np.float32)
        scope = "per token" if self.scales_tokens else "calibrated"
        return IntegerCodes(weight, format, codes, scales, shift, f"int8, {scope}")

    def rewrite(self, model: ir.Model, chosen: Sequence[Quantised]) -> None:
        with Rewriter(model) as op:
            copied = op.DequantizeLinear(np.uint8(1), np.float32(1))
            common = op.Abs(copied)
            inputs: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value | None]] = {}
            for quantised in chosen:
                assert isinstance(quantised, IntegerCodes)
                weight = quantised.weight
                codes = op.constant(np.ascontiguousarray(quantised.codes.T), f"{weight.name}.codes")
                one = common if len(weight.products) == 1 else copied
                for product in weight.products:
                    quantiser = self._quantiser(weight, product, quantised.format)
                    shared = id(quantiser) if weight.statistic(_Tokens) else 0
                    if (key := (product.activation, shared)) not in inputs:
                        inputs[key] = self._add_quantiser(op, product.activation, quantiser)
                    activation, peaks = inputs[key]
                    alpha = product.node.attributes.get_float("alpha", 1.0)
                    scales = quantised.scales * np.float32(quantiser.grid.step * alpha)
                    scale = op.constant(scales, f"{weight.name}.scales")
                    zero = quantiser.grid.operands[1]
                    if self.workload.target.needs_qdq:
                        zeros = np.zeros(weight.rows, np.int8)
                        result = op.MatMul(
                            op.DequantizeLinear(activation, *quantiser.grid.operands),
                            op.DequantizeLinear(codes, quantised.scales * np.float32(alpha), zeros),
                        )
                    else:
                        sums = op.MatMulInteger(activation, codes, zero)
                        result = op.Mul(op.Cast(sums, to="float32"), op.Mul(one, scale))
                    result = result if peaks is None else op.Mul(result, peaks)
                    _finish(op, product.node, result, quantised)
                self._serve_other_uses(op, quantised, codes)

    def _serve_other_uses(self, op: Rewriter, quantised: IntegerCodes, codes: ir.Value) -> None:
        """Dequantise for what is no product: only the rows read, for a table tied to the head."""
        weight = quantised.weight
        factors = _factors(self._quantiser(weight, weight.products[0], quantised.format), weight)

        def floats(levels: ir.Value, steps: ir.Value) -> ir.Value:
            return op.Transpose(op.Mul(op.Cast(levels, to="float32"), steps))

        scales = op.constant(quantised.scales, f"{weight.name}.steps")
        if weight.has_other_uses:
            whole = floats(codes, scales)
            op.replace(weight.name, op.Transpose(whole) if weight.is_transposed else whole)
            return
        for lookup in weight.lookups:
            result = op.existing(name_of(lookup.outputs[0]))
            node = result.producer()
            assert node is not None
            ids = op.Reshape(node.inputs[1], [-1])
            rows = floats(*(op.Gather(part, ids, axis=-1) for part in (codes, scales)))
            shape = op.Concat(op.Shape(node.inputs[1]), [weight.columns], axis=0)
            op.replace(result, op.Reshape(op.Div(rows, factors), shape))

    def _add_quantiser(
        self, op: Rewriter, activation: ir.Value, quantiser: _Quantiser
    ) -> tuple[ir.Value, ir.Value | None]:
        """Return the activation as uint8, and what each token was divided by."""
        value = op.existing(name_of(activation))
        peaks = None
        if quantiser.factors is not None:
            value = op.Mul(value, 1 / quantiser.factors)
        if self.scales_tokens:
            peaks = op.ReduceMax(value if quantiser.is_rectified else op.Abs(value), axes=[-1])
            peaks = op.Max(peaks, np.float32(quantiser.least_peak))
            value = op.Div(value, peaks)
        return op.QuantizeLinear(value, *quantiser.grid.operands), peaks


class PerToken(_IntegerMatMul):
    """A scale for each token, found at run time. It needs no samples."""

    scales_tokens = True

    def fixed(self, weight: Weight, bits: int) -> Format | None:
        fits = bits == 8 and self.fits(weight)
        return self._format(weight, self._can_smooth(weight)) if fits else None


class Normalised(_IntegerMatMul):
    """One calibrated scale, for an activation that follows a normalisation."""

    scales_tokens = False

    def fits(self, weight: Weight) -> bool:
        is_alone = self.workload.is_calibrated and len(weight.products) == 1
        return is_alone and super().fits(weight) and is_normalised(weight.products[0].activation)

    def fixed(self, weight: Weight, bits: int) -> Format | None:
        return None


def _is_plain(product: Product, model: ir.Model) -> bool:
    """Say whether a node multiplies tokens from the left, in the main graph."""
    node = product.node
    is_left = node.inputs[0] is product.activation and product.axis == -1
    return node.op_type in ("MatMul", "Gemm") and is_left and node.graph is model.graph


def _is_smoothed(format: Format) -> bool:
    return isinstance(format, _Format) and format.is_smoothed


def _sharers(product: Product) -> int:
    return sum(node.op_type in ("MatMul", "Gemm") for node, _ in product.activation.uses())


def _factors(quantiser: _Quantiser, weight: Weight) -> np.ndarray:
    return np.ones(weight.columns, np.float32) if quantiser.factors is None else quantiser.factors


def _loss(noise: Noise, quantiser: _Quantiser, weight: Weight) -> float:
    factors = _factors(quantiser, weight)
    return noise.of_weights(factors) + noise.of_activations(factors, quantiser.squared_step)


def _typical(steps: np.ndarray) -> float:
    """Return the mean square, but for the few huge tokens, whose own error is small beside them."""
    return float(np.mean(np.square(np.minimum(steps, np.quantile(steps, 0.9)), dtype=np.float64)))


def _finish(op: Rewriter, node: ir.Node, result: ir.Value, quantised: IntegerCodes) -> None:
    """Add the layer's bias, corrected for the weights' mean error, and replace the float layer."""
    output = node.outputs[0]
    addend = None
    rows = quantised.weight.rows
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.op_type == "Gemm":
        addend = node.inputs[2] if len(node.inputs) > 2 else None
    elif (reader := only_reader(output)) and reader.op_type == "Add":
        other = next(value for value in reader.inputs if value is not output)
        if (array := fixed_array(other)) is not None and array.shape == (rows,):
            output = reader.outputs[0]
            addend = other
    if (bias := fixed_array(addend)) is not None and bias.shape == (rows,):
        corrected = np.asarray(beta * bias + alpha * quantised.correction, np.float32)
        result = op.Add(result, op.constant(corrected, f"{quantised.weight.name}.bias"))
    elif addend is not None:
        given = op.existing(name_of(addend))
        result = op.Add(result, given if beta == 1 else op.Mul(given, beta))
    op.replace(name_of(output), result)
