"""Lists of numbers in options, and tables of king buckets as they stand in an engine's source."""

import os
import re
import warnings
from pathlib import Path

_COMMENT = re.compile(r"//.*|#.*|/\*[\s\S]*?\*/")
_DECLARATION = re.compile(r"\A(?:[^=]*=(?:[^{]*(?=\{))?|\s*[A-Za-z][^{]*(?=\{))")
_INTEGER = re.compile(r"([0-9]{1,9})(?:_?[ui](?:8|16|32|64|size)|[uU])?")
_LONGEST_FILE = 1 << 16  # Characters.


def numbers(flag: str, text: str) -> tuple[int, ...]:
    """Whole numbers, among commas, spaces and brackets."""
    found = []
    for word in re.findall(r"[^\s,;&\"\[\]{}()]+", text):
        if not (match := _INTEGER.fullmatch(word)):
            raise ValueError(f"{flag} takes whole numbers and commas, not {word[:20]!r}")
        found.append(int(match[1]))
    return tuple(found)


def king_buckets(text: str) -> tuple[int, ...]:
    """From the table itself or a file's name. Comments and a declaration are passed over."""
    flag = "--king-buckets"
    if os.path.isfile(text) or not re.search(r"\d\s*,|\d\s+\d|^\d*$", text):
        flag, path = f"{text}: {flag}", Path(text)
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if len(text := file.read(_LONGEST_FILE)) == _LONGEST_FILE:
                raise ValueError(f"{path}: the file is too long for a table of king buckets")
        if not re.search(r"\d", text):
            raise ValueError(f"{path}: the file has no table of king buckets")
    table = numbers(flag, _DECLARATION.sub("", _COMMENT.sub(" ", text)))
    if len(table) == 64:
        _hint_at_mirroring(table)
    return table


def _hint_at_mirroring(table: tuple[int, ...]) -> None:
    """Warns if a table of 64 king buckets looks like that of an engine that mirrors the board.

    In such a table the right half is the left reversed, or that plus the number of buckets.
    """
    left = [square for square in range(64) if square % 8 < 4]
    half = [table[square] for square in left]
    if {table[square ^ 7] - table[square] for square in left} in ({0}, {max(half) + 1}):
        warnings.warn(
            "the table of king buckets is symmetric, but 64 entries do not mirror the board. If "
            f"the engine mirrors it, give files a to d only: {','.join(map(str, half))}",
            stacklevel=2,
        )
