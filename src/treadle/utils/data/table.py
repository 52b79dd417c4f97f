"""Batches of a dataset that is made of arrays, gathered many rows at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.state import wrap
from treadle.utils.data.collate import Shared, default_convert, is_numeric
from treadle.utils.data.datasets import Subset, TensorDataset


class Table:
    """A `TensorDataset`, or the `rows` of it that subsets have picked."""

    def __init__(self, dataset: TensorDataset, rows: np.ndarray | None = None) -> None:
        self._dataset = dataset
        self._rows = rows
        columns = [column for column in dataset.tensors if not isinstance(column, Shared)]
        self.row_bytes = sum(x.dtype.itemsize * math.prod(x.shape[1:]) for x in columns)

    @staticmethod
    def of(dataset: Any) -> Table | None:
        """None for any other dataset, and for a subclass that makes its samples differently."""
        getter = getattr(type(dataset), "__getitem__", None)
        if getter is TensorDataset.__getitem__:
            return Table(dataset)
        if getter is Subset.__getitem__ and (whole := Table.of(dataset.dataset)):
            return Table(whole._dataset, whole._positions(np.asarray(dataset.indices, np.int64)))
        return None

    def batches(self, indices: Sequence[Any]) -> list[Any]:
        """A batch for each list of indices, in new memory."""
        rows = self._positions(np.concatenate(indices))
        edges = itertools.accumulate(map(len, indices), initial=0)
        spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        batches = zip(*(_gather(column, rows, spans) for column in self._dataset.tensors))
        if names := self._dataset.names:
            return [dict(zip(names, entries)) for entries in batches]
        return list(map(list, batches))

    def _positions(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._rows is None else self._rows[indices]


def _gather(column: Any, rows: np.ndarray, spans: list[slice]) -> list[Any]:
    if isinstance(column, Shared):
        return [default_convert(column)] * len(spans)
    if isinstance(column, Tensor) and column.requires_grad:
        with treadle.enable_grad():
            return [column[treadle.from_numpy(rows[span])] for span in spans]
    array = np.asarray(column)
    # `take` is the faster, but it would first copy the whole of a strided array.
    is_packed = array.flags.c_contiguous and array.flags.aligned
    gathered = array.take(rows, axis=0) if is_packed else np.ascontiguousarray(array[rows])
    finish = wrap if is_numeric(array) else np.ndarray.tolist
    return [finish(gathered[span]) for span in spans]
