"""Functions that count values, so that the size of their result depends on their operand's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.core import dtypes, short
from treadle.core.dispatch import apply
from treadle.core.functions.arguments import describe, numpy_keywords, sizes, wrap_axis
from treadle.core.functions.checks import require
from treadle.core.functions.creation import iota
from treadle.core.primitives import Combine, Scatter
from treadle.core.recording import is_compiling
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@numpy_keywords
def repeat_interleave(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeats each slice along `dim` in place, so that `[1, 2]` by 2 gives `[1, 1, 2, 2]`.

    Without `dim` the input is flattened. `repeats` may be a tensor with a count for each slice. The
    result's size then depends on its values, which must be read unless `output_size` gives their
    sum.
    """
    if repeats is None:
        input, repeats = iota(len(input), input.device).to(input.dtype), input
    x = input.flatten() if dim is None else input
    axis = wrap_axis("repeat_interleave", dim or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if is_tensor(repeats) and (
        repeats.shape not in ((), (1,), (size,)) or repeats.dtype.category != 1
    ):
        raise RuntimeError(f"repeat_interleave: cannot repeat {describe(x)} by {describe(repeats)}")
    may_cut_short = output_size is None and not is_compiling()
    if may_cut_short and (repeated := short.repeat_interleave(x, axis, repeats)) is not None:
        return repeated
    if not is_tensor(repeats):
        (count,) = sizes("repeat_interleave", repeats)
        if output_size not in (None, size * count):
            raise RuntimeError(f"repeat_interleave: output_size should be {size * count}")
        spread = x.unsqueeze(axis + 1).expand(*before, size, count, *after)
        return spread.clone().view(*before, size * count, *after)
    counts = repeats.expand(size)
    require(counts >= 0, RuntimeError, "repeat_interleave: cannot repeat {} times", counts)
    total = counts.sum()
    length = int(total) if output_size is None else output_size
    require(total == length, RuntimeError, "repeat_interleave: output_size should be {}", total)
    # Each slice that ends at a position moves the source on by one, from there onward.
    ends, steps = counts.cumsum(0), counts.new_ones(size, dtype=dtypes.int64)
    moves = apply(Scatter(Combine.ADD), steps.new_zeros(length), ends, steps)
    return x.index_select(axis, moves.cumsum(0))


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Counts how often each of 0, 1, 2 and so on occurs in a vector of integers.

    With `weights` it adds those up instead. The result has at least `minlength` entries.
    """
    if input.ndim != 1 or input.dtype.category != 1 or minlength < 0:
        raise RuntimeError(f"bincount: expected a vector of integers, got {describe(input)}")
    require(input >= 0, RuntimeError, "bincount: cannot count the negative value {}", input)
    length = max(minlength, int(input.max()) + 1 if len(input) else 0)
    if weights is None:
        weights = input.new_ones(len(input), dtype=dtypes.int64)
    elif weights.dtype is not dtypes.float32:
        weights = weights.double()
    return weights.new_zeros(length).index_add_(0, input.long(), weights)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct elements, or the distinct slices along `dim`, always in sorted order.

    `return_inverse` also gives each input's index in the result, and `return_counts` how often each
    result occurs.

    Examples:
        >>> treadle.tensor([3, 1, 3]).unique(return_counts=True)
        (tensor([1, 3]), tensor([1, 2]))
    """
    slices = input.detach().flatten() if dim is None else input.detach().movedim(dim, 0)
    rows = slices.unsqueeze(-1).flatten(1)
    order = iota(len(rows), rows.device)
    for column in reversed(rows.unbind(1)):  # Stable sorts, from the last key to the first.
        order = order[column[order].argsort()]
    ascending = rows[order]
    is_first = (ascending != ascending.roll(1, 0)).any(1) | (iota(len(rows), rows.device) == 0)
    groups = is_first.cumsum(0) - 1
    results = [slices[order[is_first]].movedim(0, dim or 0)]
    if return_inverse:
        inverse = groups.scatter(0, order, groups)
        results.append(inverse.view(input.shape) if dim is None else inverse)
    if return_counts:
        results.append(bincount(groups))
    return results[0] if len(results) == 1 else tuple(results)
