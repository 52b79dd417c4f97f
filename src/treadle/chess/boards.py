"""A batch of bulletformat records, taken apart by integer tensor code.

It has no branches, so inside a compiled step it becomes vector code with a record in each
lane. Only the 32 bytes of each record ever pass through memory.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

import treadle
from treadle import Tensor
from treadle.chess.data.files import BULLETFORMAT
from treadle.chess.formats.fen import from_fens
from treadle.chess.formats.positions import BLACK, KING, Array
from treadle.chess.rays import RAYS, RISING_RAYS, ray_squares

SLOTS = 32
WORDS = 8  # The int32 in a record.

# The squares of each ray as a set, by 64 times the piece's code plus its square.
_RAY_SETS = treadle.tensor(np.packbits(ray_squares(), -1, "little").view("<i8").reshape(-1, RAYS))
_LOG_SLACK = 0.004  # More than log2's error, and less than 7 - log2(127), for a full rank.


def as_words(records: Array) -> Tensor:
    """bulletformat records as a tensor on the same memory, with eight int32 in each row."""
    if records.dtype != BULLETFORMAT.record or records.ndim != 1:
        raise TypeError("expected a vector of bulletformat records, as DataFile.records() gives")
    return treadle.from_numpy(np.ascontiguousarray(records).view("<i4").reshape(-1, WORDS))


class Attacks(NamedTuple):
    """The pieces that each piece attacks or defends, as tensors that broadcast to `(N, 2, 32, 8)`.

    The last axis has a slot for each direction or leap, and `present` says which meet a piece.
    The others describe that piece, as their namesakes in `Boards` do.
    """

    square: Tensor
    kind: Tensor
    side: Tensor
    present: Tensor


class Boards:
    """N positions as each of the two players sees them: first the mover, then the opponent.

    A player sees their own back rank as squares 0 to 7. These int32 tensors broadcast to
    `(N, 2, 32)`, with a slot for each piece:

    - `square`, and `kind` from 0 for a pawn to 5 for a king;
    - `side`, 0 for the viewer's pieces and 1 for the other's;
    - `king`, the square of the viewer's king;
    - `present`, a bool, false for the slots that are left over.

    These are `(N,)`: `pieces`, their number; `score` in centipawns; and `result`, which is
    0, 1 or 2 if the mover lost, drew or won. `attacks` has which piece attacks which.

    A row of words may go on after its record, with features that were worked out beforehand for
    each view in turn. Those are `listed`, as `(N, 2, slots)`.
    """

    def __init__(self, records: Array | Tensor) -> None:
        words = records if isinstance(records, Tensor) else as_words(records)
        slot = treadle.arange(SLOTS, dtype=treadle.int32, device=words.device)
        view = treadle.arange(2, dtype=treadle.int32, device=words.device).unsqueeze(1)
        square, pieces = _occupied_squares(words[:, 0:1], words[:, 1:2], slot)
        nibbles = words[:, 2:3]
        for word in 1, 2, 3:  # Not a reshape from (4, 8), which would split every loop over slots.
            nibbles = treadle.where(slot >= 8 * word, words[:, 2 + word : 3 + word], nibbles)
        codes = (nibbles >> 4 * (slot & 7)).unsqueeze(1)
        tail, other_king = words[:, 6], words[:, 7]

        self.square = square.unsqueeze(1) ^ 56 * view
        self.kind = codes & 7
        self.side = (codes >> 3 & 1) ^ view
        self.king = (
            treadle.where(view == 0, tail[:, None, None] >> 24, other_king[:, None, None]) & 63
        )
        self.present = (slot < pieces).unsqueeze(1)
        self.pieces = pieces.squeeze(1)
        self.score = tail << 16 >> 16
        self.result = tail >> 16 & 255
        self.listed = words[:, WORDS:].unflatten(1, (2, -1)) if words.shape[1] > WORDS else None

    @classmethod
    def from_fens(cls, *fens: str) -> Boards:
        """Makes a batch with one position for each FEN."""
        return cls(BULLETFORMAT.pack(from_fens(*fens)))

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def attacks(self) -> Attacks:
        """What each piece attacks, whether or not it is pinned. It is worked out on each use."""
        device, present = self.square.device, self.present[:, 0]
        square, code = self.square[:, 0], BLACK * self.side[:, 0] + self.kind[:, 0]
        bits = present.long() << square
        # For each bit of a piece's code, the squares that have it set.
        planes = [(bits * (code >> i & 1)).sum(1)[:, None, None] for i in range(BLACK.bit_length())]
        met = _RAY_SETS.to(device)[64 * code + square] & bits.sum(1)[:, None, None]
        is_rising = treadle.arange(RAYS, device=device) < RISING_RAYS
        # The nearest is the lowest square of a rising ray, and the highest of another.
        nearest = treadle.where(is_rising, met & -met, met).float().abs().clamp(min=1)
        target = (nearest.log2() + _LOG_SLACK).int()
        *kind, side = [(plane >> target).int() & 1 for plane in planes]
        view = treadle.arange(2, dtype=treadle.int32, device=device)[:, None, None]
        return Attacks(
            target.unsqueeze(1) ^ 56 * view,
            (kind[0] + 2 * kind[1] + 4 * kind[2]).unsqueeze(1),
            side.unsqueeze(1) ^ view,
            ((met != 0) & present.unsqueeze(2)).unsqueeze(1),
        )

    def refilled(self) -> Boards:
        """A copy with a different square, kind and side in each slot that holds no piece.

        A feature that differs between the two comes from an empty slot, and so must be ignored.
        """
        other = copy.copy(self)
        other.square = self.square.where(self.present, self.square ^ 63)
        other.kind = self.kind.where(self.present, KING)
        other.side = self.side.where(self.present, self.side ^ 1)
        return other


def _bit_counts(word: Tensor) -> dict[int, Tensor]:
    """For each width, the word with every field that wide replaced by its number of ones."""
    counts = {1: word}
    for width, mask in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF):
        counts[2 * width] = (counts[width] & mask) + (counts[width] >> width & mask)
    counts[32] = (counts[16] & 0xFFFF) + (counts[16] >> 16)
    return counts


def _occupied_squares(low: Tensor, high: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """Where the `slot`-th one of a 64-bit set is, by bisection; and how many ones there are."""
    lower, upper = _bit_counts(low), _bit_counts(high)
    is_upper = slot >= lower[32]
    skip = treadle.where(is_upper, slot - lower[32], slot)  # The ones still to be passed.
    bit = treadle.zeros((), dtype=treadle.int32)
    for width in 16, 8, 4, 2, 1:
        ones = treadle.where(is_upper, upper[width], lower[width]) >> bit & (1 << width) - 1
        is_beyond = skip >= ones
        skip, bit = (
            treadle.where(is_beyond, skip - ones, skip),
            treadle.where(is_beyond, bit + width, bit),
        )
    return treadle.where(is_upper, bit + 32, bit), lower[32] + upper[32]
