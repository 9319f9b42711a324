"""The LLVM instructions behind `_simd`: reading, writing and converting part of a row."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

LANES = 16
CACHE_LINE = 64
I32, I64 = ir.IntType(32), ir.IntType(64)


def constant(element: ir.Type, count: int, value: float) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, count), [value] * count)


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    first = builder.insert_element(constant(scalar.type, count, 0), scalar, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, count, 0))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def widen(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    count = value.type.count
    singles = ir.VectorType(ir.FloatType(), count)
    if stored == types.uint16:
        bits = builder.zext(value, ir.VectorType(I32, count))
        return builder.bitcast(builder.shl(bits, constant(I32, count, 16)), singles)
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), count)), singles)
    return value


def narrow(builder: ir.IRBuilder, stored: types.Type, value: ir.Value) -> ir.Value:
    count = value.type.count
    halves = ir.VectorType(ir.IntType(16), count)
    if stored == types.uint16:
        one, shift, below_half, nan = (constant(I32, count, n) for n in (1, 16, 0x7FFF, 0x7FC00000))
        bits = builder.bitcast(value, one.type)
        odd = builder.and_(builder.lshr(bits, shift), one)
        rounded = builder.add(builder.add(bits, below_half), odd)
        bits = builder.select(builder.fcmp_unordered("uno", value, value), nan, rounded)
        return builder.trunc(builder.lshr(bits, shift), halves)
    if stored == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), count)), halves)
    return value


class Place:
    """The `count` lanes at `pointer[index:]`, where the row has `left` more values."""

    def __init__(
        self, builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, left: ir.Value, count: int
    ) -> None:
        self.builder, self.left = builder, left
        self.vector = ir.VectorType(pointer.type.pointee, count)
        self.pointer = builder.bitcast(builder.gep(pointer, [index]), self.vector.as_pointer())
        self.may_be_partial = count == LANES
        self.is_whole = builder.icmp_signed(">=", left, I64(count))

    def mask(self) -> ir.Value:
        left = splat(self.builder, self.builder.trunc(self.left, I32), LANES)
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
                name = f"llvm.masked.load.{suffix(self.vector)}.p0"
                args = self.pointer, I32(itemsize), self.mask(), self.vector(None)
                builder.store(call(builder, name, self.vector, *args), value)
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
                self._write_pieces(value, itemsize)

    def _write_pieces(self, value: ir.Value, itemsize: int) -> None:
        """Write 8, 4, 2 and 1 lanes as needed: AMD's masked store takes longer than them all."""
        builder, element = self.builder, self.vector.element
        spilled = cgutils.alloca_once_value(builder, value)
        ends = [builder.bitcast(end, element.as_pointer()) for end in (spilled, self.pointer)]
        for size in 8, 4, 2, 1:
            with builder.if_then(cgutils.is_not_null(builder, builder.and_(self.left, I64(size)))):
                start = builder.and_(self.left, I64(-2 * size))
                piece = ir.VectorType(element, size).as_pointer()
                source, target = (builder.bitcast(builder.gep(end, [start]), piece) for end in ends)
                builder.store(builder.load(source, align=itemsize), target, align=itemsize)


def write_past_cache(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    instruction = builder.store(value, pointer, align=CACHE_LINE)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
