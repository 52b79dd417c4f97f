"""The normal distribution over vectors, held as the Cholesky factor of its covariance."""

from __future__ import annotations

import math
from collections.abc import Sequence

import treadle
from treadle.core.functions.arguments import describe
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution
from treadle.distributions.kl import register_kl
from treadle.linalg import cholesky, solve_triangular


class MultivariateNormal(Distribution):
    """The normal distribution over vectors, with mean `loc` of shape `(..., n)`.

    Give exactly one matrix of shape `(..., n, n)`: the covariance, its inverse (the precision), or
    its lower Cholesky factor `scale_tril`, which is the cheapest.
    """

    has_rsample = True
    _shown = ("loc", "scale_tril")

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError(
                "MultivariateNormal: pass one of covariance_matrix, precision_matrix and scale_tril"
            )
        (matrix,) = given
        if not loc.ndim or matrix.shape[-2:] != (loc.shape[-1],) * 2:
            raise ValueError(f"MultivariateNormal: {describe(matrix)} does not fit {describe(loc)}")
        batch = treadle.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch, loc.shape[-1:], validate_args)
        self._check(lambda: ~loc.isnan(), "loc must not be NaN")
        if scale_tril is not None:
            self._check(lambda: matrix.triu(1) == 0, "scale_tril must be lower triangular")
            self._check(lambda: _diagonal(matrix) > 0, "scale_tril's diagonal must be positive")
            self._factor = matrix
        else:
            self._check(
                lambda: matrix.isclose(matrix.mT, atol=1e-6), "the matrix must be symmetric"
            )
            if covariance_matrix is not None:
                self._factor = cholesky(matrix)
            else:  # Reversed, the precision's factor is the inverse of the covariance's.
                self._factor = _inverse(cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT)
        self.loc = loc.expand(*batch, -1)

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular `L` for which the covariance is `L @ L.mT`."""
        return self._factor.expand(*self.batch_shape, -1, -1)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance, of shape `(..., n, n)`."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = _inverse(self.scale_tril)
        return inverse.mT @ inverse

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = treadle.randn(
            *self._extended_shape(sample_shape), 1, dtype=self.loc.dtype, device=self.loc.device
        )
        return self.loc + (self._factor @ noise).squeeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_value(value, lambda: ~value.isnan(), "a number")
        return -self._squared_length((value - self.loc).unsqueeze(-1)) / 2 - self._log_volume()

    def entropy(self) -> Tensor:
        return (self._log_volume() + self.event_shape[0] / 2).expand(self.batch_shape)

    def _squared_length(self, columns: Tensor) -> Tensor:
        """The sum of the columns' squared lengths, measured in standard deviations."""
        return solve_triangular(self._factor, columns, upper=False).square().sum((-2, -1))

    def _log_volume(self) -> Tensor:
        """The logarithm of what the density is divided by."""
        return _diagonal(self._factor).log().sum(-1) + self.event_shape[0] * math.log(math.tau) / 2


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def _inverse(lower: Tensor) -> Tensor:
    identity = treadle.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return solve_triangular(lower, identity, upper=False)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the events have {p.event_shape} and {q.event_shape}")
    spread = q._squared_length(p._factor) + q._squared_length((p.loc - q.loc).unsqueeze(-1))
    return spread / 2 + q._log_volume() - p.entropy()
