"""Free one axis, and accept the result only if running it agrees with the old net.

For a batch, each row must give what it gave alone. A length has no such reference: the net must
give what it did at the old length, and run at another.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from netwright._onnx import agreement, feeds
from netwright._onnx.distance import distance
from netwright._onnx.passes import forget_shapes
from netwright._onnx.runtime import Session
from netwright._onnx.walk import (
    ancestors,
    bodies,
    constant_of,
    copy_model,
    is_random,
    name_of,
)
from netwright.errors import GraphError
from netwright.graph._shapes.sizes import Pair
from netwright.graph._shapes.trace import NodeError, Tracer

Place = tuple[str, int]  # an input's name, and one of its axes

_PROBE_ROWS, _CHECK_ROWS = 3, 2
_EXACTLY = 1e-5


class MergeError(GraphError):
    """With the axis freed, the net would run, but a row's result would depend on other rows."""


class UncheckedError(GraphError):
    """The net does not run as it is, so nothing can be rewritten or checked."""


@dataclass(frozen=True)
class Request:
    """Axes that are to vary together under one name."""

    places: tuple[Place, ...]
    name: str
    old_size: int
    is_batch: bool
    wanted: int | None = None  # the size that a length will be fixed to
    sizes: Mapping[str, int] | None = None  # at which to run other free axes, by name


class Freed(NamedTuple):
    model: ir.Model
    is_rewritten: bool  # some node had to change
    doubtful: list[ir.Node]  # their constants may or may not have followed from the old length


def freed(model: ir.Model, request: Request) -> Freed:
    """Return a copy with the axes free. Other inputs follow if the net cannot run without that."""
    try:
        return _with_probes(model, request)
    except UncheckedError:
        raise
    except GraphError:
        if not model.functions:
            raise
    InlinePass()(inlined := copy_model(model))  # the size may be baked into a function
    return _with_probes(inlined, request)


def _with_probes(model: ir.Model, request: Request) -> Freed:
    size = request.old_size
    if probe := size * _PROBE_ROWS if request.is_batch else request.wanted:
        return _with_followers(model, request, probe)
    try:
        return _with_followers(model, request, 2 * size)
    except UncheckedError:
        raise
    except GraphError:
        if size > 3:  # a table of positions may allow only shorter inputs
            with contextlib.suppress(GraphError):
                return _with_followers(model, request, size // 2)
        raise


def _with_followers(model: ir.Model, request: Request, probe: int) -> Freed:
    outcome = _attempt(model, request, probe)
    while isinstance(outcome, _Failure):
        for place in outcome.followers:
            wider = replace(request, places=(*request.places, place))
            other = _attempt(model, wider, probe)
            if not isinstance(other, _Failure) or other.is_past(outcome):
                outcome, request = other, wider
                break
        else:
            raise outcome.error
    return outcome


@dataclass
class _Failure:
    error: GraphError
    step: int  # how many of the old nodes come before the failing one
    followers: list[Place]

    def is_past(self, other: "_Failure") -> bool:
        is_nearer = self.step == other.step and 0 < len(self.followers) < len(other.followers)
        return self.step > other.step or is_nearer


def _attempt(model: ir.Model, request: Request, probe: int) -> Freed | _Failure:
    before = copy_model(model)
    forget_shapes(before)
    _declare(before, request.places, request.old_size, request.sizes or {})
    try:
        trial = agreement.first_run(before)
    except GraphError as error:
        raise UncheckedError(
            f"freeing an axis is checked by running the net, and that fails as it is: "
            f"{str(error).rstrip('.')}. Export the model again with a dynamic axis."
        ) from None
    after = copy_model(model)
    forget_shapes(after)
    _declare(after, request.places, request.name, {})
    order = list(after.graph)
    try:
        return _Run(after, model, trial, request).free(probe)
    except NodeError as error:
        step = next((n for n, node in enumerate(order) if _holds(node, error.node)), len(order))
        return _Failure(_refusal(error, request), step, _followers(error, after, request))


def _holds(node: ir.Node, inner: ir.Node) -> bool:
    return node is inner or any(inner in body.all_nodes() for body in bodies(node))


def _declare(
    model: ir.Model, places: Sequence[Place], size: int | str, others: Mapping[str, int]
) -> None:
    for value in feeds.real_inputs(model):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if (value.name, axis) in places else others.get(str(dim), dim)
                for axis, dim in enumerate(value.shape)
            )


@dataclass
class _Run:
    model: ir.Model
    original: ir.Model
    trial: agreement.Trial
    request: Request

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(1)
        self._axes: dict[str, list[int]] = {}
        for name, axis in self.request.places:
            self._axes.setdefault(name, []).append(axis)

    def free(self, size: int) -> Freed:
        request, old = self.request, self.trial.batch
        rows = size // request.old_size if request.is_batch else None
        new = self._joined([*self._others(rows - 1), old]) if rows else self._resized(size)
        values = {name_of(value): value for value in self.model.graph.inputs}
        inputs = {
            values[name]: Pair(old[name], new[name], True, name in self._axes)
            for name in dict.fromkeys((*self._axes, *old))
        }
        tracer = Tracer(self.model, request.old_size, rows)
        outputs = tracer.run(inputs)
        if stuck := [node for node, is_stuck in tracer.stuck.items() if is_stuck]:
            raise GraphError(
                f"{stuck[0].op_type} node {stuck[0].name!r} reads the last position of the old "
                "length by its number, as an unrolled loop does, and would miss later ones. Keep "
                "the size, or export the model again with a dynamic axis."
            )
        session = agreement.seeded_session(self.model)
        self._check_old_size(session)
        if rows:
            self._check_rows(session, outputs, tracer.mixing)
        elif self._keeps_rows_apart(session, old) and not self._keeps_rows_apart(session, new):
            raise GraphError(
                "at another length the rows of a batch would mix, since the old length is baked "
                "into an index. Export the model again with a dynamic axis."
            )
        for value, original in zip(
            self.model.graph.outputs, self.original.graph.outputs, strict=True
        ):
            value.shape = self._shape(original.shape, outputs[value], size)
        doubtful = [node for node, is_doubtful in tracer.doubtful.items() if is_doubtful]
        return Freed(self.model, tracer.has_rewritten, doubtful)

    def _others(self, count: int) -> list[feeds.Batch]:
        """Return batches like the trial's, with other contents in the freed inputs."""
        shapes = {name: array.shape for name, array in self.trial.batch.items()}
        drawn = [self.trial.recipe.batch(self.model, self._rng, shapes) for _ in range(count)]
        return [self.trial.batch | {n: b[n] for n in self._axes} for b in drawn if b is not None]

    def _joined(self, batches: Sequence[feeds.Batch]) -> feeds.Batch:
        return batches[0] | {
            name: np.concatenate([batch[name] for batch in batches], axes[0])
            for name, axes in self._axes.items()
        }

    def _resized(self, size: int) -> feeds.Batch:
        shapes = {
            name: [
                size if axis in self._axes.get(name, ()) else n for axis, n in enumerate(a.shape)
            ]
            for name, a in self.trial.batch.items()
        }
        if (drawn := self.trial.recipe.batch(self.model, self._rng, shapes)) is None:
            raise GraphError(f"inputs with {size:,} there are too large to try. Choose fewer.")
        return self.trial.batch | {name: drawn[name] for name in self._axes}

    def _check_old_size(self, session: Session) -> None:
        close = agreement.tolerance(self.model)
        for name, actual in session.run(self.trial.batch).items():
            if distance(self.trial.results[name], actual) > close:
                raise GraphError(
                    f"output {name!r} would change. Export with a dynamic axis instead."
                )

    def _keeps_rows_apart(self, session: Session, batch: feeds.Batch) -> bool:
        """Say whether the last row of a batch that is free already gives what it gives alone."""
        last = {
            name_of(value): batch[name_of(value)][-1:]
            for value in feeds.real_inputs(self.model)
            if value.shape
            and not isinstance(value.shape[0], int)
            and value.shape[0] != self.request.name
        }
        with contextlib.suppress(GraphError, TypeError, IndexError):
            whole, alone = (
                (session.run(batch | change) for change in ({}, last)) if last else ({}, {})
            )
            apart = [distance(whole[name][-1:], array) for name, array in alone.items()]
            return bool(apart) and max(apart) <= agreement.tolerance(self.model)
        return False

    def _check_rows(
        self, session: Session, outputs: Mapping[ir.Value, Pair], mixing: Sequence[ir.Node]
    ) -> None:
        """Run both nets whole, at a size and on inputs that the rewrites were not chosen for."""
        close = agreement.tolerance(self.model)
        draws = any(is_random(self.model, node) for node in self.model.graph)
        batches = self._others(_CHECK_ROWS)
        alone = [self.trial.session.run(batch) for batch in batches]
        together: agreement.Results = {}
        with contextlib.suppress(GraphError):
            together = session.run(self._joined(batches))
        for value, pair in outputs.items():
            name, above = name_of(value), {v.producer() for v in ancestors([value])}
            limit = _EXACTLY if pair.is_mixed else np.inf if draws else close
            if pair.is_freed and not self._are_rows(
                together.get(name), [r[name] for r in alone], limit
            ):
                culprit = next((node for node in mixing if node in above), None)
                raise NodeError(culprit or _first_merge(value) or self.model.graph[-1])

    def _are_rows(self, whole: object, rows: Sequence[object], close: float) -> bool:
        """Say whether a result is the rows' own, along its first axis or one of the old size."""
        if isinstance(whole, list) and all(isinstance(row, list) for row in rows):
            lists: list[list[object]] = rows  # type: ignore[assignment]
            if all(len(row) == len(whole) for row in lists):
                return all(self._are_rows(w, r, close) for w, *r in zip(whole, *lists, strict=True))
            return distance([item for row in lists for item in row], whole) <= close
        if not isinstance(whole, np.ndarray):
            return False
        arrays = [np.asarray(row) for row in rows]
        for axis, size in enumerate(arrays[0].shape):
            with contextlib.suppress(ValueError):
                expected = np.concatenate(arrays, axis)
                is_rows = size == self.request.old_size or not axis
                if is_rows and expected.shape == whole.shape and distance(expected, whole) <= close:
                    return True
        return False

    def _shape(self, declared: ir.Shape | None, pair: Pair, size: int) -> ir.Shape | None:
        if declared is None or not isinstance(pair.old, np.ndarray):
            return None
        dims = (
            list(declared)
            if len(declared) == pair.old.ndim
            else [ir.SymbolicDim(None)] * pair.old.ndim
        )
        for axis in pair.axes:
            is_own = axis[1:] == (self.request.old_size, size)
            dims[axis.position] = ir.SymbolicDim(self.request.name if is_own else None)
        return ir.Shape(dims)


def _first_merge(value: ir.Value) -> ir.Node | None:
    """Return the nearest node that rearranges an output, or else its producer."""
    node = value.producer()
    while node is not None and node.op_type not in ("Reshape", "Flatten", "Concat"):
        node = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    return node or value.producer()


def _followers(error: NodeError, model: ir.Model, request: Request) -> list[Place]:
    """Return the axes of other inputs that the failing node may need to vary too."""
    above, axis = ancestors(error.fixed), request.places[0][1]
    taken = {name for name, _ in request.places}
    found = [
        (name_of(value), position)
        for value in feeds.real_inputs(model)
        if value in above and value.name not in taken
        for position, dim in enumerate(value.shape or ())
        if dim == request.old_size
    ]
    return sorted(found, key=lambda place: place[1] != axis)


def _refusal(error: NodeError, request: Request) -> GraphError:
    node, (name, axis) = error.node, request.places[0]
    where, what = f"{node.op_type} node {node.name!r}", f"axis {axis} of {name!r}"
    weights = [
        f"{value.name!r} {list(tensor.shape.numpy())}"
        for value in error.fixed
        if (tensor := constant_of(value)) is not None and tensor.size > 1
    ]
    if not error.reason and node.op_type == "Squeeze" and not any(node.inputs[1:]):
        return MergeError(
            f"{where} drops every axis of size 1, so it drops {what} only for a batch of one. "
            "Swap it for one that names its axes, with net.replace."
        )
    if not error.reason:
        return MergeError(
            f"{where} would merge the rows of a batch along {what}, so that a row no longer gives "
            "what it gave alone. Keep the size, or export the model again with a dynamic batch. If "
            "the axis is a length and no batch, name it 'length'."
        )
    reason = re.split(r"Status Message: |was false\. |the net: ", error.reason)[-1]
    cause = f"its constant {weights[0]} fixes" if weights else "it fixes"
    return GraphError(
        f"{where} does not run at another size: {cause} {what} at {request.old_size} "
        f"({reason[:300].rstrip('. ')}). Keep the size, or export again with a dynamic axis."
    )
