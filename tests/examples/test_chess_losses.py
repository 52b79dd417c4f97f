"""Two chess networks, trained on real positions, against the losses that bullet gets."""

from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

SAMPLES = Path(__file__).parents[3] / "shared/data/chess"
BATCH_SIZE = 16_384
RECORD = np.dtype(
    [
        ("occupancy", "u1", 8),
        ("pieces", "u1", 16),
        ("score", "<i2"),
        ("result", "u1"),
        ("kings", "u1", 2),
        ("spare", "u1", 3),
    ]
)

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason=f"no chess samples in {SAMPLES}")


def read_positions(path):
    """Per position: both views' Chess768 features padded with -1, their kings, and the target."""
    records = np.fromfile(path, RECORD)
    occupied = np.unpackbits(records["occupancy"], axis=1, bitorder="little").astype(bool)
    squares = np.argsort(~occupied, axis=1, kind="stable")[:, :32]
    codes = np.stack([records["pieces"] & 15, records["pieces"] >> 4], axis=2).reshape(-1, 32)
    side, kind = np.divmod(codes.astype(np.int64), 8)
    views = [384 * side + 64 * kind + squares, 384 * (1 - side) + 64 * kind + (squares ^ 56)]
    present = np.take_along_axis(occupied, squares, axis=1)
    features = np.where(present[:, None], np.stack(views, axis=1), -1)
    target = 0.2 * records["result"] / 2 + 0.8 / (1 + np.exp(-records["score"] / 400))
    return features, records["kings"].astype(np.int64), target.astype(np.float32)


def read_weights(path):
    """Each layer's weights as `(inputs, outputs)`, and its biases."""
    flat = {}
    with path.open("rb") as file:
        while name := file.readline().strip().decode():
            count = int.from_bytes(file.read(8), "little")
            flat[name] = treadle.tensor(np.frombuffer(file.read(4 * count), "<f4"))
    return {
        name: nn.Parameter(values if name[2] == "b" else values.view(-1, len(flat[name[:2] + "b"])))
        for name, values in flat.items()
    }


def plain(w, features, kings):
    hidden = F.screlu(F.sparse_linear(features, w["l0w"], w["l0b"]))
    return hidden.flatten(1) @ w["l1w"] + w["l1b"]


def bucketed(w, features, kings):
    """Mirrored king buckets with a factoriser, then three layers chosen by the piece count."""
    bucket = ((features[:, 0] >= 0).sum(1) - 2) // 4
    kings = kings[..., None]
    mirrored = (features ^ 7).where(kings % 8 >= 4, features)
    features = (768 * (kings >= 8) + mirrored).where(features >= 0, -1)

    def layer(x, name):
        return F.select_bucket(x @ w[name + "w"] + w[name + "b"], bucket, 8)

    hidden = F.sparse_linear(features, w["l0w"] + w["l0f"].repeat(2, 1), w["l0b"])
    z, skip = layer(F.pairwise_mul(F.crelu(hidden)).flatten(1), "l1").split([15, 1], dim=1)
    return layer(F.screlu(layer(F.crelu(treadle.cat([z, z.square()], dim=1)), "l2")), "l3") + skip


@pytest.mark.parametrize(
    ("file", "network", "millionths"),
    [
        ("test1", plain, [76774, 74681, 72971, 70547, 66731, 63402, 60424, 56950, 53758, 50686]),
        ("test2", bucketed, [23243, 22754, 19199, 15469, 11523, 10759, 8646, 6950, 6469, 5297]),
    ],
    ids=["test1", "test2"],
)
def test_ten_steps_give_the_known_losses(file, network, millionths):
    columns = read_positions(SAMPLES / "batch.bf")
    weights = read_weights(SAMPLES / f"{file}.wgts")
    optimizer = optim.AdamW(weights.values(), bias_correction=False, clip=(-1.98, 1.98))

    @treadle.compile
    def step(features, kings, target):
        optimizer.zero_grad()
        loss = F.mse_loss(network(weights, features, kings).sigmoid().squeeze(1), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = np.arange(10 * BATCH_SIZE).reshape(10, -1) % len(columns[0])
    losses = [step(*(treadle.tensor(c[rows]) for c in columns)).item() for rows in batches]
    assert losses == pytest.approx(np.array(millionths) / 1e6, abs=1e-6)
