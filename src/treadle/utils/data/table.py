"""Batches of a dataset that is made of arrays, gathered many rows at a time."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.primitives import Gather
from treadle.core.state import wrap
from treadle.utils.data.collate import Shared, default_convert, is_numeric
from treadle.utils.data.dataset import Subset, TensorDataset

Take = Callable[[Sequence[Any], np.ndarray], list[Any]]


class Rows(NamedTuple):
    """A batch that is yet to be gathered. A compiled step does that as it goes."""

    dataset: TensorDataset
    positions: Any

    def gather(self) -> Any:
        taken = take_rows(_columns(self.dataset), self.positions)
        return _batch(self.dataset, map(default_convert, _with_shared(self.dataset, iter(taken))))


def take_rows(columns: Sequence[Any], positions: Any) -> list[Any]:
    index = treadle.as_tensor(positions)
    return [apply(Gather(), column, index) for column in columns]


def _columns(dataset: TensorDataset) -> list[Any]:
    return [entry for entry in dataset.tensors if not isinstance(entry, Shared)]


def _with_shared(dataset: TensorDataset, columns: Iterator[Any]) -> list[Any]:
    return [entry if isinstance(entry, Shared) else next(columns) for entry in dataset.tensors]


def _batch(dataset: TensorDataset, entries: Iterable[Any]) -> Any:
    return dict(zip(dataset.names, entries)) if dataset.names else list(entries)


class Table:
    """A `TensorDataset`, or the `rows` of it that subsets have picked."""

    def __init__(self, dataset: TensorDataset, rows: np.ndarray | None = None) -> None:
        self.dataset = dataset
        self._rows = rows
        columns = _columns(dataset)
        self.row_bytes = sum(x.dtype.itemsize * math.prod(x.shape[1:]) for x in columns)
        self.is_in_memory = all(map(_is_in_memory, columns))
        self.is_on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in columns)

    @staticmethod
    def of(dataset: Any) -> Table | None:
        """None for any other dataset, and for a subclass that makes its samples differently."""
        getter = getattr(type(dataset), "__getitem__", None)
        if getter is TensorDataset.__getitem__:
            return Table(dataset)
        if getter is Subset.__getitem__ and (whole := Table.of(dataset.dataset)):
            return Table(whole.dataset, whole.positions(dataset.index_array()))
        return None

    def batches(self, indices: Sequence[Any], take: Take | None = None) -> list[Any]:
        """A batch for each list of indices, in new memory. `take` is `take_rows`, compiled."""
        rows = self.positions(np.concatenate(indices))
        edges = itertools.accumulate(map(len, indices), initial=0)
        spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        if take is None:
            entries = [_gather(column, rows, spans) for column in self.dataset.tensors]
        else:
            taken = (x.numpy() for x in take(_columns(self.dataset), rows))
            entries = [_cut(x, spans) for x in _with_shared(self.dataset, taken)]
        return [_batch(self.dataset, batch) for batch in zip(*entries)]

    def positions(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the dataset that these indices name, which may count from the end."""
        if indices.size and indices.dtype.kind not in "iu":
            raise IndexError(f"DataLoader: indices must be integers, not {indices.dtype}")
        size = len(self.dataset if self._rows is None else self._rows)
        lowest, highest = indices.min(initial=0), indices.max(initial=0)
        if indices.size and (lowest < -size or highest >= size):
            index = highest if highest >= size else lowest
            raise IndexError(f"DataLoader: index {index} is out of bounds for {size} rows")
        indices = np.ascontiguousarray(indices, np.int64)
        if self._rows is not None:
            return self._rows[indices]
        return indices % size if lowest < 0 else indices


def _is_in_memory(column: Any) -> bool:
    """Whether a step can read it as it is, and never wait for a disk."""
    if not isinstance(column, Tensor) or column.requires_grad or not column.is_contiguous():
        return False
    owner: Any = column.numpy() if column.is_cpu else None
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return not isinstance(owner, mmap.mmap)


def _gather(column: Any, rows: np.ndarray, spans: list[slice]) -> list[Any]:
    if isinstance(column, Shared):
        return _cut(column, spans)
    if isinstance(column, Tensor) and (column.requires_grad or not column.is_cpu):
        with treadle.enable_grad():
            return [column[treadle.from_numpy(rows[span])] for span in spans]
    array = np.asarray(column)
    # `take` is the faster, but it would first copy the whole of a strided array.
    is_packed = array.flags.c_contiguous and array.flags.aligned
    return _cut(array.take(rows, 0) if is_packed else np.ascontiguousarray(array[rows]), spans)


def _cut(gathered: np.ndarray | Shared, spans: list[slice]) -> list[Any]:
    if isinstance(gathered, Shared):
        return [default_convert(gathered)] * len(spans)
    finish: Any = wrap if is_numeric(gathered) else np.ndarray.tolist
    return [finish(gathered[span]) for span in spans]
