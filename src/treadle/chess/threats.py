"""Threat inputs: a feature for each piece that attacks or defends another."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.chess.boards import WORDS, Boards, as_words
from treadle.chess.data.files import BULLETFORMAT
from treadle.chess.features import FeatureSet
from treadle.chess.formats.bits import lowest, native, without_lowest
from treadle.chess.formats.positions import (
    BISHOP,
    BLACK,
    KNIGHT,
    PAWN,
    QUEEN,
    ROOK,
    Array,
    occupied,
)
from treadle.chess.formats.rules import attacks
from treadle.chess.rays import ray_squares

_KINDS = 6
_SLOTS = 64  # Lists are a multiple of this long. Positions from games seldom need more than one.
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
        met, mirror = boards.attacks, 7 * (boards.king >> 2 & 1)
        attacker = 64 * (_KINDS * boards.side + boards.kind) + (boards.square ^ mirror)
        route = 64 * attacker.unsqueeze(-1) + (met.square ^ mirror.unsqueeze(-1))
        entry = 2 * _KINDS * route + _KINDS * met.side + met.kind
        return self.table.to(entry.device)[entry.where(met.present, 0)]

    def __call__(self, boards: Boards) -> Tensor:
        if boards.listed is not None and type(self).index is Threats.index:
            return boards.listed
        return super().__call__(boards)

    def listed_after(self, records: Array) -> Tensor:
        """Each record followed by its threat features, as the tensor that `Boards` takes.

        `index` has 256 slots for about 20 features, and the first layer pays for every slot. So
        training lists the features here, which makes a step about three times as fast.
        """
        positions, table, slots = BULLETFORMAT.unpack(records), self.table.numpy(), _SLOTS
        threads = treadle.get_num_threads()
        while True:
            words = np.full((len(records), WORDS + 2 * slots), -1, np.int32)
            parts = (np.array_split(rows, threads) for rows in (positions, words[:, WORDS:]))
            with ThreadPoolExecutor(threads, "treadle-chess") as helpers:
                fitted = all(helpers.map(functools.partial(_list, table, slots), *parts))
            if fitted:
                words[:, :WORDS] = as_words(records).numpy()
                return treadle.from_numpy(words)
            slots += _SLOTS


@native
def _list(table: Array, slots: int, positions: Array, lists: Array) -> bool:
    """Fills in both views' features, and returns whether they fitted."""
    for i in range(len(positions)):
        position, own_count, other_count = positions[i], 0, 0
        own_turn, other_turn = (
            7 * (position.kings[0] >> 2 & 1),
            56 ^ 7 * (position.kings[1] >> 2 & 1),
        )
        pieces = origins = occupied(position) & ~(1 << position.kings[0] | 1 << position.kings[1])
        while origins:
            origin, origins = lowest(origins), without_lowest(origins)
            targets = attacks(position, origin) & pieces
            while targets:
                target, targets = lowest(targets), without_lowest(targets)
                if max(own_count, other_count) == slots:
                    return False
                first, second = position.board[origin], position.board[target]
                own = table[_entry(first, origin ^ own_turn, target ^ own_turn, second)]
                other = table[
                    _entry(first ^ BLACK, origin ^ other_turn, target ^ other_turn, second ^ BLACK)
                ]
                lists[i, own_count], lists[i, slots + other_count] = own, other
                own_count, other_count = own_count + (own >= 0), other_count + (other >= 0)
    return True


@native
def _entry(attacker: int, origin: int, target: int, attacked: int) -> int:
    """The index of a threat in the table, from its two pieces' codes and squares."""
    route = 64 * (64 * (_KINDS * (attacker >> 3) + (attacker & 7)) + origin) + target
    return 2 * _KINDS * route + _KINDS * (attacked >> 3) + (attacked & 7)


def _numbered() -> Array:
    """The table of feature numbers, with -1 for a threat that does not count.

    Its axes are the attacker's side, kind and square, and the target's square, side and kind.
    """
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
