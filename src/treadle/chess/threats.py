"""Threat inputs: a feature for each piece that attacks or defends another."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.chess.boards import Boards
from treadle.chess.features import FeatureSet
from treadle.chess.formats.positions import BISHOP, BLACK, KNIGHT, PAWN, QUEEN, ROOK, Array
from treadle.chess.rays import ray_squares

_KINDS = 6
# For each attacker, the targets that count. Any other follows from one of these, or is left out.
_TARGETS = {
    PAWN: (KNIGHT, ROOK),
    KNIGHT: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
    BISHOP: (PAWN, KNIGHT, BISHOP, ROOK),
    ROOK: (PAWN, KNIGHT, BISHOP, ROOK),
    QUEEN: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
}


class Threats(FeatureSet):
    """The 59,808 features that nnue-pytorch calls `Full_Threats`, in its order.

    The board is mirrored to keep the viewer's king on files a to d. Kings take no part, and two
    pieces of a kind that attack each other count once, from the higher square.
    """

    inputs = 59808

    def __init__(self) -> None:
        self.table = treadle.tensor(_numbered().ravel())

    def index(self, boards: Boards) -> Tensor:
        attacks, mirror = boards.attacks, 7 * (boards.king >> 2 & 1)
        attacker = 64 * (_KINDS * boards.side + boards.kind) + (boards.square ^ mirror)
        route = 64 * attacker.unsqueeze(-1) + (attacks.square ^ mirror.unsqueeze(-1))
        entry = 2 * _KINDS * route + _KINDS * attacks.side + attacks.kind
        return self.table.to(entry.device)[entry.where(attacks.present, 0)]


def _numbered() -> Array:
    """By attacker, its square, the target's square and the target: the feature, or -1."""
    table, count = np.full((2, _KINDS, 64, 64, 2, _KINDS), -1, np.int32), 0
    reach: Any = ray_squares().any(axis=2)
    reach[PAWN::BLACK, :8] = reach[PAWN::BLACK, -8:] = False
    for side in range(2):
        for kind, targets in _TARGETS.items():
            origins, ends = np.nonzero(reach[BLACK * side + kind])
            for other_side in range(2):
                for target in targets:
                    numbers = count + np.arange(len(origins))
                    if target == kind:
                        numbers[origins < ends] = -1
                    table[side, kind, origins, ends, other_side, target] = numbers
                    count += len(origins)
    return table
