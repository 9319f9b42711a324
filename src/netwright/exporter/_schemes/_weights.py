"""Find the weights that can be quantised, see how each is used, and say why the rest cannot."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from netwright._onnx.proto.serde import SparseTensor
from netwright._onnx.tensors import constants
from netwright._onnx.walk import ancestors, computed_from_inputs, name_of, nested_graphs, reads
from netwright._wording import suggestion
from netwright.errors import ArgumentError
from netwright.exporter._lossless import hoist
from netwright.exporter._spill import Spill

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


class Statistic(ABC):
    """Something learnt from tensors of the main graph, while the calibration samples run.

    Of those with the same class and `key`, one is gathered, and all their weights share it.
    """

    values: Sequence[ir.Value]
    nbytes = 0  # that it holds until `finish`, if that is much
    obstacle: str | None = None  # why it cannot be gathered, for the report

    @property
    def key(self) -> Hashable:
        return tuple(self.values)

    @abstractmethod
    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        """Take the contents of `values` in one batch, of `batches` in all."""

    def finish(self, spill: Spill) -> None:  # noqa: B027
        """Called after the last batch. Large results belong in `spill`."""


S = TypeVar("S", bound=Statistic)


class Use(NamedTuple):
    """A node that reads a weight at `position`, maybe through nodes that only move it."""

    node: ir.Node
    position: int
    is_flipped: bool | None  # it arrives transposed; None if rearranged in another way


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
    uses: list[Use] = field(default_factory=list)  # all: products, lookups and others
    coverage: float | None = None
    statistics: list[Statistic] = field(default_factory=list)

    def statistic(self, kind: type[S]) -> S | None:
        return next((found for found in self.statistics if type(found) is kind), None)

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


def matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (own := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise ArgumentError(
                f"exclude has {pattern!r}, which matches no weight. {suggestion(pattern, names)}"
            )
        found |= own
    return found


def find(model: ir.Model, excluded: set[str]) -> tuple[list[Weight], dict[str, str]]:
    """Return the weights to quantise, and for each other float matrix why it stays exact.

    Each weight found becomes an initializer of the main graph.
    """
    tensors = constants(nested_graphs(model.graph))
    dynamic = computed_from_inputs(model.graph)
    sizing = _sizing_values(model.graph)
    found = []
    exact = {}
    for value, tensor in tensors.items():
        if value.name in excluded:
            exact[name_of(value)] = "exclude names it"
        elif not _is_matrix(tensor):
            if tensor.dtype == ir.DataType.BFLOAT16 and tensor.size >= _FEWEST_ELEMENTS:
                exact[name_of(value)] = "it is read as bfloat16"
        elif isinstance(weight := _study(value, tensor, dynamic), str):
            exact[name_of(value)] = weight
        else:
            weight.decides_shapes = value in sizing
            hoist(model, value)
            found.append(weight)
    for function in model.functions.values():
        for value, tensor in constants(nested_graphs(function.graph)).items():
            if _is_matrix(tensor):
                exact[name_of(value)] = "it is inside a function"
    return found, exact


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


def _study(value: ir.Value, tensor: ir.TensorProtocol, dynamic: set[ir.Value]) -> Weight | str:
    """Return the weight, or why it must stay exact."""
    shape = tensor.shape.numpy()
    products: dict[int, list[Product]] = {0: [], 1: []}  # by the weight's channel axis
    uses = []
    lookups = []
    convolves = False
    other = False
    for node, position, flipped in _final_uses(value, False, len(shape) == 2):
        if node is None:
            return "it is an output"
        if position not in _TOLERANT.get(node.op_type, ()):
            return f"{node.op_type} may need its exact values"
        if node.op_type == "Add" and node.outputs[0] not in dynamic:
            return "it is added to a constant, as a quantised weight's offset is"
        uses.append(Use(node, position, flipped))
        convolves |= "Conv" in node.op_type
        is_direct = node.inputs[position] is value
        if node.op_type == "Gather" and is_direct and node.attributes.get_int("axis", 0) == 0:
            lookups.append(node)
        elif flipped is not None and (found := _product(node, position, len(shape))):
            products[found[0] ^ flipped].append(found[1])
        else:
            other = True
    if shape[-1] == 1 and not convolves:
        return "it is a vector"
    if _looks_exact(tensor.numpy()):
        return "it is a mask, or has whole numbers or values that are not finite"
    axis = int(len(products[1]) > len(products[0]) and not lookups)
    rows = shape[axis] if convolves or lookups or len(shape) == 2 else math.prod(shape[:-1])
    other |= bool(products[1 - axis])
    name = name_of(value)
    return Weight(name, tensor, rows, bool(axis), products[axis], lookups, other, uses=uses)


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
