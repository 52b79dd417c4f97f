"""Times chess training from each kind of data file, against the bare compiled step.

The bare step gets the same positions with their features and targets worked out beforehand. So
the gap between the two is all of reading, checking, decoding, shuffling, features and the trainer.
The two take turns, so that a drift in the machine's speed slows both.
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
STEPS = 64  # In a round, which uses up about one shuffled pool.
FEWEST_POSITIONS = 3_000_000  # The games are repeated until they fill several shuffled pools.
FORMATS = {"bulletformat": ".bf", "viriformat": ".vf", "binpack": ".binpack"}
TEN_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8)
LAYERED = {
    "hidden": 1024,
    "king_buckets": TEN_BUCKETS,
    "factoriser": True,
    "output_buckets": 8,
    "layers": (16, 32),
}
NETWORKS: dict[str, dict[str, Any] | None] = {
    "none: decoding alone": None,
    "width 128": {"hidden": 128},
    "width 1,024": {"hidden": 1024},
    "width 1,024, buckets, layers": LAYERED,
    "width 1,024, buckets, layers, pairwise": LAYERED | {"pairwise": True},
    "width 128, threats": {"hidden": 128, "threats": True},
    "width 512, threats": {"hidden": 512, "threats": True},
}


def measure(games: Path, settings: Settings, networks: list[str] | None = None) -> list[Throughput]:
    path = str(games.resolve())
    job = json.dumps([path, settings.threads, settings.seconds, settings.device, networks])
    return [Throughput(*row) for row in json.loads(run_python(["-m", __name__, job], settings))]


def data_file(games: str, folder: Path, format: str) -> Path:
    """The games in that format, repeated. It is written unless the folder has it already."""
    from treadle import chess

    if not (path := folder / f"data{FORMATS[format]}").exists():
        copies = -(-FEWEST_POSITIONS // chess.summarise(chess.DataFile(games)).kept)
        chess.convert(games, path)
        path.write_bytes(path.read_bytes() * copies)
    return path


def train_in_rounds(
    path: Path,
    sizes: dict[str, Any],
    out: Path,
    steps: int,
    end_round: Callable[[Any], object],
    device: str = "cpu",
) -> Any:
    """Trains until `end_round`, which gets the trainer, stops it. Returns the history."""
    from treadle import chess

    network, batches = chess.Network(chess.Architecture(**sizes)), chess.Batches(path, BATCH)
    plan = chess.Plan(10**6, steps, save_rate=10**6)  # It is stopped long before.
    return chess.train(
        network.to(device), batches, out, plan, callbacks=[end_round], progress=False
    )


def _round(step: Callable[[], object]) -> float:
    started = perf_counter()
    for _ in range(STEPS):
        step()
    return perf_counter() - started


def _rate(rounds: list[float]) -> float:
    """The first round compiles, and does not count."""
    return STEPS * BATCH / float(np.mean(rounds[1:]))


def _decoding(path: Path, seconds: float) -> tuple[float, None]:
    from treadle import chess

    batches, rounds = chess.Batches(path, BATCH), []
    while len(rounds) < 2 or sum(rounds[1:]) < seconds:
        rounds.append(_round(batches.__next__))
    return _rate(rounds), None


def _bare_step(path: Path, sizes: dict[str, Any], device: str) -> Callable[[], float]:
    import treadle
    from treadle import chess
    from treadle.chess.encoding import encoder

    network = chess.Network(chess.Architecture(**sizes)).to(device)
    optimizer, prepared = chess.bullet_adamw(network), []
    for records in itertools.islice(chess.Batches(path, BATCH), 4):
        boards = chess.Boards(encoder(network, chess.sigmoid_loss())(records).to(device))
        features, target = network.l0.features(boards), chess.blended_target(boards, 0.2)
        prepared.append((features, boards.listed, boards.pieces, target))
    network.l0.features = lambda boards: boards.features

    @treadle.compile
    def step(features: Any, listed: Any, pieces: Any, target: Any) -> Any:
        optimizer.zero_grad()
        output = network(SimpleNamespace(features=features, listed=listed, pieces=pieces))
        loss = (output.squeeze(1).sigmoid() - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = itertools.cycle(prepared)
    return lambda: step(*next(batches)).item()


def _training(
    path: Path, sizes: dict[str, Any], seconds: float, device: str
) -> tuple[float, float]:
    bare_step, bare = _bare_step(path, sizes, device), []

    def take_turn(trainer: Any) -> None:
        bare.append(_round(bare_step))
        if len(bare) > 1 and sum(bare[1:]) >= seconds:
            trainer.stop()

    history = train_in_rounds(path, sizes, path.parent, STEPS, take_turn, device)
    return _rate([record["seconds"] for record in history.epochs]), _rate(bare)


def _work(
    games: str, threads: int, seconds: float, device: str, networks: list[str] | None
) -> None:
    import treadle

    treadle.set_num_threads(threads)
    rows = []
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        paths = {format: data_file(games, Path(folder), format) for format in FORMATS}
        for name in networks or NETWORKS:
            sizes = NETWORKS[name]
            for format, path in paths.items():
                if sizes is None:
                    rows.append([name, format, *_decoding(path, seconds)])
                elif len(sizes) == 1 or format == "bulletformat":  # The others are slow.
                    rows.append([name, format, *_training(path, sizes, seconds, device)])
    print(json.dumps(rows))


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
