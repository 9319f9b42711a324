"""The rewrites to try on a node that has an axis's old size baked in.

Every rewrite leaves the node's result at the old size as it was. A rule only proposes: `trace`
runs each proposal at both sizes, and keeps the first that works.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.builder import Builder
from netwright._onnx.walk import constant_of
from netwright.errors import GraphError
from netwright.graph._shapes.sizes import Axis, Pair, Source

_SIZES_INPUT = {"Expand": 1, "ConstantOfShape": 0, "Tile": 1, "Resize": 3, "Slice": 2, "Range": 1}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Where", "And", "Or", "Xor", "Max", "Min"}
_BROADCASTING |= {"Sum", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Concat"}
_STATE_AXES = {4: 0, 5: 1, 6: 1}  # the batch axis of a recurrent layer's lengths and first states


class Option(NamedTuple):
    """One way to write a node: new inputs by position, new attributes, and the shape to expect."""

    inputs: Mapping[int, Callable[[], ir.Value]] = {}
    attributes: Mapping[str, int] = {}
    shape: tuple[int, ...] | None = None


AS_IT_IS = Option()


@dataclass
class Rules:
    """The rules for one node. `old_size` is the freed axis's, and `rows` is None for a length."""

    op: Builder
    node: ir.Node
    inputs: Sequence[Pair | None]
    old_shape: tuple[int, ...]  # of its first output
    old_size: int
    rows: int | None
    sources: Sequence[Source]
    # For a length that a Reshape merged with other axes: the elements before it, and its own size.
    merged: dict[tuple[int, int], tuple[int, int]]
    built: dict[tuple[ir.Value, int, int], ir.Value] = field(default_factory=dict)

    def choices(self) -> list[Option]:
        """Return ways that may all run, best first. Only a later node can tell which is right."""
        kind = "" if self.node.domain else self.node.op_type
        if kind == "Reshape" and len(self.inputs) == 2:
            return self._reshapes() or [AS_IT_IS]
        if kind == "Flatten" and self.node.attributes.get_int("axis") == 0:
            if self.rows and self._input(0).axes == [Axis(0, 1, self.rows)]:
                return [Option(attributes={"axis": 1}), AS_IT_IS]
        elif kind in _SIZES_INPUT and self.inputs[_SIZES_INPUT[kind] :]:
            return [AS_IT_IS, *self._resized(_SIZES_INPUT[kind])]
        elif not self.rows and (longer := self._spread() | self._positions()):
            return [AS_IT_IS, Option(longer)]
        return [AS_IT_IS]

    def repairs(self) -> Iterator[Option]:
        """Yield ways to write a node that fails as it is."""
        if self.rows and self.node.op_type in ("Gather", "GatherND", "ScatterND"):
            yield from self._offset_indices()
        if self.rows and self.node.op_type == "Reshape" and len(self.inputs) == 2:
            yield from self._unscaled(self.rows)
        for axes in self._alignments():
            if repeated := self._repeated(axes):
                yield Option(repeated)

    def _input(self, position: int) -> Pair:
        return next(iter(self.inputs[position:]), None) or Pair(None, None)

    def _value(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value

    # Sizes at run time

    def _source(self, old: int, new: int) -> Source:
        """Return an axis that grows as `old` does to `new`."""
        if self.rows:
            return self.sources[0]
        exact = (s for s in self.sources if s.axis[1:] == (old, new))
        alike = (s for s in self.sources if s.axis.old * new == s.axis.new * old)
        if (found := next(itertools.chain(exact, alike), None)) is None:
            raise GraphError("no tensor has that size")
        return found

    def _size(self, source: Source, old: int) -> ir.Value:
        """Return a vector of one size, which is `old` when the source has its old size."""
        value, axis = source
        if (key := (value, axis.position, old)) not in self.built:
            if old == axis.old:
                size = self.op.Gather(self.op.Shape(value), [axis.position])
            else:
                common = math.gcd(old, axis.old)
                size = self._size(source, axis.old)
                size = self.op.Mul(size, old // common) if old != common else size
                size = self.op.Div(size, axis.old // common) if axis.old != common else size
            self.built[key] = size
        return self.built[key]

    def _vector(self, entries: Sequence[int | ir.Value]) -> ir.Value:
        parts: list[ir.Value] = []
        for is_fixed, run in itertools.groupby(entries, lambda entry: isinstance(entry, int)):
            items = list(run)
            fixed = [self.op.constant(np.array(items, np.int64))] if is_fixed else []
            parts += fixed or [item for item in items if isinstance(item, ir.Value)]
        return parts[0] if len(parts) == 1 else self.op.Concat(*parts, axis=0)

    def _scaled(self, position: int, axes: Sequence[Axis]) -> ir.Value:
        """Return an input that lists sizes, with some of them following the freed axis."""
        value, given = self._value(position), np.asarray(self._input(position).old)
        sources = {axis.position: self._source(axis.old, axis.new) for axis in axes}
        entries: list[int | ir.Value] = given.ravel().tolist()
        if constant_of(value) is not None:
            for axis in axes:
                entries[axis.position] = self._size(sources[axis.position], axis.old)
            result = self._vector(entries)
        else:  # its entries may follow other free axes
            entries, divisors = [1] * given.size, np.ones(given.size, np.int64)
            for place, source in sources.items():
                entries[place] = self._size(source, source.axis.old)
                divisors[place] = source.axis.old
            result = self.op.Mul(self.op.Cast(value, to="int64"), self._vector(entries))
            result = self.op.Div(result, divisors) if divisors.max() > 1 else result
        result = result if given.ndim else self.op.Squeeze(result, axes=[0])
        return result if given.dtype == np.int64 else self.op.Cast(result, to=given.dtype)

    # Reshape

    def _reshapes(self) -> list[Option]:
        data, target = self._input(0), self._input(1)
        if not data.axes or not target.is_same or not math.prod(self.old_shape):
            return []
        options = []
        for places in itertools.islice(itertools.product(*map(self._places, data.axes)), 4):
            shape = list(self.old_shape)
            for axis, place in zip(data.axes, places, strict=True):
                shape[place] = shape[place] * axis.new // axis.old
                if not self.rows and not self.old_shape[place] % axis.old:
                    outer, own = self.merged.get(axis[1:], (1, axis.old))
                    outer *= math.prod(data.shape[: axis.position])
                    outer //= math.prod(self.old_shape[:place])
                    if self.old_shape[place] != own:
                        self.merged[self.old_shape[place], shape[place]] = outer, own
            options.append(self._reshape(tuple(shape)))
        return options

    def _places(self, axis: Axis) -> list[int]:
        """Return the axes of the result that could take an axis's growth, best first."""
        data, shape = self._input(0), self.old_shape
        before = math.prod(data.shape[: axis.position])
        starts = [math.prod(shape[:place]) for place in range(len(shape) + 1)]
        entries = np.asarray(self._input(1).old).tolist()
        if self.rows:
            outers, own = data.strides or (before,), self.old_size
        else:
            outer, own = self.merged.get(axis[1:], (1, axis.old))
            outers = (before * outer,)
        holding = [
            place
            for place in range(len(shape))
            if any(not o % starts[place] and not starts[place + 1] % (o * own) for o in outers)
        ]
        if not holding and not self.rows:  # it is split, as a length is into patches
            inside = [p for p in range(len(shape)) if before <= starts[p] < before * axis.old]
            inside = [p for p in inside if shape[p] > 1] or inside
            return [p for p in inside if entries[p] == -1] or inside[:1]
        # Of several axes of size 1 in a row, the result's nth stands for the input's nth.
        ones = len(list(itertools.takewhile(lambda n: n == 1, data.shape[: axis.position][::-1])))
        exact = [place for place in holding if shape[place] == own]
        exact = exact[min(ones, len(exact) - 1) :] + exact[: min(ones, len(exact) - 1)]
        # An axis that the result keeps whole, such as the features before a product, stays so.
        whole = {
            (math.prod(data.shape[:place]), size)
            for place, size in enumerate(data.shape)
            if place != axis.position
        }
        merging = sorted(
            (place for place in holding if place not in exact),
            key=lambda place: (entries[place] != -1, (starts[place], shape[place]) in whole),
        )
        return exact + merging

    def _reshape(self, shape: tuple[int, ...]) -> Option:
        data, entries = self._input(0), np.asarray(self._input(1).old).tolist()
        copies = not self.node.attributes.get_int("allowzero", 0)
        now = np.asarray(data.new).shape
        wrong = [
            Axis(place, old, new)
            for place, (entry, old, new) in enumerate(
                zip(entries, self.old_shape, shape, strict=True)
            )
            if entry != -1 and new != (now[place] if entry == 0 and copies else entry)
        ]
        if not wrong:
            return Option(shape=shape)
        if constant_of(self._value(1)) is None:
            return Option({1: partial(self._scaled, 1, wrong)}, {}, shape)
        # 0 and -1 are best: shape inference and ONNX Runtime's fusions can read a constant.
        computed = []
        for axis in sorted(wrong, key=lambda axis: entries[axis.position] != 0):
            if axis in data.axes and (copies or 0 not in entries):
                entries[axis.position] = 0
            elif -1 not in entries:
                entries[axis.position] = -1
            else:
                computed.append(axis)

        def target() -> ir.Value:
            sizes = list(entries)
            for axis in computed:
                build = self._entry if entries[axis.position] else self._copied_entry
                sizes[axis.position] = build(axis)
            return self._vector(sizes)

        return Option({1: target}, {} if copies else {"allowzero": 0}, shape)

    def _unscaled(self, rows: int) -> Iterator[Option]:
        """Undo `_scaled` where the sizes now grow by themselves, since another input was freed."""
        old, new = np.asarray(self._input(1).old), np.asarray(self._input(1).new)
        if old.shape == new.shape and (twice := (old > 0) & (new == old * rows**2)).any():

            def target() -> ir.Value:
                count = self._size(self.sources[0], self.old_size)
                scaled = self.op.Mul(self._value(1), np.where(twice, self.old_size, 1))
                return self.op.Div(scaled, self._vector([count if t else 1 for t in twice]))

            yield Option({1: target})

    def _entry(self, axis: Axis) -> ir.Value:
        return self._size(self._source(axis.old, axis.new), axis.old)

    def _copied_entry(self, axis: Axis) -> ir.Value:
        """Return the size that a Reshape's 0 copied, across a merge with the freed axis."""
        op, now = self.op, np.asarray(self._input(0).new).shape[axis.position]
        source = self._source(axis.old, axis.new if now == axis.old else now)
        copied = op.Gather(op.Shape(self._value(0)), [axis.position])
        factors = source.axis.old, self._size(source, source.axis.old)
        up, down = factors[::-1] if now == axis.old else factors
        return op.Div(op.Mul(copied, up), down)

    # Other operators that are told sizes

    def _resized(self, position: int) -> Iterator[Option]:
        kind, data, sizes = self.node.op_type, self._input(0), self._input(position)
        if not isinstance(sizes.old, np.ndarray) or sizes.is_fed or not sizes.is_same:
            return
        entries = sizes.old.ravel().tolist()
        follows: dict[int, int] = {}  # the axis of the data that each entry is about
        if kind == "Expand":
            follows = {n: n + len(data.shape) - len(entries) for n in range(len(entries))}
        elif kind in ("Resize", "Slice"):
            named = self._input(3).old if kind == "Slice" and self.inputs[3:] else None
            named = self.node.attributes.get_ints("axes") if named is None else named
            listed = range(len(entries)) if named is None else np.asarray(named).tolist()
            follows = {n: axis % len(data.shape) for n, axis in enumerate(listed)}
        growing = {axis.position: axis for axis in data.axes}
        own = [
            Axis(n, entry, entry * axis.new // axis.old)
            for n, entry in enumerate(entries)
            if (axis := growing.get(follows.get(n, -1))) and (kind == "Resize" or entry == axis.old)
        ]
        known = {s.axis.old: s.axis.new for s in reversed(self.sources) if s.axis.old > 1}
        alike = [Axis(n, int(e), known[e]) for n, e in enumerate(entries) if e in known]
        for axes in dict.fromkeys(map(tuple, (own, alike, *([a] for a in alike[:2])))):
            if axes:
                yield Option({position: partial(self._scaled, position, axes)})

    # Constants that were made for the old size

    def _alignments(self) -> Iterator[dict[int, list[Axis]]]:
        """Yield, for some operands, the axes that should grow as another operand's do."""
        kind = self.node.op_type
        pairs = {n: pair for n, pair in enumerate(self.inputs) if pair and pair.shape}
        growing = {a.position - len(pair.shape): a for pair in pairs.values() for a in pair.axes}
        if not growing or not (self.rows or kind in _BROADCASTING):
            return
        if kind in ("LSTM", "GRU", "RNN"):
            layout, batch = self.node.attributes.get_int("layout", 0), self.sources[0].axis
            yield {n: [batch._replace(position=0 if layout else a)] for n, a in _STATE_AXES.items()}
        if kind == "Concat":
            rank = len(self.old_shape)
            growing.pop(self.node.attributes.get_int("axis", 0) % rank - rank, None)
        yield {  # from the last axis on, as in broadcasting
            n: [
                a._replace(position=end + len(p.shape))
                for end, a in growing.items()
                if -end <= len(p.shape)
            ]
            for n, p in pairs.items()
        }
        if kind not in _BROADCASTING:
            yield {n: [axis._replace(position=0) for axis in growing.values()][:1] for n in pairs}

    def _repeated(self, axes: Mapping[int, Sequence[Axis]]) -> dict[int, Callable[[], ir.Value]]:
        """Return the operands that only repeat along those axes, made as long as they need."""
        found: dict[int, Callable[[], ir.Value]] = {}
        for position, wanted in axes.items():
            pair = self._input(position)
            grown = [axis.position for axis in pair.axes]
            short = [
                axis
                for axis in wanted
                if pair.shape[axis.position :][:1] == (axis.old,) and axis.position not in grown
            ]
            if short and not pair.is_fed and all(self._repeats(position, axis) for axis in short):
                found[position] = partial(
                    self._repeat, self._value(position), len(pair.shape), short
                )
        return found

    def _period(self, axis: Axis) -> int:
        return axis.old // self.old_size if self.rows else 1

    def _repeats(self, position: int, axis: Axis) -> bool:
        array, period = np.asarray(self._input(position).old), self._period(axis)
        # A bias or a scale that training left uniform is a weight all the same.
        is_weight = constant_of(self._value(position)) is not None and array.dtype.kind == "f"
        is_weight &= self.node.op_type != "Where"  # which fills a mask
        if not period or (is_weight and array.ndim < 3 and axis.old > period):
            return False
        array = np.moveaxis(array, axis.position, 0)
        return np.array_equal(array[period:], array[:-period])

    def _repeat(self, value: ir.Value, rank: int, axes: Sequence[Axis]) -> ir.Value:
        counts: list[int | ir.Value] = [1] * rank
        for axis in axes:
            if axis.old > (period := self._period(axis)):
                value = self.op.Slice(value, starts=[0], ends=[period], axes=[axis.position])
            counts[axis.position] = self._size(self._source(axis.old, axis.new), axis.old // period)
        is_merged = any(self._period(axis) > 1 for axis in axes)
        return (self.op.Tile if is_merged else self.op.Expand)(value, self._vector(counts))

    def _range(self, size: ir.Value, place: int, rank: int) -> ir.Value:
        """Return 0, 1, 2 and so on along one axis of a tensor."""
        numbers = self.op.Range(0, self.op.Squeeze(size, axes=[0]), 1)
        return self.op.Reshape(numbers, [-1] + [1] * (rank - place - 1))

    def _spread(self) -> dict[int, Callable[[], ir.Value]]:
        """Return the operands that spread a mask over a length, made as long as it is."""
        known = {s.axis.old: s.axis for s in reversed(self.sources) if s.axis.old > 1}
        axes = {
            n: [
                known[size]._replace(position=p)
                for p, size in enumerate(pair.shape)
                if size in known
            ]
            for n, pair in enumerate(self.inputs)
            if pair and len(pair.shape) > 2 and self.node.op_type in _BROADCASTING
        }
        return self._repeated(axes)

    def _positions(self) -> dict[int, Callable[[], ir.Value]]:
        """Return the operands that are a folded `arange(length)`, computed again."""
        known = {s.axis.old: s for s in reversed(self.sources) if s.axis.old > 2}
        found: dict[int, Callable[[], ir.Value]] = {}

        def counted(size: int, place: int, step: np.ndarray) -> ir.Value:
            return self.op.Mul(self._range(self._size(known[size], size), place, step.ndim), step)

        for position, value in enumerate(self.node.inputs):
            array = np.asarray(self._input(position).old)
            is_index = array.ndim > 1 or (position == 1 and "Gather" in self.node.op_type)
            if constant_of(value) is None or array.dtype != np.int64 or not is_index:
                continue
            for place in (place for place, size in enumerate(array.shape) if size in known):
                step, size = np.take(array, [1], place), array.shape[place]
                numbers = np.arange(size).reshape(-1, *[1] * (array.ndim - place - 1))
                if step.max() == 1 and np.array_equal(numbers * step, array):
                    found[position] = partial(counted, size, place, step)
        return found

    def _offset_indices(self) -> Iterator[Option]:
        """Indices such as `x[arange(batch), ...]` were folded into a constant."""
        kind, data, indices = self.node.op_type, self._input(0), self._input(1)
        batch = self.sources[0].axis
        axis = next(iter(data.axes), batch._replace(position=0))
        step, places = np.array(1), range(len(indices.shape))
        if kind != "Gather":
            step, places = (np.arange(indices.shape[-1]) == axis.position).astype(int), places[:-1]
        others = (
            self._repeated({0: [axis], 2: [batch._replace(position=0)]}) if self.inputs[2:] else {}
        )

        def offset(place: int) -> ir.Value:
            op, value = self.op, self._value(1)
            if self.old_size > 1 and not indices.axes:
                value = op.Slice(value, starts=[0], ends=[1], axes=[place])
            count = self._size(self.sources[0], self.old_size)
            rows = self._range(count, place, len(indices.shape))
            if axis.old > self.old_size:  # merged with an axis that may be freed as well
                size = op.Gather(op.Shape(self._value(0)), [axis.position])
                rows = op.Mul(rows, op.Div(size, count))
            return op.Add(value, op.Cast(op.Mul(rows, step), to=np.asarray(indices.old).dtype))

        for place in places:
            if indices.shape[place] == self.old_size:
                yield Option({1: partial(offset, place), **others})
