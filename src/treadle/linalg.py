"""Linear algebra, under the names of `torch.linalg`.

`cholesky` and `solve_triangular` loop over rows in tensor ops, so they compile to native code and
suit the small matrices of a covariance. The other factorisations and solvers call LAPACK.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.dtypes import DType
from treadle.core.functions.arguments import (
    Dims,
    check_same_dtype,
    describe,
    numpy_keywords,
    wrap_axes,
)
from treadle.core.functions.checks import require
from treadle.core.functions.contractions import matmul
from treadle.core.functions.factorizations import check_matrices, eigh, eigvalsh, qr, svd, svdvals
from treadle.core.functions.joining import cat
from treadle.core.functions.reductions import finish, vector_norm
from treadle.core.functions.solving import det, inverse, lstsq, matrix_rank, pinv, slogdet, solve
from treadle.core.precision import with_precision
from treadle.core.primitives.matrices import LinAlgError
from treadle.core.recording import recorded
from treadle.core.tensor import Tensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_rank",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "vector_norm",
]

inv = inverse


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm of each matrix on the axes `dim`.

    - `"fro"` is the root of the sum of squares, and `"nuc"` the sum of the singular values.
    - 1 is the largest sum of magnitudes in a column, and `inf` the largest in a row.
    - 2 is the largest singular value.
    - -1, `-inf` and -2 take the smallest in place of the largest.
    """
    axes = wrap_axes("matrix_norm", dim, A.ndim)
    if len(axes) != 2:
        raise RuntimeError(f"matrix_norm: dim {dim} must name two axes of {describe(A)}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if ord in ("nuc", 2, -2):
        values = svdvals(A.to(dtype or A.dtype).movedim(axes, (-2, -1)))
        size = vector_norm(values, {"nuc": 1, 2: math.inf, -2: -math.inf}[ord], -1)
        return finish(size[..., None, None].movedim((-2, -1), axes), axes, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f"matrix_norm: ord is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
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
    """`vector_norm` over one axis, or `matrix_norm` over two.

    Without `ord` it is the root of the sum of squares, over `dim` or over everything.
    """
    axes = wrap_axes("norm", range(A.ndim) if dim is None else dim, A.ndim)
    if ord is not None and (isinstance(ord, str) or len(axes) > 1):
        return matrix_norm(A, ord, axes, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, axes, keepdim, dtype=dtype)


@recorded(is_often_caught=True)
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == A`, for each positive-definite `(..., n, n)`.

    Only the lower triangle of `A` is read. `upper` reads the upper one, and returns `L.mT`. Any
    other matrix raises `LinAlgError`. It loops over the columns, so it suits small matrices.
    """
    check_matrices("cholesky", A, square=True)
    if upper:
        return cholesky(A.mT).mT.contiguous()
    # The values of the lower triangle, with the symmetric gradient that PyTorch gives.
    read = A.detach().tril() + A.detach().tril(-1).mT
    change = (A - A.detach()).where(A.isfinite(), 0)
    symmetric = read + (change + change.mT) / 2
    factor = symmetric[..., :0]
    for j in range(A.shape[-1]):
        column = symmetric[..., j : j + 1] - factor @ factor[..., j, :, None]
        pivot = column[..., j : j + 1, :]
        require(pivot > 0, LinAlgError, "cholesky: the input is not positive-definite")
        factor = cat([factor, (column / pivot.sqrt()).tril(-j)], -1)
    return factor


@with_precision
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The `X` with `A @ X == B` for a triangular `A`, or with `X @ A == B` if not `left`.

    `upper` says which triangle to read, and `unitriangular` takes the diagonal to be ones. It loops
    over the rows, so it suits small matrices.
    """
    check_matrices("solve_triangular", A, square=True)
    check_same_dtype("solve_triangular", A, B)
    if B.ndim < 2 or B.shape[-2 if left else -1] != A.shape[-1]:
        raise RuntimeError(f"solve_triangular: {describe(B)} does not fit {describe(A)}")
    if not left:
        transposed = solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular)
        return transposed.mT.contiguous()
    if upper:  # Reversing the rows and columns makes it lower.
        lower = A.flip(-2, -1)
        return solve_triangular(lower, B.flip(-2), upper=False, unitriangular=unitriangular).flip(
            -2
        )
    solved = A[..., :0, :] @ B  # No rows yet, for each pair of matrices.
    for i in range(A.shape[-1]):
        row = B[..., i : i + 1, :] - A[..., i : i + 1, :i] @ solved
        solved = cat([solved, row if unitriangular else row / A[..., i, i, None, None]], -2)
    return solved
