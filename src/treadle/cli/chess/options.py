"""Options that several commands share. One that is left out is None, and has a fallback."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from treadle.chess import DataFile, Filter
from treadle.chess.data.files import FORMATS, UnknownFormatError, format_of
from treadle.chess.formats.filters import MOST_PIECES
from treadle.cli.chess.settings import Settings

FormatName = Literal[
    "bulletformat", "text", "marlinformat", "viriformat", "binpack", "plain", "pgn"
]


def option(text: str, *names: str, default: object = None, **settings: Any) -> Any:
    """Declares an option whose help shows `default`.

    The command finds the real default itself, perhaps in a checkpoint.
    """
    shown = "" if default is None else f"  [default: {default}]"
    return Option(*names, help=text + shown, **settings)


From = Annotated[
    FormatName | None,
    option(
        f"The format, where the extension does not tell: {', '.join(FORMATS)}.",
        "--from",
        metavar="FORMAT",
    ),
]
To = Annotated[
    FormatName | None,
    option("The new file's format, likewise.", "--to", metavar="FORMAT"),
]
NoFilter = Annotated[
    bool, option("Leave out the usual filter of a format that holds games.", "--no-filter")
]
Rules = Annotated[
    list[str] | None,
    option(
        "Change a rule of the filter; may be repeated. min-ply, min-pieces, max-score and "
        "max-contradiction take a number; drop-checks, drop-tactical and drop-castling, yes or no; "
        "skip, a chance; and skip-by-pieces, chances such as 2-6:0.9,32:0.5.",
        "--filter",
        metavar="RULE=VALUE",
    ),
]

LossPower = Annotated[float | None, option("The power of the error.", default=2)]
WinRateModel = Annotated[
    bool | None, option("nnue-pytorch's win-rate model, in place of the sigmoid.", default="no")
]
WinRateCurves = Annotated[
    str | None,
    option(
        "That model's offset and scaling for the output, and then for the score.",
        default=Settings.win_rate_curves,
        metavar="NUMBERS",
    ),
]


def open_data(
    paths: Sequence[Path],
    format: str | None,
    rules: list[str] | None,
    no_filter: bool = False,
    skips: bool = True,
) -> list[DataFile]:
    """The files with their filters. Without `skips`, the rules that skip at random are left out."""
    parsed = map(_parse_rule, rules or ())
    changes = {name: value for name, value in parsed if skips or not name.startswith("skip")}
    try:
        files = [DataFile(path, format) for path in paths]
    except UnknownFormatError as error:
        raise _ask_for("--from", error) from None
    for file in files:
        usual = file.format.usual_filter
        if usual or changes:
            file.filter = dataclasses.replace(
                usual if usual and not no_filter else Filter(), **changes
            )
    return files


def destination_format(path: Path, format: str | None) -> str:
    try:
        return format_of(path, format).name
    except UnknownFormatError as error:
        raise _ask_for("--to", error) from None


def _ask_for(flag: str, error: UnknownFormatError) -> ValueError:
    return ValueError(f"{error}; give {flag} with one of {', '.join(FORMATS)}")


def _parse_rule(text: str) -> tuple[str, Any]:
    rule, _, value = text.partition("=")
    name, defaults = rule.replace("-", "_"), dataclasses.asdict(Filter())
    if name not in defaults:
        rules = ", ".join(defaults).replace("_", "-")
        raise ValueError(f"--filter has no rule {rule!r}; it has {rules}")
    if name == "skip":
        return name, _chance(rule, value)
    if name == "skip_by_pieces":
        return name, _chances_by_pieces(rule, value)
    if isinstance(defaults[name], bool):
        if value not in ("yes", "no"):
            raise ValueError(f"--filter {rule} takes yes or no, not {value!r}")
        return name, value == "yes"
    if not value.isdecimal():
        raise ValueError(f"--filter {rule} takes a whole number, not {value!r}")
    return name, int(value)


def _chance(rule: str, text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]+|[01](\.0*)?", text.strip()):
        raise ValueError(f"--filter {rule} takes chances from 0 to 1, not {text!r}")
    return float(text)


def _chances_by_pieces(rule: str, text: str) -> tuple[float, ...]:
    """From `COUNT:CHANCE` and `LOW-HIGH:CHANCE`, or from a chance for every count, from 0."""
    parts, chances = text.split(","), [0.0] * (MOST_PIECES + 1)
    if ":" not in text and len(parts) == len(chances):
        return tuple(_chance(rule, part) for part in parts)
    for part in parts:
        match = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?:(.*)", part)
        if not match or not (low := int(match[1])) <= (high := int(match[2] or low)) <= MOST_PIECES:
            raise ValueError(f"--filter {rule} takes entries like 2-6:0.9, up to 32, not {part!r}")
        chances[low : high + 1] = [_chance(rule, match[3])] * (high + 1 - low)
    return tuple(chances)
