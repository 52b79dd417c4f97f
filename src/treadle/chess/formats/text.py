"""The two text formats: bullet's, with a line for each position, and Stockfish's, with six."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from treadle.chess.formats.base import Format, GameFormat
from treadle.chess.formats.faults import Fault, Reporter
from treadle.chess.formats.fen import (
    Fields,
    assemble,
    fens,
    parse_board,
    parse_fen,
    parse_integer,
    parse_move,
    parse_side,
    shown,
    uci,
)
from treadle.chess.formats.filters import BINPACK_FILTER
from treadle.chess.formats.games import refuse_chess960, whole_games
from treadle.chess.formats.positions import NO_SQUARE, Array

Lines: TypeAlias = Iterator[tuple[int, str]]  # Each with its number.
Rows: TypeAlias = Iterator[tuple[int, Fields]]

LONGEST_LINE = 1 << 16
_BLOCK = 4096
_WHITE_RESULTS = {
    **dict.fromkeys(["1.0", "[1.0]", "1", "1-0"], 1),
    **dict.fromkeys(["0.5", "[0.5]", "1/2", "1/2-1/2"], 0),
    **dict.fromkeys(["0.0", "[0.0]", "0", "0-1"], -1),
}


class _LineFormat(Format):
    @abstractmethod
    def parse(self, lines: Lines, report: Reporter) -> Rows: ...

    def assemble(self, rows: list[Fields]) -> tuple[Array, Array]:
        return assemble(rows)

    def read(self, file: BinaryIO, span: range, report: Reporter) -> Iterator[Array]:
        rows = self.parse(numbered_lines(file, report), report)
        while block := list(itertools.islice(rows, _BLOCK)):
            positions, faults = self.assemble([fields for _, fields in block])
            for index in np.flatnonzero(faults):
                report("line", block[index][0], Fault(faults[index]))
            yield positions.compress(faults == Fault.NONE)


def numbered_lines(file: BinaryIO, report: Reporter) -> Lines:
    """Yields each line that is not blank, stripped, with its number."""
    text = io.TextIOWrapper(file, encoding="utf-8", errors="replace")
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            report("line", number, f"the line has more than {LONGEST_LINE - 1:,} characters")
            break
        # Files that were joined end to end can have a byte-order mark on any line.
        if line := line.removeprefix("\ufeff").strip():
            yield number, line
    text.detach()  # Or it would close the file.


class Text(_LineFormat):
    name = "text"

    def parse(self, lines: Lines, report: Reporter) -> Rows:
        for number, line in lines:
            try:
                fields = _parse_line(line)
            except ValueError as error:
                report("line", number, str(error))
            else:
                yield number, fields

    def assemble(self, rows: list[Fields]) -> tuple[Array, Array]:
        positions, faults = assemble(rows)
        if len(odd := np.flatnonzero(faults)):  # As in `parse_loose_fen`, rights can be left out.
            bare = [rows[index]._replace(castling=0, en_passant=NO_SQUARE) for index in odd]
            positions[odd], faults[odd] = assemble(bare)
        return positions, faults

    def encode(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        for positions in blocks:
            signs = np.where(positions["mover"], -1, 1)
            scores = (signs * positions["score"]).clip(max=32767).tolist()
            results = ((signs * positions["result"] + 1) / 2).tolist()
            yield "".join(map("{} | {} | {}\n".format, fens(positions), scores, results)).encode()


def _parse_line(line: str) -> Fields:
    columns = line.split("|", 3)
    if len(columns) < 3 or not columns[0]:
        raise ValueError(f"expected 'FEN | score | result', got {shown(line)}")
    score = parse_integer("score", columns[1].strip(), -32768, 32767)
    if (result := _WHITE_RESULTS.get(columns[2].strip())) is None:
        raise ValueError(f"the result is {shown(columns[2].strip())}, not 1.0, 0.5 or 0.0")
    fields = parse_loose_fen(columns[0])
    sign = -1 if fields.mover else 1
    return fields._replace(score=sign * score, result=sign * result)


def parse_loose_fen(text: str) -> Fields:
    """Parses a FEN, or just its board and side to move if the other fields are invalid.

    bullet reads only those two, so files made for it may have anything in the rest.
    """
    with contextlib.suppress(ValueError):
        return parse_fen(text)
    board, *rest = text.split()
    mover = parse_side(rest[0]) if rest else 0
    return Fields(parse_board(board), mover, ply=mover)


class Plain(_LineFormat, GameFormat):
    name = "plain"
    usual_filter = BINPACK_FILTER

    def parse(self, lines: Lines, report: Reporter) -> Rows:
        values: dict[str, Any] = {}  # A key that a position lacks keeps its last value.
        keys: dict[str, int] = {}  # Those of the position being read, with their lines.
        is_damaged = False
        for number, line in lines:
            key, *rest = _PLAIN_SEPARATOR.split(line, 1)
            key = key.lower()
            try:
                if key in keys and key in _PLAIN_KEYS:
                    raise ValueError(f"the position has a second {key!r}, and no line 'e' before")
                keys[key if key in (*_PLAIN_KEYS, "e") else _UNKNOWN] = number
                if key in _PLAIN_KEYS:
                    values[key] = _PLAIN_KEYS[key]("".join(rest))
                elif key == "e" and not is_damaged:
                    yield min(keys.values()), _plain_fields(values, keys)
            except ValueError as error:
                is_damaged = True
                report("line", number, str(error))
            if key == "e":
                keys, is_damaged = {}, False
        if keys:
            report("line", min(keys.values()), "the position has no closing line 'e'")

    def games(self, blocks: Iterable[Array]) -> Iterator[bytes]:
        for positions, bounds in whole_games(blocks):
            refuse_chess960(positions, "plain")
            rest = positions[["move", "score", "ply", "result"]].tolist()
            texts = [
                f"fen {fen}\nmove {uci(move)}\nscore {min(score, 32767)}\n"
                f"ply {ply}\nresult {result}\ne\n"
                for fen, (move, score, ply, result) in zip(fens(positions), rest)
            ]
            for start, stop in itertools.pairwise(bounds):
                yield "".join(texts[start:stop]).encode()


_PLAIN_SEPARATOR = re.compile(r"\s*[:=]\s*|\s+")
_UNKNOWN = "?"  # Stands for any other key.
_PLAIN_KEYS: dict[str, Callable[[str], Any]] = {
    "fen": parse_fen,
    "move": parse_move,
    "score": lambda text: parse_integer("score", text, -32768, 32767),
    "ply": lambda text: parse_integer("ply", text, 0, 65535),
    "result": lambda text: parse_integer("result", text, -1, 1),
}


def _plain_fields(values: dict[str, Any], keys: dict[str, int]) -> Fields:
    """One position's fields, from the latest value of each key.

    A missing key keeps its last value, unless there is also an unknown key, which may be a
    misspelling.
    """
    if _UNKNOWN in keys and (missing := [key for key in _PLAIN_KEYS if key not in keys]):
        cause = f"the position has no line '{missing[0]} ...'"
        raise ValueError(f"{cause}, and line {keys[_UNKNOWN]} has an unknown key")
    if missing := [key for key in _PLAIN_KEYS if key not in values]:
        raise ValueError(f"the position has no line '{missing[0]} ...'")
    return values["fen"]._replace(**{key: values[key] for key in _PLAIN_KEYS if key != "fen"})
