"""The commands that work on data files."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from treadle import chess
from treadle.chess.data.files import FORMATS, Tally
from treadle.chess.data.shuffling import DEFAULT_MEMORY
from treadle.chess.data.splitting import DEFAULT_FRACTION
from treadle.chess.data.summary import MOST_FAULTS, SCORES, Summary
from treadle.chess.progress import new_bar
from treadle.cli.chess.options import From, NoFilter, Rules, To, destination_format, open_data

Sources = Annotated[list[Path], Argument(metavar="SRC...", help="The files to read, in order.")]
Destination = Annotated[Path, Argument(metavar="DEST", help="The file to write. It must be new.")]

_SCORE_BANDS = (-1000, -300, -100, 100, 300, 1000)
_BAR_WIDTH = 40


def info(
    file: Annotated[Path, Argument(metavar="FILE", help="A data file.")],
    format: From = None,
    rules: Rules = None,
) -> None:
    """Show a data file's format, counts, scores and results, and any invalid records.

    The exit status is 1 if any record is invalid.
    """
    (data,) = open_data([file], format, rules)
    with _progress([data]) as tally:
        summary = chess.summarise(data, tally)
    counts = {"bytes": data.size, "positions": summary.positions}
    if data.format.holds_games:
        counts |= {"games": summary.games, "without a score": summary.unscored}
    if data.filter:
        counts["pass the filter"] = summary.kept
    print(f"{'format':<17}{data.format.name}")
    for name, count in (counts | {"invalid records": summary.faults}).items():
        print(f"{name:<17}{count:,}")
    if summary.positions:
        print("\nresults, for the side to move")
        _print_bars(dict(zip(["losses", "draws", "wins"], summary.results)))
    if summary.score_counts.any():
        _print_scores(summary)
    for fault in summary.first_faults:
        typer.echo(f"error: {fault}", err=True)
    if summary.faults == MOST_FAULTS:
        typer.echo("error: too many records are invalid to go on; is the format right?", err=True)
    if summary.faults:
        raise typer.Exit(1)


def _print_scores(summary: Summary) -> None:
    counts = summary.score_counts
    seen, mean = SCORES[counts > 0], np.average(SCORES, weights=counts)
    print(f"\nscores, for the side to move: from {seen[0]} to {seen[-1]}, mean {mean:.1f}")
    names = [f"{low} to {high - 1}" for low, high in itertools.pairwise(_SCORE_BANDS)]
    names = [f"below {_SCORE_BANDS[0]}", *names, f"{_SCORE_BANDS[-1]} and up"]
    bands = np.split(counts, np.searchsorted(SCORES, _SCORE_BANDS))
    _print_bars({name: band.sum() for name, band in zip(names, bands)})


def _print_bars(counts: dict[str, int]) -> None:
    total = sum(counts.values())
    for name, count in counts.items():
        bar = "#" * round(_BAR_WIDTH * count / total)
        print(f"  {name:<15}{count:>{len(f'{total:,}')},}  {count / total:6.1%}  {bar}".rstrip())


def convert(
    sources: Sources,
    destination: Destination,
    format: From = None,
    to: To = None,
    no_filter: NoFilter = False,
    rules: Rules = None,
) -> None:
    """Join data files into a new one, in any format.

    Turning games into single positions applies the usual filter of the games' format.
    """
    _rewrite(chess.convert, sources, destination, format, to, no_filter, rules)


def shuffle(
    sources: Sources,
    destination: Destination,
    format: From = None,
    to: To = None,
    no_filter: NoFilter = False,
    rules: Rules = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the order repeatable.")] = None,
    memory: Annotated[
        int, Option(min=1, metavar="MIB", help="How much to hold in memory.")
    ] = DEFAULT_MEMORY >> 20,
    whole_games: Annotated[
        bool, Option(help="From games to games, interleave whole games and not single positions.")
    ] = True,
) -> None:
    """Write the positions or games of data files in a uniformly random order, however many.

    It filters as convert does. What does not fit in memory waits in a folder beside DEST.
    """
    job = functools.partial(chess.shuffle, seed=seed, memory=memory << 20, whole_games=whole_games)
    _rewrite(job, sources, destination, format, to, no_filter, rules)


def split(
    sources: Sources,
    training: Annotated[Path, Argument(metavar="TRAIN", help="The new file to train on.")],
    validation: Annotated[Path, Argument(metavar="VALIDATION", help="The new file to test on.")],
    fraction: Annotated[float, Option(help="The share of games held out.")] = DEFAULT_FRACTION,
    seed: Annotated[int, Option(min=0, help="Decides which games those are.")] = 0,
    format: From = None,
    to: To = None,
    no_filter: NoFilter = False,
    rules: Rules = None,
) -> None:
    """Part games at random into a file to train on and one to validate on.

    No game is in both. It filters as convert does.
    """
    files = open_data(sources, format, rules, no_filter)
    for path in training, validation:
        _checked_format(path, to, rules)
    options: dict[str, Any] = {"fraction": fraction, "filter": bool(rules) or not no_filter}
    with _progress(2 * files) as tally:  # It reads them twice.
        counts = chess.split(files, training, validation, to, seed=seed, tally=tally, **options)
    for count, path in zip(counts, (training, validation)):
        print(f"wrote {count:,} positions to {path}")


def _checked_format(path: Path, format: str | None, rules: list[str] | None) -> str:
    format = destination_format(path, format)
    if rules and FORMATS[format].holds_games:
        raise ValueError(f"--filter picks single positions, and {format} holds whole games")
    return format


def _rewrite(
    job: Callable[..., Tally],
    sources: list[Path],
    destination: Path,
    format: str | None,
    to: str | None,
    no_filter: bool,
    rules: list[str] | None,
) -> None:
    files, to = (
        open_data(sources, format, rules, no_filter),
        _checked_format(destination, to, rules),
    )
    with _progress(files) as tally:
        job(files, destination, to, filter=bool(rules) or not no_filter, tally=tally)
    dropped = f"; the filter dropped {tally.dropped:,} of {tally.read:,}" * bool(tally.dropped)
    print(f"wrote {tally.written:,} positions to {destination} as {to}{dropped}")


@contextlib.contextmanager
def _progress(files: list[chess.DataFile]) -> Iterator[Tally]:
    with new_bar() as bar:
        task = bar.add_task("reading", total=sum(file.size for file in files))
        yield Tally(advance=functools.partial(bar.advance, task))
