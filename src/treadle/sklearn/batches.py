"""Training rows, laid out so that folds of different sizes give a step the same shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import treadle
from treadle.sklearn.step import Batch, Data, Entries

LEAST_CAPACITY = 1 << 12  # Rows that are stored. Blank ones take no real memory.
SIZES_IN_OCTAVE = 16  # A size that costs time is rounded up to one of these.
SPARE_ENTRIES = 1.25  # Room for a later batch's stored elements, as a multiple of the most so far.


class Batches:
    """If they `are_padded`, all have one size. That would not do for a module that mixes rows."""

    def __init__(
        self, X: Any, targets: Any, weights: Any, size: int, dtype: Any, are_padded: bool
    ) -> None:
        self.rows, self._size, self._are_padded = X.shape[0], size, are_padded
        self._sparse = X.tocsr().astype(dtype) if sparse.issparse(X) else None
        capacity = max(1 << self.rows.bit_length(), LEAST_CAPACITY)

        def stored(values: Any, *row_shape: int) -> treadle.Tensor:
            array = np.zeros((capacity, *row_shape), dtype)
            array[: self.rows] = values
            return treadle.from_numpy(array)

        features = stored(X, X.shape[1]) if self._sparse is None else None
        weights = stored(1 if weights is None else weights)
        self.data = Data(features, stored(targets, targets.shape[1]), weights)
        starts = range(0, self.rows, size)
        width = _rounded(size) if are_padded else size
        self._order = np.full((len(starts), width), capacity - 1)
        self._places = np.arange(self.rows) // size * width + np.arange(self.rows) % size
        counts = [width if are_padded else min(size, self.rows - start) for start in starts]
        self._batches = [Batch(treadle.from_numpy(x[:n])) for x, n in zip(self._order, counts)]
        self._entries = 1
        self.shapes = capacity, width, features is None  # What tells a step for these from others.

    def __len__(self) -> int:
        return len(self._batches)

    def epoch(self, order: np.ndarray) -> Iterable[Batch]:
        """The batches, with the rows in this order. They last until the next call."""
        self._order.ravel()[self._places] = order
        return self._batches if self._sparse is None else self._with_features(self._sparse[order])

    def _with_features(self, matrix: Any) -> Iterator[Batch]:
        starts = range(0, self.rows, self._size)
        if not self._are_padded:
            for start, (rows, _) in zip(starts, self._batches):
                yield Batch(rows, treadle.from_numpy(matrix[start : start + self._size].toarray()))
            return
        edges = matrix.indptr[[*starts, self.rows]]
        if (most := int(np.diff(edges).max())) > self._entries:
            self._entries = 1 << int(most * SPARE_ENTRIES).bit_length()
        places = np.repeat(np.arange(self.rows) % self._size, np.diff(matrix.indptr))
        parts = places, matrix.indices.astype(np.int64), matrix.data
        for first, last, (rows, _) in zip(edges, edges[1:], self._batches):
            filled = [np.zeros(self._entries, part.dtype) for part in parts]
            for array, part in zip(filled, parts):
                array[: last - first] = part[first:last]
            yield Batch(rows, Entries(*map(treadle.from_numpy, filled)))


def _rounded(size: int) -> int:
    unit = max((1 << size.bit_length()) // (2 * SIZES_IN_OCTAVE), 8)
    return -(-size // unit) * unit
