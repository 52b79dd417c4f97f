"""Sums, products, extremes, moments and norms over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.core import dtypes, short
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.dtypes import DType
from treadle.core.functions.arguments import (
    Dims,
    Integers,
    check_floating,
    check_tensors,
    describe,
    integers,
    numpy_keywords,
    wrap_axes,
)
from treadle.core.functions.promotion import as_floating, convert, map_pair
from treadle.core.kinds import is_float
from treadle.core.primitives import Combine, Pullbacks, Reduce, Reshape, Saving, Subtract
from treadle.core.recording import recorded

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Axes = tuple[int, ...]


def reduced_axes(name: str, x: Tensor, dim: Dims) -> Axes:
    """The axes that `dim` names, in order: all of them, if it names none."""
    check_tensors(name, x)
    ndim = len(x._data.shape)
    return (dim is not None and tuple(sorted(wrap_axes(name, dim, ndim)))) or tuple(range(ndim))


def reduce(x: Tensor, combine: Combine, axes: Axes) -> Tensor:
    """Combines along `axes`, and keeps them."""
    return apply(Reduce(combine, axes), x) if axes else x.clone()


def finish(result: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    """Drops the reduced axes, unless asked to keep them."""
    if keepdim:
        return result
    shape = [size for axis, size in enumerate(result._data.shape) if axis not in axes]
    return apply(Reshape(tuple(shape)), result)


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod([x._data.shape[axis] for axis in axes])


def accumulated(name: str, x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the type of its totals: integers and booleans add up as int64."""
    if dtype is not None:
        return convert(x, dtypes.as_dtype(name, dtype))
    return x if is_float(x._data.dtype) else convert(x, dtypes.int64)


def _floats(name: str, x: Tensor, dtype: DType | None) -> Tensor:
    x = x if dtype is None else accumulated(name, x, dtype)
    check_floating(name, x)
    return x


@recorded(short=short.total)
@numpy_keywords
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over the axis or axes `dim`: by default, over all of them.

    As in every reduction, `keepdim` keeps the reduced axes with size 1. Integers and booleans are
    added as `int64`, unless `dtype` says otherwise.

    Examples:
        >>> treadle.tensor([[1, 2], [3, 4]]).sum(dim=1, keepdim=True)
        tensor([[3],
                [7]])
    """
    axes = reduced_axes("sum", input, dim)
    return finish(reduce(accumulated("sum", input, dtype), Combine.ADD, axes), axes, keepdim)


@recorded()
def sum_to_size(input: Tensor, *size: Integers) -> Tensor:
    """Sums over the axes along which a tensor of shape `size` would broadcast to `input`."""
    shape, wanted = input._data.shape, integers("sum_to_size", *size)
    padded = (1,) * (len(shape) - len(wanted)) + wanted
    axes = tuple([axis for axis, pair in enumerate(zip(shape, padded)) if pair[0] != pair[1]])
    if len(padded) > len(shape) or [axis for axis in axes if padded[axis] != 1]:
        raise RuntimeError(f"sum_to_size: {list(wanted)} does not broadcast to {describe(input)}")
    total = reduce(accumulated("sum_to_size", input, None), Combine.ADD, axes) if axes else input
    return total if padded == wanted else apply(Reshape(wanted), total)


@recorded(short=short.mean)
@numpy_keywords
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of floats over the axis or axes `dim`: by default, over all of them.

    Examples:
        >>> treadle.tensor([[1.0, 2.0], [3.0, 4.0]]).mean(dim=0)
        tensor([2., 3.])
    """
    x = _floats("mean", input, dtype)
    axes = reduced_axes("mean", x, dim)
    return finish(reduce(x, Combine.ADD, axes), axes, keepdim) / _count(x, axes)


@recorded()
@numpy_keywords
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`sum`, with each NaN counted as zero."""
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@recorded()
@numpy_keywords
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`mean` of the elements that are not NaN."""
    x = _floats("nanmean", input, dtype)
    return nansum(x, dim, keepdim) / sum(~x.isnan(), dim, keepdim)


def _product_vjp(result: Tensor, x: Tensor, *, axes: Axes) -> Pullbacks:
    def pullback(grad: Tensor) -> Tensor:
        # Each element's gradient is the product of those before it and those after it.
        # Dividing the whole product by the element would fail at zeros.
        last = tuple(range(x.ndim - len(axes), x.ndim))
        moved = x.movedim(axes, last)
        rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], _count(x, axes))
        others = _product_before(rows) * _product_before(rows.flip(-1)).flip(-1)
        return grad * others.reshape(moved.shape).movedim(last, axes)

    return [Saving([x], pullback)]


def _product_before(rows: Tensor) -> Tensor:
    shifted = rows.roll(1, -1)
    shifted[..., :1] = 1
    return shifted.cumprod(-1)


@custom_gradient(_product_vjp)
def _product(x: Tensor, *, axes: Axes) -> Tensor:
    return reduce(x, Combine.MULTIPLY, axes)


@recorded()
@numpy_keywords
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product over the axis or axes `dim`: by default, over all of them."""
    axes = reduced_axes("prod", input, dim)
    return finish(_product(accumulated("prod", input, dtype), axes=axes), axes, keepdim)


def extreme_axes(name: str, x: Tensor, dim: Dims) -> Axes:
    """Like `reduced_axes`, for a reduction that has no value when there is nothing to reduce."""
    axes = reduced_axes(name, x, dim)
    if not _count(x, axes):
        error = RuntimeError if dim is None else IndexError
        raise error(f"{name}: cannot reduce an empty dimension of {describe(x)}")
    return axes


@recorded()
@numpy_keywords
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest value over the axes `dim`, without its position. Ties share the gradient."""
    axes = extreme_axes("amax", input, dim)
    return finish(reduce(input, Combine.MAX, axes), axes, keepdim)


@recorded()
@numpy_keywords
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest value over the axes `dim`, without its position. Ties share the gradient."""
    axes = extreme_axes("amin", input, dim)
    return finish(reduce(input, Combine.MIN, axes), axes, keepdim)


def _truth(name: str, x: Tensor, combine: Combine, dim: Dims, keepdim: bool) -> Tensor:
    axes = tuple(range(x.ndim) if dim is None else sorted(wrap_axes(name, dim, x.ndim)))
    result = finish(reduce(convert(x, dtypes.bool_), combine, axes), axes, keepdim)
    return convert(result, dtypes.uint8) if x.dtype is dtypes.uint8 else result


@recorded()
@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is true or not zero, over the axes `dim` or over all of them."""
    return _truth("all", input, Combine.MIN, dim, keepdim)


@recorded()
@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is true or not zero, over the axes `dim` or over all of them."""
    return _truth("any", input, Combine.MAX, dim, keepdim)


@recorded()
@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """The number of elements that are not zero, over the axes `dim` or over all of them."""
    return sum(convert(input, dtypes.bool_), dim)


def _variance(
    name: str, x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    check_floating(name, x)
    if isinstance(dim, bool):  # The old signature: `x.var(False)`.
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else unbiased
    elif unbiased is not None:
        raise TypeError(f"{name}: pass either unbiased or correction")
    axes = reduced_axes(name, x, dim)
    # Two passes: the mean of the squares less the squared mean would cancel. The second centring
    # removes the first mean's rounding error, so that equal values have no variance at all.
    centred = x - mean(x.detach(), axes, True)
    centred = centred - mean(centred, axes, True)
    return sum(centred * centred, axes, keepdim) / max(_count(x, axes) - correction, 0)


@recorded()
@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over the axes `dim`: `sum((x - mean) ** 2) / (n - correction)`.

    `correction` is 1 by default. `unbiased=False` is the older way to make it 0.
    """
    return _variance("var", input, dim, unbiased, keepdim, correction)


@recorded()
@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation over the axes `dim`: the square root of `var`."""
    return _root(_variance("std", input, dim, unbiased, keepdim, correction), 2)


@recorded()
def var_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The pair of `var` and `mean`. It takes the arguments of `var`."""
    return var(input, *args, **kwargs), _mean_beside(input, *args, **kwargs)


@recorded()
def std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The pair of `std` and `mean`. It takes the arguments of `std`."""
    return std(input, *args, **kwargs), _mean_beside(input, *args, **kwargs)


@numpy_keywords
def _mean_beside(
    x: Tensor, dim: Dims = None, unbiased: object = None, keepdim: bool = False, **_: object
) -> Tensor:
    return mean(x, None if isinstance(dim, bool) else dim, keepdim)


def _root(total: Tensor, degree: float) -> Tensor:
    """A root whose gradient at zero is zero, not infinite."""
    is_zero = total == 0
    root = total.masked_fill(is_zero, 1) ** (1 / degree)
    return root.masked_fill(is_zero, 0 if degree > 0 else math.inf)


@numpy_keywords
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over the axes `dim`, or over all of them.

    An `ord` of `inf` gives the largest magnitude, `-inf` the smallest, and 0 the number of elements
    that are not zero. The gradient of a norm of zero is zero.
    """
    x = _floats("vector_norm", x, dtype)
    axes = reduced_axes("vector_norm", x, dim)
    if (ord < 0 or ord == math.inf) and not _count(x, axes):
        raise RuntimeError(f"vector_norm: the {ord} norm of an empty dimension is not defined")
    if ord == 2:
        return _root(sum(x * x, axes, keepdim), 2)
    if ord == 1:
        return sum(x.abs(), axes, keepdim)
    if ord == 0:
        return sum(x.sign().abs().masked_fill(x.isnan(), 1), axes, keepdim)
    if ord in (math.inf, -math.inf):
        return (amax if ord > 0 else amin)(x.abs(), axes, keepdim)
    is_zero = x == 0
    powers = (x.abs().masked_fill(is_zero, 1) ** ord).masked_fill(
        is_zero, 0 if ord > 0 else math.inf
    )
    return _root(sum(powers, axes, keepdim), ord)


@recorded()
@numpy_keywords
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(abs(x) ** p) ** (1 / p)` over the axes `dim`, where `"fro"` stands for 2.

    It is `linalg.vector_norm` under an older name.

    Examples:
        >>> treadle.tensor([3.0, 4.0]).norm()
        tensor(5.)
    """
    if isinstance(p, str) and p != "fro":
        raise NotImplementedError(f"norm: the {p!r} norm is not supported")
    return vector_norm(
        input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype
    )


@recorded()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`, over all elements."""
    return vector_norm(map_pair("dist", Subtract(), input, other), p)


@recorded()
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distance between each row of `x1` and each row of `x2`.

    Shapes `(..., n, d)` and `(..., m, d)` give `(..., n, m)`. Every `compute_mode` subtracts the
    rows, so that small distances keep their digits.
    """
    if x1.ndim < 2 or x2.ndim < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"cdist: cannot pair the rows of {describe(x1)} and {describe(x2)}")
    if p < 0:
        raise RuntimeError(f"cdist: p cannot be negative, got {p}")
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p if x1.shape[-1] else 1, -1)


def _shifted(x: Tensor, axes: Axes) -> Tensor:
    return x - reduce(x, Combine.MAX, axes)


@custom_gradient(
    lambda result, x, *, axes: [Saving([result, x], lambda grad: grad * (x - result).exp())]
)
def _logsumexp(x: Tensor, *, axes: Axes) -> Tensor:
    peak = reduce(x, Combine.MAX, axes)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    return reduce((x - peak).exp(), Combine.ADD, axes).log() + peak


@recorded()
@numpy_keywords
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over the axes `dim`, computed without overflow."""
    axes = reduced_axes("logsumexp", input, dim)
    return finish(_logsumexp(as_floating(input), axes=axes), axes, keepdim)


@custom_gradient(
    lambda result, x, *, axes: [
        Saving([result], lambda grad: (grad - reduce(grad * result, Combine.ADD, axes)) * result)
    ]
)
def _softmax(x: Tensor, *, axes: Axes) -> Tensor:
    weights = _shifted(x, axes).exp()
    return weights / reduce(weights, Combine.ADD, axes)


@recorded()
@numpy_keywords
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`, which turns scores into probabilities.

    Examples:
        >>> treadle.tensor([0.0, 1.0]).softmax(dim=0)
        tensor([0.2689, 0.7311])
    """
    return _softmax(_floats("softmax", input, dtype), axes=reduced_axes("softmax", input, dim))


@custom_gradient(
    lambda result, x, *, axes: [
        Saving([result], lambda grad: grad - result.exp() * reduce(grad, Combine.ADD, axes))
    ]
)
def _log_softmax(x: Tensor, *, axes: Axes) -> Tensor:
    shifted = _shifted(x, axes)
    return shifted - reduce(shifted.exp(), Combine.ADD, axes).log()


@recorded()
@numpy_keywords
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`x - logsumexp(x)` along `dim`: the logarithm of `softmax`, without its underflow."""
    x = _floats("log_softmax", input, dtype)
    return _log_softmax(x, axes=reduced_axes("log_softmax", x, dim))
