"""Times chess training from each kind of data file, against the bare compiled step.

The bare step gets the same positions with their features and targets worked out beforehand. So
the gap between the two is all of reading, checking, decoding, shuffling, features and the trainer.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.measure import Settings, run_python
from benchmarks.results import Throughput

GAMES = Path(__file__).parents[2] / "shared/data/chess/small.binpack"
BATCH = 16384
STEPS = 64  # Timed together. They use up one shuffled pool, and so pay for decoding the next.
FEWEST_POSITIONS = 3_000_000  # The games are repeated until they fill several shuffled pools.
FORMATS = {"bulletformat": ".bf", "viriformat": ".vf", "binpack": ".binpack"}
TEN_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8)
NETWORKS: dict[str, dict[str, Any] | None] = {
    "none: decoding alone": None,
    "width 128": {"hidden": 128},
    "width 1,024": {"hidden": 1024},
    "width 1,024, buckets, layers": {
        "hidden": 1024,
        "king_buckets": TEN_BUCKETS,
        "factoriser": True,
        "output_buckets": 8,
        "layers": (16, 32),
    },
}


def measure(games: Path, settings: Settings, networks: list[str] | None = None) -> list[Throughput]:
    job = json.dumps([str(games.resolve()), settings.threads, settings.seconds, networks])
    return [Throughput(*row) for row in json.loads(run_python(["-m", __name__, job], settings))]


def _write_files(games: str, folder: Path) -> dict[str, Path]:
    from treadle import chess

    paths = {format: folder / f"data{suffix}" for format, suffix in FORMATS.items()}
    copies = -(-FEWEST_POSITIONS // chess.summarise(chess.DataFile(games)).kept)
    for path in paths.values():
        chess.convert(games, path)
        path.write_bytes(path.read_bytes() * copies)
    return paths


def _median_rate(step: Callable[[], object], seconds: float) -> float:
    step()
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = perf_counter()
        for _ in range(STEPS):
            step()
        times.append(perf_counter() - started)
    return STEPS * BATCH / float(np.median(times))


def _decoding(path: Path, seconds: float) -> float:
    from treadle import chess

    batches = chess.Batches(path, BATCH)
    return _median_rate(lambda: next(batches), seconds)


def _bare(path: Path, sizes: dict[str, Any], seconds: float) -> float:
    import treadle
    from treadle import chess

    network = chess.Network(chess.Architecture(**sizes))
    optimizer, prepared = chess.bullet_adamw(network), []
    for records in itertools.islice(chess.Batches(path, BATCH), 4):
        boards = chess.Boards(records)
        prepared.append(
            (network.l0.features(boards), boards.pieces, chess.blended_target(boards, 0.2))
        )
    network.l0.features = lambda boards: boards.features

    @treadle.compile
    def step(features: Any, pieces: Any, target: Any) -> Any:
        optimizer.zero_grad()
        output = network(SimpleNamespace(features=features, pieces=pieces))
        loss = (output.squeeze(1).sigmoid() - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = itertools.cycle(prepared)
    step(*prepared[0])  # The second call is traced too, with the optimizer's state in place.
    return _median_rate(lambda: step(*next(batches)).item(), seconds)


def _training(path: Path, sizes: dict[str, Any], rounds: int) -> float:
    from treadle import chess

    network = chess.Network(chess.Architecture(**sizes))
    plan = chess.Plan(1 + rounds, STEPS, save_rate=1 + rounds)  # The first compiles.
    with tempfile.TemporaryDirectory(dir=path.parent) as out:
        history = chess.train(network, chess.Batches(path, BATCH), out, plan, progress=False)
    return STEPS * BATCH / float(np.median([record["seconds"] for record in history.epochs[1:]]))


def _work(games: str, threads: int, seconds: float, networks: list[str] | None) -> None:
    import treadle

    treadle.set_num_threads(threads)
    rows = []
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        paths = _write_files(games, Path(folder))
        for name in networks or NETWORKS:
            if (sizes := NETWORKS[name]) is None:
                bare, rates = None, {kind: _decoding(path, seconds) for kind, path in paths.items()}
            else:
                bare = _bare(paths["bulletformat"], sizes, seconds)
                rounds = 1 + int(seconds * bare / (STEPS * BATCH))
                rates = {kind: _training(path, sizes, rounds) for kind, path in paths.items()}
            rows.append([name, bare, rates])
    print(json.dumps(rows))


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
