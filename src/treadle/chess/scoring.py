"""How well a network predicts a data file, as floats and as the integers that an engine uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import treadle
from treadle.chess.boards import Boards
from treadle.chess.data.files import Source
from treadle.chess.data.stream import first_records
from treadle.chess.integer import IntegerNetwork
from treadle.chess.losses import Loss, usual_loss
from treadle.chess.networks import Network

MOST_SCORED = 1 << 20  # Positions, by default.
BATCH = 1024  # Small enough for the sums of a wide network to stay in cache.


class Score(NamedTuple):
    """A network's float and integer losses, and how far its two outputs differ in centipawns."""

    positions: int
    float_loss: float
    integer_loss: float
    mean_difference: float
    largest_difference: float


def score(
    network: Network,
    sources: Source | Sequence[Source],
    *,
    loss: Loss | None = None,
    wdl: float = 0.2,
    limit: int = MOST_SCORED,
) -> Score:
    """Measures a network's loss as floats and as exported integers, and how the two differ.

    It uses the first `limit` positions that pass the files' filters.
    """
    if not 0 <= wdl <= 1:
        raise ValueError(f"wdl must be from 0 to 1, not {wdl}")
    records, integers = first_records(sources, limit), IntegerNetwork.quantised(network)
    loss, scale = loss or usual_loss(network.architecture), network.architecture.scale
    rows, sizes = [], []
    with treadle.no_grad():
        for start in range(0, len(records), BATCH):
            boards = Boards(records[start : start + BATCH])
            floats, exported = network(boards), treadle.tensor(integers.outputs(boards)) / scale
            losses = [loss(x, boards, treadle.tensor(wdl)).item() for x in (floats, exported)]
            differences = scale * (floats - exported).abs()
            rows.append([*losses, differences.mean().item(), differences.max().item()])
            sizes.append(len(boards))
    float_loss, integer_loss, mean, _ = np.average(rows, axis=0, weights=sizes).tolist()
    return Score(len(records), float_loss, integer_loss, mean, max(row[-1] for row in rows))
