"""The bytes that an engine loads. A *layout* lists them: tensors, quantised, and literal bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from treadle.chess.architecture import QA, QB, Architecture, layer_storage
from treadle.chess.features import PIECE_SQUARES
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.weights import Weights
from treadle.serialization import atomic_write

Transform: TypeAlias = Callable[[Array, Weights], Array]  # It may draw on the other tensors.

ALIGNMENT = 64  # Bytes. A file is padded to a multiple of them.
TYPES = {"i8": "<i1", "i16": "<i2", "i32": "<i4", "f32": "<f4"}


class QuantisationError(ValueError):
    """A scaled weight does not fit its type."""


def transpose(values: Array, weights: Weights) -> Array:
    """A transform for `Entry` that makes each output's weights, and each bucket's, contiguous."""
    return values.T


def add_factoriser(name: str) -> Transform:
    """Returns a transform for `Entry` that adds the matrix called `name` to every bucket."""
    return lambda values, weights: _added_to_buckets(values, weights[name])


def merge_factorised(values: Array, weights: Weights) -> Array:
    """A transform for `Entry` that adds the shared rows of `Factorised` features to the rest."""
    return _added_to_buckets(values[PIECE_SQUARES:], values[:PIECE_SQUARES])


def _added_to_buckets(buckets: Array, shared: Array) -> Array:
    if not shared.size or buckets.size % shared.size:
        raise ValueError(f"a factoriser of shape {shared.shape} does not divide {buckets.shape}")
    return (buckets.reshape(-1, *shared.shape) + shared).reshape(buckets.shape)


@dataclass(frozen=True)
class Entry:
    """One tensor of an exported file: `name`, transformed, times `scale`, and stored as `type`.

    `type` is `"i8"`, `"i16"`, `"i32"` or `"f32"`. Integers are rounded to the nearest, with ties
    away from zero, or truncated if `round` is false.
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
        """The little-endian NumPy dtype for `type`."""
        return np.dtype(TYPES[self.type])

    @property
    def largest(self) -> float:
        """The largest magnitude that a weight of either sign can have."""
        return math.inf if self.type == "f32" else np.iinfo(self.dtype).max / self.scale

    def transformed(self, weights: Weights) -> Array:
        """The tensor from `weights` after the transforms, as float32 and not yet scaled."""
        if self.name not in weights:
            raise ValueError(f"the layout names {self.name!r}, but there is {', '.join(weights)}")
        values = weights[self.name].astype(np.float32)
        for transform in self.transforms:
            values = transform(values, weights)
        return values

    def quantised(self, weights: Weights) -> Array:
        """The numbers to store. One that does not fit the type raises `QuantisationError`."""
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


def usual_layout(
    names: Collection[str], qa: int = QA, qb: int = QB, quantisation: Sequence[str] = ()
) -> list[Entry]:
    """The standard layout for the layers `l0`, `l1` and so on, whose tensors are in `names`.

    The options are those of `Architecture`. By default, with one layer after the first, all is i16.
    With more, `l1w` is i8 and what follows is f32. A bias is an integer unless floats come next.
    """
    merge = [add_factoriser("l0f")] if "l0f" in names else []
    layout = [Entry("l0w", "i16", qa, transforms=merge)]
    layout += [Entry("l0t", "i16", qa)] * ("l0t" in names) + [Entry("l0b", "i16", qa)]
    layers = 1
    while f"l{layers + 1}w" in names:
        layers += 1
    storage = layer_storage(layers, qb, quantisation)
    for number, (type, scale) in enumerate(storage, 1):
        layout.append(Entry(f"l{number}w", type, scale, transforms=[transpose]))
        if storage[min(number, layers - 1)].type == "f32":
            layout.append(Entry(f"l{number}b"))
        else:
            is_short = layers == 1 and type == "i16" and qa * scale <= np.iinfo(np.int16).max
            layout.append(Entry(f"l{number}b", "i16" if is_short else "i32", qa * scale))
    return layout


def layout_of(architecture: Architecture) -> list[Entry]:
    """The usual layout of a `Network`."""
    names = [*architecture.shapes, *["l0f"] * architecture.factoriser]
    return usual_layout(names, architecture.qa, architecture.qb, architecture.quantisation)


def raw_layout(layout: Layout) -> list[Entry]:
    """The layout of `raw.bin`: the same tensors as f32, without transforms."""
    return [Entry(entry.name) for entry in layout if isinstance(entry, Entry)]


def placeholders(architecture: Architecture) -> Weights:
    """Zeros in the shapes of a `Network`'s tensors."""
    shapes = architecture.shapes | {"l0f": (PIECE_SQUARES, architecture.hidden)}
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


def quantise(weights: Weights, layout: Layout) -> bytes:
    """The bytes of the exported file, padded to a multiple of 64."""
    data = b"".join(
        entry if isinstance(entry, bytes) else entry.quantised(weights).tobytes()
        for entry in layout
    )
    return data + padding(len(data))


def padding(size: int) -> bytes:
    """The padding that bullet writes after `size` bytes."""
    return (b"bullet" * 11)[: -size % ALIGNMENT]


def write_quantised(path: PathLike, weights: Weights, layout: Layout) -> None:
    """Writes `quantise(weights, layout)` to `path`, which appears only once it is whole."""
    with atomic_write(path) as file:
        file.write(quantise(weights, layout))


def read_quantised(path: PathLike, layout: Layout, like: Weights) -> dict[str, Array]:
    """Reads an exported file's tensors by name, as they are stored: transformed and scaled.

    `like` gives the shapes of the weights. The file may be padded as bullet does, with zeros, or
    not at all.
    """
    size = unpadded_size(layout, like)
    if (found := Path(path).stat().st_size) not in (size, size + len(padding(size))):
        raise DataError(
            f"{path}: the file ends at byte {found}, and this network ends at byte {size}, "
            "before any padding"
        )
    data, place, tensors = Path(path).read_bytes(), 0, {}
    for entry in [*layout, padding(size) if any(data[size:]) else b""]:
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
