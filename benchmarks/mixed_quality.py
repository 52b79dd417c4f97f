"""Whether training under `autocast` ends as well as in float32, over the same seeds.

Each run is scored on held-out data, in the precision that it was trained in.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import fashion_run, whole_run
from benchmarks.chess import GAMES
from benchmarks.measure import BenchmarkError, Settings
from benchmarks.tables import Row
from benchmarks.workloads.gpt import Gpt

TITLE = "Held-out quality in float32 and in bfloat16"
SEEDS = range(8)
PRECISIONS = ("float32", "bfloat16")
FASHION_EPOCHS, TRANSFORMER_STEPS, CHESS_HIDDEN = 5, 1000, 32
HELD_OUT = 10  # One part in this many.

# From a seed and a precision to a score.
Task = Callable[[int, str], float]


def fitted(model, loss, loader, held_out, epochs, lr, precision, **metrics):
    """The held-out loss and metrics after AdamW on one cycle."""
    from treadle import optim
    from treadle.train import Trainer

    optimizer = optim.AdamW(model.parameters())
    cycle = optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * len(loader))
    options = {"scheduler": cycle, "scheduler_interval": "step", "metrics": metrics}
    trainer = Trainer(model, optimizer, loss, progress=False, precision=precision, **options)
    trainer.fit(loader, epochs)
    return trainer.evaluate(held_out)


def fashion() -> Task:
    import treadle
    from treadle import nn
    from treadle.utils.data import DataLoader, TensorDataset

    train, test = (TensorDataset(*fashion_run.read(whole_run.FOLDER, x)) for x in ("train", "t10k"))

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0] / 255), batch[1])

    def right(model, batch):
        return (model(batch[0] / 255).argmax(1) == batch[1]).float().mean()

    def run(seed: int, precision: str) -> float:
        treadle.manual_seed(seed)
        model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
        loaders = DataLoader(train, 128, shuffle=True, drop_last=True), DataLoader(test, 1000)
        return fitted(model, loss, *loaders, FASHION_EPOCHS, 5e-3, precision, right=right)["right"]

    return run


def transformer() -> Task:
    """The `gpt` workload at half its width and depth, on the text of Python's `help`."""
    import treadle
    from treadle.utils.data import DataLoader, TensorDataset

    alphabet, text = np.unique(list("".join(topics.values())), return_inverse=True)
    gpt = Gpt(depth=2, width=64, tokens=len(alphabet))
    lines = text[: len(text) - len(text) % (gpt.positions + 1)].reshape(-1, gpt.positions + 1)
    is_held = np.arange(len(lines)) % HELD_OUT == 0
    train, test = (TensorDataset(x[:, :-1], x[:, 1:]) for x in (lines[~is_held], lines[is_held]))

    def loss(model, batch):
        return gpt.loss(treadle, model, *batch)

    def run(seed: int, precision: str) -> float:
        treadle.manual_seed(seed)
        loader = DataLoader(train, gpt.batch, shuffle=True, drop_last=True)
        model, epochs = gpt.model(treadle), round(TRANSFORMER_STEPS / len(loader))
        return fitted(model, loss, loader, DataLoader(test, 64), epochs, 5e-3, precision)["loss"]

    return run


def chess_network(folder: Path) -> Task:
    """Every tenth game is held out, since positions of one game are alike."""
    import treadle
    from treadle import chess

    file = chess.DataFile(GAMES)
    positions = np.concatenate(list(file.positions()))
    kept, is_held = file.filter(positions), chess.game_starts(positions).cumsum() % HELD_OUT == 0
    train, held = folder / "train.bf", folder / "held.bf"
    chess.write(train, [positions[kept & ~is_held]])
    chess.write(held, [positions[kept & is_held]])
    plan = chess.Plan(1, 400, 0.003, wdl=0)

    def run(seed: int, precision: str) -> float:
        treadle.manual_seed(seed)
        network = chess.Network(chess.Architecture(hidden=CHESS_HIDDEN))
        batches, out = chess.Batches(train, 4096, seed=seed), folder / f"{precision}-{seed}"
        options = {"validation": held, "progress": False, "precision": precision}
        return chess.train(network, batches, out, plan, **options).epochs[-1]["validation_loss"]

    return run


def measure(settings: Settings) -> list[Row]:
    for path in whole_run.FOLDER, GAMES:
        if not path.exists():
            raise BenchmarkError(f"there is no {path}")
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        tasks = {
            "Fashion-MNIST, accuracy": fashion(),
            "Transformer, cross-entropy": transformer(),
            "Chess network, squared error": chess_network(Path(folder)),
        }
        return [{"Task": name, **cells(task)} for name, task in tasks.items()]


def cells(task: Task) -> Row:
    row = {}
    for precision in PRECISIONS:
        scores = [task(seed, precision) for seed in SEEDS]
        row[f"{precision}, mean"] = f"{np.mean(scores):#.4g}"
        row[f"{precision}, range"] = f"{min(scores):#.4g} to {max(scores):#.4g}"
    return row
