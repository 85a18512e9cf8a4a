"""A Numba type for one register of floats, so that kernels are vector code whatever LLVM would decide.

Vectors take +, -, * and /, with each other and with numbers. A place in an array is a tuple of indices.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from chiasm_kernels.cpu import codegen
from chiasm_kernels.cpu.codegen import FLOATS, INT8, INT16, INT32, WORDS, Array, call, words
from chiasm_kernels.cpu.jit import HAS_BFLOAT16_PRODUCTS, LANES

Vector: TypeAlias = Any

# A power of 2 is 0 below the floor, so that no later product falls among the slow subnormal numbers.
_POWER_FLOOR = -86.0
# 2**r for |r| <= 1/2, within 3e-7 for float32 and 3e-4 for bfloat16.
_POWER_SERIES = {
    bits: np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial)
    for bits, degree in ((32, 5), (16, 3))
}


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("vector")
register_model(_VectorType)(partial(models.PrimitiveModel, be_type=FLOATS))


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes generate(builder, *operands) callable in kernels. Numbers arrive as vectors, and places as lists."""

    def declare(generate: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
            return generate(builder, *(_operand(context, builder, *each) for each in given))

        def describe(typing_context: Any, *kinds: Any) -> Any:
            return result(types.StarArgTuple.from_types(kinds)), lower

        describe.__name__ = generate.__name__
        return intrinsic(describe)

    return declare


def _operand(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        return Array(context, builder, kind, value)
    if isinstance(kind, types.BaseTuple):
        return cgutils.unpack_tuple(builder, value)
    return value if kind == _VECTOR else codegen.spread(builder, context.cast(builder, value, kind, types.float32))


def _declare_arithmetic(symbol: Any, instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_operand(context, builder, *each) for each in zip(signature.args, values, strict=True))
        return getattr(builder, instruction)(*operands)

    type_callable(symbol)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(symbol, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _declare_arithmetic(getattr(operator, _name), _instruction)
    _declare_arithmetic(getattr(operator, f"i{_name}"), _instruction)


def _constant(value: float) -> Any:
    return FLOATS([float(np.float32(value))] * LANES)


def _inside(builder: Any, array: Array, place: list[Any]) -> Any:
    room = builder.trunc(builder.sub(array.shape[-1], place[-1]), INT32)
    return builder.icmp_signed("<", WORDS(list(range(LANES))), codegen.spread(builder, room))


def _larger(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


def _rounded(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, vector)


def _bfloat16(builder: Any, vector: Any) -> Any:
    """Rounds to nearest, ties to even."""
    halves = ir.VectorType(INT16, LANES)
    if HAS_BFLOAT16_PRODUCTS:
        return codegen.assembly(builder, "vcvtneps2bf16 $1, $0", "=v,v", halves, vector)
    bits = builder.bitcast(vector, WORDS)
    nudge = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, nudge), words(16)), halves)


@_operation(_VECTOR)
def spread(builder: Any, number: Any) -> Any:
    return number


@_operation(_VECTOR)
def load(builder: Any, array: Array, place: list[Any]) -> Any:
    return array.load(FLOATS, *place)


@_operation(_VECTOR)
def load_within(builder: Any, array: Array, place: list[Any]) -> Any:
    """Gives 0 beyond the end of the row."""
    arguments = array.pointer(FLOATS, *place), INT32(4), _inside(builder, array, place), _constant(0)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *arguments)


@_operation(_VECTOR)
def load_nibbles(builder: Any, array: Array, place: list[Any], shift: list[Any]) -> Any:
    """Four bits of each byte, from the bit `shift[0]` on."""
    shifted = builder.lshr(_bytes(builder, array, place), codegen.spread(builder, builder.trunc(shift[0], INT32)))
    return builder.sitofp(builder.and_(shifted, words(15)), FLOATS)


@_operation(_VECTOR)
def load_fp8(builder: Any, array: Array, place: list[Any]) -> Any:
    """e4m3, whose exponent has a bias of 7. Its subnormal numbers count in steps of 2**-9."""
    codes = _bytes(builder, array, place)
    size = builder.and_(codes, words(0x7F))
    normal = builder.add(builder.shl(size, words(20)), words((127 - 7) << 23))
    small = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), _constant(2**-9)), WORDS)
    bits = builder.select(builder.icmp_signed("<", size, words(8)), small, normal)
    return builder.bitcast(builder.or_(bits, builder.shl(builder.xor(codes, size), words(24))), FLOATS)


def _bytes(builder: Any, array: Array, place: list[Any]) -> Any:
    return builder.zext(array.load(ir.VectorType(INT8, LANES), *place), WORDS)


@_operation(types.void)
def store(builder: Any, array: Array, place: list[Any], vector: Any) -> None:
    """As float32, bfloat16 or int8, by the size of the array's items."""
    if array.bits == 8:
        vector = builder.trunc(builder.fptosi(vector, WORDS), ir.VectorType(INT8, LANES))
    array.store(_bfloat16(builder, vector) if array.bits == 16 else vector, *place)


@_operation(types.void)
def store_within(builder: Any, array: Array, place: list[Any], vector: Any) -> None:
    """Writes nothing beyond the end of the row."""
    arguments = vector, array.pointer(FLOATS, *place), INT32(4), _inside(builder, array, place)
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@_operation(types.void)
def prefetch(builder: Any, array: Array, place: list[Any]) -> None:
    """The place may lie outside the array."""
    codegen.prefetch(builder, array.pointer(INT8, *place))


@_operation(_VECTOR)
def larger(builder: Any, one: Any, other: Any) -> Any:
    return _larger(builder, one, other)


@_operation(_VECTOR)
def magnitude(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, vector)


@_operation(_VECTOR)
def rounded(builder: Any, vector: Any) -> Any:
    return _rounded(builder, vector)


@_operation(_VECTOR)
def exp2(builder: Any, exponent: Any, destination: Array | None = None) -> Any:
    """For exponents up to 126. It is no more exact than `destination` can hold."""
    coefficients = _POWER_SERIES[destination.bits if destination else 32].coef
    whole, series = _rounded(builder, exponent), _constant(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        series = codegen.multiply_add(builder, series, builder.fsub(exponent, whole), _constant(coefficient))
    series = codegen.multiply_add(builder, series, builder.fsub(exponent, whole), _constant(1))
    bits = builder.add(builder.bitcast(series, WORDS), builder.shl(builder.fptosi(whole, WORDS), words(23)))
    is_small = builder.fcmp_ordered("<", exponent, _constant(_POWER_FLOOR))
    return builder.select(is_small, _constant(0), builder.bitcast(bits, FLOATS))


@_operation(types.float32)
def total(builder: Any, vector: Any) -> Any:
    return _reduce(builder, vector, builder.fadd)


@_operation(types.float32)
def peak(builder: Any, vector: Any) -> Any:
    return _reduce(builder, vector, partial(_larger, builder))


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for bit in range(LANES.bit_length() - 1):
        swapped = builder.shuffle_vector(vector, vector, WORDS([lane ^ (1 << bit) for lane in range(LANES)]))
        vector = combine(vector, swapped)
    return builder.extract_element(vector, INT32(0))
