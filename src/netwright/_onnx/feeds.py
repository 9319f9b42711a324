"""Batches of inputs: checked against a net, or made up."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx import inference, type_names
from netwright._onnx.walk import Dim, constant_of, copy_model, dims_of, name_of
from netwright._wording import suggestion
from netwright.errors import ArgumentError

Batch = dict[str, np.ndarray]

_MOST_ELEMENTS = 2**27
# Their outputs are made of the values of their first input; Concat's, of any.
_PASSING = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
_PASSING |= {"Split", "Expand", "Tile", "Gather", "Clip", "Abs", "Mod", "Min", "Max", "Pad"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "PRelu", "LayerNormalization", "RMSNormalization"}


def real_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that must be fed. Old models list their weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def type_text(value: ir.Value) -> str:
    return type_names.text(inference.declared_type(value))


def checked(model: ir.Model, feeds: Mapping[str, object], where: str) -> dict[str, Any]:
    """Return the feeds as arrays, or explain how they differ from the net's inputs."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    required = real_inputs(model)

    def refusal(problem: str) -> ArgumentError:
        takes = ", ".join(f"{value.name!r} {type_text(value)}" for value in required)
        return ArgumentError(f"{where}: {problem} The net takes {takes or 'no inputs'}.")

    if not isinstance(feeds, Mapping):
        raise refusal(f"it is a {type(feeds).__name__}. Give a dict of arrays by input name.")
    for name in feeds:
        if name not in inputs:
            raise refusal(f"{name!r} is not an input. {suggestion(name, map(name_of, required))}")
    needed = [value.name for value in required if not isinstance(value.type, ir.OptionalType)]
    if missing := [name for name in needed if name not in feeds]:
        raise refusal(f"{' and '.join(map(repr, missing))} must be given too.")
    arrays = dict(feeds)
    for name, feed in feeds.items():
        value = inputs[name]
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            continue
        dtype = value.type.dtype.numpy()
        try:
            array = arrays[name] = _as_array(feed, dtype)
        except UnicodeDecodeError:
            raise refusal(f"{name!r} has bytes that are not UTF-8. Decode them.") from None
        except (ValueError, OverflowError, RuntimeError) as error:
            raise refusal(f"{name!r} is no array of {dtype}: {str(error).rstrip('.')}.") from None
        if array.dtype != dtype:
            raise refusal(f"{name!r} is {array.dtype}. Convert it with astype({dtype.name!r}).")
        if value.shape is not None and not _fits(array.shape, dims_of(value)):
            raise refusal(f"{name!r} has shape {list(array.shape)}. Reshape it.")
    return arrays


def _as_array(feed: object, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(feed)
    if dtype.kind == "O" and array.dtype.kind in "OSU":  # ONNX Runtime would take bytes' repr
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if not hasattr(feed, "dtype") and np.can_cast(array.dtype, dtype, "same_kind"):
        return np.asarray(feed, dtype)  # Python numbers have no width
    return array


def _fits(shape: Sequence[int], dims: Sequence[Dim]) -> bool:
    return len(shape) == len(dims) and all(
        size == dim or not isinstance(dim, int) for size, dim in zip(shape, dims, strict=True)
    )


class Recipe(NamedTuple):
    """How to make up inputs. Floats are normal, and integers are ones.

    With `varied`, ids are spread over their table's rows, and other integers are small.
    """

    free_size: int = 16  # of every free axis but the first, which has `rows`
    varied: bool = False
    rows: int = 2

    def shapes(self, model: ir.Model) -> dict[str, list[int]]:
        """Return the shape of each input of known rank. Axes of one name get one size."""
        dims = {name_of(v): _named_dims(v) for v in real_inputs(model) if v.shape is not None}
        sizes = _sizes_from_weights(model, dims)
        for own in dims.values():
            for axis, dim in enumerate(own):
                sizes.setdefault(dim, self.free_size if axis else self.rows)
        return {
            name: [dim if isinstance(dim, int) else sizes[dim] for dim in own]
            for name, own in dims.items()
        }

    def batch(
        self,
        model: ir.Model,
        rng: np.random.Generator,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> Batch | None:
        """Return None if an input is no tensor, has no known rank, or would fill the memory."""
        feeds = {}
        sizes = {**self.shapes(model), **(shapes or {})}
        for value in real_inputs(model):
            shape = sizes.get(name_of(value))
            if shape is None or not isinstance(value.type, ir.TensorType) or not value.dtype:
                return None
            if math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
                return None
            feeds[name_of(value)] = self._array(value, shape, rng).astype(value.dtype.numpy())
        return feeds

    def _array(self, value: ir.Value, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        dtype = value.dtype or ir.DataType.FLOAT
        if dtype == ir.DataType.STRING:
            return np.full(shape, "a")
        if dtype == ir.DataType.UINT8:
            return np.asarray(rng.integers(256, size=shape))
        if dtype.is_floating_point():
            return np.asarray(rng.standard_normal(shape))
        if not self.varied:
            return np.ones(shape)
        if rows := table_rows(value):
            return np.asarray(rng.integers(rows, size=shape))
        # Zeros suit masks and ids, but not counts: a division by one can end the process.
        divides = any(node.op_type in ("Div", "Mod") for node in value.consumers())
        is_count = dtype != ir.DataType.BOOL and (divides or len(shape) < 2)
        array = np.asarray(rng.integers(2, size=shape) + is_count)
        if array.ndim > 1 and shape[-1] > 1:
            array[..., 0] = 1  # a mask keeps at least one token
        return array


def _named_dims(value: ir.Value) -> list[int | str]:
    """Return a value's sizes, with a name for each that is free."""
    return [
        f"{value.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(dims_of(value))
    ]


def _sizes_from_weights(
    model: ir.Model, dims: Mapping[str, Sequence[int | str]]
) -> dict[int | str, int]:
    """Return the sizes of those free axes that a layer's weight leaves no choice about."""
    if all(isinstance(dim, int) for own in dims.values() for dim in own[1:] or own):
        return {}
    copy = copy_model(model)
    for value in copy.graph.inputs:
        if value.name in dims:
            value.shape = ir.Shape(dims[name_of(value)])
    computed = {value for node in copy.graph for value in node.outputs}
    try:
        types = inference.infer(copy, strict=False, stale=computed, keep_dtypes=True)
    except inference.InferenceErrors:
        return {}
    sizes: dict[int | str, int] = {}
    for node in copy.graph:
        operands = [types.get(name_of(value)) for value in node.inputs[:2] if value is not None]
        if len(shapes := [found.tensor_type.shape.dim for found in operands if found]) == 2:
            for axis, other, factor in _matching_axes(node):
                with contextlib.suppress(IndexError):
                    if (size := shapes[1][other].dim_value) > (node.op_type in _BROADCASTING):
                        sizes.setdefault(shapes[0][axis].dim_param, size * factor)
    return sizes


def _matching_axes(node: ir.Node) -> list[tuple[int, int, int]]:
    """Return the axes of a node's first input that are those of its second, times a factor."""
    number = node.attributes.get_int
    match node.op_type:
        case "MatMul" | "MatMulInteger":
            return [(-1, -2, 1)]
        case "Gemm":
            return [(1 - number("transA", 0), number("transB", 0), 1)]
        case "Conv" | "ConvInteger":
            return [(1, 1, number("group", 1))]
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return [(1, 0, 1)]
        case "LSTM" | "GRU" | "RNN":
            return [(2, 2, 1)]
    return [(-n, -n, 1) for n in range(1, 5) if node.op_type in _BROADCASTING]


def table_rows(ids: ir.Value) -> int:
    """Return the length of the shortest table that these values look up, or 0 if there is none."""
    rows = list[int]()
    pending = [ids]
    for value in pending:
        for node, position in value.uses():
            kind = node.op_type
            table = None
            if kind == "Gather" and position == 1:
                table = None if node.attributes.get_int("axis", 0) else _stored(node.inputs[0])
            elif kind == "EmbedLayerNormalization" and position == 0:
                table = _stored(node.inputs[2])
            elif kind == "Concat" or (kind == "Where" if position else kind in _PASSING):
                pending += [output for output in node.outputs if output not in pending]
            if table is not None and table.size:
                rows += table.shape.numpy()[:1]
    if rows and ids.dtype is not None and ids.dtype.is_integer():
        rows.append(int(ids.dtype.max))
    return min(rows, default=0)


def _stored(table: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a table as the file has it, which may be in a narrower dtype."""
    node = None if table is None else table.producer()
    if node is not None and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
        return _stored(node.inputs[0])
    return constant_of(table)


def made_up(model: ir.Model) -> Iterator[tuple[Recipe, Batch]]:
    """Yield different batches to try in turn: a model may need long or plain inputs."""
    recipes = [Recipe(size, varied) for size in (16, 64, 224, 1024) for varied in (True, False)]
    seen = set()
    for recipe in (*recipes, Recipe(rows=1), Recipe(1, rows=1), Recipe(rows=16)):
        if (batch := recipe.batch(model, np.random.default_rng(0))) is not None:
            key = recipe.varied, *(array.shape for array in batch.values())
            if key not in seen:
                seen.add(key)
                yield recipe, batch
