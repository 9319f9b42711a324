"""Find the weights that can be rounded, and see how each is used."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.serde import SparseTensor
from netwright._onnx.tensors import constants
from netwright._onnx.walk import ancestors, computed_from_inputs, name_of, nested_graphs, reads
from netwright._wording import suggestion
from netwright.errors import ArgumentError
from netwright.exporter._lossless import hoist
from netwright.exporter._rounding import HALF, Feedback, Format, has_half_scales

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_FEWEST_ELEMENTS = 128
_REARRANGING = {"Reshape", "Slice", "Expand", "Squeeze", "Unsqueeze", "Concat", "Split", "Pad"}
_REARRANGING |= {"Tile", "Flatten", "Transpose"}
# Operators whose result changes little when these inputs do. All others get exact weights.
_TOLERANT = {
    **dict.fromkeys(["MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Add", "Einsum"], (0, 1)),
    **dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "DeformConv", "Attention"], (1,)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2)),
    "Gather": (0,),
    "EmbedLayerNormalization": (2, 3, 4),
    "Shape": (0,),
}
# The first input whose contents decide an output's shape; those after it do too.
_SIZING = {"Range": 0, "ConstantOfShape": 0, "NonZero": 0, "NonMaxSuppression": 0, "Unique": 0}
_SIZING |= dict.fromkeys(["Reshape", "Expand", "Tile", "Slice", "TopK", "Compress", "Resize"], 1)
_NODE_BYTES = 70


class Product(NamedTuple):
    """A node that multiplies a weight's rows with the `axis` of an activation, or convolves it."""

    node: ir.Node
    activation: ir.Value
    axis: int


@dataclass(eq=False)
class Weight:
    """A weight seen as a matrix with a row for each output channel."""

    name: str
    tensor: ir.TensorProtocol
    rows: int
    is_transposed: bool = False  # stored with the channels last, as MatMul wants them
    products: list[Product] = field(default_factory=list)
    lookups: list[ir.Node] = field(default_factory=list)
    has_other_uses: bool = False
    decides_shapes: bool = False
    feedback: Feedback | None = None
    coverage: float | None = None

    @property
    def columns(self) -> int:
        return self.tensor.size // self.rows

    def matrix(self) -> np.ndarray:
        array = self.tensor.numpy().astype(np.float32, copy=False)
        return array.T if self.is_transposed else array.reshape(self.rows, -1)

    def array(self, matrix: np.ndarray) -> np.ndarray:
        """Undo `matrix`."""
        array = matrix.T if self.is_transposed else matrix.reshape(self.tensor.shape.numpy())
        return np.ascontiguousarray(array, self.tensor.dtype.numpy())

    def format(self, bits: int, block: int | None = None) -> Format:
        """Return the format whose blocks are closest to `block` and divide a row."""
        unit = 1 if self.is_transposed or bits in (8, 16) else 8  # packed codes come in eights
        sizes = [] if block is None else range(block // 2, 2 * block)
        fitting = [size for size in sizes if not self.columns % size and not size % unit]
        near = min(fitting, key=lambda size: abs(math.log(size / (block or 1))), default=None)
        return Format(bits, near or self.columns)

    def size(self, format: Format | None) -> int:
        """Return about how many bytes the weight takes in a format, its nodes included."""
        if format is None:
            return self.tensor.nbytes
        if format == HALF:
            return 2 * self.tensor.size + _NODE_BYTES
        scales = self.tensor.size // format.block
        scale_bytes = scales * (2 if has_half_scales(format, self.columns) else 4)
        if format.bits in (8, 16):
            return self.tensor.size * format.bits // 8 + scale_bytes + 3 * _NODE_BYTES
        last = self.rows if self.is_transposed else format.block
        packed = self.tensor.size // last * math.ceil(last / 8) * format.bits
        return packed + scale_bytes + (3 + 3 * format.bits.bit_count()) * _NODE_BYTES

    def fits_half(self) -> bool:
        peak = float(np.abs(self.matrix()).max())
        return self.tensor.dtype.itemsize > 2 and 2**-10 < peak < 6e4


def matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (own := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise ArgumentError(
                f"exclude has {pattern!r}, which matches no weight. {suggestion(pattern, names)}"
            )
        found |= own
    return found


def find(model: ir.Model, excluded: set[str]) -> list[Weight]:
    """Return the weights to round, having made each an initializer of the main graph."""
    tensors = constants(nested_graphs(model.graph))
    dynamic, sizing, found = computed_from_inputs(model.graph), _sizing_values(model.graph), []
    for value, tensor in tensors.items():
        is_wanted = value.name not in excluded
        if is_wanted and _is_matrix(tensor) and (weight := _study(value, tensor, dynamic)):
            weight.decides_shapes = value in sizing
            hoist(model, value)
            found.append(weight)
    return found


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    is_plain = tensor.dtype in _FLOATS and not isinstance(tensor, SparseTensor)
    return is_plain and tensor.size >= _FEWEST_ELEMENTS and len(tensor.shape) > 1


def _looks_exact(array: np.ndarray) -> bool:
    """Tell masks and tables of whole numbers, whose values mean more than their size."""
    with np.errstate(over="ignore"):
        if not np.isfinite(array.astype(np.float32, copy=False)).all():
            return True
    some = array.flat[:: max(1, array.size // 4099)]
    if len(np.unique(some)) <= 2 and len(np.unique(array)) <= 2:
        return True
    return bool(array.min() <= -1e4 or ((some == np.rint(some)).all() and (array % 1 == 0).all()))


def _study(value: ir.Value, tensor: ir.TensorProtocol, dynamic: set[ir.Value]) -> Weight | None:
    shape = tensor.shape.numpy()
    products: dict[int, list[Product]] = {0: [], 1: []}  # by the weight's channel axis
    lookups, convolves, other = [], False, False
    for node, position, flipped in _final_uses(value, False, len(shape) == 2):
        if node is None or position not in _TOLERANT.get(node.op_type, ()):
            return None
        if node.op_type == "Add" and node.outputs[0] not in dynamic:
            return None  # may be the offset of a weight that is quantised already
        convolves |= "Conv" in node.op_type
        is_direct = node.inputs[position] is value
        if node.op_type == "Gather" and is_direct and node.attributes.get_int("axis", 0) == 0:
            lookups.append(node)
        elif flipped is not None and (found := _product(node, position, len(shape))):
            products[found[0] ^ flipped].append(found[1])
        else:
            other = True
    if (shape[-1] == 1 and not convolves) or _looks_exact(tensor.numpy()):
        return None
    axis = int(len(products[1]) > len(products[0]) and not lookups)
    rows = shape[axis] if convolves or lookups or len(shape) == 2 else math.prod(shape[:-1])
    other |= bool(products[1 - axis])
    return Weight(name_of(value), tensor, rows, bool(axis), products[axis], lookups, other)


def _final_uses(
    value: ir.Value, flipped: bool | None, is_matrix: bool
) -> Iterator[tuple[ir.Node | None, int, bool | None]]:
    """Yield the readers beyond nodes that only move values; None stands for an output.

    The flag says whether the weight arrives transposed, and is None if otherwise rearranged.
    """
    pending = [(value, flipped)]
    for current, state in pending:
        if current.is_graph_output():
            yield None, 0, None
        for node, position in current.uses():
            kind = node.op_type
            if kind == "Identity" or (kind == "Cast" and node.attributes.get_int("to") in _FLOATS):
                pending.append((node.outputs[0], state))
            elif kind == "Transpose" and is_matrix and state is not None:
                swaps = tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
                pending.append((node.outputs[0], state ^ swaps))
            elif kind in _REARRANGING and (position == 0 or kind == "Concat"):
                pending += [(output, None) for output in node.outputs]
            else:
                yield node, position, state


def _product(node: ir.Node, position: int, rank: int) -> tuple[int, Product] | None:
    """Return the channel axis of the weight as the node reads it, and what it multiplies."""
    activation = node.inputs[1 - position] if position < 2 and len(node.inputs) > 1 else None
    if activation is None or node.domain:
        return None
    if node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1:
        return 0, Product(node, activation, 1)
    if node.op_type not in ("MatMul", "Gemm") or rank != 2:
        return None
    flips = [node.attributes.get_int(name, 0) for name in ("transA", "transB")]
    # The first operand is summed over its last axis, and the second over the one before.
    summed = [-2 if flips[0] else -1, -1 if flips[1] else -2]
    return int(summed[position] == -2), Product(node, activation, summed[1 - position])


def _sizing_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values whose contents can change the shape of something."""
    nodes = list(graph.all_nodes())
    sizes = [
        value
        for node in nodes
        if node.op_type in _SIZING
        for value in node.inputs[_SIZING[node.op_type] :]
        if value is not None
    ]
    sizes += [value for node in nodes if node.op_type == "Loop" for value in reads(node)]
    measures = {node.outputs[0] for node in nodes if node.op_type in ("Shape", "Size")}
    return ancestors(sizes, stop=measures)
