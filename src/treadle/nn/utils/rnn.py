"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Sequence

import treadle
from treadle import Tensor
from treadle.nn.functional.padding import with_margins


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks tensors of `(length, ...)`, each padded to the greatest length."""
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side cannot be {padding_side!r}")
    longest = max(map(len, sequences), default=0)
    padded = []
    for sequence in sequences:
        missing = longest - len(sequence)
        margin = (missing, 0) if padding_side == "left" else (0, missing)
        margins = [margin, *[(0, 0)] * (sequence.ndim - 1)]
        padded.append(with_margins(sequence, margins, value=padding_value))
    return treadle.stack(padded, 0 if batch_first else 1)
