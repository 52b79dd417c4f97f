"""The norms of `torch.linalg`. Factorisations and solvers are not provided."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.dtypes import DType
from treadle.core.functions.arguments import Dims, describe, numpy_keywords, wrap_axes
from treadle.core.functions.contractions import matmul
from treadle.core.functions.reductions import finish, vector_norm
from treadle.core.tensor import Tensor

__all__ = ["matmul", "matrix_norm", "norm", "vector_norm"]


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    axes = wrap_axes("matrix_norm", dim, A.ndim)
    if len(axes) != 2:
        raise RuntimeError(f"matrix_norm: dim {dim} must name two axes of {describe(A)}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(f"matrix_norm: ord is 'fro', ±1 or ±inf, not {ord!r}")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    totals = vector_norm(A, 1, summed, True, dtype=dtype)
    extreme = vector_norm(totals, math.copysign(math.inf, ord), compared, True)
    return finish(extreme, axes, keepdim)


@numpy_keywords
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one axis, or a matrix norm over two."""
    axes = wrap_axes("norm", range(A.ndim) if dim is None else dim, A.ndim)
    if ord is not None and (isinstance(ord, str) or len(axes) > 1):
        return matrix_norm(A, ord, axes, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, axes, keepdim, dtype=dtype)
