"""A process that times one benchmark whenever it is given a turn. Its argument is a `Job` as JSON.

It prints the time of its first call, and then that of a step for each line that it reads. Between
turns it is idle, so two such processes can take turns on the same cores.
"""

import json
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks import chess
from benchmarks.catalogue import parse
from benchmarks.engines import start
from benchmarks.worker import median_step_time

TURN_SECONDS = 0.03


class ChessRun(NamedTuple):
    """Training from a file. A turn of a small network is long enough to decode a whole pool."""

    network: str
    format: str
    steps: int  # In a turn.


CHESS = {
    "chess_bulletformat": ChessRun("width 128", "bulletformat", chess.STEPS),
    "chess_viriformat": ChessRun("width 128", "viriformat", chess.STEPS),
    "chess_binpack": ChessRun("width 128", "binpack", chess.STEPS),
    "chess_layered": ChessRun("width 1,024, buckets, layers", "bulletformat", 4),
    "chess_threats": ChessRun("width 128, threats", "bulletformat", 4),
}


class Job(NamedTuple):
    name: str
    source: str  # The folder that treadle must come from.
    threads: int
    games: str
    folder: str  # Where chess data is kept for later jobs.


def _hand_over(seconds: float) -> None:
    """Reports a time, and waits for the next turn. The process ends if there is none."""
    print(json.dumps(seconds), flush=True)
    if not sys.stdin.readline():
        raise SystemExit


def _take_steps(job: Job) -> None:
    run = start("treadle", parse(job.name))
    started = perf_counter()
    run.read(run.step(*run.batches[0]))
    first_call = perf_counter() - started
    median_step_time(run, TURN_SECONDS)
    _hand_over(first_call)
    while True:
        _hand_over(median_step_time(run, TURN_SECONDS))


def _train_chess(job: Job) -> None:
    network, format, steps = CHESS[job.name]
    path = chess.data_file(job.games, Path(job.folder), format)

    def end_turn(trainer: Any) -> None:
        epochs = trainer.history.epochs
        _hand_over(epochs[-1]["seconds"] / (steps if len(epochs) > 1 else 1))

    with tempfile.TemporaryDirectory(dir=job.folder) as out:
        chess.train_in_rounds(path, chess.NETWORKS[network], Path(out), steps, end_turn)


def work(job: Job) -> None:
    import treadle

    if not Path(treadle.__file__).resolve().is_relative_to(Path(job.source).resolve()):
        raise RuntimeError(f"treadle was imported from {treadle.__file__}, not from {job.source}")
    treadle.set_num_threads(job.threads)
    (_train_chess if job.name in CHESS else _take_steps)(job)


if __name__ == "__main__":
    work(Job(*json.loads(sys.argv[1])))
