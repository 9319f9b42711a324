"""Which axes of a module's inputs may change size, and batches that put that to the test."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir
import sympy
import torch
from torch import Tensor

from netwright._onnx.passes import rename_axes
from netwright._onnx.walk import values_of
from netwright.errors import ArgumentError, ExportError

_MOST_TRIALS = 32

Batch = Sequence[Tensor]
Sizes = Mapping[sympy.Symbol, int]  # of axes


class Axis(NamedTuple):
    """An axis of one input. Tracing may fix the size of one that is not `required`."""

    input: int
    number: int
    label: str
    required: bool
    name: str  # the input's

    @property
    def symbol(self) -> sympy.Symbol:
        return sympy.Symbol(f"{self.name}.shape[{self.number}]", integer=True, nonnegative=True)

    def size(self, batch: Batch) -> int:
        return batch[self.input].shape[self.number]


def dynamic_axes(
    names: Sequence[str], batches: Sequence[Batch], dynamic_shapes: object
) -> list[Axis]:
    """Return the axes that the user lists, or else the first and all that vary in the samples."""
    if dynamic_shapes is not None:
        return list(_listed_axes(names, batches[0], dynamic_shapes))
    axes: list[Axis] = []
    for index, (name, *tensors) in enumerate(zip(names, *batches, strict=True)):
        if len({tensor.ndim for tensor in tensors}) > 1:
            raise ArgumentError(
                f"the input {name!r} has different numbers of axes in different samples. "
                "Give every batch the same rank."
            )
        for number, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
            varies = len(set(sizes)) > 1
            if not axes:
                axes.append(Axis(index, number, "batch", True, name))
            elif varies or number == 0:
                axes.append(Axis(index, number, f"{name}_dim{number}", varies, name))
    return axes


def with_batch_axes(
    axes: list[Axis], names: Sequence[str], batches: Sequence[Batch], runs: Callable[[Batch], bool]
) -> list[Axis]:
    """Add the batch axis of inputs that do not have it first, such as an LSTM's states.

    It is an axis that has the batch's size, and with which the module `runs` on a larger batch.
    """
    if not axes:
        return axes
    first = axes[0]
    options = []
    for index, tensor in enumerate(batches[0]):
        own = (Axis(index, n, first.label, False, names[index]) for n in range(tensor.ndim))
        alike = [a for a in own if all(a.size(b) == first.size(b) for b in batches)]
        options += [alike] if alike and index != first.input else []
    if not any(axis.number for alike in options for axis in alike):
        return axes
    for choice in itertools.islice(itertools.product(*options), _MOST_TRIALS):
        if runs(resized(batches[0], dict.fromkeys([first, *choice], first.size(batches[0]) + 1))):
            later = {axis.input: axis for axis in choice if axis.number}
            kept = [
                axis
                for axis in axes
                if axis.input not in later or (axis.required and axis[:2] != later[axis.input][:2])
            ]
            return [*kept, *later.values()]
    return axes


def _listed_axes(names: Sequence[str], batch: Batch, shapes: object) -> Iterator[Axis]:
    remedy = f"Write it like {{{names[0]!r}: {{0: 'batch'}}}}; the inputs are {list(names)}."
    if isinstance(shapes, tuple | list) and len(shapes) == len(names):
        shapes = dict(zip(names, shapes, strict=True))
    if not isinstance(shapes, Mapping) or not set(shapes) <= set(names):
        raise ArgumentError(f"dynamic_shapes is {shapes!r}. {remedy}")
    for name, dims in shapes.items():
        index = names.index(name)
        rank = batch[index].ndim
        dims = dict(enumerate(dims)) if isinstance(dims, tuple | list) else dims or {}
        if not isinstance(dims, Mapping) or not set(dims) <= set(range(rank)):
            raise ArgumentError(f"dynamic_shapes gives {dims!r} for {rank} axes. {remedy}")
        for number, dim in dims.items():
            if dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC:
                continue
            label = dim if isinstance(dim, str) else getattr(dim, "__name__", f"{name}_dim{number}")
            yield Axis(index, number, label, dim != torch.export.Dim.AUTO, name)


def traceable(batches: Sequence[Batch], axes: Sequence[Axis]) -> list[Tensor]:
    """Return a batch with no required axis of size 1, which torch would take for a constant."""
    required = [axis for axis in axes if axis.required]
    batch = min(batches, key=lambda batch: sum(axis.size(batch) < 2 for axis in required))
    is_fit = all(axis.size(batch) > 1 for axis in required)
    return resized(batch, {axis: 2 for axis in axes if axis.size(batch) == 1 and not is_fit})


def fixed_size(axis: Axis, size: int) -> ExportError:
    return ExportError(
        f"the module only works when axis {axis.number} of {axis.name!r} has size {size}: its "
        "code holds that number, calls int() or tolist(), or loops over the axis. Change the code, "
        "or give every sample that size and pass dynamic_shapes={}, or a dict of the other axes."
    )


def label_symbols(model: ir.Model, axes: Sequence[Axis]) -> None:
    """Call each dynamic size by its first axis's label, also inside formulas such as `2*s7`."""
    dims = ((declared_size(model, axis), axis.label) for axis in reversed(axes))
    labels = {str(dim): label for dim, label in dims if not isinstance(dim, int)}
    shapes = (value.shape or () for value in values_of(model.graph))
    formulas = {dim.value for shape in shapes for dim in shape if not isinstance(dim, int)}
    relabelled = partial(re.sub, r"\w+", lambda word: labels.get(word[0], word[0]))
    rename_axes(model, {formula: relabelled(formula) for formula in formulas if formula})


def declared_size(model: ir.Model, axis: Axis) -> int | ir.SymbolicDim:
    shape = model.graph.inputs[axis.input].shape
    assert shape is not None
    return shape[axis.number]


def groups(axes: Sequence[Axis], batches: Sequence[Batch]) -> list[list[Axis]]:
    """Return the axes that change together: those of one number or label, and of equal sizes."""
    alike: dict[tuple[int, ...], list[Axis]] = {}
    for axis in axes:
        number = next(other.number for other in axes if other.label == axis.label)
        alike.setdefault((number, *(axis.size(batch) for batch in batches)), []).append(axis)
    return list(alike.values())


def sizes_of(batch: Batch, axes: Sequence[Axis]) -> Sizes:
    return {axis.symbol: axis.size(batch) for axis in axes}


def resized(batch: Batch, sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Cut axes short or repeat their last entry, which keeps masks and offsets valid."""
    tensors = [tensor.clone() for tensor in batch]  # one tensor given twice is two inputs
    for axis, size in sizes.items():
        tensor = tensors[axis.input]
        kept = torch.arange(size, device=tensor.device).clamp(max=axis.size(batch) - 1)
        tensors[axis.input] = tensor.index_select(axis.number, kept)
    return tensors
