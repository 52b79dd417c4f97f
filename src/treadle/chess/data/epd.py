"""A list of positions to evaluate: a FEN or an EPD record on each line."""

from __future__ import annotations

import re
from collections.abc import Iterator

from treadle.chess.data.files import DataFile
from treadle.chess.formats.faults import PathLike, Reporter
from treadle.chess.formats.positions import Array
from treadle.chess.formats.text import Lines, Rows, Text, parse_loose_fen

_FEN = re.compile(r'"?([^|;,"\[]*)')  # Up to any other columns, or the end of an EPD operation.


class _Epd(Text):
    name = "FEN or EPD"

    def parse(self, lines: Lines, report: Reporter) -> Rows:
        for number, line in lines:
            if line.startswith("#"):
                continue
            fen = _FEN.findall(line)[0]
            try:
                if len(fen.split()) < 2:
                    raise ValueError("expected a board and the side to move")
                fields = parse_loose_fen(fen)
            except ValueError as error:
                report("line", number, str(error))
            else:
                yield number, fields


def read_fens(path: PathLike) -> Iterator[Array]:
    """Blocks of the positions in a file of FENs or EPD. The rest of each line is ignored."""
    file = DataFile(path, Text.name)
    file.format = _Epd()
    return file.positions()
