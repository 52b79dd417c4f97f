"""Linear systems: solutions, inverses, determinants and least squares."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from treadle.core.dispatch import apply, custom_gradient
from treadle.core.dtypes import FloatInfo
from treadle.core.functions.arguments import check_same_dtype, check_tensors, describe
from treadle.core.functions.factorizations import (
    check_matrices,
    factorize,
    identity_like,
    svd,
    svdvals,
)
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.precision import with_precision
from treadle.core.primitives import Factorize, Pullbacks, Saving, Solve

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_DRIVERS = (None, "gels", "gelsy", "gelsd", "gelss")
_SIGN_AND_LOG = Factorize("slogdet", ((), ()))


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _right_hand_sides(name: str, a: Tensor, b: Tensor) -> tuple[Tensor, bool]:
    """`b` as matrices, and whether it was a vector, or one for each matrix of `a`."""
    check_tensors(name, b)
    check_same_dtype(name, a, b)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b[..., None] if is_vector else b
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-2]:
        raise RuntimeError(f"{name}: {describe(b)} does not fit {describe(a)}")
    return columns, is_vector


@with_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` with `A @ X == B`, or with `X @ A == B` if not `left`.

    Examples:
        >>> treadle.linalg.solve(treadle.tensor([[2.0, 0.0], [0.0, 4.0]]), treadle.ones(2))
        tensor([0.5000, 0.2500])
    """
    check_matrices("linalg.solve", A, square=True)
    if not left:
        check_matrices("linalg.solve", B)
        return solve(A.mT, B.mT[(None,) * (A.ndim - B.ndim)]).mT.contiguous()
    columns, is_vector = _right_hand_sides("linalg.solve", A, B)
    batch = broadcast_shape("linalg.solve", [A.shape[:-2], columns.shape[:-2]])
    solution = apply(Solve(), A.expand(*batch, -1, -1), columns.expand(*batch, -1, -1))
    return solution.squeeze(-1) if is_vector else solution


@with_precision
def inverse(A: Tensor) -> Tensor:
    """The inverse of each matrix. A singular one raises `LinAlgError`."""
    check_matrices("linalg.inv", A, square=True)
    return apply(Solve(), A, identity_like(A).expand(A.shape))


def _slogdet_rule(a: Tensor, sign: Tensor, log: Tensor, sign_grad: Tensor, grad: Tensor) -> Tensor:
    is_singular = (sign == 0)[..., None, None]
    slope = inverse(identity_like(a).where(is_singular, a)).mT.masked_fill(is_singular, math.nan)
    return grad[..., None, None] * slope


@with_precision
def slogdet(A: Tensor) -> SignAndLog:
    """The sign of each matrix's determinant, and the logarithm of its absolute value."""
    check_matrices("linalg.slogdet", A, square=True)
    sign, log = factorize(_SIGN_AND_LOG, _slogdet_rule, A)
    return SignAndLog(sign.detach(), log)


@with_precision
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant, which is NaN if that is negative."""
    sign, log = slogdet(input)
    return log + sign.log()


def _determinant_vjp(result: Tensor, a: Tensor) -> Pullbacks:
    def cofactors(grad: Tensor) -> Tensor:
        # The usual `det(a) * inv(a).mT` fails for a singular matrix.
        u, s, vh = svd(a)
        others = s[..., None, :].where(identity_like(a) == 0, 1).prod(-1)
        scale = grad * slogdet(u @ vh).sign
        return scale[..., None, None] * (u * others[..., None, :]) @ vh

    return [Saving([a], cofactors)]


@custom_gradient(_determinant_vjp)
def _determinant(a: Tensor) -> Tensor:
    sign, log = slogdet(a.double())
    return (sign * log.exp()).to(a.dtype)


@with_precision
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    check_matrices("linalg.det", A, square=True)
    return _determinant(A)


def _tolerances(a: Tensor, atol: float | None, rtol: float | None) -> dict[str, float]:
    default = 0 if atol else FloatInfo(a.dtype).eps * max(a.shape[-2:])
    return {"atol": atol or 0, "rtol": default if rtol is None else rtol}


def _is_significant(values: Tensor, atol: float, rtol: float) -> Tensor:
    return (values > atol) & (values > rtol * values[..., :1])


def _pseudoinverse_vjp(result: Tensor, a: Tensor, **_: float) -> Pullbacks:
    def to_matrix(grad: Tensor) -> Tensor:
        beside_columns = (grad.mT - a @ (result @ grad.mT)) @ (result @ result.mT)
        beside_rows = result.mT @ (result @ (grad.mT - (grad.mT @ result) @ a))
        return beside_columns + beside_rows - result.mT @ (grad @ result.mT)

    return [Saving([result, a], to_matrix)]


@custom_gradient(_pseudoinverse_vjp)
def _pseudoinverse(a: Tensor, *, atol: float, rtol: float) -> Tensor:
    u, s, vh = svd(a, full_matrices=False)
    return (vh.mT * s.reciprocal().where(_is_significant(s, atol, rtol), 0)[..., None, :]) @ u.mT


@with_precision
def pinv(A: Tensor, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    """The Moore-Penrose pseudoinverse of each matrix.

    A singular value counts as zero if it is at most `atol`, or at most `rtol` times the largest.
    """
    check_matrices("linalg.pinv", A)
    return _pseudoinverse(A, **_tolerances(A, atol, rtol))


@with_precision
def matrix_rank(A: Tensor, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    """The number of singular values that are above both tolerances."""
    check_matrices("linalg.matrix_rank", A)
    return _is_significant(svdvals(A.detach()), **_tolerances(A, atol, rtol)).sum(-1)


@with_precision
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The least-squares solution: the `X` of smallest norm that minimises that of `A @ X - B`.

    It returns `(solution, residuals, rank, singular_values)`. Every `driver` uses the
    pseudoinverse, and as in PyTorch decides only which of the last three are left empty.
    """
    check_matrices("linalg.lstsq", A)
    if driver not in _DRIVERS:
        raise RuntimeError(f"linalg.lstsq: driver is one of {_DRIVERS}, not {driver!r}")
    columns, is_vector = _right_hand_sides("linalg.lstsq", A, B)
    tolerances = _tolerances(A, None, 0 if driver == "gels" else rcond)
    solution = (_pseudoinverse(A.double(), **tolerances) @ columns.double()).to(A.dtype)
    values = svdvals(A.detach())
    rank = _is_significant(values, **tolerances).sum(-1)
    height, width = A.shape[-2:]
    gives_values = driver in ("gelsd", "gelss")
    is_determined = driver == "gels" or (gives_values and bool((rank == width).all()))
    has_residuals = height > width and is_determined
    return LeastSquares(
        solution.squeeze(-1) if is_vector else solution,
        (A @ solution - columns).square().sum(-2) if has_residuals else A.new_zeros(0),
        rank.new_zeros(0) if driver == "gels" else rank,
        values if gives_values else A.new_zeros(0),
    )
