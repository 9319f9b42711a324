"""The ways to write a node that has an axis's old size baked in.

Every way leaves the node's result at the old size as it was. They are only proposals: `trace`
keeps the first that works at the new size too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.walk import constant_of
from netwright.errors import GraphError
from netwright.graph._shapes.sizes import (
    BROADCASTING,
    INDEXING,
    Axis,
    Inputs,
    Origin,
    Shape,
    Source,
    regroupings,
    shape_of,
)

Size = int | ir.Value  # a value is a vector of one size
Operands = dict[int, Callable[[], ir.Value]]

_SIZES_INPUT = {"Expand": 1, "ConstantOfShape": 0, "Tile": 1, "Resize": 3, "Slice": 2, "Range": 1}
_STATE_AXES = {4: 0, 5: 1, 6: 1}  # the batch axis of a recurrent layer's lengths and first states
_RECURRENT = ("LSTM", "GRU", "RNN")
_ALIGNING = {*BROADCASTING, *_RECURRENT, "Concat", "Expand"}
_MOST_REGROUPINGS = 4


class Option(NamedTuple):
    """One way to write a node: new inputs by position, new attributes, and the axes that grow."""

    inputs: Mapping[int, Callable[[], ir.Value]] = {}
    attributes: Mapping[str, int] = {}
    axes: list[Axis] | None = None


AS_IT_IS = Option()


@dataclass
class Rewrites:
    """The options for one node. The first of `sources` is the freed axis itself."""

    op: Builder
    node: ir.Node
    inputs: Inputs
    old_shape: Shape  # of its first output
    is_batch: bool
    sources: Sequence[Source]

    def choices(self) -> list[Option]:
        """Return ways that may all run, best first. Only a later node can tell which is right."""
        kind = "" if self.node.domain else self.node.op_type
        data = self.inputs[0]
        if kind == "Reshape" and len(self.inputs) == 2 and data.axes:
            return self._reshapes() or [AS_IT_IS]
        if kind == "Flatten" and self.node.attributes.get_int("axis") == 0:
            if (axis := data.growing(0)) and axis.old == 1:
                return [Option(attributes={"axis": 1}), AS_IT_IS]
        elif kind in _SIZES_INPUT and _SIZES_INPUT[kind] in self.inputs:
            return [AS_IT_IS, *self._resized(_SIZES_INPUT[kind])]
        elif kind in BROADCASTING | INDEXING | {"Loop", "Scan"}:
            return [AS_IT_IS, *self._continued(self._coincidences())]
        return [AS_IT_IS]

    def repairs(self) -> Iterator[Option]:
        """Yield ways to write a node that fails as it is."""
        if self.is_batch and self.node.op_type in ("Gather", "GatherND", "ScatterND"):
            yield from self._offset_indices()
        yield from self._continued(self._alignments())

    def _value(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value

    @property
    def _known(self) -> dict[int, Axis]:
        """The axes that have grown so far, by their old size. A size of 1 says nothing."""
        return {axis.old: axis for _, axis in reversed(self.sources) if axis.old > 1}

    # Sizes at run time

    def _scaled(self, size: Size, now: int, wanted: int) -> ir.Value:
        """Return a size that follows some axis, so that it turns from `now` to `wanted`."""
        op = self.op
        for value, axis in sorted(self.sources, key=lambda s: s.axis.growth != (now, wanted)):
            if wanted * axis.old == now * axis.new:
                live = op.Gather(op.Shape(value), [axis.position])
                if isinstance(size, int) and not size % axis.old:
                    return live if size == axis.old else op.Mul(live, size // axis.old)
                return op.Div(op.Mul(live, size), axis.old)
            if wanted * axis.new == now * axis.old:  # an earlier call made it grow already
                return op.Div(op.Mul(size, axis.old), op.Gather(op.Shape(value), [axis.position]))
        raise GraphError("no tensor has that size")

    def _size(self, axis: Axis, period: int = 1) -> ir.Value:
        return self._scaled(axis.old // period, *axis.growth)

    def _vector(self, entries: Sequence[Size]) -> ir.Value:
        if all(isinstance(entry, int) for entry in entries):
            return self.op.constant(np.array(entries, np.int64))
        return self.op.Concat(*([n] if isinstance(n, int) else n for n in entries), axis=0)

    def _entries(self, position: int) -> list[Size]:
        """Return the entries of an input that lists sizes. They may follow other free axes."""
        pair = self.inputs[position]
        if pair.origin is Origin.FILE:
            return list(map(int, pair.numbers))
        flat = self.op.Reshape(self.op.Cast(self._value(position), to="int64"), [-1])
        return [self.op.Gather(flat, [number]) for number in range(len(pair.numbers))]

    def _range(self, size: ir.Value, place: int, rank: int) -> ir.Value:
        """Return 0, 1, 2 and so on along one axis of a tensor."""
        numbers = self.op.Range(0, self.op.Squeeze(size, axes=[0]), 1)
        return self.op.Reshape(numbers, [-1] + [1] * (rank - place - 1))

    # Operators that are told sizes

    def _reshapes(self) -> list[Option]:
        entries = self.inputs[1].numbers
        found = regroupings(
            self.inputs[0], self.old_shape, entries.index(-1) if -1 in entries else None
        )
        options = list(map(self._reshape, itertools.islice(found, _MOST_REGROUPINGS)))
        if not self.inputs[1].is_same:  # it follows the size by itself, in one of those ways
            options.sort(key=lambda option: bool(option.inputs))
        return options

    def _reshape(self, axes: list[Axis]) -> Option:
        data = self.inputs[0]
        target = self.inputs[1]
        copies = not self.node.attributes.get_int("allowzero", 0)
        given = np.asarray(target.new).tolist()
        now = [shape_of(data.new)[n] if copies and not e else e for n, e in enumerate(given)]
        wanted = dict(enumerate(self.old_shape)) | {axis.position: axis.new for axis in axes}
        wrong = [place for place, size in wanted.items() if now[place] not in (-1, size)]

        def rewritten() -> ir.Value:
            entries = self._entries(1)
            has_free = -1 in given
            for place in sorted(wrong, key=lambda place: bool(given[place])):
                # 0 and -1 are best: shape inference and ONNX Runtime's fusions read a constant.
                if Axis(place, now[place], wanted[place]) in [a.bare for a in data.axes]:
                    entries[place] = 0
                elif not has_free:
                    entries[place] = -1
                    has_free = True
                else:
                    size = entries[place]
                    if not given[place]:
                        size = self.op.Gather(self.op.Shape(self._value(0)), [place])
                    entries[place] = self._scaled(size, now[place], wanted[place])
            return self._vector(entries)

        if not wrong:
            return Option(axes=axes)
        return Option({1: rewritten}, {} if copies else {"allowzero": 0}, axes)

    def _resized(self, position: int) -> Iterator[Option]:
        """Yield the node with some of the sizes that it is given following the freed axis."""
        kind = self.node.op_type
        data = self.inputs[0]
        sizes = self.inputs[position]
        pairs = zip(sizes.numbers, np.ravel(np.asarray(sizes.new)), strict=False)
        entries = {n: int(old) for n, (old, new) in enumerate(pairs) if old == new}
        about: Sequence[int] = range(len(data.shape))  # the axis of the data, for each entry
        if kind == "Expand":
            about = range(len(data.shape) - len(sizes.numbers), len(data.shape))
        elif kind == "Slice":
            about = self.inputs.sliced_axes()
        about = self.node.attributes.get_ints("axes", about)
        alike = {n: self._known[entry] for n, entry in entries.items() if entry in self._known}
        own = {}
        for n, entry in entries.items():
            is_about_data = kind in ("Slice", "Resize") or (kind == "Expand" and about[n] >= 0)
            if is_about_data and (axis := data.growing(about[n])):
                # A lone `x[:1]` more likely asks for the first row than for all.
                if entry == axis.old and (kind, sizes.numbers) != ("Slice", [1]):
                    own[n] = axis
                elif kind == "Resize":
                    own[n] = alike.get(n, axis)

        def rewritten(following: Mapping[int, Axis]) -> ir.Value:
            listed = self._entries(position)
            for n, axis in following.items():
                listed[n] = self._scaled(listed[n], *axis.growth)
            result = self._vector(listed)
            result = result if sizes.shape else self.op.Squeeze(result, axes=[0])
            dtype = np.asarray(sizes.old).dtype
            return result if dtype == np.int64 else self.op.Cast(result, to=dtype)

        singles = [own | {n: axis} for n, axis in alike.items()]
        for items in dict.fromkeys(tuple(way.items()) for way in (own, alike | own, *singles)):
            if items and sizes.origin < Origin.FED:
                yield Option({position: partial(rewritten, dict(items))})

    # Constants that were made for the old size

    def _coincidences(self) -> Iterator[dict[int, list[Axis]]]:
        """Yield, for each operand, axes that have the old size of one that has grown."""
        known = self._known
        found = {
            n: [
                known[size]._replace(position=p)
                for p, size in enumerate(pair.shape)
                if size in known
            ]
            for n, pair in self.inputs.items()
            if n or "Gather" not in self.node.op_type
            if pair.origin < Origin.FED and (len(pair.shape) > 1 or len({*pair.numbers}) > 1)
        }
        yield found
        if any(len(axes) > 1 for axes in found.values()):
            for place in sorted({axis.position for axes in found.values() for axis in axes}):
                yield {n: [a for a in axes if a.position == place] for n, axes in found.items()}

    def _alignments(self) -> Iterator[dict[int, list[Axis]]]:
        """Yield, for some operands, the axes that should grow as another operand's do."""
        kind = self.node.op_type
        pairs = {n: pair for n, pair in self.inputs.items() if pair.shape}
        growing = {a.position - len(pair.shape): a for pair in pairs.values() for a in pair.axes}
        if kind == "Expand":
            sizes = self.inputs[1]
            listed = zip(sizes.numbers[::-1], np.ravel(np.asarray(sizes.new))[::-1], strict=False)
            growing = {~n: Axis(n, a, int(b)) for n, (a, b) in enumerate(listed) if a != b}
            del pairs[1]
        if not growing or not (self.is_batch or kind in _ALIGNING):
            return
        first = next(iter(growing.values()))
        if kind in _RECURRENT:
            layout = self.node.attributes.get_int("layout", 0)
            yield {n: [first._replace(position=0 if layout else a)] for n, a in _STATE_AXES.items()}
            return
        if kind == "Concat":
            rank = len(self.old_shape)
            growing.pop(self.node.attributes.get_int("axis", 0) % rank - rank, None)
        yield {  # from the last axis on, as in broadcasting
            n: [a._replace(position=end + len(pair.shape)) for end, a in growing.items()]
            for n, pair in pairs.items()
        }
        if kind not in BROADCASTING and self.is_batch:
            others = [n for n in pairs if (kind, n) != ("ScatterND", 1)]
            for place in sorted({0, first.position}):
                yield {n: [first._replace(position=place)] for n in others}

    def _continued(self, ways: Iterator[dict[int, list[Axis]]]) -> Iterator[Option]:
        """Yield the node with its constants made as long as each way asks, where they can be."""
        for way in ways:
            if operands := self._longer(way):
                yield Option(operands)

    def _longer(self, axes: Mapping[int, Sequence[Axis]]) -> Operands:
        found: Operands = {}
        for position, wanted in axes.items():
            pair = self.inputs[position]
            short = [
                axis
                for axis in wanted
                if pair.origin < Origin.FED
                and axis.position >= 0
                and pair.shape[axis.position :][:1] == (axis.old,)
                and not pair.growing(axis.position)
            ]
            if patterns := {a: own for a in short if (own := self._pattern(position, a))}:
                found[position] = partial(self._continue, position, patterns)
        return found

    def _pattern(self, position: int, axis: Axis) -> tuple[int, np.ndarray] | None:
        """Return after how many entries a constant repeats along an axis, and what is added."""
        pair = self.inputs[position]
        kind = self.node.op_type
        array = np.moveaxis(np.asarray(pair.old), axis.position, 0)
        # A bias or a scale that training left uniform is a weight all the same.
        is_weight = constant_of(self._value(position)) is not None and array.dtype.kind == "f"
        is_filler = self.is_batch or array.ndim > 2 or kind in ("Where", "Concat", "Expand")
        if is_weight and not is_filler:
            return None
        for period in 1, axis.old // self.sources[0].axis.old if self.is_batch else 1:
            if period and np.array_equal(array[period:], array[:-period]):
                return period, np.array(0)
        may_count = array.dtype.kind in ("i" if self.is_batch else "if")
        if not may_count or pair.origin is not Origin.FILE or not array.size:
            return None
        # It counts, as `arange` does. GatherND's indices have a step for each coordinate.
        steps = np.diff(array, axis=0)
        step = steps[(0,) * (steps.ndim - (axis.position < array.ndim - 1))]
        step = step if step.min() < step.max() else np.array(step.min())
        counts_positions = np.isin(step, (0, 1)).all() and abs(array[0] * step).max() <= 2
        return (1, step) if (steps == step).all() and (self.is_batch or counts_positions) else None

    def _continue(self, position: int, patterns: Mapping[Axis, tuple[int, np.ndarray]]) -> ir.Value:
        op = self.op
        value = self._value(position)
        rank = len(self.inputs[position].shape)
        for axis, (period, step) in patterns.items():
            if axis.old > period:
                value = op.Slice(value, starts=[0], ends=[period], axes=[axis.position])
            count = self._size(axis, period)
            if step.any():
                numbers = op.Cast(self._range(count, axis.position, rank), to=step.dtype)
                value = op.Add(value, op.Mul(numbers, step))
            else:
                counts = [count if place == axis.position else 1 for place in range(rank)]
                value = (op.Tile if period > 1 else op.Expand)(value, self._vector(counts))
        return value

    def _offset_indices(self) -> Iterator[Option]:
        """For a batch of one, the `arange(batch)` in `x[arange(batch), ...]` left no trace."""
        op = self.op
        data = self.inputs[0]
        indices = self.inputs[1]
        batch = self.sources[0].axis
        axis = next(iter(data.axes), batch._replace(position=0))
        step = np.array(1)
        places = range(len(indices.shape))
        if self.node.op_type != "Gather":
            step = (np.arange(indices.shape[-1]) == axis.position).astype(int)
            places = places[:-1]
        elif axis.old == 1 and indices.origin is Origin.FILE:
            return  # that is `x[[0]]`
        others = {}
        if 2 in self.inputs:
            others = self._longer({0: [axis], 2: [batch._replace(position=0)]})

        def offset(place: int) -> ir.Value:
            value = op.Cast(self._value(1), to="int64")
            count = self._size(batch)
            rows = self._range(count, place, len(indices.shape))
            if axis.old > 1:  # merged with an axis that may be freed as well
                block = op.Div(op.Gather(op.Shape(self._value(0)), [axis.position]), count)
                rows = op.Mul(rows, block)
                if not step.ndim and (indices.origin > Origin.SIZES or min(indices.numbers) < 0):
                    value = op.Mod(value, block)  # -1 is the row's own last entry
            return op.Add(value, op.Mul(rows, step))

        for place in places:
            if indices.shape[place] == 1 == batch.old:
                yield Option({1: partial(offset, place), **others})
