"""Static int8 convolutions, whose activations' scales are calibrated on the samples.

Each convolution becomes a QLinearConv with 7-bit weights, or its QDQ form. A neighbour stands
between DequantizeLinear and QuantizeLinear, which a runtime fuses into its integer kernel.

Smoothing is free inside a chain: one layer's scales divide a channel by its factor, and the next
layer's weights multiply it back. A tensor's factors and grid do not depend on the plan, so a weight
is quantised once. Inputs far outside the samples' range are clipped.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import name_of
from netwright.exporter._schemes._cost import Convolution, pass_time
from netwright.exporter._schemes._integer._chains import (
    SELECTING,
    Step,
    connected,
    ends,
    find_steps,
    in_integers,
)
from netwright.exporter._schemes._integer._codes import (
    STRENGTHS,
    Grid,
    IntegerCodes,
    Noise,
    Ranges,
    finite,
    quantised_rows,
    smoothing,
)
from netwright.exporter._schemes._moments import compensation_of, moments_of, patches
from netwright.exporter._schemes._scheme import Format, Plan, Quantised, Scheme
from netwright.exporter._schemes._weights import Statistic, Weight
from netwright.exporter._schemes._workload import Workload

_NODES_BYTES = 600
_CONVERSION_PASSES = 3.2  # the factors, the conversion itself, and changes of layout
_HEADROOM = 1.0
_STRENGTH_FOR_FLOATS = 0.75  # where no integer layer reads a tensor, and pays for its smoothing
# Other images wake channels that the samples leave quiet, and smoothing narrows just their range.
# So the weakest smoothing is taken whose squared error is within this factor of the best.
_CAUTION = 1.25
_LARGEST_BIAS = 2**29  # in steps; the sum of products must fit into 32 bits beside it


class _Stored(NamedTuple):
    """A tensor is `(codes - grid.zero) * grid.step * factors`, with a factor for each channel."""

    factors: np.ndarray
    grid: Grid


class _MeanPatch(Statistic):
    """The mean of what a convolution's filters are multiplied with, padding included."""

    def __init__(self, step: Step, weight: Weight) -> None:
        self.values = step.inputs
        self._node = step.node
        self._kernel = weight.tensor.shape.numpy()[2:]
        self._count = 0
        self.mean: np.ndarray = np.zeros(1)

    @property
    def key(self) -> ir.Node:
        return self._node

    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        if arrays[0].size:
            seen = patches(finite(arrays[0].mean(0, keepdims=True)), self._node, self._kernel)
            self._count += 1
            mean = seen.mean(tuple(range(len(self._kernel) + 1)))
            self.mean = self.mean + (mean - self.mean) / self._count


class IntegerConv(Scheme):
    """One format, for a float32 convolution of the main graph that has its weight to itself."""

    kernel = "QLinearConv"
    requires_samples = True

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        # MaxPool takes uint8 from 12, and DequantizeLinear a scale for each channel from 13.
        self.opset = 13 if workload.target.needs_qdq else 12
        self._weights: dict[str | None, Weight] = {}  # those whose statistics were asked for

    @cached_property
    def _steps(self) -> list[Step]:
        graph = self.workload.model.graph
        is_wanted = self.workload.is_calibrated and any(node.op_type == "Conv" for node in graph)
        return find_steps(self.workload) if is_wanted else []

    @cached_property
    def _layers(self) -> dict[str, Step]:
        return {step.weight_name: step for step in self._steps if step.weight_name}

    @cached_property
    def _ranges(self) -> dict[ir.Value, Ranges]:
        values = dict.fromkeys(v for step in self._steps for v in (*step.inputs, step.output))
        return {value: Ranges(value, 1, self._shape(value)[1]) for value in values}

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.workload.shape(value) or (0, 0)

    def formats(self, weight: Weight) -> Sequence[Format]:
        return [Format(self, 8, weight.columns)] if weight.name in self._layers else []

    def fixed(self, weight: Weight, bits: int) -> Format | None:
        return next(iter(self.formats(weight)), None) if bits == 8 else None

    def size(self, weight: Weight, format: Format) -> int:
        return weight.tensor.size + 8 * weight.rows + _NODES_BYTES

    def time(self, weight: Weight, format: Format) -> float:
        node = self._layers[weight.name].node
        return Convolution.of(node, weight, self.workload).time(self.workload.target.integer_cost)

    def overhead(self, plan: Plan) -> float:
        names = {weight.name for weight, format in plan.items() if format.scheme is self}
        entering, leaving = ends(in_integers(self._steps, names))
        sizes = [math.prod(self._shape(value)) for value in entering + leaving]
        return sum(pass_time(size, _CONVERSION_PASSES) for size in sizes)

    def chains(self, plan: Plan) -> Iterable[list[Weight]]:
        own = {weight.name: weight for weight, format in plan.items() if format.scheme is self}
        for chain in connected(in_integers(self._steps, own)):
            yield [own[step.weight_name] for step in chain if step.weight_name]

    def needs(self, weight: Weight, formats: Sequence[Format]) -> Iterable[Statistic]:
        self._weights[weight.name] = weight
        mean = _MeanPatch(self._layers[weight.name], weight)
        return [*moments_of(weight), mean, *self._ranges.values()]

    def notes(self, weights: Sequence[Weight]) -> Iterable[str]:
        readers = {use.node.op_type for weight in weights for use in weight.uses}
        if "Conv" in readers and not self.workload.is_calibrated:
            yield "convolutions need samples to compute in integers"

    def losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        return np.ones(len(formats))

    def _blocks(self, step: Step) -> np.ndarray:
        """Return the weight, with what follows it folded in, as [groups, rows, channels, taps]."""
        weight = self._weights[step.weight_name]
        groups = step.node.attributes.get_int("group", 1)
        matrix: np.ndarray = weight.matrix() * step.gain.astype(np.float32)[:, None]
        return matrix.reshape(groups, weight.rows // groups, weight.tensor.shape.numpy()[1], -1)

    @cached_property
    def _stored(self) -> dict[ir.Value, _Stored]:
        found: dict[ir.Value, _Stored] = {}
        for channels in _linked_channels(self._steps, self._ranges):
            found |= self._smoothed(channels)
        return found

    def _smoothed(self, channels: dict[ir.Value, np.ndarray]) -> dict[ir.Value, _Stored]:
        """Choose the factors of linked tensors that leave the least error in their readers."""
        sizes = np.zeros(1 + max(ids.max() for ids in channels.values()))
        for value, ids in channels.items():
            np.maximum.at(sizes, ids, self._ranges[value].peaks)
        writers = [step for step in self._steps if step.output in channels]
        for step in writers:
            ids = channels[step.output]
            sizes[ids] = np.minimum(sizes[ids], step.ceiling or np.inf)
        readers = [
            (step, self._noise(step))
            for step in self._steps
            if step.weight_name in self._weights and step.inputs[0] in channels
        ]

        def loss(stored: dict[ir.Value, _Stored]) -> float:
            squared = {value: own.grid.step**2 for value, own in stored.items()}
            for step in writers:  # a sum carries its terms' errors too
                if step.node.op_type == "Add":
                    squared[step.output] += sum(stored[v].grid.step ** 2 for v in step.inputs)
            total = 0.0
            for step, noise in readers:
                factors = stored[step.inputs[0]].factors
                error = noise.of_activations(factors, squared[step.inputs[0]])
                energy = self._ranges[step.output].square.sum() + 1e-30
                total += (error + noise.of_weights(factors)) / energy
            return total

        strengths = STRENGTHS if readers else (_STRENGTH_FOR_FLOATS, 0.0)
        candidates = [self._fitted(channels, writers, smoothing(sizes, s)) for s in strengths]
        losses = [loss(stored) if stored else np.inf for stored in candidates]
        pairs = zip(candidates, losses, strict=True)
        return next(stored for stored, own in pairs if stored and not own > _CAUTION * min(losses))

    def _noise(self, step: Step) -> Noise:
        gptq = compensation_of(self._weights[step.weight_name])
        return Noise(self._blocks(step), self._ranges[step.inputs[0]].square, gptq)

    def _fitted(
        self, channels: dict[ir.Value, np.ndarray], writers: list[Step], factors: np.ndarray
    ) -> dict[ir.Value, _Stored]:
        """Return how the tensors are stored, or nothing if a Clip cannot work with the factors."""
        stored = {
            value: _Stored(factors[ids], self._ranges[value].grid(factors[ids], _HEADROOM))
            for value, ids in channels.items()
        }
        for step in writers:
            own, grid = stored[step.output]
            if step.node.op_type in SELECTING:
                stored[step.output] = stored[step.inputs[0]]
            elif step.ceiling is not None:  # no channel's last code may stand for more
                widest = step.ceiling / float(own.max()) / 255
                needed = float((self._ranges[step.output].high / own).max()) / 255
                if needed > 1.01 * widest:
                    return {}
                stored[step.output] = _Stored(own, Grid(min(grid.step, widest), 0))
        return stored

    def quantise(self, weight: Weight, format: Format) -> IntegerCodes:
        step = self._layers[weight.name]
        mean = weight.statistic(_MeanPatch)
        assert mean is not None
        blocks = self._blocks(step)
        factors, grid = self._stored[step.inputs[0]]
        by_element = np.broadcast_to(factors.reshape(len(blocks), 1, -1, 1), blocks.shape)
        codes, scales, lost = quantised_rows(
            blocks.reshape(weight.rows, -1),
            by_element.reshape(weight.rows, -1),
            compensation_of(weight),
            least=np.abs(step.bias) / grid.step / _LARGEST_BIAS,
        )
        lost = lost.reshape(len(blocks), -1, weight.columns)
        shift = (lost * mean.mean.reshape(len(blocks), 1, -1)).sum(2).ravel()
        return IntegerCodes(weight, format, codes, scales, shift, "int8, calibrated")

    def rewrite(self, model: ir.Model, chosen: Sequence[Quantised]) -> None:
        layers = {q.weight.name: q for q in chosen if isinstance(q, IntegerCodes)}
        steps = in_integers(self._steps, layers)
        stored = self._stored
        entering, leaving = ends(steps)

        def factors(value: ir.Value) -> np.ndarray:
            return stored[value].factors.reshape(-1, *[1] * (len(self._shape(value)) - 2))

        with Rewriter(model) as op:
            codes = {}
            for value in entering:
                floats = op.existing(name_of(value))
                if (factors(value) != 1).any():
                    floats = op.Mul(floats, 1 / factors(value))
                codes[value] = op.QuantizeLinear(floats, *stored[value].grid.operands)
            for step in steps:
                if step.weight_name:
                    result = self._convolve(op, step, codes[step.inputs[0]], layers)
                elif step.node.op_type in SELECTING:
                    result = self._select(op, step, codes[step.inputs[0]])
                else:
                    given = [
                        op.DequantizeLinear(codes[value], *stored[value].grid.operands)
                        for value in step.inputs
                    ]
                    result = _neighbour(op, step.node, given)
                    result = op.QuantizeLinear(result, *stored[step.output].grid.operands)
                codes[step.output] = result
            for value in leaving:
                # The Mul stays even for factors of 1. Without it, ONNX Runtime would take a float
                # convolution between two chains for a quantised one, and round its weights.
                floats = op.DequantizeLinear(codes[value], *stored[value].grid.operands)
                op.replace(name_of(value), op.Mul(floats, factors(value)))

    def _convolve(
        self, op: Rewriter, step: Step, image: ir.Value, layers: dict[str, IntegerCodes]
    ) -> ir.Value:
        quantised = layers[step.weight_name or ""]
        name = quantised.weight.name
        shape = quantised.weight.tensor.shape.numpy()
        before = self._stored[step.inputs[0]]
        after = self._stored[step.output]
        bias = np.rint((step.bias + quantised.correction) / before.grid.step / quantised.scales)
        bias = bias.clip(-2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(np.int32)
        steps = quantised.scales / after.factors
        codes = op.constant(quantised.codes.reshape(shape), f"{name}.codes")
        scales = op.constant(steps, f"{name}.scales")
        sums = op.constant(bias, f"{name}.bias")
        attributes = _attributes(step.node)
        if not self.workload.target.needs_qdq:
            operands = *before.grid.operands, codes, scales, np.int8(0), *after.grid.operands
            return op.QLinearConv(image, *operands, sums, **attributes)
        result = op.Conv(
            op.DequantizeLinear(image, *before.grid.operands),
            op.DequantizeLinear(codes, scales, np.zeros(len(quantised.scales), np.int8), axis=0),
            op.DequantizeLinear(sums, steps * before.grid.operands[0], axis=0),
            **attributes,
        )
        return op.QuantizeLinear(result, *after.grid.operands)

    def _select(self, op: Rewriter, step: Step, codes: ir.Value) -> ir.Value:
        node = step.node
        if node.op_type == "Identity":
            return codes
        operands = self._stored[step.output].grid.operands
        is_qdq = self.workload.target.needs_qdq
        value = op.DequantizeLinear(codes, *operands) if is_qdq else codes
        if node.op_type == "Pad" and (pads := node.inputs[1]) is not None:
            fill = np.float32(0) if is_qdq else operands[1]
            value = op.Pad(value, name_of(pads), fill, **_attributes(node))
        else:
            value = op.MaxPool(value, **_attributes(node))
        return op.QuantizeLinear(value, *operands) if is_qdq else value


def _neighbour(op: Rewriter, node: ir.Node, inputs: list[ir.Value]) -> ir.Value:
    if node.op_type == "ReduceMean":
        return op.GlobalAveragePool(*inputs)
    attributes = _attributes(node)
    if node.op_type == "AveragePool":  # they are all 1, and the integer kernel refuses any
        attributes.pop("dilations", None)
    result: ir.Value = getattr(op, node.op_type)(*inputs, **attributes)
    return result


def _attributes(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _linked_channels(
    steps: list[Step], ranges: dict[ir.Value, Ranges]
) -> list[dict[ir.Value, np.ndarray]]:
    """Group the tensors that neighbours join, numbering alike the channels that share a factor."""
    groups = {value: {value: np.arange(len(own.low))} for value, own in ranges.items()}
    for step in (step for step in steps if not step.weight_name):
        group = groups[step.output]
        for value in step.inputs:
            if (other := groups[value]) is not group:
                first = 1 + max(ids.max() for ids in group.values())
                group.update((member, ids + first) for member, ids in other.items())
                groups.update(dict.fromkeys(other, group))
        while True:
            inputs = [group[value] for value in step.inputs]
            terms = [np.concatenate(inputs)] if step.node.op_type == "Concat" else inputs
            lowest = np.minimum.reduce(terms := [*terms, group[step.output]])
            if all((ids == lowest).all() for ids in terms):
                break
            merged = np.arange(1 + max(ids.max() for ids in group.values()))
            for ids in terms:
                np.minimum.at(merged, ids, lowest)
            group.update({member: merged[ids] for member, ids in group.items()})
    return list({id(group): group for group in groups.values()}.values())
