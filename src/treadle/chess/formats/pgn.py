"""PGN with an engine's score in the comment after each move, as fastchess and cutechess write it.

python-chess parses the moves. It passes over what it cannot make sense of, so this module checks
that each game is whole.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NoReturn, TextIO, cast

import numpy as np

from treadle.chess.formats.base import Format
from treadle.chess.formats.faults import CAUSES, LONGEST_GAME, Fault, Reporter
from treadle.chess.formats.fen import from_fens, shown
from treadle.chess.formats.filters import VIRIFORMAT_FILTER
from treadle.chess.formats.games import BLOCK
from treadle.chess.formats.positions import (
    CASTLING,
    EN_PASSANT,
    NO_SCORE,
    ORDINARY,
    POSITION,
    PROMOTION,
    Array,
)
from treadle.chess.formats.text import Lines, numbered_lines
from treadle.chess.formats.viriformat import replay
from treadle.extras import needs

with needs("treadle.chess", "chess"):
    import chess
    import chess.pgn

MATE = 32000  # The score of a mate, less the plies to it.
_LARGEST_SCORE = 31000  # Of any other.
_LONGEST_TEXT = 1 << 24  # Of a game, in characters.
_RESULTS = {"1-0": 1, "1/2-1/2": 0, "0-1": -1, "*": 0}
_TAG = re.compile(r'\[\s*\w+\s+"')
# The move that the engine expected may come first, in parentheses.
_SCORE = re.compile(r"\s*(?:\(\S+\)\s*)?([+-]?)(?:M(\d{1,4})|(\d{1,9}\.\d+))\s*/\s*(\d{1,9})")
_LIKE_A_SCORE = re.compile(r"\s*([+\u2212-]\S+|\d+[.,]\S+)/\d")


class Pgn(Format):
    """Games in PGN, with scores in their comments. It can be read, but not written."""

    name = "pgn"
    usual_filter = VIRIFORMAT_FILTER

    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        block, size, has_moves, has_scores = [], 0, False, False
        for positions in _games(_Text(numbered_lines(file, report)), report):
            block.append(positions)
            has_moves |= bool(len(positions))
            has_scores |= bool((positions["score"] != NO_SCORE).any())
            if (size := size + len(positions)) >= BLOCK:
                yield np.concatenate(block, dtype=POSITION)
                block, size = [], 0
        if has_moves and not has_scores:
            report("line", 1, "no finished game has a score in a comment, such as {+0.25/12}")
        if block:
            yield np.concatenate(block, dtype=POSITION)

    def encode(self, blocks: Iterable[Array]) -> NoReturn:
        raise ValueError("pgn can be read but not written; viriformat holds the same games")


def _games(text: _Text, report: Reporter) -> Iterator[Array]:
    while game := text.next_game():
        try:
            chess.pgn.read_game(cast(TextIO, text), Visitor=lambda: game)
            positions = game.positions()
        except ValueError as error:
            report("line", text.number, str(error))
            while text.next_line():
                pass
        else:
            yield positions


class _Text:
    """The file as python-chess reads it: a game at a time, wherever blank lines fall."""

    def __init__(self, lines: Lines) -> None:
        self.number = 0  # Of the last line handed out.
        self._lines, self._next = lines, next(lines, None)
        self._game, self._size, self._is_past_tags = _Game(), 0, False

    def next_game(self) -> _Game | None:
        while self._next and self._next[1].startswith((";", "%", "#")):
            self._next = next(self._lines, None)
        self._game, self._size, self._is_past_tags = _Game(), 0, False
        return self._game if self._next else None

    def next_line(self) -> str:
        """The game's next line, or nothing once it has its result or another game's tags begin."""
        if self._next is None or self._game.ending:
            return ""
        number, line = self._next
        if self._is_past_tags and _TAG.match(line):
            return ""
        self.number, self._next = number, next(self._lines, None)
        self._is_past_tags |= not line.startswith(("[", "%"))
        self._size += len(line)
        return line + "\n"

    def readline(self) -> str:
        line = self.next_line()
        if self._size > _LONGEST_TEXT:
            raise ValueError(f"the game has more than {_LONGEST_TEXT:,} characters")
        return line


class _Game(chess.pgn.BaseVisitor[None]):
    """Gathers a game's main line. It raises `ValueError` at the first thing that is wrong."""

    def __init__(self) -> None:
        self.ending = ""  # The result that follows the moves.
        self._tags = chess.pgn.Headers({})
        self._start: Array | None = None
        self._moves: list[int] = []
        self._scores: list[int] = []  # For the mover.

    def begin_headers(self) -> chess.pgn.Headers:
        return self._tags

    def visit_header(self, tagname: str, tagvalue: str) -> None:
        if tagname in ("FEN", "Result") and tagname in self._tags:
            raise ValueError(f"the game has a second {tagname} tag")
        self._tags[tagname] = tagvalue

    def visit_board(self, board: chess.Board) -> None:
        if self._start is None:
            if type(board) is not chess.Board:
                raise ValueError(f"the variant {shown(self._tags['Variant'])} is not chess")
            self._start = from_fens(board.shredder_fen())

    def begin_variation(self) -> chess.pgn.SkipType:
        return chess.pgn.SKIP

    def visit_move(self, board: chess.Board, move: chess.Move) -> None:
        if self.ending:
            raise ValueError("a move follows the result; start each game on a new line")
        if not move or len(self._moves) == LONGEST_GAME:
            raise ValueError(CAUSES[Fault.ENDLESS if move else Fault.MOVE])
        self._moves.append(_encoded(board, move))
        self._scores.append(NO_SCORE)

    def visit_comment(self, comments: str | list[str]) -> None:
        comment = comments if isinstance(comments, str) else " ".join(comments)
        if "{" in comment:
            raise ValueError("a comment has no closing brace")
        if self._scores and not self.ending and self._scores[-1] == NO_SCORE:
            self._scores[-1] = _score_in(comment)

    def visit_result(self, result: str) -> None:
        self.ending = result

    def result(self) -> None:
        """What `read_game` returns. `positions` has the game."""

    def positions(self) -> Array:
        if not self._tags and not self._moves:
            raise ValueError('expected a game, which starts with a tag such as [Event "..."]')
        if not self.ending or self._start is None:
            raise ValueError("the game is cut short: no result follows its moves")
        if (tagged := self._tags.get("Result", "*").strip()) not in ("*", self.ending):
            raise ValueError(f"the game ends in {self.ending}, but its tag says {shown(tagged)}")
        positions = np.repeat(self._start, len(self._moves))
        positions["result"] = _RESULTS[self.ending] * (-1 if self._start["mover"][0] else 1)
        if replay(np.array(self._moves, np.int32), positions) < len(positions):
            raise ValueError(CAUSES[Fault.MOVE])
        positions["score"] = NO_SCORE if self.ending == "*" else self._scores
        return positions


def _encoded(board: chess.Board, move: chess.Move) -> int:
    origin, target, kind, promotion = move.from_square, move.to_square, ORDINARY, 0
    if move.promotion:
        kind, promotion = PROMOTION, move.promotion - chess.KNIGHT
    elif board.is_en_passant(move):
        kind = EN_PASSANT
    elif board.is_castling(move):
        kind, target = CASTLING, chess.parse_square(board.uci(move, chess960=True)[2:])
    return origin | target << 6 | promotion << 12 | kind << 14


def _score_in(comment: str) -> int:
    """Centipawns for the side that moved. A search of depth 0 gave no score."""
    if not (match := _SCORE.match(comment)):
        if _LIKE_A_SCORE.match(comment):
            raise ValueError(f"the score in {shown(comment)} is not like +0.25/12 or -M5/12")
        return NO_SCORE
    sign, mate, pawns, depth = match.groups()
    if not int(depth):
        return NO_SCORE
    score = MATE - int(mate) if mate else min(round(100 * float(pawns)), _LARGEST_SCORE)
    return -score if sign == "-" else score
