"""Layers with bullet's parameters, and the family of networks that the command line trains.

Every matrix is `(inputs, outputs)`, which in memory is bullet's column-major order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import treadle
from treadle import Tensor, nn
from treadle.chess.boards import Boards
from treadle.chess.features import (
    PIECE_SQUARES,
    Chess768,
    ChessBuckets,
    ChessBucketsMirrored,
    FeatureSet,
    material_bucket,
)
from treadle.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "screlu": F.screlu,
    "crelu": F.crelu,
    "sqrrelu": F.sqrrelu,
    "relu": F.relu,
}
WIDEST_LAYER = 1 << 15


class BulletLayer(nn.Module):
    """As the attribute `l0`, its `w` and `b` are `l0w` and `l0b` in weight files."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.w = nn.Parameter(math.sqrt(2 / inputs) * treadle.randn(inputs, outputs))
        self.b = nn.Parameter(treadle.zeros(outputs))


class FeatureLayer(BulletLayer):
    """From boards to each view's accumulator, `(N, 2, outputs)`.

    The `factoriser` is a matrix `f` that is added to every bucket of 768 features, so that rare
    buckets learn from common ones.
    """

    def __init__(self, features: FeatureSet, outputs: int, factoriser: bool = False) -> None:
        if factoriser and features.inputs % PIECE_SQUARES:
            raise ValueError(f"a factoriser needs buckets of 768 features, not {features.inputs}")
        super().__init__(features.inputs, outputs)
        self.features = features
        self.f = nn.Parameter(treadle.zeros(PIECE_SQUARES, outputs)) if factoriser else None

    def forward(self, boards: Boards) -> Tensor:
        table: Tensor = self.w
        if self.f is not None:
            table = (table.unflatten(0, (-1, PIECE_SQUARES)) + self.f).flatten(0, 1)
        return F.sparse_linear(self.features(boards), table, self.b)


class Affine(BulletLayer):
    """A dense layer. With `buckets` it is that many, and each row uses the one that it names."""

    def __init__(self, inputs: int, outputs: int, buckets: int = 1) -> None:
        super().__init__(inputs, buckets * outputs)
        self.buckets = buckets

    def forward(self, x: Tensor, bucket: Tensor | None = None) -> Tensor:
        if self.buckets == 1:
            return x @ self.w + self.b
        if bucket is None:
            raise TypeError(f"Affine: a layer with {self.buckets} buckets needs each row's bucket")
        weight, bias = (each.unflatten(0, (self.buckets, -1)) for each in (self.w.t(), self.b))
        return F.bucket_linear(x, weight, bucket, bias)


@dataclass(frozen=True)
class Architecture:
    """(features -> hidden) x 2 -> layers... -> 1, where the output times `scale` is centipawns."""

    hidden: int = 128
    activation: str = "screlu"
    scale: int = 400
    king_buckets: tuple[int, ...] = ()  # 32 entries mirror the board, and 64 do not.
    factoriser: bool = False
    output_buckets: int = 1
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not all(1 <= width <= WIDEST_LAYER for width in (self.hidden, *self.layers)):
            raise ValueError(f"a layer must have from 1 to {WIDEST_LAYER} outputs")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        if len(self.king_buckets) not in (0, 32, 64):
            raise ValueError(
                "a table of king buckets has 32 entries (mirrored) or 64, "
                f"not {len(self.king_buckets)}"
            )
        if not 1 <= self.output_buckets <= 32 or self.scale < 1:
            raise ValueError("there can be 1 to 32 output buckets, and the scale must be positive")

    @property
    def features(self) -> FeatureSet:
        if not self.king_buckets:
            return Chess768()
        kind = ChessBucketsMirrored if len(self.king_buckets) == 32 else ChessBuckets
        return kind(self.king_buckets)

    @property
    def dense_layers(self) -> dict[str, tuple[int, int]]:
        """By name, the inputs and one bucket's outputs."""
        sizes = itertools.pairwise([2 * self.hidden, *self.layers, 1])
        return {f"l{number}": pair for number, pair in enumerate(sizes, 1)}


class Network(nn.Module):
    """From `Boards` to the mover's evaluation, `(N, 1)`."""

    def __init__(self, architecture: Architecture = Architecture()) -> None:
        super().__init__()
        self.architecture = architecture
        self.l0 = FeatureLayer(architecture.features, architecture.hidden, architecture.factoriser)
        for name, sizes in architecture.dense_layers.items():
            self.add_module(name, Affine(*sizes, architecture.output_buckets))

    def forward(self, boards: Boards) -> Tensor:
        activation = ACTIVATIONS[self.architecture.activation]
        bucket = material_bucket(boards, self.architecture.output_buckets)
        first, *rest = self.children()
        x = first(boards).flatten(1)
        for layer in rest:
            x = layer(activation(x), bucket)
        return x
