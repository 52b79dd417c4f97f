"""Running totals and differences along an axis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.core import dtypes
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.dtypes import DType
from treadle.core.functions.arguments import numpy_keywords, wrap_axis
from treadle.core.functions.joining import cat
from treadle.core.functions.promotion import convert
from treadle.core.functions.reductions import accumulated
from treadle.core.functions.views import slice_axis
from treadle.core.primitives import Combine, Pullbacks, Saving, Scan
from treadle.core.recording import recorded
from treadle.core.sizes import sliced, span

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _scan(x: Tensor, combine: Combine, axis: int) -> Tensor:
    wide = convert(x, dtypes.float64) if x.dtype.is_floating_point else x  # float32 would drift.
    return convert(apply(Scan(combine, axis), wide), x.dtype)


@recorded()
@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sums along `dim`.

    Examples:
        >>> treadle.tensor([1, 2, 3]).cumsum(0)
        tensor([1, 3, 6])
    """
    x, axis = accumulated("cumsum", input, dtype), wrap_axis("cumsum", dim, input.ndim)
    return _scan(x, Combine.ADD, axis) if x.ndim else x.clone()


def _shift(x: Tensor, axis: int, by: int, fill: int) -> Tensor:
    """`result[i] = x[i + by]` along `axis`, and `fill` where that is outside."""
    size = x.shape[axis]
    kept = slice_axis(x, axis, span(max(by, 0), max(size - abs(by), 0)))
    gap = x.new_full((*x.shape[:axis], size - kept.shape[axis], *x.shape[axis + 1 :]), fill)
    return cat([kept, gap] if by > 0 else [gap, kept], axis)


def _running_product_vjp(result: Tensor, x: Tensor, *, axis: int) -> Pullbacks:
    def pullback(grad: Tensor) -> Tensor:
        # Solves total[i] = grad[i] + x[i + 1] * total[i + 1] in doubling steps. The usual
        # formula divides by x, and so fails at zeros.
        total, factor = (
            convert(grad, dtypes.float64),
            _shift(convert(x, dtypes.float64), axis, 1, 0),
        )
        for level in range((x.shape[axis] - 1).bit_length()):
            total = total + factor * _shift(total, axis, 1 << level, 0)
            factor = factor * _shift(factor, axis, 1 << level, 0)
        return total * _shift(result, axis, -1, 1)

    return [Saving([result, x], pullback)]


@custom_gradient(_running_product_vjp)
def _running_product(x: Tensor, *, axis: int) -> Tensor:
    return _scan(x, Combine.MULTIPLY, axis)


@recorded()
@numpy_keywords
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running products along `dim`."""
    x, axis = accumulated("cumprod", input, dtype), wrap_axis("cumprod", dim, input.ndim)
    return _running_product(x, axis=axis) if x.numel() > 1 else x.clone()


@recorded()
@numpy_keywords
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences `x[i + 1] - x[i]` along `dim`, taken `n` times over.

    `prepend` and `append` are joined to the ends first.
    """
    if n < 0 or not input.ndim:
        raise RuntimeError(
            f"diff: cannot take differences of order {n} of shape {list(input.shape)}"
        )
    if n == 0:
        return input.clone()
    axis = wrap_axis("diff", dim, input.ndim)
    x = input
    if prepend is not None or append is not None:
        x = cat([part for part in (prepend, input, append) if part is not None], axis)
    for _ in range(min(n, x.shape[axis] or 1)):
        later, earlier = (
            slice_axis(x, axis, sliced(x.shape[axis], key)) for key in (slice(1, None), slice(-1))
        )
        x = later ^ earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
