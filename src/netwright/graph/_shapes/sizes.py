"""What is known of a tensor while an axis is being freed, and where a Reshape takes that axis."""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import distance

Shape = tuple[int, ...]

BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Where", "And", "Or", "Xor", "Max", "Min"}
BROADCASTING |= {"Sum", "Mean", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
REGROUPING = {"Reshape", "Flatten"}


class Origin(enum.IntEnum):
    """The most that a tensor's contents depend on."""

    FILE = enum.auto()  # constants alone
    SIZES = enum.auto()  # the shapes of inputs
    FED = enum.auto()  # the contents of an input
    FREED = enum.auto()  # the contents of a tensor that has the freed axis


class Span(NamedTuple):
    """A factor of an axis that follows the freed size, and the product of the factors before it."""

    outer: int
    old: int
    new: int


class Axis(NamedTuple):
    """An axis whose size depends on the one being freed. Several may have been merged into it."""

    position: int
    old: int
    new: int
    spans: tuple[Span, ...] = ()

    @property
    def growth(self) -> tuple[int, int]:
        return self.old, self.new

    @property
    def bare(self) -> "Axis":
        return self._replace(spans=())


class Source(NamedTuple):
    """A tensor's axis, from which the rewritten net can read a size when it runs."""

    value: ir.Value
    axis: Axis


@dataclass
class Pair:
    """A tensor's contents when the freed axis has its old size, and when it has another."""

    old: object
    new: object
    origin: Origin = Origin.FILE
    axes: list[Axis] = field(default_factory=list)
    # For a list of sizes that is partly computed, the constants among its entries.
    parts: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    counts_rows: bool = False  # it holds indices that include the number of their row

    @property
    def shape(self) -> Shape:
        return shape_of(self.old)

    @property
    def is_same(self) -> bool:
        return self.old is self.new or distance(self.old, self.new) == 0

    @property
    def numbers(self) -> list[int]:
        """The contents of a list of sizes or indices, at the old size."""
        return list(np.asarray(self.old).ravel().tolist())

    def constants(self, value: ir.Value | None) -> dict[ir.Value, np.ndarray]:
        """Return the constants that the tensor is, or lists."""
        return {value: np.asarray(self.old)} if value and self.origin is Origin.FILE else self.parts

    def growing(self, position: int) -> Axis | None:
        position %= len(self.shape) or 1
        return next((axis for axis in self.axes if axis.position == position), None)


class Inputs(dict[int, Pair]):
    """A node's inputs by position. One that it leaves out reads as empty."""

    def __missing__(self, position: int) -> Pair:
        return Pair(None, None, Origin.SIZES)

    @classmethod
    def of(cls, node: ir.Node, operands: Mapping[ir.Value, Pair]) -> "Inputs":
        return cls((n, operands[v]) for n, v in enumerate(node.inputs) if v and v in operands)

    def sliced_axes(self) -> Sequence[int]:
        """Return the axes that a Slice's or a Pad's numbers are about."""
        return self[3].numbers if self[3].shape else range(len(self[0].shape))


def shape_of(contents: object) -> Shape:
    """Return the shape of a tensor, or of the first in a sequence."""
    first = contents[0] if isinstance(contents, list) and contents else contents
    return getattr(first, "shape", ())


def grown_axes(old: object, new: object) -> list[Axis]:
    before = shape_of(old)
    after = shape_of(new)
    if len(before) != len(after):
        return []
    return [Axis(n, size, after[n]) for n, size in enumerate(before) if size != after[n]]


def regroupings(data: Pair, shape: Shape, free: int | None = None) -> Iterator[list[Axis]]:
    """Yield the axes that grow if `data` takes a shape and no span is cut, likeliest first.

    Only a span of size 1 has a choice. `free` is the axis for which the Reshape says -1.
    """
    spans = [(axis, span) for axis in data.axes for span in axis.spans]
    for places in itertools.product(*(_places(data, *item, shape, free) for item in spans)):
        axes: dict[int, Axis] = {}
        for (axis, span), place in zip(spans, places, strict=True):
            outer = math.prod(data.shape[: axis.position]) * span.outer // math.prod(shape[:place])
            so_far = axes.get(place, Axis(place, shape[place], shape[place]))
            axes[place] = so_far._replace(
                new=so_far.new * span.new // span.old,
                spans=(*so_far.spans, span._replace(outer=outer)),
            )
        yield sorted(axes.values())


def _places(data: Pair, axis: Axis, span: Span, shape: Shape, free: int | None) -> Sequence[int]:
    """Return the axes of a shape that could hold the whole of a span, likeliest first."""
    before = data.shape[: axis.position]
    start = math.prod(before) * span.outer
    starts = [math.prod(shape[:place]) for place in range(len(shape) + 1)]
    holding = [
        place
        for place in range(len(shape) if starts[-1] else 0)
        if not start % starts[place] and not starts[place + 1] % (start * span.old)
    ]
    # Of several axes of size 1 in a row, the result's nth stands for the input's nth.
    exact = [place for place in holding if shape[place] == span.old]
    ones = min(len(list(itertools.takewhile(lambda size: size == 1, before[::-1]))), len(exact) - 1)
    # An axis that the result keeps whole, such as the features before a product, stays so.
    whole = {(math.prod(data.shape[:n]), size) for n, size in enumerate(data.shape)}
    whole.discard((math.prod(before), axis.old))
    merging = [place for place in holding if place not in exact]
    merging.sort(key=lambda place: (place != free, (starts[place], shape[place]) in whole))
    return [*exact[ones:], *exact[:ones], *merging]
