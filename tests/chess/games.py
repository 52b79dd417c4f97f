"""Random games from python-chess, and their files, written without any of treadle's code."""

import functools
import random
import struct
from typing import NamedTuple

import chess as python_chess
import numpy as np

from treadle import chess

EXTENSIONS = {
    "bulletformat": ".bf",
    "text": ".txt",
    "marlinformat": ".bin",
    "viriformat": ".vf",
    "binpack": ".binpack",
    "plain": ".plain",
}
# Starts that soon lead to what random games seldom reach.
OPENINGS = [
    python_chess.STARTING_FEN,
    "r3k2r/pppppppp/8/8/8/8/PPPPPPPP/R3K2R w KQkq - 0 9",
    "r3k2r/1P4P1/8/8/8/8/1p4p1/R3K2R b KQkq - 3 20",
    "8/2p1p3/8/KP1P3r/1R2p1pk/8/3P1P2/8 b - - 0 40",
    "8/2p5/8/KP5r/8/8/8/7k b - - 0 50",
    "4k3/8/8/2pP4/8/8/8/4K2R w K c6 0 30",
]


class Turn(NamedTuple):
    board: python_chess.Board
    move: python_chess.Move
    score: int  # For White, as is the result: -1, 0 or 1.
    result: int

    @property
    def sign(self):
        return 1 if self.board.turn else -1


@functools.cache
def games(count=40, chess960=False):
    rng = random.Random(count)
    return [_game(rng, number, chess960) for number in range(count)]


def turns(count=40, chess960=False):
    return [turn for game in games(count, chess960) for turn in game]


def _game(rng, number, chess960):
    board = python_chess.Board(OPENINGS[number % len(OPENINGS)])
    if chess960:
        board = python_chess.Board.from_chess960_pos(rng.randrange(960))
        for square, piece in board.piece_map().items():
            if piece.symbol() in "NBQnbq" and rng.random() < 0.7:
                board.remove_piece_at(square)
    game, result = [], rng.choice([-1, 0, 1])
    for _ in range(rng.choice([1, 30, 120])):
        if not (moves := list(board.legal_moves)):
            break
        rare = [move for move in moves if board.is_castling(move) or board.is_en_passant(move)]
        rare += [move for move in moves if move.uci() == "c7c5"]  # In front of a pinned pawn.
        move = rng.choice(rare if rare and rng.random() < 0.5 else moves)
        limit = rng.choice([10, 500, 500, 32767])
        game.append(Turn(board.copy(stack=False), move, rng.randint(-limit, limit), result))
        board.push(move)
    return game


def _board(codes):
    """The occupancy and the nibble list."""
    nibbles = sum(codes[square] << 4 * i for i, square in enumerate(sorted(codes)))
    return struct.pack("<Q", sum(1 << square for square in codes)) + nibbles.to_bytes(16, "little")


def _codes(board):
    return {
        at: piece.piece_type - 1 + 8 * (not piece.color) for at, piece in board.piece_map().items()
    }


def bulletformat(turn):
    board = turn.board if turn.board.turn else turn.board.mirror()
    score, result = turn.sign * turn.score, turn.sign * turn.result + 1
    kings = board.king(True), board.king(False) ^ 56
    return _board(_codes(board)) + struct.pack("<hBBB3x", score, result, *kings)


def marlinformat(turn):
    board, codes = turn.board, _codes(turn.board)
    for rook in python_chess.SquareSet(board.clean_castling_rights()):
        codes[rook] += 3
    state = (board.ep_square if board.has_legal_en_passant() else 64) | 128 * (not board.turn)
    rest = board.halfmove_clock, board.fullmove_number, turn.score, turn.result + 1
    return _board(codes) + struct.pack("<BBHhBx", state, *rest)


def viriformat(game):
    data = marlinformat(game[0]._replace(score=0))
    for board, move, score, _ in game:
        target, flags = move.to_square, 0
        if board.is_castling(move):
            target, flags = python_chess.parse_square(board.uci(move, chess960=True)[2:]), 2 << 2
        elif board.is_en_passant(move):
            flags = 1 << 2
        elif move.promotion:
            flags = 3 << 2 | move.promotion - 2
        data += struct.pack("<Hh", move.from_square | target << 6 | flags << 12, score)
    return data + bytes(4)


def text(turn):
    return f"{turn.board.fen()} | {turn.score} | {(turn.result + 1) / 2}\n".encode()


def plain(turn):
    return (
        f"fen {turn.board.fen()}\nmove {turn.move.uci()}\nscore {turn.sign * turn.score}\n"
        f"ply {turn.board.ply()}\nresult {turn.sign * turn.result}\ne\n"
    ).encode()


def expected_bytes(format, count=40, chess960=False):
    if format == "viriformat":
        return b"".join(map(viriformat, games(count, chess960)))
    return b"".join(map(globals()[format], turns(count, chess960)))


def write(folder, format, count=40, chess960=False):
    """A binpack is made by treadle, whose writer is checked against Stockfish's own files."""
    path = folder / f"games{EXTENSIONS[format]}"
    if format == "binpack":
        (source := folder / "source.vf").write_bytes(expected_bytes("viriformat", count))
        chess.convert(source, path)
        source.unlink()
    else:
        path.write_bytes(expected_bytes(format, count, chess960))
    return path


def read(path, format=None):
    return np.concatenate([np.empty(0, chess.POSITION), *chess.read(path, format)])
