"""Sets of squares as the bits of an int64, in native code. Bit 0 is a1, and bit 63 is h8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir

from treadle.extras import needs

with needs("treadle.chess", "numba"):
    import numba as numba
    from numba.extending import intrinsic as intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def native(function: Function) -> Function:
    """Compiles a function with every index checked, so that no file can make it read astray.

    It cannot make arrays: counting the references to them would take much of a decoder's time.
    numba's cache misses an edit to a function in another file: after one, delete `__pycache__`.
    """
    options: dict[str, Any] = {"boundscheck": True, "forceinline": True, "_nrt": False}
    compiler = numba.njit(cache=True, nogil=True, **options)
    return cast(Function, compiler(function))


def _instruction(emit: Callable[[Any, Any], Any]) -> Callable[[int], int]:
    def typed(typing_context: Any, value: Any) -> Any:
        return numba.int64(numba.int64), lambda _, builder, __, args: emit(builder, args[0])

    return cast(Callable[[int], int], intrinsic(typed))


# numba compiles a function anew for each narrower type or literal that it is called with.
int64 = cast(Callable[[Any], int], numba.int64)
count = _instruction(lambda builder, x: builder.ctpop(x))
lowest = _instruction(lambda builder, x: builder.cttz(x, numba.core.cgutils.false_bit))
leading_zeros = _instruction(lambda builder, x: builder.ctlz(x, numba.core.cgutils.false_bit))
flip_ranks = _instruction(lambda builder, x: builder.bswap(x))
# Written as `x & (x - 1)`, this would overflow on h8, which numba leaves undefined.
without_lowest = _instruction(lambda builder, x: builder.and_(x, builder.sub(x, x.type(1))))


def _prefetch(typing_context: Any, record: Any) -> Any:
    """Starts to bring an element of a structured array into the cache, to be written."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for_writing, keep_close, as_data = map(ir.IntType(32), (1, 3, 1))
        operands = [arguments[0], for_writing, keep_close, as_data]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", (), kind), operands)

    return numba.void(record), emit


prefetch = cast(Callable[[Any], None], intrinsic(_prefetch))


def _pick(typing_context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, without a branch, for conditions hard to predict."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        picked = builder.select(*arguments)
        picked.set_metadata("unpredictable", builder.module.add_metadata([]))
        return picked

    return numba.int64(numba.boolean, numba.int64, numba.int64), emit


pick = cast(Callable[[bool, int, int], int], intrinsic(_pick))


def _load_word(typing_context: Any, data: Any, byte: Any) -> Any:
    """Eight bytes of a contiguous array, unchecked, as a little-endian number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(data)(context, builder, arguments[0]).data
        address = builder.gep(start, [arguments[1]])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return (numba.int64(data, numba.int64), emit) if data.layout == "C" else None


_word = cast(Callable[[Any, int], int], intrinsic(_load_word))


@native
def word_at(data: Any, byte: int) -> int:
    """Eight bytes as a big-endian number. Those past the end of the data are zeros."""
    if 0 <= byte <= len(data) - 8:
        return flip_ranks(_word(data, byte))
    word = 0
    for place in range(byte, byte + 8):
        word = word << 8 | (int64(data[place]) if place < len(data) else 0)
    return word


@native
def has(squares: int, square: int) -> bool:
    return squares >> square & 1 != 0


@native
def below(square: int) -> int:
    return ~(-1 << square)


def _nth(typing_context: Any, squares: Any, index: Any) -> Any:
    """The square that has `index` others of the set below it. The set must have so many."""

    def by_deposit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = arguments[0].type
        kind = ir.FunctionType(word, [word, word])
        deposit = builder.module.declare_intrinsic("llvm.x86.bmi.pdep.64", (), kind)
        bit = builder.call(deposit, [builder.shl(word(1), arguments[1]), arguments[0]])
        return builder.cttz(bit, numba.core.cgutils.false_bit)

    def by_loop(squares: int, index: int) -> int:
        for _ in range(index):
            squares = without_lowest(squares)
        return lowest(squares)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *_, features = context.codegen().magic_tuple()
        if "+bmi2" in features:
            return by_deposit(context, builder, signature, arguments)
        return context.compile_internal(builder, by_loop, signature, arguments)

    return numba.int64(numba.int64, numba.int64), emit


nth = cast(Callable[[int, int], int], intrinsic(_nth))
