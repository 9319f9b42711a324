"""The constants that may hold the old size, although the net runs at another.

Running cannot show that: `sum / 12` and a sort of 12 items run at any length. A doubt leads to a
refusal that names the constant, unless the user has said what it is. Positions along the axis are
in doubt unless they are at its ends. Other numbers are if they have a common relation to the size.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import RANDOM_OPERATORS, name_of
from netwright.graph._shapes.sizes import (
    BROADCASTING,
    INDEXING,
    Axis,
    Inputs,
    Origin,
    Pair,
    regroupings,
)

_ARITHMETIC = BROADCASTING | {"Clip"}
_SPREADING = BROADCASTING | {"Expand", "Tile", "OneHot", "GridSample", "AffineGrid"}
# Their other inputs are sizes or positions, whichever axis they are about.
_COUNTING = {"Range", "ConstantOfShape", "Tile", "Loop", "Trilu", "DFT", "MaxUnpool"}
_COUNTING |= {"CenterCropPad", "SplitToSequence"}
_SUMMING = {"ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "MatMul", "Einsum"}
_FILLING = ("Expand", "ConstantOfShape", "Tile")
_BETWEEN = {"Mul", "Div", "Add", "Reshape", "Transpose", "Cast"}  # an idiom's constant and its core
_WINDOWS = {"Conv", "MaxPool", "AveragePool"}
_USUAL_STEP = 2
_USUAL_WINDOW = 3
_END = 2**31 - 1  # from here on, a position stands for the end of any axis


class Doubt(NamedTuple):
    node: ir.Node
    holder: ir.Value | ir.Node  # the constant, or the node if an attribute is in doubt
    contents: np.ndarray

    def __str__(self) -> str:
        shown = np.array2string(self.contents.ravel(), threshold=6, separator=", ", precision=6)
        where = f"{self.node.op_type} node {self.node.name!r}"
        if self.holder is self.node:
            return f"the attributes of {where} ({shown})"
        return f"{self.holder.name!r} ({shown if self.contents.ndim else shown[1:-1]}) in {where}"


@dataclass
class Doubts:
    """Told of each node in turn. It remembers which numbers have followed from the freed size."""

    is_length: bool
    _sizes: set[int] = field(default_factory=set)  # of axes that grow, and of sums over them
    _totals: set[int] = field(default_factory=set)  # elements of tensors that grow
    _sums: set[ir.Value | None] = field(default_factory=set)  # along the length
    _depths: dict[ir.Node, int] = field(default_factory=dict)  # of attention's products
    _found: dict[ir.Node, list[Doubt]] = field(default_factory=dict)

    def note(self, pair: Pair) -> None:
        for axis in pair.axes:
            size = axis.old if self.is_length or not axis.spans else axis.spans[0].old
            if size > 1:
                self._sizes.add(size)
                ends = itertools.product(
                    range(axis.position + 1), range(axis.position, len(pair.shape))
                )
                self._totals.update(math.prod(pair.shape[first : last + 1]) for first, last in ends)

    def examine(
        self,
        node: ir.Node,
        values: Sequence[ir.Value | None],
        pairs: Inputs,
        result: Pair,
        rewritten: Collection[int],
    ) -> None:
        """`values` are what the node read, and `rewritten` the positions that have changed."""
        data = pairs[0]
        kind = node.op_type
        if kind.startswith("Reduce") and len(result.axes) < len(data.axes) and all(data.shape):
            self._sizes |= {math.prod(data.shape) // math.prod(result.shape)} - {1}
        if kind in _SUMMING and self.is_length and len(result.axes) < len(data.axes):
            self._sums.add(node.outputs[0])
        if kind == "MatMul" and pairs[1].origin > Origin.SIZES and not data.growing(-1):
            self._depths[node] = data.shape[-1]
        found = self._found[node] = []
        for position in rewritten:
            self._settle(values[position])
        if node.domain or result.origin is Origin.FILE:
            return
        for position, pair in pairs.items():
            if position in rewritten and (kind, position) != ("Expand", 1):
                continue
            for part, array in pair.constants(values[position]).items():
                if self._may_hold_size(node, position, array, pairs, result):
                    found.append(Doubt(node, part, array))
        if numbers := self._doubtful_attribute(node, data, result):
            found.append(Doubt(node, node, np.array(numbers)))

    def _settle(self, value: ir.Value | None) -> None:
        """Forget the sizes that a tensor was filled to, now that its reader makes it longer."""
        node = value.producer() if value else None
        if node is not None and node.op_type in (*_FILLING, "Cast", "Unsqueeze", "Reshape"):
            self._found.pop(node, None)
            if node.op_type not in _FILLING:
                self._settle(node.inputs[0])

    def examine_output(self, value: ir.Value, pair: Pair) -> None:
        """An exporter folds an output such as `zeros(batch)`."""
        if pair.origin is Origin.FILE and self._sizes.intersection(pair.shape):
            node = value.producer() or ir.Node("", "Output", [], name="the net's end")
            self._found[node] = [Doubt(node, value, np.asarray(pair.old))]

    def __iter__(self) -> Iterator[Doubt]:
        return (d for found in self._found.values() for d in found if not self._is_idiom(d))

    def _may_hold_size(
        self, node: ir.Node, position: int, array: np.ndarray, pairs: Inputs, result: Pair
    ) -> bool:
        kind = node.op_type
        data = pairs[0]
        if array.dtype.kind not in "biuf" or not array.size:
            return False
        if kind in _ARITHMETIC and self._is_derived(node, array, result):
            return True
        if not self.is_length:
            return False  # a batch's other constants either follow it, or mix its rows
        is_count = array.dtype.kind in "iu" and array.size <= 8 and kind not in INDEXING
        counts = self._sizes.intersection(array.ravel().tolist() if is_count else ())
        if kind in _COUNTING and counts:
            return True
        is_shaping = kind in _SPREADING or (kind in INDEXING and position == 1)
        if is_shaping and self._adds_axis({*counts, *array.shape}, pairs, result):
            return True
        if kind in BROADCASTING and array.size > 1:  # such as the embedding of the only position
            ends = [len(result.shape) - axis.position for axis in result.axes if axis.old == 1]
            return array.ndim >= min(ends, default=99)
        match kind:
            case "Concat":
                axis = node.attributes.get_int("axis", 0)
                return bool(result.growing(axis)) and pairs[position].shape[axis] in self._sizes
            case "Resize":
                return position == 3 and len(result.axes) < len(data.axes)
            case "Reshape":
                return position == 1 and bool(data.axes) and self._cuts_span(data, pairs[1], result)
            case "Trilu" if position == 1:
                return bool(data.axes and abs(array).max() > 1)
            case "Slice" if position == 4:
                return bool(data.axes and abs(array).max() > _USUAL_STEP)
            case "Pad":
                return position == 1 and _pads_to_a_size(node, data, array.ravel().tolist())
            case "Slice" if position in (1, 2) and data.origin is Origin.FILE:
                return bool(counts)
        return any(_is_inside(n, axis) for n, axis in _positions(node, position, array, pairs))

    def _is_derived(self, node: ir.Node, array: np.ndarray, result: Pair) -> bool:
        """Say whether a number is one that Python code commonly computes from a size."""
        is_integer = array.dtype.kind != "f"
        if result.origin is Origin.SIZES and math.prod(result.shape) == 1:
            return False  # the exporter kept this arithmetic on sizes
        scales = node.op_type in ("Mul", "Div")
        if is_integer and not self.is_length and not scales:
            return False
        if (array != array.flat[0]).any():
            return is_integer and self.is_length and bool(self._sizes & {*array.ravel().tolist()})
        number = abs(float(array.flat[0]))
        if number in (0, 1, 255):  # the last scales pixels
            return False
        if scales and not self._sums.isdisjoint(node.inputs):
            return True
        forms: list[float] = [*self._totals]
        for n in self._sizes:
            forms += [n, n - 1, n**0.5, (n - 1) ** 0.5, math.log(n), n / (n - 1)]
            forms += [n + 1, n // 2, n / 2, 2 * n, n * n, n * (n - 1)] if self.is_length else []
        closeness = 1e-3 if array.itemsize == 2 else 1e-6
        return bool(np.isclose([[number], [1 / number]], forms, rtol=closeness, atol=0).any())

    def _adds_axis(self, numbers: set[int], pairs: Inputs, result: Pair) -> bool:
        """Say whether a result gets a fixed axis of the old size from nothing but a constant."""
        added = _fixed_sizes(result)
        for pair in pairs.values():
            if pair.origin is not Origin.FILE:
                added &= _fixed_sizes(result) - _fixed_sizes(pair)
        return bool(numbers & self._sizes & added.keys())

    def _cuts_span(self, data: Pair, target: Pair, result: Pair) -> bool:
        """Say whether a Reshape splits a length, so that either factor could be what grows."""
        if not target.is_same or next(regroupings(data, result.shape), None):
            return False
        if -1 not in target.numbers or self._sizes.intersection(target.numbers):
            return True
        free = target.numbers.index(-1)
        axis = data.axes[0]
        return math.prod(result.shape[:free]) > math.prod(data.shape[: axis.position])

    def _doubtful_attribute(self, node: ir.Node, data: Pair, result: Pair) -> Sequence[int]:
        kind = node.op_type
        numbers = node.attributes.get_ints
        if kind in RANDOM_OPERATORS and not result.axes:
            return result.shape if not self.is_length or self._sizes & {*result.shape} else ()
        if not self.is_length or not data.axes:
            return ()
        if kind.endswith("Pool") and (kernel := numbers("kernel_shape")):
            return kernel if _may_be_adaptive(node, data, result) else ()
        if kind == "Pad":
            return numbers("pads", ()) if _pads_to_a_size(node, data, numbers("pads", ())) else ()
        if kind in ("Split", "SplitToSequence"):  # `split(4)` of 12 is written as `chunk(3)` is
            is_cut = data.growing(node.attributes.get_int("axis", 0)) and kind == "Split"
            is_unrolled = isinstance(result.old, list) and len(result.old) != len(result.new)  # type: ignore[arg-type]
            return result.shape if is_unrolled or (is_cut and not node.inputs[1:]) else ()
        older = [*numbers("starts", ()), *numbers("ends", ()), node.attributes.get_int("k", 0)]
        far = [number for number in older for axis in data.axes if _is_inside(number, axis)]
        return numbers("output_shape", far)

    def _is_idiom(self, doubt: Doubt) -> bool:
        """Recognise the constants of GELU, hard swish, attention and scaled embeddings."""
        if doubt.node.op_type not in _ARITHMETIC or doubt.contents.size != 1:
            return False
        near = {doubt.node}
        for _ in range(3):
            passing = [node for node in near if node.op_type in _BETWEEN]
            near.update(other for n in passing for other in (*n.predecessors(), *n.successors()))
        kinds = {node.op_type for node in near}
        kind = doubt.node.op_type
        number = float(doubt.contents.item())
        factor = 1 / number if kind == "Div" else number
        usual = [
            depth**power
            for node in near
            if (depth := self._depths.get(node))
            for power in (-0.5, -0.25)
        ]
        if "Erf" in kinds or {"Tanh", "Add"} <= kinds:
            usual += [0.5**0.5, 0.5] if kind == "Mul" else [0.5**0.5]
        if kind == "Pow":
            usual += [2, 3, 0.5, -0.5]
        if "Clip" in kinds:
            usual += [3] if kind == "Add" else [1 / 6, 6]
        for source in doubt.node.predecessors():
            table = source.inputs[0] if source.op_type == "Gather" else None
            if table is not None and table.const_value is not None:
                usual.append(table.const_value.shape.numpy()[-1] ** 0.5)
        return bool(np.isclose(factor, usual, rtol=1e-3).any())


def _fixed_sizes(pair: Pair) -> Counter[int]:
    return Counter(size for position, size in enumerate(pair.shape) if not pair.growing(position))


def _positions(
    node: ir.Node, position: int, array: np.ndarray, pairs: Inputs
) -> list[tuple[int, Axis]]:
    """Return the positions along the axes that grow, which a constant operand names."""
    kind = node.op_type
    if kind == "Slice" and position in (1, 2):
        columns = dict(zip(pairs.sliced_axes(), array.ravel(), strict=False))
    elif position != 1 or kind not in {*INDEXING, "TopK"}:
        return []
    elif "ND" in kind:
        first = node.attributes.get_int("batch_dims", 0)
        columns = dict(enumerate(array.reshape(-1, array.shape[-1]).T, first))
    else:
        columns = {node.attributes.get_int("axis", -(kind == "TopK")): array}
    found = [(np.unique(own), pairs[0].growing(place)) for place, own in columns.items()]
    # An index is one less than the count of the positions up to it.
    shift = kind in INDEXING
    return [(n + (shift and n >= 0), axis) for own, axis in found if axis for n in own.tolist()]


def _is_inside(position: int, axis: Axis) -> bool:
    """Only the ends of an axis, and the positions next to them, are taken to be fixed."""
    return 1 < abs(position) < _END or position == axis.old


def _pads_to_a_size(node: ir.Node, data: Pair, pads: Sequence[int]) -> bool:
    """Only a shift by one, and a window's margin that is no wider at the end, count as fixed."""
    rank = len(data.shape)
    if len(pads) != 2 * rank:
        return any(pads) and bool(data.axes)
    is_mirrored = node.attributes.get_string("mode", "constant") != "constant"
    is_margin = is_mirrored or any(reader.op_type in _WINDOWS for reader in node.successors())
    for position, size, *_ in data.axes:
        before, after = pads[position::rank]
        is_rounded = before > after and not (before + size + after) % 8
        is_wide = before > 1 and (before >= size - 1 or not is_margin)
        if after > before or is_rounded or is_wide or min(before, after) < -1:
            return True
    return False


def _may_be_adaptive(node: ir.Node, data: Pair, result: Pair) -> bool:
    """Exporters write pooling to a number of bins as a window that tiles the length, or is wide."""
    kernel = node.attributes.get_ints("kernel_shape", ())
    is_adaptive = "adaptive" in f"{node.name} {node.metadata_props}".lower()
    # PyTorch's older exporter names nodes by their path, and gives only real windows a ceil_mode.
    is_adaptive |= name_of(node).startswith("/") and "ceil_mode" not in node.attributes
    is_padded = any(node.attributes.get_ints("pads", ()))
    for axis in data.axes:
        window = kernel[axis.position - 2]
        bins = result.shape[axis.position]
        is_binned = window * bins == axis.old and (is_adaptive or bins == 1)
        if axis.position > 1 and (is_binned or (window > _USUAL_WINDOW and not is_padded)):
            return True
    return False
