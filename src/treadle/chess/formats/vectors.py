"""Native operations on all 64 squares of a position's board at once.

They are written as LLVM's vector instructions, which it lowers for any processor. A loop over the
pieces would end at a point that the processor cannot predict.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir

from treadle.chess.formats.bits import intrinsic, numba
from treadle.chess.formats.positions import BLACK, EMPTY, Position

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


def _squares_of(typing_context: Any, position: Any, kind: Any) -> Any:
    """The set of the squares that hold a kind of piece, of either colour."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        board = builder.load(_field(builder, arguments[0], position, "board", _BOARD), align=1)
        kinds = builder.and_(board, _BOARD(BLACK - 1))
        matches = builder.icmp_unsigned("==", kinds, _everywhere(builder, arguments[1]))
        return builder.bitcast(matches, ir.IntType(64))

    return numba.int64(position, numba.int64), emit


def _pack_pieces(typing_context: Any, position: Any, record: Any, flip: Any) -> Any:
    """Writes the nibble list `record.pieces`. With `flip`, ranks and colours are both reversed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        board = builder.load(_field(builder, arguments[0], position, "board", _BOARD), align=1)
        flipped = _picked(builder, board, [square ^ 56 for square in range(64)])
        board = builder.select(arguments[2], builder.xor(flipped, _BOARD(BLACK)), board)
        is_piece = builder.icmp_unsigned("!=", builder.and_(board, _BOARD(EMPTY)), _BOARD(EMPTY))
        operands = [board, is_piece, _BOARD(0)]
        kind = ir.FunctionType(_BOARD, [operand.type for operand in operands])
        name = "llvm.experimental.vector.compress.v64i8"
        codes = builder.call(builder.module.declare_intrinsic(name, (), kind), operands)
        low, high = (_picked(builder, codes, list(range(half, 32, 2))) for half in (0, 1))
        nibbles = builder.or_(low, builder.shl(high, _NIBBLES(4)))
        builder.store(nibbles, _field(builder, arguments[1], record, "pieces", _NIBBLES), align=1)

    return numba.void(position, record, numba.boolean), emit


set_square = cast(Callable[[Position, int, int], None], intrinsic(_set_square))
copy_board = cast(Callable[[Position, Position], None], intrinsic(_copy_board))
squares_of = cast(Callable[[Position, int], int], intrinsic(_squares_of))
pack_pieces = cast(Callable[[Position, Position, bool], None], intrinsic(_pack_pieces))
