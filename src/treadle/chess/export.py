"""The bytes that an engine loads. A *layout* lists them: tensors, quantised, and literal bytes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from treadle.chess.features import PIECE_SQUARES
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.weights import Weights
from treadle.serialization import atomic_write

Transform: TypeAlias = Callable[[Array, Weights], Array]  # It may draw on the other tensors.

QA, QB = 255, 64  # The usual scales of the first layer and of the second.
TYPES = {"i8": "<i1", "i16": "<i2", "i32": "<i4", "f32": "<f4"}


class QuantisationError(ValueError):
    """A scaled weight does not fit its type."""


def transpose(values: Array, weights: Weights) -> Array:
    """Makes each output's weights contiguous, and so each output bucket's."""
    return values.T


def add_factoriser(name: str) -> Transform:
    """Adds the matrix called `name` to every bucket."""
    return lambda values, weights: _added_to_buckets(values, weights[name])


def merge_factorised(values: Array, weights: Weights) -> Array:
    """Folds the shared rows of `Factorised` features into the rest."""
    return _added_to_buckets(values[PIECE_SQUARES:], values[:PIECE_SQUARES])


def _added_to_buckets(buckets: Array, shared: Array) -> Array:
    if not shared.size or buckets.size % shared.size:
        raise ValueError(f"a factoriser of shape {shared.shape} does not divide {buckets.shape}")
    return (buckets.reshape(-1, *shared.shape) + shared).reshape(buckets.shape)


@dataclass(frozen=True)
class Entry:
    """The tensor `name`: transformed, multiplied by `scale`, and stored as `type`.

    An integer is the nearest one, with ties away from zero. Without `round` it is truncated.
    """

    name: str
    type: str = "f32"
    scale: float = 1
    _: KW_ONLY
    round: bool = True
    transforms: Sequence[Transform] = ()

    def __post_init__(self) -> None:
        if self.type not in TYPES:
            raise ValueError(f"{self.name}: the type must be one of {', '.join(TYPES)}")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(TYPES[self.type])

    def transformed(self, weights: Weights) -> Array:
        if self.name not in weights:
            raise ValueError(f"the layout names {self.name!r}, but there is {', '.join(weights)}")
        values = weights[self.name].astype(np.float32)
        for transform in self.transforms:
            values = transform(values, weights)
        return values

    def quantised(self, weights: Weights) -> Array:
        values = self.transformed(weights).astype(np.float64)
        scaled = values * self.scale
        if self.type == "f32":
            low, high = -(largest := float(np.finfo(np.float32).max)), largest
        else:
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            fraction, scaled = np.modf(scaled)
            if self.round:
                scaled = scaled + np.trunc(2 * fraction)
        if not (fits := (low <= scaled) & (scaled <= high)).all():
            raise QuantisationError(
                f"{self.name} does not fit {self.type} at scale {self.scale:g}: it holds "
                f"{values[~fits][0]:g}, and the range is {low / self.scale:g} to "
                f"{high / self.scale:g}"
            )
        return scaled.astype(self.dtype)


Layout: TypeAlias = Sequence[Entry | bytes]


def usual_layout(names: Collection[str]) -> list[Entry]:
    """For the layers `l0`, `l1` and so on among `names`.

    With one layer after the first, all is i16. With more, `l1w` is i8 and what follows is f32.
    """
    merge = [add_factoriser("l0f")] if "l0f" in names else []
    layout = [Entry("l0w", "i16", QA, transforms=merge), Entry("l0b", "i16", QA)]
    if "l2w" not in names:
        return [
            *layout,
            Entry("l1w", "i16", QB, transforms=[transpose]),
            Entry("l1b", "i16", QA * QB),
        ]
    layout += [Entry("l1w", "i8", QB, transforms=[transpose]), Entry("l1b")]
    while f"l{(number := len(layout) // 2)}w" in names:
        layout += [Entry(f"l{number}w", transforms=[transpose]), Entry(f"l{number}b")]
    return layout


def quantise(weights: Weights, layout: Layout) -> bytes:
    """The whole file, with its padding."""
    data = b"".join(
        entry if isinstance(entry, bytes) else entry.quantised(weights).tobytes()
        for entry in layout
    )
    return data + _padding(len(data))


def _padding(size: int) -> bytes:
    return (b"bullet" * 11)[: -size % 64]


def write_quantised(path: PathLike, weights: Weights, layout: Layout) -> None:
    with atomic_write(path) as file:
        file.write(quantise(weights, layout))


def read_quantised(path: PathLike, layout: Layout, like: Weights) -> dict[str, Array]:
    """The stored numbers, as transformed and scaled. Only the shapes of `like` are used."""
    size = unpadded_size(layout, like)
    if (found := Path(path).stat().st_size) not in (size, size + len(_padding(size))):
        raise DataError(
            f"{path}: the file ends at byte {found}, and this network ends at byte {size}, "
            "before any padding"
        )
    data, place, tensors = Path(path).read_bytes(), 0, {}
    for entry in [*layout, _padding(size)[: found - size]]:
        if isinstance(entry, bytes):
            if not data.startswith(entry, place):
                raise DataError(f"{path}: byte {place}: expected {entry[:16]!r}")
            place += len(entry)
        else:
            shaped = entry.transformed(like)
            values = np.frombuffer(data, entry.dtype, shaped.size, place).reshape(shaped.shape)
            if not np.isfinite(values).all():
                raise DataError(f"{path}: byte {place}: {entry.name} is not all finite")
            tensors[entry.name], place = values, place + values.nbytes
    return tensors


def unpadded_size(layout: Layout, like: Weights) -> int:
    return sum(
        len(entry)
        if isinstance(entry, bytes)
        else entry.transformed(like).size * entry.dtype.itemsize
        for entry in layout
    )
