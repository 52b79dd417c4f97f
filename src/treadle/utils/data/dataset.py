"""Collections of samples: by index, or as a stream."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

import treadle
from treadle import Generator, Tensor
from treadle.core.dtypes import dtype_of
from treadle.utils.data.collate import Shared, is_numeric
from treadle.utils.data.randomness import numpy_generator

if TYPE_CHECKING:  # The default spares users an annotation. `typing` has it only from 3.13.
    import typing_extensions

    Sample = typing_extensions.TypeVar("Sample", covariant=True, default=Any)
else:
    Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """A collection of samples by index. A subclass defines `__getitem__`, and usually `__len__`.

    If it also has `__getitems__(indices)`, a loader asks that for a batch's list of samples.
    """

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`, which may be endless."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[Any]):
    """A dataset whose sample `i` is row `i` of each of some tensors or arrays.

    A sample is a tuple, or a dict if the entries are given by name. Nothing is copied, so they may
    be memory-mapped. An entry may also be `Shared`, or hold text.

    Examples:
        >>> from treadle.utils.data import TensorDataset
        >>> TensorDataset(x=treadle.eye(3), y=treadle.arange(3))[1]
        {'x': tensor([0., 1., 0.]), 'y': tensor(1)}
    """

    def __init__(self, /, *tensors: Any, **named: Any) -> None:
        if tensors and named:
            raise TypeError("TensorDataset: give the entries either all by position or all by name")
        entries: dict[Any, Any] = dict(named.items() or enumerate(tensors))
        self.names = tuple(named)
        self.tensors = tuple(_column(name, entry) for name, entry in entries.items())
        columns = zip(entries, self.tensors)
        rows = {name: len(column) for name, column in columns if not isinstance(column, Shared)}
        if len(set(rows.values())) != 1:
            raise ValueError(f"TensorDataset: the entries need equally many rows, got {rows}")

    def __len__(self) -> int:
        return next(len(column) for column in self.tensors if not isinstance(column, Shared))

    def __getitem__(self, index: Any) -> Any:
        entries = tuple(x if isinstance(x, Shared) else x[index] for x in self.tensors)
        return dict(zip(self.names, entries)) if self.names else entries


def _column(name: object, entry: Any) -> Any:
    if isinstance(entry, Shared):
        return entry
    if not isinstance(entry, Tensor):
        array = np.asarray(entry)
        if array.ndim and not is_numeric(array):
            return array
        if array.ndim:
            dtype_of(array.dtype)
            # A field of packed records may be misaligned, as no tensor can be. Its batches are not.
            if not array.flags.aligned:
                return array
            return treadle.tensor(entry) if isinstance(entry, list) else treadle.from_numpy(array)
    elif entry.ndim:
        return entry
    raise TypeError(
        f"TensorDataset: entry {name!r}, a {type(entry).__name__}, has no rows; "
        "wrap it in Shared, or use pad_csr on a sparse matrix"
    )


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`, in that order."""

    _converted: tuple[list[int], np.ndarray] | None = None

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def index_array(self) -> np.ndarray:
        """`indices` as a NumPy array. It is kept, since converting a long list is slow."""
        if not isinstance(self.indices, list):
            return np.asarray(self.indices)
        if self._converted is None or self._converted[0] != self.indices:
            self._converted = list(self.indices), np.asarray(self.indices)
        return self._converted[1]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Sample:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]


class ConcatDataset(Dataset[Sample]):
    """Several datasets with indices, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: expected at least one dataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: Any) -> Sample:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


class ChainDataset(IterableDataset[Sample]):
    """Several iterable datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.datasets)


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    if type(dataset) is Subset:
        return samples_at(dataset.dataset, [dataset.indices[i] for i in indices])
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Splits a dataset at random. `lengths` are the parts' sizes, or fractions that add up to 1.

    Examples:
        >>> parts = treadle.utils.data.random_split(range(10), [0.8, 0.2])
        >>> [len(part) for part in parts]
        [8, 2]
    """
    total, sizes = len(dataset), list(lengths)
    if math.isclose(sum(lengths), 1):
        sizes = [math.floor(total * fraction) for fraction in lengths]
        for extra in range(total - int(sum(sizes))):
            sizes[extra % len(sizes)] += 1
        if 0 in sizes:
            warnings.warn(f"random_split: part {sizes.index(0)} is empty", stacklevel=2)
    if sum(sizes) != total or any(size < 0 or size % 1 for size in sizes):
        raise ValueError(
            f"random_split: lengths {list(lengths)} must be counts that add up to {total}, "
            "or fractions that add up to 1"
        )
    order = numpy_generator(generator).permutation(total)
    parts = np.split(order, np.cumsum(sizes[:-1], dtype=np.int64))
    return [Subset(dataset, part.tolist()) for part in parts]
