"""What is in a file: counts, distributions and damage."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

import numpy as np

from treadle.chess.data.files import DataFile, Tally
from treadle.chess.formats.faults import DataError
from treadle.chess.formats.games import game_starts
from treadle.chess.formats.positions import NO_SCORE, POSITION, Array

MOST_FAULTS = 100_000  # More than this mean another format, and there is no use in reading on.
_LISTED_FAULTS = 10
SCORES = np.arange(-32768, 32769)


@dataclass
class Summary:
    """Counts of what a data file holds. Scores and results are those of the side to move."""

    positions: int = 0
    games: int = 0
    kept: int = 0  # By the filter.
    unscored: int = 0
    results: Array = field(default_factory=lambda: np.zeros(3, np.int64))  # Losses, draws, wins.
    score_counts: Array = field(default_factory=lambda: np.zeros_like(SCORES))
    faults: int = 0
    first_faults: list[str] = field(default_factory=list)


def summarise(file: DataFile, tally: Tally | None = None) -> Summary:
    """Reads a whole file, and counts its positions, games, results, scores and damaged records."""
    summary = Summary()

    def note(error: DataError) -> None:
        summary.faults += 1
        if summary.faults <= _LISTED_FAULTS:
            summary.first_faults.append(str(error))
        if summary.faults == MOST_FAULTS:
            raise _GiveUpError

    last, rng = np.empty(0, POSITION), np.random.default_rng(0)
    with contextlib.suppress(_GiveUpError):
        for positions in file.positions(on_fault=note, tally=tally):
            scores = positions["score"]
            if file.format.holds_games:
                joined = np.concatenate([last, positions], dtype=POSITION)
                summary.games += int(game_starts(joined).sum()) - len(last)
                last = joined[-1:]
                scores = scores[scores != NO_SCORE]
            summary.positions += len(positions)
            summary.kept += int(file.passes(positions, rng).sum())
            summary.unscored += len(positions) - len(scores)
            summary.results += np.bincount(positions["result"] + 1, minlength=3)
            summary.score_counts += np.bincount(scores - SCORES[0], minlength=len(SCORES))
    return summary


class _GiveUpError(Exception):
    pass
