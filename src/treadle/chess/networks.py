"""Layers with bullet's parameters, and the family of networks that the command line trains.

Every matrix is `(inputs, outputs)`, which in memory is bullet's column-major order.
"""

from __future__ import annotations

import math

import treadle
from treadle import Tensor, nn
from treadle.chess.architecture import ACTIVATIONS, Architecture
from treadle.chess.boards import SLOTS, Boards
from treadle.chess.features import PIECE_SQUARES, FeatureSet, material_bucket
from treadle.chess.threats import Threats
from treadle.nn import functional as F


class BulletLayer(nn.Module):
    """A layer with a weight `w` and a bias `b`.

    As `l0`, they are `l0w` and `l0b` in weight files.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.w = nn.Parameter(math.sqrt(2 / inputs) * treadle.randn(inputs, outputs))
        self.b = nn.Parameter(treadle.zeros(outputs))


class FeatureLayer(BulletLayer):
    """A network's first layer: from `Boards` to each player's accumulator, `(N, 2, outputs)`.

    The `factoriser` is a matrix `f` that is added to every bucket of 768 features, so that rare
    buckets learn from common ones. With `threats`, a table `t` adds a row for each of `Threats`.
    """

    def __init__(
        self, features: FeatureSet, outputs: int, factoriser: bool = False, *, threats: bool = False
    ) -> None:
        if factoriser and features.inputs % PIECE_SQUARES:
            raise ValueError(f"a factoriser needs buckets of 768 features, not {features.inputs}")
        super().__init__(features.inputs, outputs)
        self.features = features
        self.f = nn.Parameter(treadle.zeros(PIECE_SQUARES, outputs)) if factoriser else None
        self.threats = Threats() if threats else None
        self.t = nn.Parameter(treadle.zeros(Threats.inputs, outputs)) if threats else None

    def forward(self, boards: Boards) -> Tensor:
        table: Tensor = self.w
        if self.f is not None:
            table = (table.unflatten(0, (-1, PIECE_SQUARES)) + self.f).flatten(0, 1)
        sums = F.sparse_linear(self.features(boards), table, self.b)
        if self.threats is not None and self.t is not None:
            sums = sums + F.sparse_linear(self.threats(boards), self.t)
        return sums


class Affine(BulletLayer):
    """A dense layer, `x @ w + b`. With several `buckets`, call it with each row's bucket too."""

    def __init__(self, inputs: int, outputs: int, buckets: int = 1) -> None:
        super().__init__(inputs, buckets * outputs)
        self.buckets = buckets

    def forward(self, x: Tensor, bucket: Tensor | None = None) -> Tensor:
        if self.buckets == 1:
            return x @ self.w + self.b
        if bucket is None:
            raise TypeError(f"Affine: a layer with {self.buckets} buckets needs each row's bucket")
        weight, bias = [each.unflatten(0, (self.buckets, -1)) for each in (self.w.t(), self.b)]
        return F.bucket_linear(x, weight, bucket, bias)


_DEFAULT = Architecture()
_ACTIVATIONS = {name: getattr(F, name) for name in ACTIVATIONS}


class Network(nn.Module):
    """The evaluation network that an `Architecture` describes.

    It maps `Boards` to the evaluation for the side to move, `(N, 1)`, or to the logits of a
    win/draw/loss head, `(N, 3)`.
    """

    def __init__(self, architecture: Architecture = _DEFAULT) -> None:
        super().__init__()
        self.architecture, features = architecture, architecture.features
        self.l0 = FeatureLayer(
            features, architecture.hidden, architecture.factoriser, threats=architecture.threats
        )
        if architecture.pairwise:  # As in bullet's example. Products of small sums learn slowly.
            self.l0.w.detach().mul_(math.sqrt(features.inputs / SLOTS))
        for name, sizes in architecture.dense_layers.items():
            self.add_module(name, Affine(*sizes, architecture.output_buckets))

    def forward(self, boards: Boards) -> Tensor:
        activation = _ACTIVATIONS[self.architecture.activation]
        bucket = material_bucket(boards, self.architecture.output_buckets)
        first, second, *rest = self.children()
        x = first(boards)
        x = F.pairwise_mul(F.crelu(x)) if self.architecture.pairwise else activation(x)
        x = second(x.flatten(1), bucket)
        for layer in rest:
            x = layer(activation(x), bucket)
        return x
