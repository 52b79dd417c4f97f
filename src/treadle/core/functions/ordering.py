"""Functions that find positions by comparing values: extremes, sorting and searching."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from treadle.core import dtypes, short
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_floating, describe, numpy_keywords, wrap_axis
from treadle.core.functions.arithmetic import ceil, floor, round
from treadle.core.functions.checks import require
from treadle.core.functions.comparison import maximum, minimum
from treadle.core.functions.creation import iota
from treadle.core.functions.indexing import pick_along
from treadle.core.functions.promotion import Operand, convert, promote
from treadle.core.functions.reductions import extreme_axes, finish, reduce, reduced_axes
from treadle.core.primitives import ArgSort, Combine, Gather, Pullbacks, Saving
from treadle.core.recording import recorded
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Selection(NamedTuple):
    """Elements that were chosen along an axis, and their positions on it."""

    values: Tensor
    indices: Tensor


def _positions(x: Tensor, axis: int) -> Tensor:
    return iota(x.shape[axis], x.device, x.ndim - axis - 1)


def _first_extreme(x: Tensor, combine: Combine, axis: int) -> tuple[Tensor, Tensor]:
    """The extreme along `axis` and its first position, both detached. NaN counts as extreme."""
    x = x.detach()
    extreme = reduce(x, combine, (axis,))
    is_extreme = (x == extreme) | x.isnan() if x.dtype.is_floating_point else x == extreme
    candidates = _positions(x, axis).where(is_extreme, x.shape[axis])
    return extreme, reduce(candidates, Combine.MIN, (axis,))


def _arg_extreme(name: str, combine: Combine, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if x.dtype is dtypes.bool_:
        raise RuntimeError(f"{name}: not defined for booleans")
    axes = extreme_axes(name, x, () if dim is None else dim)
    if dim is None or not axes:
        return _first_extreme(x.reshape(-1), combine, 0)[1].view([1] * x.ndim if keepdim else [])
    return finish(_first_extreme(x, combine, wrap_axis(name, dim, x.ndim))[1], axes, keepdim)


@recorded(short=short.argmax)
@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the largest element along `dim`, or else in the flattened tensor.

    Of equal elements it takes the first.

    Examples:
        >>> treadle.tensor([[1, 5, 2], [7, 0, 7]]).argmax(dim=1)
        tensor([1, 0])
    """
    return _arg_extreme("argmax", Combine.MAX, input, dim, keepdim)


@recorded()
@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the smallest element along `dim`, or else in the flattened tensor.

    Of equal elements it takes the first.
    """
    return _arg_extreme("argmin", Combine.MIN, input, dim, keepdim)


def _taken_vjp(result: Tensor, x: Tensor, position: Tensor, *, axis: int, **_: Any) -> Pullbacks:
    positions = _positions(x, axis)
    return [Saving([position, positions], lambda grad: grad.where(positions == position, 0)), None]


@custom_gradient(_taken_vjp)
def _taken(x: Tensor, position: Tensor, *, axis: int, extreme: Tensor) -> Tensor:
    """`extreme`, with all of its gradient going to one `position` of `x`."""
    return extreme


def _extreme(
    name: str,
    combine: Combine,
    pairwise: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    dim: int | Tensor | None,
    keepdim: bool,
) -> Tensor | Selection:
    if is_tensor(dim):
        return pairwise(x, dim)
    if dim is None:
        axes = extreme_axes(name, x, None)
        return finish(reduce(x, combine, axes), axes, keepdim)
    axis = wrap_axis(name, dim, x.ndim)  # type: ignore[arg-type]
    axes = extreme_axes(name, x, axis)
    if not axes:
        return Selection(x.clone(), x.new_zeros((), dtype=dtypes.int64))
    extreme, position = _first_extreme(x, combine, axis)
    values = _taken(x, position, axis=axis, extreme=extreme)
    return Selection(finish(values, axes, keepdim), finish(position, axes, keepdim))


@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@recorded()
@numpy_keywords
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The largest element, or the `(values, indices)` of the largest along the axis `dim`.

    Given a second tensor, it is `maximum`. A NaN counts as the largest.

    Examples:
        >>> values, indices = treadle.tensor([[1, 5], [7, 0]]).max(dim=1)
        >>> values, indices
        (tensor([5, 7]), tensor([1, 0]))
    """
    return _extreme("max", Combine.MAX, maximum, input, dim if other is None else other, keepdim)


@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@recorded()
@numpy_keywords
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The smallest element, or the `(values, indices)` of the smallest along the axis `dim`.

    Given a second tensor, it is `minimum`. A NaN counts as the smallest.
    """
    return _extreme("min", Combine.MIN, minimum, input, dim if other is None else other, keepdim)


@recorded()
@numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that put the elements in order along `dim`. Equal ones keep their order."""
    axis = wrap_axis("argsort", dim, input.ndim)
    if not input.ndim:
        return input.new_zeros((), dtype=dtypes.int64)
    return apply(ArgSort(axis, bool(descending)), input)


def _ranked(name: str, x: Tensor, dim: int, descending: bool, ranks: slice) -> Selection:
    axis = wrap_axis(name, dim, x.ndim)
    if not x.ndim:
        return Selection(x.clone(), argsort(x))
    order = apply(ArgSort(axis, bool(descending), ranks.stop and int(ranks.stop)), x)
    if ranks.start:
        order = order[(slice(None),) * axis + (ranks,)].contiguous()
    return Selection(pick_along(x, axis, order), order)


@recorded()
@numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Selection:
    """Sorts along `dim`, and returns `(values, indices)`. Equal elements keep their order."""
    return _ranked("sort", input, dim, descending, slice(None))


def _length(name: str, x: Tensor, dim: int) -> int:
    return (x.shape or (1,))[wrap_axis(name, dim, x.ndim)]


@recorded()
@numpy_keywords
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Selection:
    """The `(values, indices)` of the `k` largest elements along `dim`, always in order.

    `largest=False` takes the smallest.

    Examples:
        >>> treadle.tensor([3, 9, 1, 7]).topk(2).indices
        tensor([1, 3])
    """
    if not 0 <= k <= _length("topk", input, dim):
        raise RuntimeError(f"topk: k={k} is out of range for dimension {dim} of {describe(input)}")
    return _ranked("topk", input, dim, largest, slice(k))


@recorded()
@numpy_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `(values, indices)` of the `k`-th smallest element along `dim`, counting from 1."""
    if not 1 <= k <= _length("kthvalue", input, dim):
        raise RuntimeError(f"kthvalue: k={k} is out of range for {describe(input)}")
    chosen = _ranked("kthvalue", input, dim, False, slice(k - 1, k))
    return chosen if keepdim else Selection(*(x.squeeze(dim) for x in chosen))


@recorded()
@numpy_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Selection:
    """The middle element, or with `dim` the `(values, indices)` of the middle along that axis.

    Of two middle elements it takes the lower. Any NaN makes the result NaN.
    """
    if dim is None:
        if not input.numel():
            return input.new_full((), float("nan"))
        middle = _median_along(input.detach().reshape(-1), 0, False).values
        is_middle = (input == middle) | input.isnan()  # These share the gradient.
        return input.where(is_middle, Combine.MAX.identity(input._data.dtype)).amax()
    return _median_along(input, dim, keepdim)


def _median_along(x: Tensor, dim: int, keepdim: bool) -> Selection:
    extreme_axes("median", x, dim)
    middle = kthvalue(x, (_length("median", x, dim) + 1) // 2, dim, keepdim)
    largest = max(x, dim, keepdim)
    has_nan = largest.values.isnan()
    return Selection(*(top.where(has_nan, mid) for top, mid in zip(largest, middle)))


_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": round}


@recorded()
def quantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value below which the fraction `q` of the elements lie, along `dim` or over all.

    Between two elements, `interpolation` is `"linear"`, `"lower"`, `"higher"`, `"nearest"` or
    `"midpoint"`. If `q` is a vector, the result has a first axis for it.
    """
    check_floating("quantile", input)
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(f"quantile: unknown interpolation {interpolation!r}")
    shares = convert(q, input.dtype).to(input.device)
    if shares.ndim > 1 or not input.numel():
        raise RuntimeError(f"quantile: cannot take q {describe(shares)} of {describe(input)}")
    require((shares >= 0) & (shares <= 1), RuntimeError, "quantile: q must be from 0 to 1")
    axes = reduced_axes("quantile", input, dim)
    rows = input.flatten() if dim is None or not axes else input.movedim(dim, -1)
    ranked = sort(rows).values.movedim(-1, 0)
    ranks = shares.reshape(-1) * (len(ranked) - 1)
    if interpolation in _ROUNDINGS:
        found = ranked[_ROUNDINGS[interpolation](ranks).long()]
    else:
        weight = (
            0.5 if interpolation == "midpoint" else ranks.frac().view(-1, *[1] * (rows.ndim - 1))
        )
        found = ranked[ranks.long()].lerp(ranked[ranks.ceil().long()], weight)
    found = found.where(~ranked[-1].isnan(), ranked[-1])
    kept = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    return found.reshape((*shares.shape, *(kept if keepdim else rows.shape[:-1])))


@recorded()
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The position at which each value would be inserted in the last axis of `sorted_sequence`.

    It goes before any equal entries, or with `right` after them. `sorter` is the `argsort` of a
    sequence that is not sorted itself.
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side {side!r} does not go with right={right}")
    table, values = (x.detach() for x in promote(sorted_sequence, input))
    if not table.ndim or (table.ndim > 1 and table.shape[:-1] != values.shape[:-1]):
        raise RuntimeError(f"searchsorted: cannot look for {describe(values)} in {describe(table)}")
    if sorter is not None:
        table = table.gather(-1, sorter)
    size = table.shape[-1]
    count = values.new_zeros(values.shape, dtype=dtypes.int64)
    for bit in reversed(range(size.bit_length())):
        larger = count + (1 << bit)
        entry = apply(Gather(table.ndim - 1), table, larger - 1)
        is_after = entry > values if right or side == "right" else entry >= values
        count = count.where(is_after | (larger > size), larger)
    return convert(count, dtypes.int32) if out_int32 else count


@recorded()
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """For each element, how many of the sorted `boundaries` are below it.

    With `right`, a boundary that equals the element counts too.
    """
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
