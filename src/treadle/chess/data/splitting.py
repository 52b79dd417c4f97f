"""Parts games into those to train on and those to validate on.

The positions of one game are so alike, and share a result, that a split by position would put the
answers to the validation in the training data.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.chess.data.files import DataFile, Source, Tally, data_files, format_of, new_data_file
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import POSITION, Array

DEFAULT_FRACTION = 0.05


def split(
    sources: Source | Sequence[Source],
    training: PathLike,
    validation: PathLike,
    format: str | None = None,
    *,
    fraction: float = DEFAULT_FRACTION,
    seed: int = 0,
    filter: bool = True,
    tally: Tally | None = None,
) -> tuple[int, int]:
    """Splits games at random into two new files, and returns how many positions each has.

    Each game goes to `validation` with the probability `fraction`. Filters apply as in `convert`.
    The sources are read once for each file, and neither file appears unless both are whole.
    """
    files, counts = data_files(sources), [0, 0]
    if not 0 < fraction < 1:
        raise ValueError(f"the fraction to hold out must be between 0 and 1, not {fraction}")
    if os.path.realpath(training) == os.path.realpath(validation):
        raise ValueError(f"{training}: training and validation need a file each")
    for file in files:
        if not file.format.holds_games:
            raise DataError(f"{file.path}: {file.format.name} does not record games to split by")

    def part(is_held: bool, is_filtered: bool) -> Iterator[Array]:
        games, skips = np.random.default_rng(seed).spawn(2)
        for file in files:
            for positions, draws in _with_draws(file, games, tally):
                is_chosen = (draws < fraction) == is_held
                if is_filtered:
                    is_chosen &= file.passes(positions, skips)
                counts[is_held] += int(is_chosen.sum())
                yield positions.compress(is_chosen)
        if not counts[is_held]:
            path = validation if is_held else training
            raise DataError(f"{path}: no position falls to it at a fraction of {fraction}")

    with new_data_file(training) as first, new_data_file(validation) as second:
        for is_held, path, output in (True, validation, second), (False, training, first):
            target = format_of(path, format)
            for piece in target.encode(part(is_held, filter and not target.holds_games)):
                output.write(piece)
    return counts[0], counts[1]


def _with_draws(
    file: DataFile, rng: np.random.Generator, tally: Tally | None
) -> Iterator[tuple[Array, Array]]:
    """Blocks of positions, with a random number for each that all of a game share.

    A game lasts while the ply rises and the winner stays, so one with gaps in it is still one.
    """
    last, last_draw = np.zeros(1, POSITION), rng.random()
    for positions in file.positions(tally=tally):
        joined = np.concatenate([last, positions], dtype=POSITION)
        winners = np.where(joined["mover"], -joined["result"], joined["result"])
        starts = (np.diff(joined["ply"]) <= 0) | (np.diff(winners) != 0)
        draws = np.append(last_draw, rng.random(starts.sum()))
        yield positions, draws[starts.cumsum()]
        last, last_draw = joined[-1:], draws[-1]
