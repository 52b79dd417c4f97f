"""The order in which a pass visits a dataset's rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

import treadle
from treadle import Generator
from treadle.utils.data.randomness import numpy_generator

Index = TypeVar("Index", covariant=True)

DRAWS_AT_ONCE = 1 << 16


def check_count(call: str, name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{call}: {name} must be an integer of at least {least}, got {value!r}")


def chunks(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Lists of `size` items. An iterator that has ended is not asked again: it may have rewound."""
    remaining = iter(items)
    while len(chunk := list(itertools.islice(remaining, size))) == size:
        yield chunk
    if chunk and not drop_last:
        yield chunk


def count_chunks(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


class Sampler(Generic[Index]):
    """The order in which a loader visits samples. A subclass defines `__iter__`, and `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        pass

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class ArraySampler(Sampler[int]):
    """A sampler that makes a whole pass's order at once, so that no Python runs for each row."""

    def order(self) -> np.ndarray:
        """The indices of one pass, as a NumPy array. A random order is drawn anew on each call."""
        raise NotImplementedError

    def pieces(self) -> Iterable[np.ndarray]:
        """The indices of one pass as several arrays, in case it is too long to hold at once."""
        return [self.order()]

    def __iter__(self) -> Iterator[int]:
        return map(int, itertools.chain.from_iterable(self.pieces()))


class SequentialSampler(ArraySampler):
    """Yields the indices of `data_source` in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def order(self) -> np.ndarray:
        return np.arange(len(self))


class RandomSampler(ArraySampler):
    """Yields `num_samples` indices of `data_source` at random: by default, each one once.

    Without `replacement`, no index repeats until all have been used.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not len(data_source):
            raise ValueError("RandomSampler: the dataset is empty")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        check_count("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """The number of indices in a pass."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def order(self) -> np.ndarray:
        first, *others = self.pieces()
        return np.concatenate([first, *others]) if others else first

    def pieces(self) -> Iterable[np.ndarray]:
        """Draws the pass in parts: programs ask for billions of samples, to loop for ever."""
        rng, rows, total = numpy_generator(self.generator), len(self.data_source), len(self)
        if self.replacement:
            starts = range(0, total, DRAWS_AT_ONCE)
            return (rng.integers(rows, size=min(DRAWS_AT_ONCE, total - i)) for i in starts)
        # `choice` shuffles in half the time of `permutation`.
        return (rng.choice(rows, min(rows, total - i), False) for i in range(0, total, rows))


class SubsetRandomSampler(ArraySampler):
    """Yields each of `indices` once, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def order(self) -> np.ndarray:
        return numpy_generator(self.generator).permutation(np.asarray(self.indices))


class WeightedRandomSampler(ArraySampler):
    """Yields `num_samples` indices, where `i` is drawn in proportion to `weights[i]`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        check_count("WeightedRandomSampler", "num_samples", num_samples)
        self.weights = treadle.as_tensor(weights, dtype=treadle.float64)
        if self.weights.ndim != 1:
            shape = list(self.weights.shape)
            raise ValueError(f"WeightedRandomSampler: weights must have one axis, got {shape}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __len__(self) -> int:
        return self.num_samples

    def order(self) -> np.ndarray:
        drawn = self.weights.multinomial(len(self), self.replacement, generator=self.generator)
        return drawn.numpy()


class DistributedSampler(ArraySampler):
    """Yields one rank's share of a dataset's indices.

    Call `set_epoch` before each pass, for a new shuffle. Every rank gets equally many indices: a
    few are repeated, or with `drop_last` left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None:
            num_replicas = treadle.distributed.get_world_size()
        if rank is None:
            rank = treadle.distributed.get_rank()
        if not 0 <= rank < num_replicas:
            raise ValueError(f"DistributedSampler: rank {rank} is not one of {num_replicas}")
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        self.num_samples = count_chunks(len(dataset), num_replicas, drop_last)
        self.total_size = self.num_samples * num_replicas
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's shuffle. Give every rank the same number."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.num_samples

    def order(self) -> np.ndarray:
        rows = np.arange(len(self.dataset))
        if self.shuffle:
            numpy_generator(Generator().manual_seed(self.seed + self.epoch)).shuffle(rows)
        return np.resize(rows, self.total_size)[self.rank :: self.num_replicas]


class BatchSampler(Sampler[list[int]]):
    """Groups another sampler's indices into lists of `batch_size`.

    `drop_last` drops a short one.
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        check_count("BatchSampler", "batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return count_chunks(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return chunks(self.sampler, self.batch_size, self.drop_last)
