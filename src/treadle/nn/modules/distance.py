"""Comparisons of feature vectors, as modules."""

from __future__ import annotations

from treadle import Tensor
from treadle.nn import functional as F
from treadle.nn.modules.layer import Layer, settings


@settings
class CosineSimilarity(Layer):
    """The cosine of the angle between vectors along `dim`; see `F.cosine_similarity`."""

    dim: int = 1
    eps: float = 1e-8

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


@settings
class PairwiseDistance(Layer):
    """The `p`-norm of `x1 - x2 + eps` along the last axis; see `F.pairwise_distance`."""

    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
