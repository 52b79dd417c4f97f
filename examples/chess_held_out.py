"""Trains a chess network on most of a file's games, and tests it on the others.

python examples/chess_held_out.py GAMES.binpack

The baseline is a value for each kind of piece and a bonus for moving, fitted to the same loss.
A few thousand games are far too few for a network of the usual width, which learns them by heart.
So one network here is tiny, and the other has weights that a piece shares over all squares.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import treadle
from treadle import chess, nn, optim
from treadle.chess import Architecture, Entry, schedules
from treadle.nn import functional as F

SCALE = 400
MIRRORED = (0,) * 32


class PieceCounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(treadle.zeros(6))
        self.tempo = nn.Parameter(treadle.zeros(1))

    def forward(self, boards):
        signs = (1 - 2 * boards.side[:, 0]) * boards.present[:, 0]
        return (self.values[boards.kind[:, 0]] * signs).sum(1) + self.tempo


class Shared(chess.Network):
    """Strong decay leaves to each square only what many games agree on."""

    def __init__(self):
        super().__init__(Architecture(hidden=32, king_buckets=MIRRORED))
        self.kinds = nn.Parameter(0.05 * treadle.randn(12, 32))
        self.l0.w.detach().mul_(0.1)

    def forward(self, boards):
        table = self.l0.w + self.kinds.repeat_interleave(64, dim=0)
        sums = F.sparse_linear(self.l0.features(boards), table, self.l0.b)
        return self.l1(F.screlu(sums).flatten(1))

    def optimizer(self):
        rest = [tensor for tensor in self.parameters() if tensor is not self.l0.w]
        groups = [{"params": [self.l0.w], "weight_decay": 10}, {"params": rest}]
        return optim.AdamW(groups, bias_correction=False, clip=(-1.98, 1.98))

    def layout(self):
        """The usual one, so an engine sees an ordinary network."""

        def add_kinds(table, weights):
            return table + weights["kinds"].repeat(64, axis=0)

        return [Entry("l0w", "i16", 255, transforms=[add_kinds]), *chess.usual_layout([])[1:]]


def split_games(source, folder):
    """Holds out every tenth game. Positions of one game are too alike to be on both sides."""
    file = chess.DataFile(source)
    positions = np.concatenate(list(file.positions()))
    is_held = chess.game_starts(positions).cumsum() % 10 == 0
    kept = file.filter(positions)
    chess.write(folder / "train.bf", [positions[kept & ~is_held]])
    chess.write(folder / "held.bf", [positions[kept & is_held]])
    print(f"{sum(kept & ~is_held):,} positions to train on, {sum(kept & is_held):,} held out")
    return chess.Boards(np.fromfile(folder / "held.bf", chess.RECORD))


def fit(model, folder, name, lr, **options):
    """Returns the exported file."""
    plan = chess.Plan(10, 100, schedules.cosine(lr, lr / 100), wdl=0, save_rate=10)
    batches = chess.Batches(folder / "train.bf", 4096)
    chess.train(model, batches, folder / name, plan, progress=False, **options)
    return folder / name / "net-10/quantised.bin"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", help="a .binpack or .vf file that fits in memory")
    treadle.manual_seed(0)
    counts, network = PieceCounts(), Shared()
    tiny = chess.Network(Architecture(hidden=4, king_buckets=MIRRORED))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        held = split_games(parser.parse_args().games, folder)
        fit(counts, folder, "counts", 0.05, optimizer=optim.Adam(counts.parameters()))
        fit(tiny, folder, "tiny", 0.003)
        options = {"optimizer": network.optimizer(), "layout": network.layout()}
        path = fit(network, folder, "shared", 0.003, **options)
        integers = chess.IntegerNetwork.load(path, network.architecture)(held)

    with treadle.no_grad():
        outputs = {
            "always even": treadle.zeros(len(held)),
            "piece counts": counts(held),
            "tiny network": tiny(held),
            "network": network(held),
            "exported network": treadle.tensor(integers) / SCALE,
        }
    print("Mean squared error in expected points, against the scores of the held-out games")
    for label, output in outputs.items():
        print(f"{label + ':':<18}{chess.sigmoid_loss(SCALE)(output, held, 0).item():.5f}")
    print("The exported network's integers against the float network's centipawns")
    floats = SCALE * outputs["network"].numpy().ravel()
    errors = abs(integers - floats)
    print(f"mean difference:  {errors.mean():.1f} (the largest is {errors.max():.0f})")
    print(f"correlation:      {np.corrcoef(integers, floats)[0, 1]:.5f}")


if __name__ == "__main__":
    main()
