"""`scatter_reduce`: each element of the result reduces the values that are sent to it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_same_dtype, check_tensors, describe
from treadle.core.functions.creation import arange
from treadle.core.functions.joining import cat
from treadle.core.functions.views import with_axes
from treadle.core.primitives import Combine, Gather, Pullbacks, Saving, Scatter

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_COMBINES = {
    "sum": Combine.ADD,
    "mean": Combine.ADD,
    "prod": Combine.MULTIPLY,
    "amax": Combine.MAX,
    "amin": Combine.MIN,
}
_NOWHERE = -1  # A scatter drops a value with this index, and a gather reads zero.


def _reduce_vjp(
    result: Tensor, values: Tensor, slots: Tensor, *, combine: Combine, count: int
) -> Pullbacks:
    def spread(totals: Tensor) -> Tensor:
        return apply(Gather(), totals, slots)

    def tally(marks: Tensor) -> Tensor:
        return spread(_reduce(marks, slots, combine=Combine.ADD, count=count))

    def share_among_ties(grad: Tensor) -> Tensor:
        chosen = (values == spread(result)).to(grad.dtype)
        return spread(grad) * chosen / tally(chosen).clamp(min=1)

    def times_the_others(grad: Tensor) -> Tensor:
        is_zero = values == 0
        factors = values.masked_fill(is_zero, 1)
        others = spread(_reduce(factors, slots, combine=combine, count=count)) / factors
        return (spread(grad) * others).where(tally(is_zero.long()) == is_zero, 0)

    rules = {
        Combine.ADD: Saving([slots], spread),
        Combine.MULTIPLY: Saving([values, slots], times_the_others),
    }
    return [rules.get(combine, Saving([result, values, slots], share_among_ties)), None]


@custom_gradient(_reduce_vjp)
def _reduce(values: Tensor, slots: Tensor, *, combine: Combine, count: int) -> Tensor:
    start = values.new_full((count,), combine.identity(values.dtype.numpy))
    return apply(Scatter(combine), start, slots, values)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `scatter`, but the values that are sent to one position are combined.

    `reduce` is `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`. Without `include_self`, an
    element of `input` counts only where no value is sent.

    Examples:
        >>> index, values = treadle.tensor([0, 1, 0]), treadle.tensor([1.0, 2.0, 3.0])
        >>> treadle.zeros(2).scatter_reduce(0, index, values, "amax")
        tensor([3., 2.])
    """
    check_tensors("scatter_reduce", input, index, src)
    check_same_dtype("scatter_reduce", input, src)
    if reduce not in _COMBINES:
        raise RuntimeError(f"scatter_reduce: reduce is one of {list(_COMBINES)}, not {reduce!r}")
    if not index.numel():
        return input.clone()
    index, src, count = with_axes(index), with_axes(src), input.numel()
    if index.ndim != src.ndim or any(n > size for n, size in zip(index.shape, src.shape)):
        raise RuntimeError(f"scatter_reduce: {describe(index)} does not fit in {describe(src)}")
    own = arange(count, device=input.device)
    sent = own.view(input.shape).gather(dim, index).flatten()
    slots = cat([own if include_self else own.scatter(0, sent, _NOWHERE), sent])
    values = cat([input.flatten(), src[tuple(map(slice, index.shape))].flatten()])
    result = _reduce(values, slots, combine=_COMBINES[reduce], count=count)
    if reduce == "mean":
        members = _reduce(slots.new_ones(slots.shape[0]), slots, combine=Combine.ADD, count=count)
        result = (result / members if input.is_floating_point() else result // members).to(input)
    return result.view(input.shape)
