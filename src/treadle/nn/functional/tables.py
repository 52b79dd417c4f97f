"""Layers whose inputs are row numbers of a table: a gather, and for a bag of rows a reduction."""

from __future__ import annotations

import math

import treadle
from treadle import Tensor, no_grad
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.execution import context
from treadle.core.functions.checks import require, require_range
from treadle.core.primitives import Combine, Gather, Saving, Scatter
from treadle.core.recording import recorded
from treadle.core.sparse import gather_rows, set_rows
from treadle.nn.functional.checks import as_index, check_same_dtype, mismatch


def _checked_rows(name: str, indices: Tensor, weight: Tensor, lowest: int = 0) -> Tensor:
    indices = as_index(name, "indices", indices)
    if weight.ndim != 2:
        raise RuntimeError(mismatch(name, "the table must have 2 axes", weight=weight))
    rows = weight._data.shape[0]
    message = f"{name}: index {{}} is out of range for a table of {{size}} rows"
    require_range(indices, lowest, rows, IndexError, message)
    return indices


@recorded()
def sparse_linear(
    indices: Tensor, weight: Tensor, bias: Tensor | None = None, values: Tensor | None = None
) -> Tensor:
    """A linear layer whose input lists its active features. PyTorch lacks it.

    The result, `(..., outputs)`, is the sum of the rows of `weight` that `indices` names, plus
    `bias`.

    - `indices` is `(..., slots)`. -1 is an empty slot, in any position, and any other index outside
      the table raises `IndexError`. A row that is named twice counts twice.
    - `weight` is `(inputs, outputs)`, so that each feature's row is contiguous. Its gradient is
      dense.
    - `values`, in the shape of `indices`, has a factor for each row, and can have a gradient. The
      value of an empty slot is not read.

    Examples:
        >>> weight = treadle.tensor([[1.0], [2.0], [4.0]])
        >>> F.sparse_linear(treadle.tensor([[0, 2], [-1, 1]]), weight)
        tensor([[5.],
                [2.]])
    """
    name = "sparse_linear"
    check_same_dtype(name, weight=weight, bias=bias, values=values)
    indices = _checked_rows(name, indices, weight, lowest=-1)
    if indices.ndim == 0 or (values is not None and values.shape != indices.shape):
        rule = "indices and any values must share a shape (..., slots)"
        raise RuntimeError(mismatch(name, rule, indices=indices, values=values))
    if bias is not None and bias.shape != weight.shape[1:]:
        rule = "the bias must have one entry for each output"
        raise RuntimeError(mismatch(name, rule, weight=weight, bias=bias))
    rows = apply(Gather(), weight, indices)
    if values is not None:
        rows = rows * values.where(indices >= 0, 0).unsqueeze(-1)  # An empty slot may hold NaN.
    return rows.sum(-2) if bias is None else rows.sum(-2) + bias


@recorded()
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Looks up a row of `weight` for each index, from `(...)` to `(..., features)`.

    - The row `padding_idx` gets no gradient.
    - `max_norm` first shrinks the rows that are looked up to at most that norm, in place.
    - `scale_grad_by_freq` divides each row's gradient by how often the input names it.
    - `sparse` makes the gradient of `weight` hold only the rows that were looked up.

    Examples:
        >>> F.embedding(treadle.tensor([2, 0]), treadle.eye(3))
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """
    indices = _checked_rows("embedding", input, weight)
    padding = padding_row("embedding", padding_idx, weight.shape[0])
    if max_norm is not None:
        _limit_norms(weight, indices, max_norm, norm_type)
    return _look_up(weight, indices, padding, scale_grad_by_freq, sparse)


def padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"{name}: padding_idx {padding_idx} is outside a table of {rows} rows")
    return padding_idx % rows


def _limit_norms(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    with no_grad():
        rows = apply(Gather(), weight, indices)
        norms = rows.norm(norm_type, -1, keepdim=True)
        limited = treadle.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
        set_rows(weight, indices, limited)


def _scatter(
    combine: Combine, rows: int, index: Tensor, values: Tensor, start: float = 0
) -> Tensor:
    """Combines `values` into a table of `rows` rows. An index outside it drops its value."""
    table = values.new_full((), start).expand(rows, *values.shape[index.ndim :])
    return apply(Scatter(combine), table, index, values)


def _occurrences(rows: int, index: Tensor) -> Tensor:
    return _scatter(Combine.ADD, rows, index, index.new_ones(index.shape))


def _look_up(
    table: Tensor, indices: Tensor, frozen_row: int | None, by_frequency: bool, sparse: bool
) -> Tensor:
    if sparse and by_frequency:
        raise RuntimeError("embedding: scale_grad_by_freq does not support sparse gradients")
    if sparse:
        return gather_rows(table, indices, padding_idx=frozen_row)
    rows = apply(Gather(), table, indices)
    if frozen_row is not None:
        rows = rows.where((indices != frozen_row).unsqueeze(-1), rows.detach())
    if by_frequency:
        counts = apply(Gather(), _occurrences(table.shape[0], indices), indices)
        rows = _divide_gradient(rows, counts.clamp(min=1).unsqueeze(-1))
    return rows


@custom_gradient(lambda _, x, divisor: [Saving([divisor], lambda grad: grad / divisor), None])
def _divide_gradient(x: Tensor, divisor: Tensor) -> Tensor:
    return x.clone()


@recorded()
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or maximum of the rows of `weight` in each bag, as `(bags, features)`.

    A bag is a row of a 2-D `input`, or the part of a 1-D `input` that starts at one of `offsets`.
    With `include_last_offset`, the last offset only ends the last bag. `padding_idx` is left out,
    and an empty bag gives zeros. `per_sample_weights` scales each row of a sum. The other options
    are those of `embedding`.

    Examples:
        >>> indices, offsets = treadle.tensor([0, 1, 2]), treadle.tensor([0, 2])
        >>> F.embedding_bag(indices, treadle.eye(3), offsets, mode="sum")
        tensor([[1., 1., 0.],
                [0., 0., 1.]])
    """
    name = "embedding_bag"
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{name}: mode must be 'sum', 'mean' or 'max', got {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError(f"{name}: mode 'max' supports neither scale_grad_by_freq nor sparse")
    if (input.ndim, None if offsets is None else offsets.ndim) not in ((2, None), (1, 1)):
        rule = "expected a 2-D input, or a 1-D input with 1-D offsets"
        raise ValueError(mismatch(name, rule, input=input, offsets=offsets))
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"{name}: per_sample_weights needs mode 'sum', not {mode!r}")
        check_same_dtype(name, weight=weight, per_sample_weights=per_sample_weights)
        if per_sample_weights.shape != input.shape:
            rule = "expected a weight for each index"
            raise ValueError(mismatch(name, rule, input=input, weights=per_sample_weights))

    indices = _checked_rows(name, input, weight)
    padding = padding_row(name, padding_idx, weight.shape[0])
    members = indices if padding is None else indices.masked_fill(indices == padding, -1)
    bags = _Rows(members) if offsets is None else _Runs(members, offsets, include_last_offset)
    if max_norm is not None:
        _limit_norms(weight, indices, max_norm, norm_type)
    rows = _look_up(weight, members, None, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.where(members >= 0, 0).unsqueeze(-1)
    if mode == "max":
        return bags.maximum(rows)
    if mode == "sum":
        return bags.sum(rows)
    return bags.sum(rows) / bags.sum((members >= 0).to(rows.dtype)).clamp(min=1).unsqueeze(-1)


class _Rows:
    """Bags that are the rows of a matrix of indices, with -1 for padding."""

    def __init__(self, members: Tensor) -> None:
        self.members = members

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def maximum(self, rows: Tensor) -> Tensor:
        present = (self.members >= 0).unsqueeze(-1)
        return rows.where(present, -math.inf).max(1).values.where(present.any(1), 0)


class _Runs:
    """Bags that are runs of a vector of indices. No shape depends on where the runs start."""

    def __init__(self, members: Tensor, offsets: Tensor, include_last_offset: bool) -> None:
        name, length = "embedding_bag", members.shape[0]
        offsets = as_index(name, "offsets", offsets)
        self.count = offsets.shape[0] - include_last_offset
        if self.count < 0:
            raise RuntimeError(f"{name}: include_last_offset needs at least one offset")
        first, later = offsets[:1], offsets[1:]
        for holds, fault, witness in (
            (first == 0, "comes first, but is not 0", first),
            (later >= offsets[:-1], "is below the one before it", later),
            (offsets <= length, "is past the end of the indices", offsets),
        ):
            require(holds, RuntimeError, f"{name}: offset {{}} {fault}", witness)
        starts_so_far = _occurrences(length, offsets).cumsum(0)
        self.bag = (starts_so_far - 1).where(members >= 0, -1)

    def sum(self, values: Tensor) -> Tensor:
        return _scatter(Combine.ADD, self.count, self.bag, values)

    def maximum(self, rows: Tensor) -> Tensor:
        # Finds where each maximum first stands and reads it there, so that the gradient follows.
        length, values = rows.shape[0], rows.detach()
        maxima = _scatter(Combine.MAX, self.count, self.bag, values, -math.inf)
        reached = (values == apply(Gather(), maxima, self.bag)) | values.isnan()
        places = treadle.arange(length, device=reached.device).unsqueeze(1).where(reached, length)
        first = _scatter(Combine.MIN, self.count, self.bag, places, length)
        return apply(Gather(batch_axes=1), rows.t(), first.t()).t().contiguous()


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Turns class indices `(...)` into rows `(..., num_classes)` of 0, with a 1 at each class.

    By default there are just enough classes for the largest index.

    Examples:
        >>> F.one_hot(treadle.tensor([2, 0]), 3)
        tensor([[0, 0, 1],
                [1, 0, 0]])
    """
    classes = as_index("one_hot", "classes", tensor)
    if num_classes == -1:
        if classes.numel() == 0:
            raise RuntimeError("one_hot: an empty tensor needs num_classes")
        num_classes = int(context.executor.read(classes, "one_hot without num_classes").max()) + 1
    return _one_hot(classes, num_classes)


@recorded()
def _one_hot(classes: Tensor, num_classes: int) -> Tensor:
    message = f"one_hot: class {{}} is out of range for {num_classes} classes"
    require_range(classes, 0, num_classes, RuntimeError, message)
    return (classes.unsqueeze(-1) == treadle.arange(num_classes, device=classes.device)).long()
