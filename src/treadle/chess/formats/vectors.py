"""Native operations on all 64 squares of a board, or all four lines through one, at once.

They are written as LLVM's vector instructions, which it lowers for any processor. A loop over the
pieces would end at a point that the processor cannot predict.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir

from treadle.chess.formats.bits import intrinsic, numba
from treadle.chess.formats.positions import BLACK, EMPTY, Array, Position

_BYTE = ir.IntType(8)
_BOARD, _NIBBLES = ir.VectorType(_BYTE, 64), ir.VectorType(_BYTE, 16)


def _field(builder: Any, record: Any, record_type: Any, name: str, field_type: Any) -> Any:
    offset = ir.IntType(64)(record_type.offset(name))
    address = builder.gep(builder.bitcast(record, _BYTE.as_pointer()), [offset])
    return builder.bitcast(address, field_type.as_pointer())


def _picked(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _everywhere(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_BOARD(0), builder.trunc(number, _BYTE), _BYTE(0))
    return _picked(builder, first, [0] * 64)


def _set_square(typing_context: Any, position: Any, square: Any, piece: Any) -> Any:
    """Stores the whole board: loading it soon after a store to one square would stall."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _field(builder, arguments[0], position, "board", _BOARD)
        squares, pieces = (_everywhere(builder, number) for number in arguments[1:])
        is_here = builder.icmp_unsigned("==", _BOARD(list(range(64))), squares)
        board = builder.select(is_here, pieces, builder.load(address, align=1))
        builder.store(board, address, align=1)

    return numba.void(position, numba.int64, numba.int64), emit


def _copy_board(typing_context: Any, source: Any, destination: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        old, new = (_field(builder, record, source, "board", _BOARD) for record in arguments)
        builder.store(builder.load(old, align=1), new, align=1)

    return numba.void(source, source), emit


def _squares_where(typing_context: Any, position: Any, mask: Any, value: Any) -> Any:
    """The set of the squares whose piece's code, under the mask, has the value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        board = builder.load(_field(builder, arguments[0], position, "board", _BOARD), align=1)
        masks, values = (_everywhere(builder, number) for number in arguments[1:])
        matches = builder.icmp_unsigned("==", builder.and_(board, masks), values)
        return builder.bitcast(matches, ir.IntType(64))

    return numba.int64(position, numba.int64, numba.int64), emit


def _slides(typing_context: Any, lines: Any, square: Any, blockers: Any) -> Any:
    """What a rook attacks from a square, and what a bishop does.

    `lines[square]` has the parts of its rank, file and two diagonals below it, then those above.
    Taking the nearest blocker below from those above flips the bits as far as the nearest of them.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, words = ir.IntType(64), ir.VectorType(ir.IntType(64), 4)
        table = context.make_array(lines)(context, builder, arguments[0])
        parts = builder.bitcast(table.data, words.as_pointer())
        row = builder.gep(parts, [builder.shl(builder.and_(arguments[1], word(63)), word(1))])
        below, above = (builder.load(builder.gep(row, [word(i)]), align=8) for i in (0, 1))
        first = builder.insert_element(words(0), arguments[2], word(0))
        occupied = _picked(builder, first, [0] * 4)
        lower = builder.or_(builder.and_(below, occupied), words(1))
        upper = builder.and_(above, occupied)
        zeros = _call(builder, "llvm.ctlz.v4i64", lower, ir.IntType(1)(1))
        flipped = builder.xor(upper, builder.sub(upper, builder.lshr(words(1 << 63), zeros)))
        reached = builder.and_(builder.or_(below, above), flipped)
        pairs = builder.or_(_picked(builder, reached, [0, 2]), _picked(builder, reached, [1, 3]))
        sets = [builder.extract_element(pairs, word(i)) for i in (0, 1)]
        return context.make_tuple(builder, signature.return_type, sets)

    pair = cast(Any, numba.types.UniTuple)(numba.int64, 2)
    return (pair(lines, numba.int64, numba.int64), emit) if lines.layout == "C" else None


def _call(builder: Any, name: str, *operands: Any) -> Any:
    """An intrinsic whose result has its first operand's type."""
    kind = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(name, (), kind), operands)


def _pack_pieces(typing_context: Any, position: Any, record: Any, flip: Any) -> Any:
    """Writes the nibble list `record.pieces`. With `flip`, ranks and colours are both reversed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        board = builder.load(_field(builder, arguments[0], position, "board", _BOARD), align=1)
        flipped = _picked(builder, board, [square ^ 56 for square in range(64)])
        board = builder.select(arguments[2], builder.xor(flipped, _BOARD(BLACK)), board)
        is_piece = builder.icmp_unsigned("!=", builder.and_(board, _BOARD(EMPTY)), _BOARD(EMPTY))
        codes = _call(
            builder, "llvm.experimental.vector.compress.v64i8", board, is_piece, _BOARD(0)
        )
        low, high = (_picked(builder, codes, list(range(half, 32, 2))) for half in (0, 1))
        nibbles = builder.or_(low, builder.shl(high, _NIBBLES(4)))
        builder.store(nibbles, _field(builder, arguments[1], record, "pieces", _NIBBLES), align=1)

    return numba.void(position, record, numba.boolean), emit


set_square = cast(Callable[[Position, int, int], None], intrinsic(_set_square))
copy_board = cast(Callable[[Position, Position], None], intrinsic(_copy_board))
squares_where = cast(Callable[[Position, int, int], int], intrinsic(_squares_where))
slides = cast(Callable[[Array, int, int], tuple[int, int]], intrinsic(_slides))
pack_pieces = cast(Callable[[Position, Position, bool], None], intrinsic(_pack_pieces))
