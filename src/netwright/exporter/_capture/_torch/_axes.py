"""Which axes of a module's inputs may change size, and batches that put that to the test."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from netwright.errors import ArgumentError, ExportError

# A branch on a size beyond this is not tried, since the batch might not fit in memory.
_LARGEST_PROBE = 1 << 24
_MOST_TRIALS = 32


class Axis(NamedTuple):
    """An axis of one input. Tracing may fix the size of one that is not `required`."""

    input: int
    number: int
    label: str
    required: bool


class Bounds(NamedTuple):
    """The least and the greatest size that tracing assumed for an axis."""

    lower: float = 0
    upper: float = math.inf


def dynamic_axes(
    names: Sequence[str], batches: Sequence[Sequence[Tensor]], dynamic_shapes: object
) -> list[Axis]:
    """Return the axes that the user lists, or else the first and all that vary in the samples."""
    if dynamic_shapes is not None:
        return list(_listed_axes(names, batches[0], dynamic_shapes))
    axes: list[Axis] = []
    for index, tensors in enumerate(zip(*batches, strict=True)):
        if len({tensor.ndim for tensor in tensors}) > 1:
            raise ArgumentError(
                f"the input {names[index]!r} has different numbers of axes in different samples. "
                "Give every batch the same rank."
            )
        for number, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
            varies = len(set(sizes)) > 1
            if not axes:
                axes.append(Axis(index, number, "batch", required=True))
            elif varies or number == 0:
                axes.append(Axis(index, number, f"{names[index]}_dim{number}", required=varies))
    return axes


def with_batch_axes(
    axes: list[Axis], batches: Sequence[Sequence[Tensor]], runs: Callable[[list[Tensor]], bool]
) -> list[Axis]:
    """Add the batch axis of inputs that do not have it first, such as an LSTM's states.

    It is an axis that has the batch's size, and with which the module `runs` on a larger batch.
    """
    if not axes:
        return axes
    first, options = axes[0], []
    for index, tensor in enumerate(batches[0]):
        own = (Axis(index, number, first.label, required=False) for number in range(tensor.ndim))
        alike = [a for a in own if all(_size(b, a) == _size(b, first) for b in batches)]
        options += [alike] if alike and index != first.input else []
    if not any(axis.number for alike in options for axis in alike):
        return axes
    for choice in itertools.islice(itertools.product(*options), _MOST_TRIALS):
        if runs(_resized(batches[0], [first, *choice], _size(batches[0], first) + 1)):
            later = {axis.input: axis for axis in choice if axis.number}
            kept = [
                axis
                for axis in axes
                if axis.input not in later or (axis.required and axis[:2] != later[axis.input][:2])
            ]
            return [*kept, *later.values()]
    return axes


def _listed_axes(names: Sequence[str], batch: Sequence[Tensor], shapes: object) -> Iterator[Axis]:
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
            yield Axis(index, number, label, required=dim != torch.export.Dim.AUTO)


def traceable(batches: Sequence[Sequence[Tensor]], axes: Sequence[Axis]) -> list[Tensor]:
    """Return a batch with no required axis of size 1, which torch would take for a constant."""
    required = [axis for axis in axes if axis.required]
    batch = min(batches, key=lambda batch: sum(_size(batch, axis) < 2 for axis in required))
    if all(_size(batch, axis) > 1 for axis in required):
        return [tensor.clone() for tensor in batch]  # one tensor given twice is two inputs
    return _resized(batch, [axis for axis in axes if _size(batch, axis) == 1], 2)


def symbols(model: ir.Model, axes: Sequence[Axis]) -> dict[Axis, str]:
    """Return torch's symbol for each axis that stayed dynamic."""
    found = {}
    for axis in axes:
        value = model.graph.inputs[axis.input]
        assert value.shape is not None
        dim = value.shape[axis.number]
        if not isinstance(dim, int):
            found[axis] = str(dim)
        elif axis.required:
            raise fixed_size(value.name, axis, dim)
    return found


def fixed_size(name: str | None, axis: Axis, size: int) -> ExportError:
    return ExportError(
        f"the module only works when axis {axis.number} of {name!r} has size {size}: its code "
        "holds that number, calls int() or tolist(), or loops over the axis. Change the code, or "
        "give every sample that size and pass dynamic_shapes={}, or a dict of the other axes."
    )


def label_symbols(model: ir.Model, symbol_of: Mapping[Axis, str]) -> None:
    """Call each dynamic size by its first axis's label, also inside formulas such as `2*s7`."""
    labels = {symbol: axis.label for axis, symbol in reversed(list(symbol_of.items()))}

    def labelled(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        return re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), dim.value)

    outputs = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *outputs):
        if value.shape is not None:
            value.shape = ir.Shape([labelled(dim) for dim in value.shape])


def probes(
    batch: Sequence[Tensor], bounds: Mapping[Axis, Bounds]
) -> Iterator[tuple[list[Axis], dict[int, list[Tensor]]]]:
    """Yield axes, with the batch at size 1, at nearby sizes and just outside the bounds.

    Axes of one size, and of one number or label, change together, since most belong together.
    """
    alike: dict[tuple[int, int], list[Axis]] = {}
    for axis in bounds:
        number = next(other.number for other in bounds if other.label == axis.label)
        alike.setdefault((number, _size(batch, axis)), []).append(axis)
    elements = sum(tensor.numel() for tensor in batch)
    for (_, size), axes in alike.items():
        sizes = {1, size - 1, size + 1, 2 * size}
        for lower, upper in (bounds[axis] for axis in axes):
            sizes.add(int(max(lower, 1)) - 1)
            if upper < _LARGEST_PROBE * size // max(elements, 1):
                sizes.add(int(upper) + 1)
        others = sorted(other for other in sizes - {size} if other > 0)
        yield axes, {other: _resized(batch, axes, other) for other in others}


def _size(batch: Sequence[Tensor], axis: Axis) -> int:
    return batch[axis.input].shape[axis.number]


def _resized(batch: Sequence[Tensor], axes: Sequence[Axis], size: int) -> list[Tensor]:
    """Cut axes short or repeat their last entry, which keeps masks and offsets valid."""
    tensors = [tensor.clone() for tensor in batch]
    for axis in axes:
        tensor = tensors[axis.input]
        kept = torch.arange(size, device=tensor.device).clamp(max=_size(batch, axis) - 1)
        tensors[axis.input] = tensor.index_select(axis.number, kept)
    return tensors
