"""Batches of a dataset that is made of arrays, gathered a batch at a time."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.state import wrap
from treadle.utils.data.collate import Shared, default_convert, is_numeric
from treadle.utils.data.dataset import ConcatDataset, Subset, TensorDataset
from treadle.utils.data.rows import Names, Rows, as_batch, for_step
from treadle.utils.data.sampler import chunks

# Handing work to a thread costs as much as a small step, so it gathers many batches at once.
GROUP_BYTES = 4 << 20
MOST_IN_GROUP = 256
CACHED_BYTES = 1 << 30  # Files up to this size are soon in memory, and a step may read them itself.
_ARRAYS = np.ndarray, np.memmap

Item = TypeVar("Item")


class _Joined:
    """One entry of several tables, end to end."""

    def __init__(self, tables: Sequence[Table], entry: int) -> None:
        self._tables, self._entry = tables, entry
        self._ends = np.cumsum([table.size for table in tables])
        first = np.asarray(tables[0].entries[entry][:0])
        self.dtype, self.shape = first.dtype, (self._ends[-1], *first.shape[1:])

    def take(self, positions: np.ndarray) -> Tensor:
        taken = np.empty((len(positions), *self.shape[1:]), self.dtype)
        for table, end in zip(self._tables, self._ends):
            local = positions - (end - table.size)
            is_here = (local >= 0) & (positions < end)
            taken[is_here] = _gather(table.entries[self._entry], table.positions(local[is_here]))
        return wrap(taken)


@dataclass
class Table:
    """A dataset whose samples are rows of arrays, its `entries`.

    It has `size` samples. For a subset, `rows` says which rows those are.
    """

    names: Names
    entries: Sequence[Any]
    size: int
    rows: np.ndarray | None = None

    @staticmethod
    def of(dataset: Any) -> Table | None:
        """The dataset as a table, or None if it is not just arrays or has its own `__getitem__`."""
        getter = getattr(type(dataset), "__getitem__", None)
        if getter is TensorDataset.__getitem__:
            return Table(dataset.names, dataset.tensors, len(dataset))
        if isinstance(dataset, Tensor) or (type(dataset) in _ARRAYS and is_numeric(dataset)):
            return Table(None, TensorDataset(dataset).tensors, len(dataset))
        if getter is Subset.__getitem__ and (whole := Table.of(dataset.dataset)):
            return replace(whole, size=len(dataset), rows=whole.positions(dataset.index_array()))
        if getter is ConcatDataset.__getitem__:
            tables = [table for table in map(Table.of, dataset.datasets) if table]
            forms = {table._form() for table in tables}
            if len(tables) == len(dataset.datasets) and len(forms) == 1 and None not in forms:
                entries = [_Joined(tables, i) for i in range(len(tables[0].entries))]
                return Table(tables[0].names, entries, len(dataset))
        return None

    def _form(self) -> object:
        """What tables must have in common to be joined. None unless all entries are plain."""
        if all(isinstance(x, Tensor) and x.is_cpu and not x.requires_grad for x in self.entries):
            return self.names, *((x.dtype, x.shape[1:]) for x in self.entries)
        return None

    def positions(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the dataset that these indices name, which may count from the end."""
        if indices.size and indices.dtype.kind not in "iu":
            raise IndexError(f"DataLoader: indices must be integers, not {indices.dtype}")
        size, lowest, highest = self.size, indices.min(initial=0), indices.max(initial=0)
        if indices.size and (lowest < -size or highest >= size):
            index = highest if highest >= size else lowest
            raise IndexError(f"DataLoader: index {index} is out of bounds for {size} rows")
        indices = np.ascontiguousarray(indices, np.int64)
        if self.rows is not None:
            return self.rows[indices]
        return indices % size if lowest < 0 else indices

    def batch(self, positions: np.ndarray) -> Any:
        """These rows, in new memory."""
        return as_batch(self.names, [_gather(entry, positions) for entry in self.entries])

    def spread(self, count: int) -> Any:
        """A batch of `count` rows, evenly spaced from the first to the last."""
        return self.batch(self.positions(np.linspace(0, self.size - 1, count).astype(np.int64)))

    def row_bytes(self) -> int:
        return sum(map(_row_bytes, self.entries))

    def files(self) -> list[Any]:
        """The entries that are mapped from read-only files, and so may be slow to read."""
        return list(filter(is_read_only_file, self.entries))

    def touch(self, positions: np.ndarray) -> None:
        """Brings the files' pages for these rows into memory."""
        for entry in self.files():
            _gather(entry, positions)

    def grouped(self, batches: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
        """Lists of as many batches as are worth handing from one thread to another."""
        size = batch_size * self.row_bytes()
        return chunks(batches, 1 + min(GROUP_BYTES // (size + 1), MOST_IN_GROUP), drop_last=False)

    def deferral(self) -> Callable[[np.ndarray], Rows] | None:
        """A function from positions to `Rows`, or None if a step cannot read the arrays itself."""
        names, entries = self.names, list(map(for_step, self.entries))
        if any(x is None for x in entries) or sum(x.nbytes for x in self.files()) > CACHED_BYTES:
            return None
        return lambda positions: Rows(names, entries, positions)


def is_read_only_file(array: Any) -> bool:
    if isinstance(array, Tensor) and array.is_cpu and not array.requires_grad:
        array = array.numpy()
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


def _row_bytes(column: Any) -> int:
    return 0 if isinstance(column, Shared) else column.dtype.itemsize * math.prod(column.shape[1:])


def _gather(column: Any, positions: np.ndarray) -> Any:
    if isinstance(column, Shared):
        return default_convert(column)
    if isinstance(column, _Joined):
        return column.take(positions)
    if isinstance(column, Tensor):
        if column.requires_grad or not column.is_cpu:
            return column[treadle.from_numpy(positions)]
        column = column.numpy()
    # `take` is the faster, but it would first copy the whole of a strided array.
    is_packed = column.flags.c_contiguous and column.flags.aligned
    taken = column.take(positions, 0) if is_packed else np.ascontiguousarray(column[positions])
    return wrap(taken) if is_numeric(taken) else taken.tolist()
