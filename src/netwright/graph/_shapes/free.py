"""Free one axis, together with those of other inputs that the net cannot run without."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx import agreement, feeds
from netwright._onnx.distance import distance
from netwright._onnx.passes import forget_shapes
from netwright._onnx.walk import (
    ancestors,
    copy_model,
    is_random,
    name_of,
    opset_of,
    reads,
    values_of,
)
from netwright._wording import count_text
from netwright.errors import GraphError
from netwright.graph._shapes import rows
from netwright.graph._shapes.doubts import Doubt, Doubts
from netwright.graph._shapes.sizes import Inputs, Origin, Pair
from netwright.graph._shapes.statements import FIXED, is_named
from netwright.graph._shapes.trace import NodeError, Tracer

Place = tuple[str, int]  # an input's name, and one of its axes

_DOUBTS_SHOWN = 8


class WrongResultError(GraphError):
    """With the axis freed, the net would run, but might give wrong results."""


class UncheckedError(GraphError):
    """The net does not run as it is, so nothing can be rewritten or checked."""


@dataclass(frozen=True)
class Request:
    """Axes that are to vary together under one name."""

    places: tuple[Place, ...]
    name: str
    old_size: int
    is_length: bool
    wanted: int | None  # the size that it will be fixed to
    sizes: Mapping[str, int]  # at which to run other free axes, by name
    stated: Sequence[str]  # the names of constants and nodes that are beyond doubt

    @property
    def is_batch(self) -> bool:
        """A length of 1 shows nothing of how positions meet, so then they may not."""
        return not self.is_length or self.old_size == 1

    def states(self, item: ir.Value | ir.Node) -> bool:
        return is_named(name_of(item), self.stated)

    def __str__(self) -> str:
        return "axis {1} of {0!r}".format(*self.places[0])


class _Failure(NamedTuple):
    error: GraphError
    step: int  # how many of the old nodes come before the failing one
    followers: list[Place]


def freed(model: ir.Model, request: Request) -> ir.Model:
    """Return a copy with the axes free."""
    size = request.old_size
    # An odd length tells sizes apart that an even one does not, but a net may need multiples, and
    # a table of positions may allow only shorter inputs.
    probes = [2 * size + 1, 2 * size, size // 2] if size > 3 else [2 * size + 1, 2 * size]
    if request.is_batch:
        probes = [size + 2]
    elif request.wanted:
        probes = [request.wanted]
    for probe in probes:
        outcome = _with_followers(model, request, probe)
        if isinstance(outcome, ir.Model):
            return outcome
        error = outcome.error
    raise error


def _with_followers(model: ir.Model, request: Request, probe: int) -> ir.Model | _Failure:
    outcome = _attempt(model, request, probe)
    while isinstance(outcome, _Failure):
        for place in outcome.followers:
            wider = replace(request, places=(*request.places, place))
            other = _attempt(model, wider, probe)
            if isinstance(other, ir.Model) or _is_past(other, outcome):
                outcome = other
                request = wider
                break
        else:
            break
    return outcome


def _is_past(failure: _Failure, other: _Failure) -> bool:
    is_nearer = failure.step == other.step and 0 < len(failure.followers) < len(other.followers)
    return failure.step > other.step or is_nearer


def _attempt(model: ir.Model, request: Request, probe: int) -> ir.Model | _Failure:
    before = _declared(model, request.places, request.old_size, request.sizes)
    try:
        trial = agreement.first_run(before)
    except GraphError as error:
        raise UncheckedError(
            f"freeing an axis needs a run of the net, and that fails as it is: "
            f"{str(error).rstrip('.')}. Export the model again with a dynamic axis."
        ) from None
    after = _declared(model, request.places, request.name, {})
    order = list(after.graph.all_nodes())
    larger = _resized(after, trial, request.places, probe)
    doubts = Doubts(request.is_length)
    stated = {value for value in values_of(after.graph) if request.states(value)}
    stated.update(value for node in order if request.states(node) for value in reads(node))
    tracer = Tracer(after, doubts, stated, is_batch=request.is_batch)
    try:
        outputs = tracer.run(_inputs(after, trial.batch, larger, request))
        for value, pair in outputs.items():
            if request.is_batch and not rows.is_result(pair):
                raise NodeError(value.producer() or order[-1], "", {})
    except NodeError as error:
        refusal = _refusal(error, request, opset_of(model))
        return _Failure(refusal, order.index(error.node), _followers(error, after, request))
    if unsettled := [d for d in doubts if not (request.states(d.holder) or request.states(d.node))]:
        raise _doubting(unsettled, request)
    _try_to_refute(after, trial, larger, outputs, request)
    for value, original in zip(after.graph.outputs, model.graph.outputs, strict=True):
        value.shape = _shape(original.shape, outputs[value], request, probe)
    return after


def _declared(
    model: ir.Model, places: Sequence[Place], size: int | str, others: Mapping[str, int]
) -> ir.Model:
    """Return a copy that declares no sizes but those of its inputs, some of which are new."""
    copy = copy_model(model)
    forget_shapes(copy)
    for value in feeds.real_inputs(copy):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if (value.name, axis) in places else others.get(str(dim), dim)
                for axis, dim in enumerate(value.shape)
            )
    return copy


def _resized(
    model: ir.Model, trial: agreement.Trial, places: Sequence[Place], size: int
) -> feeds.Batch:
    """Return the trial's inputs, with new ones of another size for those that are freed."""
    shapes = {
        name: [size if (name, axis) in places else own for axis, own in enumerate(array.shape)]
        for name, array in trial.batch.items()
    }
    if (drawn := trial.recipe.batch(model, np.random.default_rng(1), shapes)) is None:
        raise GraphError(f"inputs with {size:,} there are too large to try. Choose fewer.")
    return trial.batch | {name: drawn[name] for name, _ in places}


def _inputs(
    model: ir.Model, old: feeds.Batch, new: feeds.Batch, request: Request
) -> dict[ir.Value, Pair]:
    """Return the inputs at both sizes, the freed ones first. The rows of a batch are all equal."""
    values = {name_of(value): value for value in model.graph.inputs}
    pairs = {}
    for name, axis in request.places:
        before = old[name]
        after = new[name]
        if request.is_batch:
            before, after = (old[name].take([0] * a.shape[axis], axis) for a in (before, after))
        pairs[values[name]] = Pair(before, after, Origin.FREED)
    for name, array in old.items():
        pairs.setdefault(values[name], Pair(array, array, Origin.FED))
    return pairs


def _try_to_refute(
    model: ir.Model,
    trial: agreement.Trial,
    larger: feeds.Batch,
    outputs: Mapping[ir.Value, Pair],
    request: Request,
) -> None:
    """Run the whole net: it must give what it gave, and so must the last rows of a batch."""
    session = agreement.seeded_session(model)
    results = session.run(trial.batch)
    comparisons = [(name, trial.results[name], results[name]) for name in results]
    draws = any(is_random(model, node) for node in model.graph)
    if request.is_batch and not draws and not request.stated:
        last = range(-request.old_size, 0)
        alone = larger | {name: larger[name].take(last, axis) for name, axis in request.places}
        runs = trial.session.run(alone), session.run(larger)
        for value, pair in outputs.items():
            if pair.origin is Origin.FREED and pair.axes and isinstance(pair.old, np.ndarray):
                before, after = (rows.by_row(run[name_of(value)], pair.axes[0]) for run in runs)
                comparisons.append((name_of(value), before[last], after[last]))
    for name, expected, actual in comparisons:
        if distance(expected, actual) > agreement.tolerance(model):
            raise WrongResultError(
                f"output {name!r} would change. Export the model again with a dynamic axis."
            )


def _shape(declared: ir.Shape | None, pair: Pair, request: Request, probe: int) -> ir.Shape | None:
    if declared is None or not isinstance(pair.old, np.ndarray):
        return None
    dims: list[int | ir.SymbolicDim | str | None] = list(declared)
    if len(dims) != pair.old.ndim:
        dims = [None] * pair.old.ndim
    for axis in pair.axes:
        dims[axis.position] = request.name if axis.growth == (request.old_size, probe) else None
    return ir.Shape(dims)


def _followers(error: NodeError, model: ir.Model, request: Request) -> list[Place]:
    """Return the axes of other inputs that the failing node may need to vary too."""
    above = ancestors(value for value, pair in error.operands.items() if not pair.axes)
    taken = {name for name, _ in request.places}
    found = [
        (name_of(value), position)
        for value in feeds.real_inputs(model)
        if value in above and value.name not in taken
        for position, dim in enumerate(value.shape or ())
        if dim == request.old_size
    ]
    return sorted(found, key=lambda place: place[1] != request.places[0][1])


def _doubting(doubts: Sequence[Doubt], request: Request) -> GraphError:
    distinct = list({doubt.holder: doubt for doubt in doubts}.values())
    listed = "; ".join(map(str, distinct[:_DOUBTS_SHOWN]))
    if more := len(distinct[_DOUBTS_SHOWN:]):
        listed += f"; and {count_text(more, 'other')}"
    return WrongResultError(
        f"{request} is {request.old_size}, which these constants may have been computed from: "
        f"{listed}. {_how_to_state(name_of(distinct[0].holder), request)}"
    )


def _how_to_state(name: str, request: Request) -> str:
    formula = f"such as '{request.name} - 1'"
    if not request.name.isidentifier():
        formula = "in a name that you first give the axis"
    return (
        f"Say what each is, as in constants={{{name!r}: {FIXED!r}}} or with a formula "
        f"{formula} (--constant NAME=FORMULA on the command line). Or export the model again "
        "with a dynamic axis."
    )


def _refusal(error: NodeError, request: Request, opset: int) -> GraphError:
    node = error.node
    where = f"{node.op_type} node {node.name!r}"
    if not error.reason:
        if node.op_type == "Squeeze" and not any(node.inputs[1:]):
            return WrongResultError(
                f"{where} drops every axis of size 1, so it drops {request} only for a batch of "
                "one. Swap it for one that names its axes, with net.replace."
            )
        inputs = Inputs.of(node, error.operands)
        is_known = not error.operands or rows.is_known(node, inputs, opset)
        remedy = "If the axis is a length and no batch, name it 'length'"
        if request.is_length:
            remedy = "A length of 1 hides masks and positions; one of 2 or more can be freed"
        return WrongResultError(
            f"{where} {'would' if is_known else 'may'} merge the rows of a batch along {request}, "
            "so that a row no longer gives what it gave alone. Keep the size, or export the model "
            f"again with a dynamic axis. {remedy}."
        )
    reason = re.split(r"Status Message: |was false\. |the net: ", error.reason)[-1][:300]
    fixed = [item for item in error.operands.items() if item[1].origin is Origin.FILE]
    cause = "it"
    remedy = "Keep the size, or export the model again with a dynamic axis."
    if fixed:
        value, pair = fixed[0]
        cause = f"its constant {value.name!r} {list(pair.shape)}"
        if np.asarray(pair.old).dtype.kind == "i" and len(pair.shape) < 2:
            cause = f"its constant {value.name!r} = {pair.numbers[:8]}"
            remedy = _how_to_state(name_of(value), request)
    return GraphError(
        f"{where} does not run at another size: {cause} fixes {request} at {request.old_size} "
        f"({reason.rstrip('. ')}). {remedy}"
    )
