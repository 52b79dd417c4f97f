"""Builds a multi-layer chess network in Python, and exports it as i16, i8 and f32.

python examples/chess_layers.py DATA OUT
"""

import argparse

import numpy as np

import treadle
from treadle import chess, nn
from treadle.chess import Entry, schedules, transpose
from treadle.nn import functional as F

KING_BUCKETS = [0, 0, 1, 1] + [2] * 4 + [3] * 24
FEATURES = chess.ChessBucketsMirrored(KING_BUCKETS)
HIDDEN, BUCKETS, SCALE = 256, 8, 400

LAYOUT = [
    b"LAYERS01",  # For the engine to check.
    Entry("l0w", "i16", 255, transforms=[chess.add_factoriser("l0f")]),
    Entry("l0b", "i16", 255),
    Entry("l1w", "i8", 64, transforms=[transpose]),
    Entry("l1b"),
    Entry("l2w", transforms=[transpose]),
    Entry("l2b"),
    Entry("l3w", transforms=[transpose]),
    Entry("l3b"),
]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.l0 = chess.FeatureLayer(FEATURES, HIDDEN, factoriser=True)
        self.l1 = chess.Affine(HIDDEN, 16, BUCKETS)
        self.l2 = chess.Affine(16, 32, BUCKETS)
        self.l3 = chess.Affine(32, 1, BUCKETS)

    def forward(self, boards):
        bucket = chess.material_bucket(boards, BUCKETS)
        x = F.pairwise_mul(F.crelu(self.l0(boards))).flatten(1)
        x = F.screlu(self.l1(x, bucket))
        return self.l3(F.screlu(self.l2(x, bucket)), bucket)


def as_an_engine(stored, features, bucket):
    """One position's centipawns, from the numbers in the file: integers up to the second layer."""

    def layer(name):
        return (np.split(stored[name + part], BUCKETS)[bucket] for part in "wb")

    sums = [stored["l0b"] + stored["l0w"][view[view >= 0]].sum(axis=0) for view in features]
    products = np.concatenate([np.multiply(*np.split(x.clip(0, 255), 2)) for x in sums])
    weights, bias = layer("l1")
    x = weights @ products / (255 * 255 * 64) + bias
    for name in "l2", "l3":
        weights, bias = layer(name)
        x = weights @ x.clip(0, 1) ** 2 + bias
    return int(SCALE * x[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a .bf, .vf or .binpack file")
    parser.add_argument("out", help="a new folder for the checkpoints")
    parser.add_argument("--batches", type=int, default=50, help="in each of two superbatches")
    options = parser.parse_args()

    treadle.manual_seed(0)
    network, batches = Layers(), chess.Batches(options.data, 4096)
    plan = chess.Plan(2, options.batches, lr=schedules.drop(0.001, 0.1, after=1), name="layers")
    chess.train(network, batches, options.out, plan, loss=chess.sigmoid_loss(SCALE), layout=LAYOUT)

    path = chess.find_checkpoints(options.out)[-1].folder / "quantised.bin"
    stored = chess.read_quantised(path, LAYOUT, chess.weights_of(network))
    boards = chess.Boards(next(batches)[:500])
    inputs = zip(FEATURES(boards).numpy(), chess.material_bucket(boards, BUCKETS).tolist())
    integers = [as_an_engine(stored, features, bucket) for features, bucket in inputs]
    floats = SCALE * network(boards).detach().numpy().ravel()
    print(f"exported {path}")
    print(f"mean difference from the floats: {abs(integers - floats).mean():.1f} centipawns")


if __name__ == "__main__":
    main()
