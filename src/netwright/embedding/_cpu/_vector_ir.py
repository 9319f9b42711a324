"""The LLVM instructions behind `_simd`: reading, writing and converting part of a row."""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

LANES = 16
CACHE_LINE = 64
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_BIAS = 112 << 23  # of float32's exponent over float16's
_INFINITY = 0x7F800000


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, _like(first, I32)(None))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def widen(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    """Return 16-bit floats as float32, and other values as they are."""
    if stored.bitwidth > 16:
        return value
    bits = builder.zext(value, _like(value, I32))
    singles = _like(value, ir.FloatType())
    if stored == types.uint16:
        return builder.bitcast(_apply(builder.shl, bits, 16), singles)
    if _converts_halves():
        return builder.fpext(builder.bitcast(value, _like(value, ir.HalfType())), singles)
    size = _apply(builder.and_, bits, 0x7FFF)
    shifted = _apply(builder.shl, size, 13)
    tiny = builder.bitcast(_apply(builder.fmul, builder.sitofp(size, singles), 2**-24), bits.type)
    wide = builder.select(
        _is_below(builder, size, 0x400), tiny, _apply(builder.add, shifted, _BIAS)
    )
    special = _apply(builder.or_, shifted, _INFINITY)
    wide = builder.select(_is_below(builder, size, 0x7C00), wide, special)
    sign = _apply(builder.shl, builder.xor(bits, size), 16)
    return builder.bitcast(builder.or_(wide, sign), singles)


def narrow(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    """Undo `widen`, rounding to the nearest even."""
    if stored.bitwidth > 16:
        return value
    shorts = _like(value, ir.IntType(16))
    if stored == types.int16 and _converts_halves():
        return builder.bitcast(builder.fptrunc(value, _like(value, ir.HalfType())), shorts)
    bits = builder.bitcast(value, _like(value, I32))
    size = _apply(builder.and_, bits, 0x7FFFFFFF)
    if stored == types.uint16:
        short = _rounded(builder, size, 16)
    else:
        short = _rounded(builder, _apply(builder.sub, size, _BIAS), 13)
        short = _apply(partial(builder.select, _is_below(builder, short, 0x7C00)), short, 0x7C00)
        # Adding a half rounds to a multiple of 2**-24, and leaves that in the low bits.
        tiny = _apply(builder.fadd, builder.bitcast(size, value.type), 0.5)
        is_tiny = _is_below(builder, size, _BIAS + (1 << 23))
        short = builder.select(is_tiny, builder.bitcast(tiny, bits.type), short)
    short = _apply(partial(builder.select, _is_below(builder, size, _INFINITY + 1)), short, 0x7FC0)
    sign = _apply(builder.lshr, builder.xor(bits, size), 16)
    return builder.trunc(builder.or_(short, sign), shorts)


def _converts_halves() -> bool:
    """Where the processor does not, LLVM would call a function that Numba lacks, and abort."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= {*features.split(",")}


def _like(vector: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, vector.type.count)


def _apply(instruction: Callable[..., ir.Value], vector: ir.Value, number: float) -> ir.Value:
    return instruction(vector, vector.type(number))


def _is_below(builder: ir.IRBuilder, vector: ir.Value, number: int) -> ir.Value:
    return builder.icmp_signed("<", vector, vector.type(number))


def _rounded(builder: ir.IRBuilder, bits: ir.Value, dropped: int) -> ir.Value:
    odd = _apply(builder.and_, _apply(builder.lshr, bits, dropped), 1)
    nearly = _apply(builder.add, bits, (1 << dropped - 1) - 1)
    return _apply(builder.lshr, builder.add(nearly, odd), dropped)


class Place:
    """The `count` lanes at `pointer[index:]`, where the row has `left` more values."""

    def __init__(
        self, builder: ir.IRBuilder, args: Sequence[ir.Value], stored: types.Type, count: int
    ) -> None:
        pointer, index, self.left = args[:3]
        self.builder = builder
        self.itemsize = stored.bitwidth // 8
        self.vector = ir.VectorType(pointer.type.pointee, count)
        self.pointer = builder.bitcast(builder.gep(pointer, [index]), self.vector.as_pointer())
        self.may_be_partial = count == LANES
        self.is_whole = builder.icmp_signed(">=", self.left, I64(count))

    def mask(self) -> ir.Value:
        left = splat(self.builder, self.builder.trunc(self.left, I32), LANES)
        return self.builder.icmp_signed("<", ir.Constant(left.type, list(range(LANES))), left)

    def read(self) -> ir.Value:
        builder = self.builder
        if not self.may_be_partial:
            return builder.load(self.pointer, align=self.itemsize)
        value = cgutils.alloca_once(builder, self.vector)
        with builder.if_else(self.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(self.pointer, align=self.itemsize), value)
            with partial:
                name = f"llvm.masked.load.{suffix(self.vector)}.p0"
                args = self.pointer, I32(self.itemsize), self.mask(), self.vector(None)
                builder.store(call(builder, name, self.vector, *args), value)
        return builder.load(value)

    def write(self, value: ir.Value) -> None:
        builder = self.builder
        if not self.may_be_partial:
            builder.store(value, self.pointer, align=self.itemsize)
            return
        with builder.if_else(self.is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, self.pointer, align=self.itemsize)
            with partial:
                self._write_pieces(value)

    def _write_pieces(self, value: ir.Value) -> None:
        """Write 8, 4, 2 and 1 lanes as needed: AMD's masked store takes longer than them all."""
        builder = self.builder
        element = self.vector.element
        spilled = cgutils.alloca_once_value(builder, value)
        ends = [builder.bitcast(end, element.as_pointer()) for end in (spilled, self.pointer)]
        for size in 8, 4, 2, 1:
            with builder.if_then(cgutils.is_not_null(builder, builder.and_(self.left, I64(size)))):
                start = builder.and_(self.left, I64(-2 * size))
                piece = ir.VectorType(element, size).as_pointer()
                source, target = (builder.bitcast(builder.gep(end, [start]), piece) for end in ends)
                builder.store(
                    builder.load(source, align=self.itemsize), target, align=self.itemsize
                )


def write_past_cache(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    instruction = builder.store(value, pointer, align=CACHE_LINE)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
