"""The options that describe a network's architecture, which several commands take."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import echo

from treadle.chess import Architecture, Network
from treadle.chess.architecture import QA, QB
from treadle.chess.loading import open_network
from treadle.cli.chess.options import option
from treadle.cli.chess.tables import king_buckets, numbers

Command = TypeVar("Command", bound=Callable[..., None])

SHAPE_OPTIONS = {
    "hidden": Annotated[
        int | None,
        option("The width of each side's accumulator.", default="a file's, or 128"),
    ],
    "activation": Annotated[
        str | None,
        option("screlu, crelu, sqrrelu or relu.", default="screlu", metavar="NAME"),
    ],
    "scale": Annotated[int | None, option("Centipawns for each unit of the output.", default=400)],
    "king_buckets": Annotated[
        str | None,
        option(
            "The bucket for each square of the king, from a1 along the ranks: 32 numbers for "
            "files a to d of a mirrored board, or 64. Paste them from an engine, or name a file "
            "of them.",
            metavar="TABLE",
        ),
    ],
    "output_buckets": Annotated[
        int | None, option("Sets of later layers, chosen by the piece count.", default=1)
    ],
    "layers": Annotated[
        str | None,
        option("Widths of layers before the output, such as 16,32.", metavar="WIDTHS"),
    ],
    "pairwise": Annotated[
        bool | None,
        option("Clamp each accumulator, and multiply its halves together.", default="no"),
    ],
    "threats": Annotated[
        bool | None, option("Add inputs for which piece attacks which.", default="no")
    ],
    "wdl_head": Annotated[
        bool | None, option("Three outputs: the logits of a loss, a draw and a win.", default="no")
    ],
}
QUANTISATION_OPTIONS = {
    "qa": Annotated[int | None, option("The scale of the exported first layer.", default=QA)],
    "qb": Annotated[int | None, option("The scale of later integer layers.", default=QB)],
    "quantisation": Annotated[
        str | None,
        option(
            "A type and scale for each layer after the first, such as i8:64,i16:256,f32.",
            default="i16, or with --layers i8 and then f32",
            metavar="TYPES",
        ),
    ],
}
NETWORK_OPTIONS = SHAPE_OPTIONS | QUANTISATION_OPTIONS


def takes(options: dict[str, Any]) -> Callable[[Command], Command]:
    """Gives a command these options, which arrive in its `**` parameter. Each defaults to None."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=type_)
            for name, type_ in options.items()
        ]
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return decorate


def network_changes(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Architecture` that a command's options set."""
    names = [field.name for field in dataclasses.fields(Architecture)]
    changes = {name: given[name] for name in names if given.get(name) is not None}
    if "layers" in changes:
        changes["layers"] = numbers("--layers", changes["layers"])
    if "king_buckets" in changes:
        changes["king_buckets"] = king_buckets(changes["king_buckets"])
    if "quantisation" in changes:
        changes["quantisation"] = tuple(re.findall(r"[^\s,]+", changes["quantisation"].lower()))
    return changes


def opened(path: Path, changes: dict[str, Any]) -> Network:
    """The network in a file. If the file does not describe it, stderr says what was assumed."""
    network, is_assumed = open_network(path, changes)
    if is_assumed:
        echo(f"note: assuming that {path} is {network.architecture}", err=True)
    return network
