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

from netwright.embedding._jit import Definition

LANES = 16
WIDE = 4 * LANES  # enough independent sums to hide an addition's latency
CACHE_LINE = 64

_I32, _I64 = ir.IntType(32), ir.IntType(64)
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


def _constant(element: ir.Type, count: int, value: float) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, count), [value] * count)


def _splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    first = builder.insert_element(_constant(scalar.type, count, 0), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _constant(_I32, count, 0))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _widen(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    count = value.type.count
    singles = ir.VectorType(ir.FloatType(), count)
    if stored == types.uint16:
        bits = builder.zext(value, ir.VectorType(_I32, count))
        return builder.bitcast(builder.shl(bits, _constant(_I32, count, 16)), singles)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), count)), singles)
    return value


def _narrow(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    count = value.type.count
    halves = ir.VectorType(ir.IntType(16), count)
    if stored == types.uint16:
        one, shift, below_half, nan = (
            _constant(_I32, count, n) for n in (1, 16, 0x7FFF, 0x7FC00000)
        )
        bits = builder.bitcast(value, one.type)
        odd = builder.and_(builder.lshr(bits, shift), one)
        rounded = builder.add(builder.add(bits, below_half), odd)
        bits = builder.select(builder.fcmp_unordered("uno", value, value), nan, rounded)
        return builder.trunc(builder.lshr(bits, shift), halves)
    if stored == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), count)), halves)
    return value


class _Place:
    """The `count` lanes at `pointer[index:]`, where the row has `left` more values."""

    def __init__(
        self, builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, left: ir.Value, count: int
    ) -> None:
        self.builder, self.left = builder, left
        self.vector = ir.VectorType(pointer.type.pointee, count)
        self.pointer = builder.bitcast(builder.gep(pointer, [index]), self.vector.as_pointer())
        self.may_be_partial = count == LANES
        self.is_whole = builder.icmp_signed(">=", left, _I64(count))

    def mask(self) -> ir.Value:
        left = _splat(self.builder, self.builder.trunc(self.left, _I32), LANES)
        return self.builder.icmp_signed("<", ir.Constant(left.type, list(range(LANES))), left)

    def read(self, itemsize: int) -> ir.Value:
        builder = self.builder
        if not self.may_be_partial:
            return builder.load(self.pointer, align=itemsize)
        value = cgutils.alloca_once(builder, self.vector)
        with builder.if_else(self.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(self.pointer, align=itemsize), value)
            with partial:
                name = f"llvm.masked.load.{_suffix(self.vector)}.p0"
                args = self.pointer, _I32(itemsize), self.mask(), self.vector(None)
                builder.store(_call(builder, name, self.vector, *args), value)
        return builder.load(value)

    def write(self, value: ir.Value, itemsize: int) -> None:
        builder = self.builder
        if not self.may_be_partial:
            builder.store(value, self.pointer, align=itemsize)
            return
        with builder.if_else(self.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, self.pointer, align=itemsize)
            with partial:
                name = f"llvm.masked.store.{_suffix(self.vector)}.p0"
                _call(
                    builder, name, ir.VoidType(), value, self.pointer, _I32(itemsize), self.mask()
                )


def _write_past_cache(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    instruction = builder.store(value, pointer, align=CACHE_LINE)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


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
        value = _Place(builder, args[0], args[1], args[2], like.count)
        return _widen(builder, pointer.dtype, value.read(pointer.dtype.bitwidth // 8))

    return _emit(like(pointer, types.int64, types.int64, like), emit)


@intrinsic
def store(
    _: Context, pointer: types.CPointer, index: types.Integer, left: types.Integer, lanes: Lanes
) -> Definition:
    """Write lanes to `pointer[index : index + left]`."""

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
        place = _Place(builder, args[0], args[1], args[2], lanes.count)
        place.write(_narrow(builder, pointer.dtype, args[3]), pointer.dtype.bitwidth // 8)

    return _emit(types.void(pointer, types.int64, types.int64, lanes), emit)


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
    itemsize = pointer.dtype.bitwidth // 8

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
        place = _Place(builder, args[0], args[1], args[2], lanes.count)
        value = _narrow(builder, pointer.dtype, args[3])
        if lanes.count * itemsize < CACHE_LINE:
            return place.write(value, itemsize)
        offset = builder.and_(builder.ptrtoint(place.pointer, _I64), _I64(CACHE_LINE - 1))
        possible = builder.and_(place.is_whole, cgutils.is_null(builder, offset))
        with builder.if_else(builder.and_(args[4], possible)) as (streamed, cached):
            with streamed:
                _write_past_cache(builder, value, place.pointer)
            with cached:
                place.write(value, itemsize)

    return _emit(types.void(pointer, types.int64, types.int64, lanes, types.boolean), emit)


@intrinsic
def clear(
    _: Context, begin: types.Integer, end: types.Integer, past_cache: types.Boolean
) -> Definition:
    """Zero the bytes between two addresses; if `past_cache`, whole cache lines as `stream` does."""

    def emit(builder: ir.IRBuilder, begin: ir.Value, end: ir.Value, past_cache: ir.Value) -> None:
        lines_begin = builder.and_(builder.add(begin, _I64(CACHE_LINE - 1)), _I64(-CACHE_LINE))
        lines_end = builder.and_(end, _I64(-CACHE_LINE))

        def memset(start: ir.Value, stop: ir.Value) -> None:
            with builder.if_then(builder.icmp_unsigned("<", start, stop)):
                pointer = builder.inttoptr(start, _BYTE_POINTER)
                cgutils.memset(builder, pointer, builder.sub(stop, start), 0)

        has_lines = builder.icmp_unsigned("<", lines_begin, lines_end)
        with builder.if_else(builder.and_(past_cache, has_lines)) as (streamed, cached):
            with streamed:
                memset(begin, lines_begin)
                line = _constant(_I32, CACHE_LINE // 4, 0)
                lines = cgutils.for_range_slice(builder, lines_begin, lines_end, _I64(CACHE_LINE))
                with lines as (address, _):
                    pointer = builder.inttoptr(address, line.type.as_pointer())
                    _write_past_cache(builder, line, pointer)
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
        count, places = _I64(like.count), [*map(_I64, range(0, like.count, per_line))]
        if like.count > 1:  # they need not start on a cache line
            length = builder.select(builder.icmp_signed("<", args[2], count), args[2], count)
            places.append(builder.sub(length, _I64(1)))
        for place in places:
            line = builder.bitcast(
                builder.gep(args[0], [builder.add(args[1], place)]), _BYTE_POINTER
            )
            for_reading, keep_close, as_data = _I32(0), _I32(3), _I32(1)
            _call(
                builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep_close, as_data
            )

    return _emit(types.void(pointer, types.int64, types.int64, like), emit)


@intrinsic
def sqrt(_: Context, lanes: Lanes) -> Definition:
    """Return each lane's square root."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return _call(builder, f"llvm.sqrt.{_suffix(value.type)}", value.type, value)

    return _emit(lanes(lanes), emit)


@intrinsic
def multiply_add(_: Context, lanes: Lanes, factor: types.Float, addend: Lanes) -> Definition:
    """Return `lanes * factor + addend`, rounded once."""

    def emit(builder: ir.IRBuilder, value: ir.Value, scalar: ir.Value, total: ir.Value) -> ir.Value:
        factors = _splat(builder, scalar, lanes.count)
        return _call(builder, f"llvm.fma.{_suffix(value.type)}", value.type, value, factors, total)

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
        found = _Place(builder, args[0], args[1], args[2], lanes.count).read(8)
        is_equal = builder.icmp_signed("==", found, _splat(builder, args[3], lanes.count))
        return builder.select(is_equal, args[4], args[4].type(None))

    return _emit(lanes(keys, types.int64, types.int64, types.int64, lanes), emit)


@intrinsic
def add_lanes(_: Context, lanes: Lanes) -> Definition:
    """Return the sum of the lanes, always added in the same tree."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        count, distance = lanes.count, lanes.count // 2
        while distance:
            partners = ir.VectorType(_I32, count)([lane ^ distance for lane in range(count)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
            distance //= 2
        return builder.extract_element(value, _I32(0))

    return _emit(lanes.dtype(lanes), emit)


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    """Define `lanes <op> lanes`, and `lanes <op> float` with the float in the lanes' type."""

    def result_type(left: types.Type, right: types.Type) -> Lanes | None:
        fits = isinstance(left, Lanes) and (right == left or isinstance(right, types.Float))
        return left if fits else None

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        (left, right), (lanes, other) = args, signature.args
        if not isinstance(other, Lanes):
            right = _splat(builder, context.cast(builder, right, other, lanes.dtype), lanes.count)
        return getattr(builder, instruction)(left, right)

    type_callable(function)(lambda _: result_type)
    lower_builtin(function, Lanes, Lanes)(generate)
    lower_builtin(function, Lanes, types.Float)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
