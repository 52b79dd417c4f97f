"""Tells whether a checkpoint is of this data and this model.

It compares numbers to a tolerance, never bytes, so that it holds on another processor and in
another release.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle import Tensor
from treadle.train.staging import replaced
from treadle.utils.data.collate import arrays_in, is_numeric

DATA_TOLERANCE = 1e-5  # As a fraction of an entry's norm.
LOSS_TOLERANCE, SMALLEST_LOSS = 1e-4, 1e-6

Summary = list[tuple[list[int], float, float]]


def summarise(batch: Any) -> Summary:
    """For each array: its shape, a sum in which each element has its own weight, and its norm."""
    summary = []
    for entry in arrays_in(batch):
        array = entry.numpy(force=True) if isinstance(entry, Tensor) else entry
        if is_numeric(array):
            values = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0)
            total = (values * np.cos(np.arange(values.size))).sum()
            summary.append((list(array.shape), float(total), math.sqrt(np.square(values).sum())))
    return summary


def is_same_data(saved: Summary, own: Summary) -> bool:
    return len(saved) == len(own) and all(
        shape == own_shape and not abs(total - own_total) > DATA_TOLERANCE * norm
        for (shape, total, norm), (own_shape, own_total, _) in zip(saved, own)
    )


def is_same_loss(saved: float, own: float) -> bool:
    return math.isclose(saved, own, rel_tol=LOSS_TOLERANCE, abs_tol=SMALLEST_LOSS)


def copied(batch: Any) -> Any:
    """The batch in new memory: a source may refill its arrays, and a loss may edit them."""

    def copy(entry: Any) -> Any:
        if isinstance(entry, Tensor):
            return entry.detach().clone().requires_grad_(entry.requires_grad)
        return entry.copy() if isinstance(entry, np.ndarray) else entry

    return replaced(copy, batch)
