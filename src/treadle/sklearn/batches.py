"""Training rows, laid out so that folds of different sizes give a step the same shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import treadle
from treadle.sklearn.step import Batch, Data, Entries

LEAST_CAPACITY = 1 << 12  # Rows that are stored. Blank ones take no real memory.
LEAST_BATCHES = 32
SIZES_IN_OCTAVE = 16  # A size that costs time is rounded up to one of these.
SPARE_ENTRIES = 1.25  # Room for a later batch's stored elements, as a multiple of the most so far.


class Batches:
    """Stores the training rows, and cuts each epoch into batches.

    If they `are_padded`, all batches have one size. That would not do for a module that mixes rows.
    """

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
        self._starts = range(0, self.rows, size)
        width = _rounded(size) if are_padded else size
        height = max(1 << len(self).bit_length(), LEAST_BATCHES)
        self._order = np.full((height, width), capacity - 1)
        self._places = np.arange(self.rows) // size * width + np.arange(self.rows) % size
        self._rows, self._cursor = (
            treadle.tensor(self._order),
            treadle.zeros(1, dtype=treadle.int64),
        )
        self._entries = 1
        self.shapes = capacity, height, width, features is None  # All that a step's depend on.

    def __len__(self) -> int:
        return len(self._starts)

    def epoch(self, order: np.ndarray) -> Iterable[Batch]:
        """The batches, with the rows in this order. Each must be given to a step, in turn."""
        self._order.ravel()[self._places] = order
        self._rows.copy_(treadle.from_numpy(self._order))
        self._cursor.zero_()
        matrix = None if self._sparse is None else self._sparse[order]
        if not self._are_padded:
            return self._exact(matrix)
        if matrix is None:
            return [Batch(self._rows, None, self._cursor)] * len(self)
        return (Batch(self._rows, x, self._cursor) for x in self._padded_entries(matrix))

    def whole(self) -> Batch:
        """All the rows, if they make one batch."""
        ((rows, features, cursor),) = self.epoch(np.arange(self.rows))
        return Batch(rows if cursor is None else rows[0].clone(), features)

    def _exact(self, matrix: Any) -> Iterator[Batch]:
        for start, rows in zip(self._starts, self._order):
            stop = min(start + self._size, self.rows)
            features = None if matrix is None else treadle.tensor(matrix[start:stop].toarray())
            yield Batch(treadle.tensor(rows[: stop - start]), features)

    def _padded_entries(self, matrix: Any) -> Iterator[Entries]:
        edges = matrix.indptr[[*self._starts, self.rows]]
        if (most := int(np.diff(edges).max())) > self._entries:
            self._entries = 1 << int(most * SPARE_ENTRIES).bit_length()
        places = np.repeat(np.arange(self.rows) % self._size, np.diff(matrix.indptr))
        parts = places, matrix.indices.astype(np.int64), matrix.data
        for first, last in itertools.pairwise(edges):
            filled = [np.zeros(self._entries, part.dtype) for part in parts]
            for array, part in zip(filled, parts):
                array[: last - first] = part[first:last]
            yield Entries(*map(treadle.tensor, filled))


def _rounded(size: int) -> int:
    unit = max((1 << size.bit_length()) // (2 * SIZES_IN_OCTAVE), 8)
    return -(-size // unit) * unit
