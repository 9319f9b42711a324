"""The constants that may hold the old size, although the net runs at another.

Running cannot show that: `sum / 12` and a sort of 12 items run at any length. A doubt leads to a
refusal that names the constant, unless the user has said what it is.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import RANDOM_OPERATORS, name_of
from netwright.graph._shapes.sizes import BROADCASTING, INDEXING, Axis, Origin, Pair, regroupings

_ARITHMETIC = BROADCASTING | {"Clip"}
_SPREADING = BROADCASTING | {"Expand", "Tile", "OneHot", "GridSample", "AffineGrid"}
# Their other inputs are sizes or positions, whichever axis they are about.
_COUNTING = {"Range", "ConstantOfShape", "Tile", "Loop", "Trilu", "DFT", "MaxUnpool"}
_COUNTING |= {"CenterCropPad", "SplitToSequence"}
_SUMMING = {"ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "MatMul", "Einsum"}
_FILLING = ("Expand", "ConstantOfShape", "Tile")
_BETWEEN = {"Mul", "Div", "Add", "Reshape", "Transpose", "Cast"}  # an idiom's constant and its core
_USUAL_WINDOW = 3


class Doubt(NamedTuple):
    node: ir.Node
    name: str  # of the constant, or of the node if an attribute is in doubt
    contents: np.ndarray

    def __str__(self) -> str:
        shown = np.array2string(self.contents.ravel(), threshold=6, separator=", ", precision=6)
        where = f"{self.node.op_type} node {self.node.name!r}"
        if self.name == self.node.name:
            return f"the attributes of {where} ({shown})"
        return f"{self.name!r} ({shown if self.contents.ndim else shown[1:-1]}) in {where}"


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
        inputs: Sequence[Pair | None],
        result: Pair,
        rewritten: Collection[int],
    ) -> None:
        """`values` are what the node read, and `rewritten` the positions that have changed."""
        pairs = [pair or Pair(None, None, Origin.SIZES) for pair in (*inputs, *[None] * 4)]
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
        for position, value in enumerate(values):
            pair = pairs[position]
            if position in rewritten and (kind, position) != ("Expand", 1):
                continue
            for part, own in ({value: pair} if pair.origin is Origin.FILE else pair.parts).items():
                if part and self._may_hold_size(node, position, np.asarray(own.old), pairs, result):
                    found.append(Doubt(node, name_of(part), np.asarray(own.old)))
        if numbers := self._doubtful_attribute(node, data, result):
            found.append(Doubt(node, name_of(node), np.array(numbers)))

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
            self._found[node] = [Doubt(node, name_of(value), np.asarray(pair.old))]

    def __iter__(self) -> Iterator[Doubt]:
        return (d for found in self._found.values() for d in found if not self._is_idiom(d))

    def _may_hold_size(
        self, node: ir.Node, position: int, array: np.ndarray, pairs: Sequence[Pair], result: Pair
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
            case "Trilu" | "Slice" if position == (
                1 if kind == "Trilu" else 4
            ):  # an offset or step
                return bool(data.axes) and abs(array).max() > 2
            case "Pad":
                return position == 1 and _pads_to_a_size(data, array.ravel().tolist())
            case "Slice" if position in (1, 2) and data.origin is Origin.FILE:
                return bool(counts)
        return any(_is_far(n, axis) for n, axis in _positions(node, position, array, pairs))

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

    def _adds_axis(self, numbers: set[int], pairs: Sequence[Pair], result: Pair) -> bool:
        """Say whether a result gets a fixed axis of the old size from nothing but a constant."""
        computed = [pair for pair in pairs if pair.origin is not Origin.FILE]
        return any(
            _fixed_sizes(result).count(size) > max(_fixed_sizes(p).count(size) for p in computed)
            for size in numbers & self._sizes
        )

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
        if kind.endswith("Pool"):
            return numbers("kernel_shape", ()) if _may_be_adaptive(node, data, result) else ()
        if kind == "Pad":
            return numbers("pads", ()) if _pads_to_a_size(data, numbers("pads", ())) else ()
        if kind in ("Split", "SplitToSequence"):  # `split(4)` of 12 is written as `chunk(3)` is
            is_cut = data.growing(node.attributes.get_int("axis", 0)) and kind == "Split"
            is_unrolled = isinstance(result.old, list) and len(result.old) != len(result.new)  # type: ignore[arg-type]
            return result.shape if is_unrolled or (is_cut and not node.inputs[1:]) else ()
        older = [*numbers("starts", ()), *numbers("ends", ()), node.attributes.get_int("k", 0)]
        far = [number for number in older for axis in data.axes if _is_far(number, axis)]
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


def _fixed_sizes(pair: Pair) -> list[int]:
    return [size for position, size in enumerate(pair.shape) if not pair.growing(position)]


def _cut(pairs: Sequence[Pair], bounds: np.ndarray) -> dict[int, Axis]:
    """Return a Slice's starts or ends along the axes that grow."""
    places = pairs[3].numbers if pairs[3].shape else range(bounds.size)
    axes = map(pairs[0].growing, places)
    return {n: axis for n, axis in zip(bounds.ravel().tolist(), axes, strict=False) if axis}


def _positions(
    node: ir.Node, position: int, array: np.ndarray, pairs: Sequence[Pair]
) -> list[tuple[int, Axis]]:
    """Return the positions along the axes that grow, which a constant operand names."""
    kind = node.op_type
    data = pairs[0]
    if kind == "Slice" and position in (1, 2):
        return list(_cut(pairs, array).items())
    if position != 1 or kind not in {*INDEXING, "TopK"}:
        return []
    if "ND" in kind:
        first = node.attributes.get_int("batch_dims", 0)
        columns = dict(enumerate(array.reshape(-1, array.shape[-1]).T, first))
    else:
        columns = {node.attributes.get_int("axis", -(kind == "TopK")): array}
    found = [(np.unique(own), data.growing(place)) for place, own in columns.items()]
    # An index is one less than the count of the positions up to it.
    shift = kind != "TopK"
    return [(n + (shift and n >= 0), axis) for own, axis in found if axis for n in own.tolist()]


def _is_far(position: int, axis: Axis) -> bool:
    """Say whether a position is too far from its end of an axis to be surely fixed."""
    if position < -1:
        is_share = position < -2 and not axis.old % position
        return is_share or axis.old // 4 <= -position <= axis.old
    return (1 < position <= axis.old) or position == axis.old


def _pads_to_a_size(data: Pair, pads: Sequence[int]) -> bool:
    """Padding at the end, or up to a round size, is usually what the length falls short by."""
    before = pads[: len(pads) // 2]
    after = pads[len(pads) // 2 :]
    if len(before) != len(data.shape):
        return any(pads) and bool(data.axes)
    ends = [(axis.old, before[axis.position], after[axis.position]) for axis in data.axes]
    return any(
        b > a or a >= size - 1 > 1 or (a > b and not (a + b + size) % 8) for size, a, b in ends
    )


def _may_be_adaptive(node: ir.Node, data: Pair, result: Pair) -> bool:
    """Exporters write pooling to a number of bins as pooling by a window that tiles the length."""
    kernel = node.attributes.get_ints("kernel_shape", ())
    is_adaptive = "adaptive" in f"{node.name} {node.metadata_props}".lower()
    # PyTorch's older exporter names nodes by their path, and gives only real windows a ceil_mode.
    is_adaptive |= name_of(node).startswith("/") and "ceil_mode" not in node.attributes
    for axis in data.axes if kernel else ():
        window = kernel[axis.position - 2]
        bins = result.shape[axis.position]
        is_tiled = axis.position > 1 and window * bins == axis.old
        if is_tiled and (is_adaptive or bins == 1 or window > _USUAL_WINDOW):
            return True
    return False
