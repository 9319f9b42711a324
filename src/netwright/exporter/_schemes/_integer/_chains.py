"""Find the convolutions that can compute in integers, and the neighbours that can follow them.

A chain is a run of such steps. Its tensors stay uint8, so it pays for one conversion at each end.
This module only reads the graph.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import constant_of, name_of
from netwright.exporter._schemes._integer._codes import MOST_COLUMNS, fixed_array, only_reader
from netwright.exporter._schemes._workload import Workload

# Each treats channels apart and commutes with a positive factor, so smoothing passes through it.
SELECTING = {"MaxPool", "Identity", "Pad"}  # these work on the codes as they are
_AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_NEIGHBOURS = {"Add", "Concat", "LeakyRelu", *SELECTING, *_AVERAGES}


@dataclass(eq=False)
class Step:
    """A node, with the nodes after it that cost nothing in integers."""

    node: ir.Node
    inputs: list[ir.Value]
    output: ir.Value
    ceiling: float | None = None  # after a Relu it is infinite, and after Clip(0, x) it is x
    absorbed: list[ir.Node] = field(default_factory=list)
    # A convolution's result is multiplied by `gain`, and `bias` is added: batch normalisation.
    gain: np.ndarray = field(default_factory=lambda: np.ones(0))
    bias: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def weight_name(self) -> str | None:
        value = self.node.inputs[1] if self.node.op_type == "Conv" else None
        return None if value is None else name_of(value)

    def absorb(self, node: ir.Node) -> None:
        self.absorbed.append(node)
        self.output = node.outputs[0]


def find_steps(workload: Workload) -> list[Step]:
    """Return the main graph's convolutions, and the neighbours that one can reach, in order."""
    steps: list[Step] = []
    reached: set[ir.Value] = set()
    absorbed: set[ir.Node] = set()
    for node in workload.model.graph:
        if node.domain or node in absorbed or not workload.shape(node.outputs[0]):
            continue
        step = _convolution(node) if node.op_type == "Conv" else _neighbour(node, workload)
        if step is None or not (step.weight_name or reached.intersection(step.inputs)):
            continue
        if not all(map(workload.shape, step.inputs)):  # it reads a weight
            continue
        if node.op_type in ("Conv", "Add"):
            _absorb_rectifier(step)
        steps.append(step)
        reached.add(step.output)
        absorbed.update(step.absorbed)
    return steps


def in_integers(steps: list[Step], weights: Collection[str]) -> list[Step]:
    """Return the steps that compute in integers when these weights' convolutions do."""
    wanted: set[ir.Value] = set()
    for step in reversed(steps):
        if step.weight_name in weights or (not step.weight_name and step.output in wanted):
            wanted.update(step.inputs)
    chosen: list[Step] = []
    written: set[ir.Value] = set()
    for step in steps:
        ready = [value in written for value in step.inputs]
        if step.weight_name:
            is_chosen = step.weight_name in weights
        elif step.output in wanted:
            is_chosen = any(ready)
        else:  # an average is finer than its inputs' steps, so at a chain's end it stays float
            is_chosen = all(ready) and step.node.op_type not in _AVERAGES
        if is_chosen:
            chosen.append(step)
            written.add(step.output)
    return chosen


def ends(chosen: list[Step]) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return the tensors that are quantised for these steps, and those dequantised after them."""
    written = {step.output for step in chosen}
    nodes = {step.node for step in chosen}
    entering = dict.fromkeys(v for step in chosen for v in step.inputs if v not in written)
    leaving = [
        step.output
        for step in chosen
        if step.output.is_graph_output() or any(node not in nodes for node, _ in step.output.uses())
    ]
    return list(entering), leaving


def connected(chosen: list[Step]) -> list[list[Step]]:
    """Return the chains: the groups of these steps that read or write the same tensors."""
    chains: list[tuple[set[ir.Value], list[Step]]] = []
    for step in chosen:
        values = {*step.inputs, step.output}
        steps = [step]
        for joined in [chain for chain in chains if not chain[0].isdisjoint(step.inputs)]:
            values = joined[0] | values
            steps = joined[1] + steps
            chains.remove(joined)
        chains.append((values, steps))
    return [steps for _, steps in chains]


def _convolution(node: ir.Node) -> Step | None:
    image, kernel, given = (*node.inputs, None)[:3]
    tensor = constant_of(kernel)
    if image is None or kernel is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    filters = tensor.shape.numpy()[0]
    rank = len(tensor.shape)
    bias = np.zeros(filters) if given is None else fixed_array(given)
    if bias is None or len(kernel.uses()) > 1 or tensor.size > filters * MOST_COLUMNS:
        return None
    step = Step(node, [image], node.outputs[0], gain=np.ones(filters), bias=bias.astype(float))
    while (reader := only_reader(step.output)) and (found := _affine(reader, step, rank)):
        step.gain = step.gain * found[0]
        step.bias = step.bias * found[0] + found[1]
        step.absorb(reader)
    return step


def _affine(node: ir.Node, step: Step, rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the factor and the offset that a node applies to each channel, if that is all."""
    given = [fixed_array(value) for value in node.inputs if value is not step.output]
    arrays = [array.astype(float) for array in given if array is not None]
    if len(arrays) < len(given) or len(node.outputs) > 1:
        return None
    if node.op_type == "BatchNormalization" and all(a.shape == step.gain.shape for a in arrays):
        scale, offset, mean, variance = arrays
        spread = variance + node.attributes.get_float("epsilon", 1e-5)
        if node.attributes.get_int("training_mode", 0) or (spread <= 0).any():
            return None
        return scale / np.sqrt(spread), offset - mean * scale / np.sqrt(spread)
    if node.op_type in ("Mul", "Add") and arrays[0].ndim <= rank:
        shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
        if arrays[0].size == shape[1] and shape[1] in (1, len(step.gain)):
            vector = arrays[0].ravel()
            return (vector, np.zeros(1)) if node.op_type == "Mul" else (np.ones(1), vector)
    return None


def _absorb_rectifier(step: Step) -> None:
    """Let the limits of uint8 do the work of a Relu, or of a Clip from 0."""
    if (node := only_reader(step.output)) is None or node.op_type not in ("Relu", "Clip"):
        return
    low, high = (0.0, np.inf) if node.op_type == "Relu" else _bounds(node)
    if low == 0 and high > 0:
        step.ceiling = high
        step.absorb(node)


def _bounds(clip: ir.Node) -> Iterator[float]:
    for position, (name, default) in enumerate((("min", -np.inf), ("max", np.inf)), 1):
        if (value := (*clip.inputs, None, None)[position]) is None:
            yield clip.attributes.get_float(name, default)
        else:
            yield np.nan if (array := fixed_array(value)) is None else float(array.item())


def _neighbour(node: ir.Node, workload: Workload) -> Step | None:
    if node.op_type not in _NEIGHBOURS or len(node.outputs) > 1:
        return None
    given = node.inputs[:1] if node.op_type in ("ReduceMean", "Pad") else node.inputs
    inputs = [value for value in given if value is not None]
    shapes = [workload.shape(v) or () for v in inputs]
    result = workload.shape(node.outputs[0]) or ()
    if len(result) < 3 or any(constant_of(value) is not None for value in inputs):
        return None
    if node.op_type == "Concat":
        fits = node.attributes.get_int("axis", 0) % len(result) == 1
    elif node.op_type == "ReduceMean":  # how PyTorch writes global average pooling
        tensor = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = node.attributes.get_ints("axes", ()) if tensor is None else tensor.numpy()
        fits = sorted(axis % len(result) for axis in axes) == list(range(2, len(shapes[0])))
    elif node.op_type == "Pad":  # with zeros, and as opset 11 spells it
        _, pads, fill, chosen = (*node.inputs, None, None, None)[:4]
        fits = pads is not None and chosen is None and shapes[0][:2] == result[:2]
        fits &= fill is None or ((array := fixed_array(fill)) is not None and not array.any())
    elif node.op_type == "Add":
        fits = all(shape == result for shape in shapes)
    elif node.op_type == "AveragePool":  # ONNX Runtime's integer kernel knows no dilation
        fits = not node.attributes.get_int("ceil_mode", 0)
        fits &= set(node.attributes.get_ints("dilations", (1,))) == {1}
    else:
        fits = True
    return Step(node, inputs, node.outputs[0]) if fits else None
