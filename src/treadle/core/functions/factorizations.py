"""The QR, singular value and symmetric eigenvalue decompositions, with their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_floating, describe
from treadle.core.functions.creation import eye
from treadle.core.functions.joining import cat
from treadle.core.precision import with_precision
from treadle.core.primitives import Factorize, Pullbacks, Saving, Solve

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# From the matrix, its factors and then their gradients, to the matrix's gradient.
Rule: TypeAlias = "Callable[..., Tensor]"


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def check_matrices(name: str, matrices: Tensor, *, square: bool = False) -> None:
    """Raises unless the tensor is a stack of floating-point matrices."""
    check_floating(name, matrices)
    if matrices.ndim < 2 or (square and matrices.shape[-1] != matrices.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise RuntimeError(f"{name}: expected {kind}, got {describe(matrices)}")


def identity_like(a: Tensor) -> Tensor:
    """The identity matrix with as many columns as `a`."""
    return eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _unpack(packed: Tensor, primitive: Factorize) -> list[Tensor]:
    parts = zip(packed.split(primitive.lengths, -1), primitive.shapes)
    return [part.reshape((*packed.shape[:-1], *shape)).clone() for part, shape in parts]


def _packed_vjp(result: Tensor, a: Tensor, *, primitive: Factorize, rule: Rule) -> Pullbacks:
    return [
        Saving(
            [result, a],
            lambda grad: rule(a, *_unpack(result, primitive), *_unpack(grad, primitive)),
        )
    ]


@custom_gradient(_packed_vjp)
def _packed(a: Tensor, *, primitive: Factorize, rule: Rule) -> Tensor:
    return apply(primitive, a)


def factorize(primitive: Factorize, rule: Rule, a: Tensor) -> list[Tensor]:
    """The factors of `a`, whose gradients go back to it by `rule`."""
    return _unpack(_packed(a, primitive=primitive, rule=rule), primitive)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """A quotient in which 0 / 0 is 0, so that equal values matter only if their vectors do."""
    return numerator / denominator.masked_fill((numerator == 0) & (denominator == 0), 1)


def _qr_rule(a: Tensor, q: Tensor, r: Tensor, q_grad: Tensor, r_grad: Tensor) -> Tensor:
    if q.shape != a.shape:
        raise RuntimeError("linalg.qr: a tall matrix has no gradient with mode='complete'")
    lower = (r @ r_grad.mT - q_grad.mT @ q).tril()
    return apply(Solve(), r, (q_grad + q @ (lower + lower.tril(-1).mT)).mT).mT


@with_precision
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Factorises each `(..., m, n)` as `Q @ R`, with orthonormal columns and a triangular `R`.

    With `k = min(m, n)`, `Q` is `(..., m, k)` and `R` is `(..., k, n)`. `mode="complete"` makes `Q`
    square, and `"r"` leaves it empty.
    """
    check_matrices("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode is 'reduced', 'complete' or 'r', not {mode!r}")
    rows, columns = A.shape[-2:]
    if rows < columns:  # The leading square decides `Q`.
        q, r = qr(A[..., :rows])
        return QR(A.new_zeros(0) if mode == "r" else q, cat([r, q.mT @ A[..., rows:]], -1))
    inner, form = (rows, mode) if mode == "complete" else (columns, "reduced")
    q, r = factorize(Factorize("qr", ((rows, inner), (inner, columns)), (form,)), _qr_rule, A)
    return QR(A.new_zeros(0) if mode == "r" else q, r)


def _svd_rule(
    a: Tensor, u: Tensor, s: Tensor, vh: Tensor, u_grad: Tensor, s_grad: Tensor, vh_grad: Tensor
) -> Tensor:
    count = s.shape[-1]  # As in PyTorch, the extra vectors of `full_matrices` pass no gradient.
    u, u_grad, v, v_grad = (x[..., :count] for x in (u, u_grad, vh.mT, vh_grad.mT))
    across, down = s[..., None, :], s[..., :, None]
    left, right = u.mT @ u_grad, v.mT @ v_grad
    turns = (left - left.mT) * across + down * (right - right.mT)
    grad = u @ (_ratio(turns, (across - down) * (across + down)) + s_grad.diag_embed()) @ v.mT
    if a.shape[-2] > count:
        return grad + _ratio(u_grad - u @ left, across) @ v.mT
    return grad + u @ _ratio(v_grad - v @ right, across).mT if a.shape[-1] > count else grad


@with_precision
def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """The singular value decomposition `U @ diag(S) @ Vh` of each matrix `(..., m, n)`.

    `S` has `k = min(m, n)` values, largest first. `U` and `Vh` are square and orthogonal, or with
    `full_matrices=False` just `(..., m, k)` and `(..., k, n)`.
    """
    check_matrices("linalg.svd", A)
    rows, columns = A.shape[-2:]
    count = min(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    primitive = Factorize("svd", ((rows, left), (count,), (right, columns)), (bool(full_matrices),))
    return SVD(*factorize(primitive, _svd_rule, A))


@with_precision
def svdvals(A: Tensor) -> Tensor:
    """The singular values, largest first."""
    return svd(A, full_matrices=False).S


def _eigh_rule(
    a: Tensor, values: Tensor, vectors: Tensor, values_grad: Tensor, vectors_grad: Tensor
) -> Tensor:
    overlap = vectors.mT @ vectors_grad
    turns = _ratio((overlap - overlap.mT) / 2, values[..., None, :] - values[..., :, None])
    return vectors @ (turns + values_grad.diag_embed()) @ vectors.mT


@with_precision
def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """The eigenvalues of a symmetric matrix, smallest first, and its eigenvectors as columns.

    It reads only the lower triangle, or with `UPLO="U"` the upper.
    """
    check_matrices("linalg.eigh", A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: UPLO is 'L' or 'U', not {UPLO!r}")
    size = A.shape[-1]
    return Eigh(*factorize(Factorize("eigh", ((size,), (size, size)), (UPLO,)), _eigh_rule, A))


@with_precision
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of a symmetric matrix, smallest first."""
    return eigh(A, UPLO).eigenvalues
