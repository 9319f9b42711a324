"""Pointers and a vector type for Numba: neighbouring values of a row, held in registers.

Every operation is one IEEE operation a lane and is never fused or reordered, so a kernel gives
the same bits on any processor. Loads widen 16-bit floats to float32 and stores round them to
nearest even; uint16 stands for bfloat16 and int16 for float16. A vector of `LANES` may pass the
end of its row: there a load gives zeros and a store does nothing. Nothing here checks an index.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from netwright.embedding._cpu._jit import Definition, part
from netwright.embedding._cpu._vector_ir import (
    CACHE_LINE,
    I32,
    I64,
    LANES,
    Place,
    call,
    narrow,
    splat,
    suffix,
    widen,
    write_past_cache,
)

WIDE = 4 * LANES  # enough independent sums to hide an addition's latency

_READ_DATA_INTO_ALL_CACHES = I32(0), I32(3), I32(1)
_BYTE_POINTER = ir.IntType(8).as_pointer()


class Vector(Protocol):
    """Lanes, as a type checker sees them."""

    def __add__(self, other: Self | float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...


class Floats(Protocol):
    """What `floats` returns."""

    def __getitem__(self, index: int) -> float: ...
    def __setitem__(self, index: int, value: float) -> None: ...


class Integers(Protocol):
    """What `integers` returns."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


class Lanes(types.Type):  # type: ignore[misc]
    """The Numba type of `count` values that are computed from memory that holds `stored`."""

    def __init__(self, stored: types.Type, count: int) -> None:
        self.dtype = types.float64 if stored == types.float64 else types.float32
        self.count = count
        super().__init__(name=f"Lanes({self.dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _emit(signature: Signature, emit: Callable[..., ir.Value | None]) -> Definition:
    """Define an intrinsic whose code is `emit(builder, *arguments)`."""
    return signature, lambda _context, builder, _signature, args: emit(builder, *args)


def _as_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


@intrinsic
def floats(_: Context, address: types.Integer, like: types.Type) -> Definition:
    """Return a pointer to values of the dtype of `like`: a tag, a pointer or lanes."""
    return types.CPointer(like.dtype)(types.int64, like), _as_pointer


@intrinsic
def integers(_: Context, address: types.Integer) -> Definition:
    """Return a pointer to int64 values."""
    return types.CPointer(types.int64)(types.int64), _as_pointer


@intrinsic(prefer_literal=True)
def zeros(_: Context, like: types.Type, count: types.IntegerLiteral) -> Definition:
    """Return `count` lanes of zero, for computing on values of the dtype of `like`."""
    lanes = Lanes(like.dtype, count.literal_value)
    return lanes(like, count), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def load(
    _: Context, pointer: types.CPointer, index: types.Integer, left: types.Integer, like: Lanes
) -> Definition:
    """Return as many lanes as `like` has, from `pointer[index : index + left]`."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return widen(builder, pointer.dtype, Place(builder, args, pointer.dtype, like.count).read())

    return _emit(like(pointer, types.int64, types.int64, like), emit)


@part
def store(pointer: Floats, index: int, left: int, lanes: Vector) -> None:
    """Write lanes to `pointer[index : index + left]`."""
    stream(pointer, index, left, lanes, False)


@intrinsic
def stream(
    _: Context,
    pointer: types.CPointer,
    index: types.Integer,
    left: types.Integer,
    lanes: Lanes,
    past_cache: types.Boolean,
) -> Definition:
    """Like `store`, but if `past_cache`, spare the read that an ordinary write starts with."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
        place = Place(builder, args, pointer.dtype, lanes.count)
        value = narrow(builder, pointer.dtype, args[3])
        if lanes.count * place.itemsize < CACHE_LINE:
            return place.write(value)
        offset = builder.and_(builder.ptrtoint(place.pointer, I64), I64(CACHE_LINE - 1))
        possible = builder.and_(place.is_whole, cgutils.is_null(builder, offset))
        with builder.if_else(builder.and_(args[4], possible)) as (streamed, cached):
            with streamed:
                write_past_cache(builder, value, place.pointer)
            with cached:
                place.write(value)

    return _emit(types.void(pointer, types.int64, types.int64, lanes, types.boolean), emit)


@intrinsic
def clear(
    _: Context, begin: types.Integer, end: types.Integer, past_cache: types.Boolean
) -> Definition:
    """Zero the bytes between two addresses; if `past_cache`, whole cache lines as `stream` does."""

    def emit(builder: ir.IRBuilder, begin: ir.Value, end: ir.Value, past_cache: ir.Value) -> None:
        lines_begin = builder.and_(builder.add(begin, I64(CACHE_LINE - 1)), I64(-CACHE_LINE))
        lines_end = builder.and_(end, I64(-CACHE_LINE))

        def memset(start: ir.Value, stop: ir.Value) -> None:
            with builder.if_then(builder.icmp_unsigned("<", start, stop)):
                pointer = builder.inttoptr(start, _BYTE_POINTER)
                cgutils.memset(builder, pointer, builder.sub(stop, start), 0)

        has_lines = builder.icmp_unsigned("<", lines_begin, lines_end)
        with builder.if_else(builder.and_(past_cache, has_lines)) as (streamed, cached):
            with streamed:
                memset(begin, lines_begin)
                line = ir.VectorType(I32, CACHE_LINE // 4)(None)
                lines = cgutils.for_range_slice(builder, lines_begin, lines_end, I64(CACHE_LINE))
                with lines as (address, _):
                    pointer = builder.inttoptr(address, line.type.as_pointer())
                    write_past_cache(builder, line, pointer)
                memset(lines_end, end)
            with cached:
                memset(begin, end)

    return _emit(types.void(types.int64, types.int64, types.boolean), emit)


@intrinsic
def prefetch(
    _: Context, pointer: types.CPointer, index: types.Integer, left: types.Integer, like: Lanes
) -> Definition:
    """Start to fetch what `load` would read. Any index is safe."""
    per_line = 8 * CACHE_LINE // pointer.dtype.bitwidth

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
        count = I64(like.count)
        places = [*map(I64, range(0, like.count, per_line))]
        if like.count > 1:  # they need not start on a cache line
            length = builder.select(builder.icmp_signed("<", args[2], count), args[2], count)
            places.append(builder.sub(length, I64(1)))
        for place in places:
            line = builder.bitcast(
                builder.gep(args[0], [builder.add(args[1], place)]), _BYTE_POINTER
            )
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *_READ_DATA_INTO_ALL_CACHES)

    return _emit(types.void(pointer, types.int64, types.int64, like), emit)


@intrinsic
def sqrt(_: Context, lanes: Lanes) -> Definition:
    """Return each lane's square root."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return call(builder, f"llvm.sqrt.{suffix(value.type)}", value.type, value)

    return _emit(lanes(lanes), emit)


@intrinsic
def multiply_add(_: Context, lanes: Lanes, factor: types.Float, addend: Lanes) -> Definition:
    """Return `lanes * factor + addend`, rounded once."""

    def emit(builder: ir.IRBuilder, value: ir.Value, scalar: ir.Value, total: ir.Value) -> ir.Value:
        factors = splat(builder, scalar, lanes.count)
        return call(builder, f"llvm.fma.{suffix(value.type)}", value.type, value, factors, total)

    return _emit(lanes(lanes, lanes.dtype, lanes), emit)


@intrinsic
def where_equal(
    _: Context,
    keys: types.CPointer,
    index: types.Integer,
    left: types.Integer,
    key: types.Integer,
    lanes: Lanes,
) -> Definition:
    """Return the lanes whose int64 in `keys[index : index + left]` is `key`, and zero elsewhere."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        found = Place(builder, args, keys.dtype, lanes.count).read()
        is_equal = builder.icmp_signed("==", found, splat(builder, args[3], lanes.count))
        return builder.select(is_equal, args[4], args[4].type(None))

    return _emit(lanes(keys, types.int64, types.int64, types.int64, lanes), emit)


@intrinsic
def add_lanes(_: Context, lanes: Lanes) -> Definition:
    """Return the sum of the lanes, always added in the same tree."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        count = lanes.count
        distance = lanes.count // 2
        while distance:
            partners = ir.VectorType(I32, count)([lane ^ distance for lane in range(count)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
            distance //= 2
        return builder.extract_element(value, I32(0))

    return _emit(lanes.dtype(lanes), emit)


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    """Define `lanes <op> lanes`, and `lanes <op> float` with the float in the lanes' type."""

    def result_type(left: types.Type, right: types.Type) -> Lanes | None:
        fits = isinstance(left, Lanes) and (right == left or isinstance(right, types.Float))
        return left if fits else None

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        left, right = args
        lanes, other = signature.args
        if not isinstance(other, Lanes):
            right = splat(builder, context.cast(builder, right, other, lanes.dtype), lanes.count)
        return getattr(builder, instruction)(left, right)

    type_callable(function)(lambda _: result_type)
    lower_builtin(function, Lanes, Lanes)(generate)
    lower_builtin(function, Lanes, types.Float)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
