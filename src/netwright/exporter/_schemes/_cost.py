"""The cost model: how long ONNX Runtime's kernels take, from shapes alone.

The rates are constants, so a plan never depends on the machine that makes it. Each is the mean of
what two x86 cores take with AVX2 and with AVX-512 and VNNI. Only their ratios matter.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from netwright._onnx.walk import computed_from_inputs, constant_of
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._schemes._workload import Workload

# All in seconds.
NODE = 2e-6  # to start a kernel
BYTE = 5e-11  # to stream a byte of a weight from memory
_FLOAT_MULTIPLY_ADD = 1.05e-11
_ELEMENT = 3e-10  # of a float elementwise operator
_PATCH_ROW = 2.5e-9  # to copy one run of pixels, where a convolution becomes a matrix product
_UNPACKING_PASSES = 2.5  # at 8 bits; narrower codes take more
_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape"}


def pass_time(elements: int, passes: float = 1) -> float:
    """Return the seconds of elementwise nodes that each go over a tensor once."""
    return passes * (NODE + elements * _ELEMENT)


def product_time(rows: int, weight: Weight, integer_cost: float | None = None) -> float:
    """Return the seconds to multiply `rows` vectors with a matrix, in integers given their cost."""
    in_integers = integer_cost is not None
    size = weight.tensor.size
    stored = 1 if in_integers else weight.tensor.dtype.itemsize
    rate = _FLOAT_MULTIPLY_ADD * (integer_cost or 1)
    rescaling = rows * weight.rows * _ELEMENT / 2 if in_integers else 0.0
    return NODE + rescaling + math.hypot(rows * size * rate, size * stored * BYTE)


class Convolution(NamedTuple):
    """What a convolution's time depends on."""

    shape: tuple[int, ...]  # of the weight: [filters, channels in a group, *kernel]
    groups: int
    outputs: int  # elements

    @classmethod
    def of(cls, node: ir.Node, weight: Weight, workload: Workload) -> "Convolution":
        groups = node.attributes.get_int("group", 1)
        return cls(tuple(weight.tensor.shape.numpy()), groups, _written(node, weight, workload))

    def time(self, integer_cost: float | None = None) -> float:
        filters, channels, *kernel = self.shape
        taps = math.prod(kernel)
        places = self.outputs / filters
        if channels == 1 and filters == self.groups:  # depthwise
            is_tuned = taps == 9 and not filters % 16
            integer = 1.7 if is_tuned else 1.5 + 0.18 * taps
            floating = (0.4 + 0.08 * taps) * (1 if len(kernel) == 2 else 3)
            return NODE + self.outputs * _ELEMENT * (integer if integer_cost else floating)
        products = self.outputs * channels * taps
        weights = filters * channels * taps
        if integer_cost:
            seconds = products * _FLOAT_MULTIPLY_ADD * integer_cost + weights * BYTE
            if self.groups == 1 and not channels % 4 and not filters % 4:  # the direct kernel
                return NODE + seconds + self.outputs * _ELEMENT * 0.6
            runs = places * (self.groups * taps if self.groups > 1 else taps / kernel[-1])
            return NODE + seconds + self.outputs * _ELEMENT * 2 + runs * _PATCH_ROW
        seconds = products * _FLOAT_MULTIPLY_ADD + 4 * weights * BYTE / 2
        if len(kernel) != 2 or (self.groups > 1 and channels % 8):  # no blocked layout fits
            seconds += places * self.groups * channels * taps * (taps > 1) * _ELEMENT * 0.7
        return NODE + seconds + self.outputs * _ELEMENT * 0.5


def float_time(weight: Weight, workload: Workload) -> float:
    """Return the seconds that the nodes which read a float weight take in a typical call."""
    seconds = 0.0
    for node, _, _ in weight.uses:
        written = _written(node, weight, workload)
        if node.op_type == "Conv" and len(weight.tensor.shape) > 2:
            seconds += Convolution.of(node, weight, workload).time()
        elif node.op_type in ("Gather", "Add", "Shape"):
            seconds += pass_time(written, 0.5)
        else:
            seconds += product_time(max(1, written // weight.rows), weight)
    return seconds


def unpacking_share(workload: Workload) -> float:
    """Return what dequantising every row that is looked up adds, over the float model's time."""
    seconds = sum(
        pass_time(math.prod(workload.shape(node.outputs[0]) or ()), _UNPACKING_PASSES)
        for node in workload.model.graph
        if node.op_type == "Gather" and _is_table(node.inputs[0])
    )
    return seconds / total if seconds and (total := model_time(workload)) else 0.0


def _is_table(value: ir.Value | None) -> bool:
    tensor = constant_of(value)
    return tensor is not None and len(tensor.shape) > 1 and tensor.dtype.is_floating_point()


def model_time(workload: Workload) -> float:
    """Return roughly the seconds of the whole float model, which is 0 if it cannot be run."""
    seconds = 0.0
    dynamic = computed_from_inputs(workload.model.graph)
    for node in workload.model.graph:
        shapes = [workload.shape(value) for value in node.outputs if value in dynamic]
        if not shapes or shapes[0] is None or node.op_type in _VIEWS:
            continue
        written = math.prod(shapes[0])
        seconds += pass_time(written) + written * _depth(node, workload) * _FLOAT_MULTIPLY_ADD
    return seconds


def _depth(node: ir.Node, workload: Workload) -> int:
    """Return how many products are summed for each element that a node writes."""
    position = {"MatMul": 0, "Gemm": 0, "Conv": 1, "ConvTranspose": 1, "LSTM": 2, "GRU": 2}
    if node.op_type not in position or (value := node.inputs[position[node.op_type]]) is None:
        return 0
    stored = value.const_value
    shape = stored.shape.numpy() if stored is not None else workload.shape(value) or (0,)
    if node.op_type in ("LSTM", "GRU"):
        return 2 * math.prod(shape[1:2])
    return math.prod(shape[1:]) if "Conv" in node.op_type else shape[-1]


def _written(node: ir.Node, weight: Weight, workload: Workload) -> int:
    shape = workload.shape(node.outputs[0])
    return weight.rows if shape is None else math.prod(shape)
