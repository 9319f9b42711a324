"""Find the paths that a module takes at different sizes, by following the guards of its traces.

Where a guard fails and the module takes the input, it is traced again. What stays uncovered makes
the file fail, so this search decides how much a file accepts, and never whether it is right.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import onnx_ir as ir
import sympy
from sympy.logic.boolalg import Boolean

from netwright._onnx.walk import ancestors
from netwright.errors import ExportError
from netwright.exporter._capture._torch._sizes import _axes, _branches
from netwright.exporter._capture._torch._sizes._axes import Axis, Batch, Sizes
from netwright.exporter._capture._torch._sizes._conditions import bound, computed, is_exhaustive
from netwright.exporter._capture._torch._sizes._guards import Guards, evaluated, holds
from netwright.exporter._capture._torch._state import takes
from netwright.exporter._capture._torch._trace import Traced, Tracer

Matters = Callable[[Mapping[str, int]], bool]

_MOST_PATHS = 8
_TRIES = 4  # sizes that break the same guards, before the module is taken to reject them all
# The module is not run on inputs above these, which might not fit in memory.
_LONGEST_AXIS = 1200
_MOST_ELEMENTS = 1 << 24


class Paths:
    """The paths for all `samples`, and for as many other sizes as can be traced.

    `matters` gets sizes by their labels, and says whether to look for a path there. `gaps` tells
    where the module takes an input and the file will not.
    """

    def __init__(self, tracer: Tracer, samples: Sequence[Batch], matters: Matters | None) -> None:
        self._tracer = tracer
        self._axes = axes = tracer.axes
        self._takes = partial(takes, tracer.call)
        self._matters = matters or (lambda sizes: True)
        self.gaps: list[str] = []
        example = _axes.traceable(samples, axes)
        sizes = _axes.sizes_of(example, axes)
        self.first = tracer.trace(example, sizes)
        self.traced = [self.first]
        guards = self.first.guards
        guards.require_dynamic(axes, sizes)
        tied = dict(guards.ties.values())
        pinned = {axis.symbol for axis in axes if guards.pins(axis, sizes)}
        free = [axis for axis in axes if not pinned & {axis.symbol, tied.get(axis.symbol)}]
        self._groups = _axes.groups(free, samples)
        self._require_other_sizes(samples)
        for batch in samples:
            if not self._covers(_axes.sizes_of(batch, axes)):
                self._add(self.first, _axes.sizes_of(batch, axes), batch)
        self._explore()

    def labelled(self, sizes: Sizes) -> dict[str, int]:
        return {axis.label: sizes[axis.symbol] for axis in self._axes}

    def probes(self) -> list[Batch]:
        """Return batches to compare on: for each path, at size 1, and near the example."""
        points = [path.sizes for path in self.traced]
        ones = start = self.first.sizes
        for group in self._groups:
            size = start[group[0].symbol]
            points += [self._moved(start, group, n) for n in {1, size - 1, size + 1, 2 * size}]
            ones = self._moved(ones, group, 1)
        distinct = {
            tuple(sizes.values()): sizes for sizes in (*points, ones) if all(sizes.values())
        }
        batches = (self._batch(sizes) for sizes in distinct.values() if self._covers(sizes))
        return [batch for batch in batches if batch is not None]

    def joined(self, outputs: Collection[str], *, checks_ties: bool = True) -> ir.Model:
        """Return one model of all paths, whose `outputs` fail on sizes that none covers.

        Axes of one label are equal by declaration, and so are all ties without `checks_ties`.
        """
        firsts = {axis.label: axis.symbol for axis in reversed(self._axes)}
        known: dict[sympy.Symbol, object] = {}
        for axis in self._axes:
            size = _axes.declared_size(self.first.model, axis)
            known[axis.symbol] = (
                sympy.Integer(size) if isinstance(size, int) else firsts[axis.label]
            )

        def condition(path: Traced) -> Boolean:
            # An input that only other outputs need, such as labels, may be dropped from the file.
            graph = path.model.graph
            needed = ancestors(value for value in graph.outputs if value.name in outputs)
            others = ancestors(graph.outputs) - needed
            spare = {
                axis.symbol
                for axis in self._axes
                if graph.inputs[axis.input] in others and not path.guards.pins(axis, path.sizes)
            }
            kept = [guard for guard in path.guards.operators if not guard.free_symbols & spare]
            ties = {} if checks_ties else dict(path.guards.ties.values())
            return sympy.And(*path.guards.own, *kept).xreplace(ties).xreplace(known)

        model = self.first.model
        conditions = list(map(condition, self.traced))
        for path, test in zip(self.traced[1:], conditions[1:], strict=True):
            self._untie(path.model)
            _branches.merge(model, path.model, partial(computed, test, model.graph, self._axes))
        if not is_exhaustive(covered := sympy.Or(*conditions)):
            bound(model.graph, covered, self._axes, outputs)
        _branches.make_names_unique(model)
        return model

    def _untie(self, other: ir.Model) -> None:
        """Give each axis its own label again, if the first path ties it and the other does not."""
        for axis in self._axes:
            value = self.first.model.graph.inputs[axis.input]
            is_free = not isinstance(_axes.declared_size(self.first.model, axis), int)
            if is_free and str(_axes.declared_size(other, axis)) == axis.label:
                value.shape = ir.Shape(value.shape or ())
                value.shape[axis.number] = axis.label

    def _covers(self, sizes: Sizes) -> bool:
        return any(not path.guards.broken(sizes) for path in self.traced)

    def _require_other_sizes(self, samples: Sequence[Batch]) -> None:
        """Refuse an axis that has to be dynamic, if the operators or the module allow one size."""
        first = self.first
        operators = Guards([], first.guards.operators)
        for group in self._groups:
            axis = group[0]
            size = first.sizes[axis.symbol]
            others = [s for s in self._neighbours(first, group) if s[axis.symbol] not in (0, size)]
            if not axis.required or not others:
                continue
            is_free = any(not operators.broken(sizes) for sizes in others)
            varies = any(axis.size(batch) != size for batch in samples)
            near = (
                self._batch(self._moved(first.sizes, group, n))
                for n in {max(size - 1, 2), size + 1, 2 * size} - {size}
            )
            if not is_free or not (varies or any(b is None or self._takes(b) for b in near)):
                raise _axes.fixed_size(axis, size)

    def _explore(self) -> None:
        tries: Counter[tuple[Boolean, ...]] = Counter()
        for base in self.traced:  # it grows meanwhile
            for sizes in (s for group in self._groups for s in self._neighbours(base, group)):
                if self._covers(sizes) or not self._matters(self.labelled(sizes)):
                    continue
                broken = tuple(guard for path in self.traced for guard in path.guards.broken(sizes))
                is_own = not all(holds(guard, sizes) for guard in base.guards.own)
                if tries[broken] >= _TRIES or not (is_own or all(sizes.values())):
                    continue
                tries[broken] += 1
                batch = self._batch(sizes)
                if not (is_own if batch is None else self._takes(batch)):
                    continue
                tries[broken] = _TRIES
                try:
                    if len(self.traced) >= _MOST_PATHS:
                        raise ExportError(f"it has more than {_MOST_PATHS} paths.")
                    self._add(base, sizes, batch)
                except ExportError as error:
                    self._note_gap(base, sizes, error)

    def _add(self, base: Traced, sizes: Sizes, batch: Batch | None) -> None:
        """Trace the path at `sizes`: on the example if its operators allow, or else on `batch`."""
        failure = ExportError(f"no trace of the module holds at the sizes {dict(sizes)}.")
        is_own = not all(holds(guard, sizes) for guard in base.guards.own)
        for example in filter(None, [base.example if is_own else None, batch]):
            try:
                path = self._tracer.trace(_axes.resized(example, {}), sizes)
                _require_same_types(self.first.model, path.model)
            except ExportError as error:
                failure = error
                continue
            if not path.guards.broken(sizes):
                self.traced.append(path)
                return
        raise failure

    def _note_gap(self, base: Traced, sizes: Sizes, error: ExportError) -> None:
        where = ", ".join(f"{s} = {n}" for s, n in sizes.items() if n != base.sizes[s])
        if len(self.gaps) < 2:
            self.gaps.append(
                f"the file fails at sizes such as {where}, where the module takes another path "
                f"that could not be exported: {error}"
            )

    def _neighbours(self, path: Traced, group: Sequence[Axis]) -> Iterator[Sizes]:
        """Yield the path's sizes with those of a group changed, the nearest first."""
        size = path.sizes[group[0].symbol]
        guards = (*path.guards.own, *path.guards.operators)
        symbols = {axis.symbol for axis in group}
        numbers = {n for g in guards if g.free_symbols & symbols for n in g.atoms(sympy.Integer)}
        marks = {size, *path.sizes.values(), *(abs(int(number)) for number in numbers)}
        tried = {
            *range(34),
            *(2**n for n in range(18)),
            *(m + d for m in marks for d in (-1, 0, 1)),
        }
        for other in sorted(tried - {-1}, key=lambda other: (abs(other - size), other)):
            yield self._moved(path.sizes, group, other)

    def _moved(self, sizes: Sizes, group: Sequence[Axis], size: int) -> Sizes:
        moved = {**sizes, **{axis.symbol: size for axis in group}}
        for symbol, formula in self.first.guards.ties.values():
            moved[symbol] = max(int(evaluated(formula, moved)), 0)
        return moved

    def _batch(self, sizes: Sizes) -> Batch | None:
        """Return a batch of these sizes, unless it would be too large to run."""
        first = self.first
        growth = {axis: sizes[axis.symbol] / (first.sizes[axis.symbol] or 1) for axis in self._axes}
        elements = sum(tensor.numel() for tensor in first.example) * max(growth.values(), default=1)
        longest = max((sizes[axis.symbol] for axis in growth if growth[axis] > 2), default=0)
        if longest > _LONGEST_AXIS or (longest and elements > _MOST_ELEMENTS):
            return None
        return _axes.resized(first.example, {axis: sizes[axis.symbol] for axis in self._axes})


def _require_same_types(first: ir.Model, other: ir.Model) -> None:
    for old, new in zip(first.graph.outputs, other.graph.outputs, strict=True):
        if old.dtype != new.dtype:
            raise ExportError(
                f"the module returns {old.name!r} as {old.dtype} at some sizes and as {new.dtype} "
                "at others. Give it one dtype."
            )
