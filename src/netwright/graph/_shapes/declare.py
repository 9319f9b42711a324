"""Give an input a new shape. Axes of one name are one size, so other inputs with it change too."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from netwright._onnx import agreement, feeds, inference, types
from netwright._onnx.index import keep_given_names
from netwright._onnx.passes import inline, rename_axes
from netwright._onnx.walk import Dim, constant_of, copy_model, dims_of, name_of, values_of
from netwright.errors import GraphError
from netwright.graph._shapes import statements
from netwright.graph._shapes.free import Place, Request, freed

Dims = Sequence[Dim]

_LENGTH = re.compile(r"seq|len|time|frame|step|token|height|width|^[STLHW]$", re.IGNORECASE)
_TEMPORARY = "free axis "


def with_shape(
    model: ir.Model, name: str, dims: Dims, constants: statements.Statements | None = None
) -> ir.Model:
    """Return a copy in which an input has that shape.

    Needs: to free an axis, a model that runs on made-up inputs. Changes: nothing.
    """
    result = copy_model(model)
    keep_given_names(result)
    value = _input(result, name)
    old = dims_of(value)
    if value.shape is not None and len(old) != len(dims):
        raise GraphError(
            f"it has {len(old)} axes, and the new shape has {len(dims)}. To change the rank, "
            "use replace_input."
        )
    fixed = [n for n, size in enumerate(old) if isinstance(size, int) and size != dims[n]]
    if fixed:
        inline(result)  # the size may be baked into a function
    named = {str(dims[n]): (value, n) for n in fixed if isinstance(dims[n], str)}
    stated = statements.apply(result, constants, named) if constants else []
    # First name each axis that changes, freeing it if it was fixed. Then rename or fix the names.
    goals: dict[str, Dim] = {}
    sizes: dict[str, int] = {}
    # The batch goes last, so that a doubt about a length names a constant that the user can see.
    for axis in reversed(range(len(old))):
        now = dims_of(_input(result, name))[axis]
        if isinstance(now, int) and now != dims[axis]:
            request = _request(result, name, axis, dims, sizes, stated)
            result = _freed(result, request)
            goals[request.name] = dims[axis]
            if request.is_length:
                sizes[request.name] = now
        elif isinstance(now, str) and now:
            # A name that stands for two sizes of this input is given up.
            goals[now] = dims[axis] if goals.get(now, dims[axis]) == dims[axis] else None
    before = copy_model(result)
    _rename(result, goals)
    _input(result, name).shape = ir.Shape(dims)
    _infer_outputs(before, result)
    agreement.check_loads(result, model)
    if not old or any(isinstance(dim, int) and dim != old[n] for n, dim in enumerate(dims)):
        agreement.check_loads(result, before, test=agreement.first_run)
    return result


def _rename(model: ir.Model, goals: Mapping[str, Dim]) -> None:
    """Rename axes throughout. Other inputs keep a name that one of them gives up."""
    kept = {name for name, goal in goals.items() if goal is None and _TEMPORARY not in name}
    inputs = {value: dims_of(value) for value in feeds.real_inputs(model)}
    rename_axes(model, goals)
    for value, old in inputs.items():
        if not kept.isdisjoint(old):
            value.shape = ir.Shape(dim if dim in kept else goals.get(str(dim), dim) for dim in old)


def _input(model: ir.Model, name: str) -> ir.Value:
    return next(value for value in model.graph.inputs if value.name == name)


def _request(
    model: ir.Model,
    name: str,
    axis: int,
    dims: Dims,
    sizes: Mapping[str, int],
    stated: Sequence[str],
) -> Request:
    shape = dims_of(_input(model, name))
    dim = dims[axis]
    size = shape[axis]
    assert isinstance(size, int)
    if not size:
        raise GraphError(
            f"axis {axis} is empty, so running the net tells nothing. Export it again."
        )
    is_length = isinstance(dim, str) and bool(_LENGTH.search(dim)) and "batch" not in dim.lower()
    is_batch = (axis == 0 or size == 1 or "batch" in str(dim).lower()) and not is_length
    places: list[Place] = [(name, axis)]
    if isinstance(dim, str) and dim:
        places += [(name, n) for n in range(axis) if (dims[n], shape[n]) == (dim, size)]
        places += _axes(model, dim)
    is_batch &= len({place[0] for place in places}) == len(places)
    label = dim if isinstance(dim, str) and dim else f"{_TEMPORARY}{axis}"
    wanted = dim if isinstance(dim, int) else None
    return Request(tuple(places), label, size, not is_batch, wanted, dict(sizes), stated)


def _axes(model: ir.Model, dim: int | str) -> list[Place]:
    return [
        (name_of(value), axis)
        for value in feeds.real_inputs(model)
        for axis, own in enumerate(dims_of(value))
        if own == dim
    ]


def _freed(model: ir.Model, request: Request) -> ir.Model:
    try:
        return freed(model, request)
    except GraphError:
        # Other inputs may have been given the wanted size already, by an earlier call.
        name, axis = request.places[0]
        ahead = [p for p in _axes(model, request.wanted or -1) if p[0] != name and p[1] == axis]
        if ahead:
            with contextlib.suppress(GraphError):
                return freed(model, replace(request, places=(*request.places, *ahead)))
        raise


def _infer_outputs(before: ir.Model, model: ir.Model) -> None:
    """Refuse sizes that do not fit further on, and declare those of the outputs that follow."""
    stale = {v for v in values_of(model.graph) if v.producer() and constant_of(v) is None}
    try:
        by_value = types.reinferred(
            model, stale, strict=not inference.problem(before), keep_dtypes=True
        )
    except GraphError as error:
        raise GraphError(
            f"it does not fit further on: {error}. Choose sizes that the weights there allow."
        ) from None
    for value in model.graph.outputs:
        found = types.to_ir(by_value[value])[1] if value in by_value else None
        if found is not None and value.shape is not None and len(found) == len(value.shape):
            value.shape = ir.Shape(
                new if isinstance(new, int) or str(old) == "None" else old
                for old, new in zip(value.shape, found, strict=True)
            )
