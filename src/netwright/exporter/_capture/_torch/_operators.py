"""Our own translations to ONNX, for operators that torch's gets wrong at some values.

Each takes the arguments of its ATen operator, where a tensor is a graph's value. Those that start
with `stock` also get torch's translation. The sweep in the tests compares all with PyTorch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import core, nn

from netwright.errors import ExportError

Value = Any  # its Python operators add nodes; only torch's own values convert a plain number
op: Any = opset18  # typed for eager tensors, though it takes a graph's values while torch exports

_FIRST_OPSET_WITH_ATTENTION = 23
_LONGEST_PRODUCT = 64  # of integers, which is written out


def _like(number: Any, tensor: Value) -> Value:
    if isinstance(number, ir.Value):
        return op.CastLike(number, tensor)
    return op.Constant(value=ir.tensor(number, dtype=tensor.dtype))


def _in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute as PyTorch does for float16: in float32, with one rounding at the end."""

    def widened(*args: Any, **kwargs: Any) -> Value:
        first = next(arg for arg in args if isinstance(arg, ir.Value))
        if first.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            return function(*args, **kwargs)
        wide = [
            _cast(a, ir.DataType.FLOAT) if getattr(a, "dtype", 0) == first.dtype else a
            for a in args
        ]
        return op.Cast(function(*wide, **kwargs), to=first.dtype)

    return widened


def _cast(x: Value, dtype: ir.DataType) -> Value:
    result = op.Cast(x, to=dtype)
    result.dtype = dtype
    result.shape = x.shape
    return result


# Division


def _fmod(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the remainder of a division toward zero, and where a floor division differs."""
    rest = op.Mod(x, y, fmod=1) if x.dtype.is_floating_point() else x - x / y * y
    zero = _like(0, x)
    return rest, op.Or(op.And(rest < zero, y > zero), op.And(rest > zero, y < zero))


def _remainder(x: Any, y: Any) -> Value:
    if not isinstance(x, ir.Value):
        x = _cast(_like(x, y), y.dtype)
    y = _like(y, x)
    if x.dtype.is_integer():
        return op.Mod(x, y)
    rest, differs = _fmod(x, y)
    return op.Where(differs, rest + y, rest)


def _divide(x: Value, y: Any, rounding_mode: str | None = "floor") -> Value:
    if rounding_mode is None or (rounding_mode == "trunc" and not x.dtype.is_integer()):
        return core.aten_div_mode(x, y, rounding_mode)
    y = _like(y, x)
    if rounding_mode == "trunc" or not x.dtype.is_signed():
        return x / y
    rest, differs = _fmod(x, y)
    quotient = (x - rest) / y - op.CastLike(differs, x)
    if x.dtype.is_integer():
        return quotient
    return op.Where(op.Equal(y, _like(0, x)), x / y, op.Round(quotient))


# Integers, which ONNX Runtime sums, multiplies and raises in floating point


def _sum(
    x: Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: int = -1
) -> Value:
    source = x.producer()
    is_count = (
        source is not None
        and source.op_type == "Cast"
        and source.inputs[0].dtype == ir.DataType.BOOL
    )
    x = x if dtype in (-1, None, x.dtype) else _cast(x, ir.DataType(dtype))
    total = functools.partial(
        op.ReduceSum, axes=op.Constant(value_ints=dim) if dim else None, keepdims=keepdim
    )
    if not len(x.shape):
        return op.Identity(x)
    if x.dtype != ir.DataType.INT64 or is_count:
        return total(x)
    high = x / 2**32
    return total(high) * 2**32 + total(x - high * 2**32)


def _product(x: Value, dim: int | None = None, keepdim: bool = False, dtype: int = -1) -> Value:
    if not x.dtype.is_integer() or dtype not in (-1, None, ir.DataType.INT64):
        return (
            core.aten_prod(x, dtype)
            if dim is None
            else core.aten_prod_dim_int(x, dim, keepdim, dtype)
        )
    sizes = list(x.shape) if dim is None else [x.shape[dim]]
    if (
        not all(isinstance(size, int) for size in sizes)
        or not 0 < math.prod(sizes) <= _LONGEST_PRODUCT
    ):
        raise ExportError(
            f"the module takes a product of over {_LONGEST_PRODUCT} integers, or along a dynamic "
            "axis, which ONNX Runtime rounds. Multiply floats, or use all() for a mask."
        )
    wide = op.Cast(op.Reshape(x, [-1]) if dim is None else x, to=ir.DataType.INT64)
    places = ([n] if keepdim else n for n in range(math.prod(sizes)))
    return functools.reduce(op.Mul, (op.Gather(wide, n, axis=dim or 0) for n in places))


def _power(stock: Callable[..., Value], x: Any, exponent: Any) -> Value:
    if not all(
        isinstance(a, int) or (not isinstance(a, float) and a.dtype.is_integer())
        for a in (x, exponent)
    ):
        return stock(x, exponent)
    if isinstance(exponent, int):
        factors = [x] * exponent or [x * _like(0, x) + _like(1, x)]
        return op.Identity(functools.reduce(op.Mul, factors))
    zero, one, two = (_like(number, exponent) for number in range(3))
    x = _like(x, exponent)
    result = op.CastLike(op.Or(exponent >= zero, op.Equal(op.Abs(x), one)), one)
    for _ in range(7):  # by squaring; an exponent from 128 up overflows, unless |x| < 2
        odd = op.Mod(exponent, two)
        result = result * (odd * (x - one) + one)
        x = x * x
        exponent = (exponent - odd) / two
    return op.Where(op.Or(op.Equal(exponent, zero), x != zero), result, zero)


# Functions that exist because the plain formula overflows or cancels


def _log1p(x: Value) -> Value:
    one = _like(1, x)
    rounded = x + one
    is_plain = op.Or(op.Equal(rounded, one), op.Equal(x, _like(math.inf, x)))
    return op.Where(is_plain, x, op.Log(rounded) * (x / (rounded - one)))


def _expm1(x: Value) -> Value:
    one = _like(1, x)
    rounded = op.Exp(x)
    small = op.Where(op.Equal(rounded, one), x, (rounded - one) * x / op.Log(rounded))
    return op.Where(op.Abs(x) < one, small, rounded - one)


def _logaddexp(x: Value, y: Value, unit: float = 1.0) -> Value:
    scale = _like(unit, x)
    apart = op.Where(op.Equal(x, y), _like(0, x), op.Abs(x - y))  # equal infinities too
    return op.Max(x, y) + _log1p(_cast(op.Exp(-apart * scale), x.dtype)) / scale


def _logcumsumexp(x: Value, dim: int) -> Value:
    """Add what lies 1, 2, 4 and so on places earlier."""
    if not (rank := len(x.shape)):
        return op.Identity(x)
    size = x.shape[dim]
    places = op.Range(0, op.Gather(op.Shape(x), dim), 1)
    column = op.Reshape(places, [-1] + [1] * (rank - 1 - dim % rank))
    for power in range((size if isinstance(size, int) else 2**31 - 1).bit_length()):
        earlier = op.Gather(x, op.Clip(places - 2**power, 0), axis=dim)
        x = _cast(op.Where(column >= 2**power, _logaddexp(x, earlier), x), x.dtype)
    return x


def _erfc(x: Value, *, is_scaled: bool = False) -> Value:
    """From 2 up, erfc(x) exp(x²) is a continued fraction."""
    fraction = x
    for depth in range(16, 0, -1):
        fraction = x + _like(depth / 2, x) / fraction
    tail = _like(math.pi**-0.5, x) / fraction
    plain = _like(1, x) - op.Erf(x)
    if is_scaled:
        return op.Where(x < 2.0, op.Exp(x * x) * plain, tail)
    return op.Where(x < 2.0, plain, op.Exp(-x * x) * tail)


def _xlogy(x: Value, y: Value) -> Value:
    zero = _like(0, x)
    return op.Where(op.And(op.Equal(x, zero), op.Equal(y, y)), zero, x * op.Log(y))


def _is_negative(x: Value) -> Value:
    """Tell a sign bit, also of a zero."""
    return (x + op.Reciprocal(x) if x.dtype.is_floating_point() else x) < _like(0, x)


def _atan2(y: Value, x: Value) -> Value:
    slope = op.Where(op.Equal(op.Abs(y), op.Abs(x)), op.Sign(y) * op.Sign(x), y / x)
    turn = op.Where(_is_negative(y), _like(-math.pi, x), _like(math.pi, x))
    return op.Atan(slope) + turn * op.CastLike(_is_negative(x), x)


# Indexing


def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if reduce in ("amax", "amin") and not include_self and len(x.shape):
        # Start from one of the values, where torch starts from the largest finite number.
        start = op.ScatterElements(x, index, source, axis=dim)
        return op.ScatterElements(start, index, source, axis=dim, reduction=reduce[1:])
    if reduce != "mean":
        return core.aten_scatter_reduce(x, dim, index, source, reduce, include_self)
    total = core.aten_scatter_reduce(x, dim, index, source, "sum", include_self)
    start, ones = (
        op.Expand(_like(n, x), op.Shape(t)) for n, t in ((int(include_self), x), (1, index))
    )
    count = op.Max(op.ScatterElements(start, index, ones, axis=dim, reduction="add"), _like(1, x))
    return _divide(_cast(total, x.dtype), count) if x.dtype.is_integer() else total / count


def _squeeze(x: Value, dim: int) -> Value:
    """Leave an axis of another size alone. For a dynamic one, a guard says that it is not 1."""
    return op.Squeeze(x, [dim]) if len(x.shape) and x.shape[dim] == 1 else op.Identity(x)


def _diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """Pick the elements, where torch multiplies by a mask and so spreads infinities."""
    rank = len(x.shape)
    ends = [dim1 % rank, dim2 % rank]
    moved = op.Transpose(x, perm=[*(n for n in range(rank) if n not in ends), *ends])
    height, width = (op.Gather(op.Shape(x), end) for end in ends)
    flat = op.Concat(op.Shape(moved, end=-2), op.Reshape(height * width, [1]), axis=0)
    row = max(-offset, 0)
    column = max(offset, 0)
    steps = op.Range(0, op.Min(height - row, width - column), 1)
    return op.Gather(
        op.Reshape(moved, flat, allowzero=1), (steps + row) * width + steps + column, axis=-1
    )


def _attention(
    query: Value, key: Value, value: Value, attn_mask: Value = None, *args: Any, **kwargs: Any
) -> Value:
    """Give zeros for a query with no key to attend to, as for each left pad of a causal model.

    Torch's translation gives an average of all values, or NaN, which the next layer spreads.
    """
    result = nn.aten_scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is None:
        return result
    hidden = 0.0 if attn_mask.dtype == ir.DataType.BOOL else -math.inf
    best = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1])
    return op.Where(op.Equal(best, hidden), _like(0, query), result)


def _without(stock: Callable[..., Value], place: int, option: str) -> Callable[..., Value]:
    """Refuse an argument that torch's translation ignores."""

    def checked(*args: Any, **kwargs: Any) -> Value:
        if any(args[place : place + 1]):
            raise ExportError(f"the module uses {option}, which ONNX lacks. Compute it without.")
        return stock(*args, **kwargs)

    return checked


def _at_nan(stock: Callable[..., Value], result: float) -> Callable[..., Value]:
    """Give PyTorch's result for a NaN, which fails each comparison in torch's translation."""

    def mended(x: Value, *args: Any, **kwargs: Any) -> Value:
        usual = stock(x, *args, **kwargs)
        if not x.dtype.is_floating_point():
            return usual
        return op.Where(op.IsNaN(x), _like(result, x), usual)

    return mended


def _multinomial(x: Value, count: int, replacement: bool = False, **_: Any) -> Value:
    if count != 1 and not replacement:
        raise ExportError(
            "the module calls multinomial without replacement, which ONNX lacks. "
            "Take topk of the logits plus Gumbel noise."
        )
    return core.aten_multinomial(x, count)


# By ATen's names, with the overload after the dot.
_TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "div.Tensor_mode div.Scalar_mode floor_divide": _in_float32(_divide),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _remainder,
    "sum sum.dim_IntList": _sum,
    "prod prod.dim_int": _product,
    "pow.Tensor_Tensor": functools.partial(_power, core.aten_pow),
    "pow.Tensor_Scalar": functools.partial(_power, core.aten_pow_tensor_scalar),
    "pow.Scalar": functools.partial(_power, core.aten_pow_scalar),
    "__lshift__.Tensor": core.aten_bitwise_left_shift,
    "__rshift__.Tensor": core.aten_bitwise_right_shift,
    "squeeze.dim": _squeeze,
    "signbit": _is_negative,
    "log1p": _in_float32(_log1p),
    "expm1 special_expm1": _in_float32(_expm1),
    "log_sigmoid": _in_float32(lambda x: -op.Softplus(-x)),
    "softplus": _in_float32(nn.aten_softplus),
    "logsumexp": _in_float32(core.aten_logsumexp),
    "scatter_add": _in_float32(core.aten_scatter_add),
    "index_put": _in_float32(core.aten_index_put),
    "logaddexp": _in_float32(_logaddexp),
    "logaddexp2": _in_float32(functools.partial(_logaddexp, unit=math.log(2))),
    "logcumsumexp": _in_float32(_logcumsumexp),
    "erfc special_erfc": _in_float32(_erfc),
    "special_erfcx": _in_float32(functools.partial(_erfc, is_scaled=True)),
    "xlogy.Tensor": _xlogy,
    "atan2": _in_float32(_atan2),
    "scatter_reduce.two": _in_float32(_scatter_reduce),
    "diagonal diagonal_copy": _diagonal,
    "avg_pool2d": _without(nn.aten_avg_pool2d, 6, "average pooling with divisor_override"),
    "avg_pool3d": _without(nn.aten_avg_pool3d, 6, "average pooling with divisor_override"),
    "cross_entropy_loss": _without(nn.aten_cross_entropy_loss, 5, "label_smoothing"),
    "sign": _at_nan(core.aten_sign, 0),
    "heaviside": _at_nan(core.aten_heaviside, 0),
    "logit": _at_nan(core.aten_logit, math.nan),
    "angle": _at_nan(core.aten_angle, math.nan),
    "multinomial": _multinomial,
}


def translations(opset: int) -> dict[Any, Callable[..., Value]]:
    table = {name: how for names, how in _TRANSLATIONS.items() for name in names.split()}
    if opset < _FIRST_OPSET_WITH_ATTENTION:
        table["scaled_dot_product_attention"] = _attention
    return {
        attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten): how
        for name, how in table.items()
    }
