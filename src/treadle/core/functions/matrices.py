"""Diagonals and triangles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from treadle.core import dtypes
from treadle.core.dispatch import apply
from treadle.core.functions.arguments import describe, sizes
from treadle.core.functions.creation import Options, as_leaf, chosen_dtype, iota
from treadle.core.primitives import Constant
from treadle.core.recording import recorded

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _diagonal_numbers(name: str, x: Tensor) -> Tensor:
    """For each place in a matrix, its column less its row."""
    if x.ndim < 2:
        raise RuntimeError(f"{name}: expected at least two axes, got {describe(x)}")
    return iota(x.shape[-1], x.device) - iota(x.shape[-2], x.device, 1)


@recorded()
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal. 0 is the main diagonal, and 1 the next one up.

    Examples:
        >>> treadle.ones(3, 3).tril()
        tensor([[1., 0., 0.],
                [1., 1., 0.],
                [1., 1., 1.]])
    """
    return input.masked_fill(_diagonal_numbers("tril", input) > diagonal, 0)


@recorded()
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal. 0 is the main diagonal, and 1 the next one up."""
    return input.masked_fill(_diagonal_numbers("triu", input) < diagonal, 0)


@recorded()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Turns each vector along the last axis into a diagonal matrix, on axes `dim1` and `dim2`.

    A positive `offset` puts it above the main diagonal, in a matrix that is so much larger.
    """
    size = input.shape[-1] + abs(offset)
    matrices = input.new_zeros(*input.shape[:-1], size, size)
    matrices.diagonal(offset, -2, -1).copy_(input)
    return matrices.movedim((-2, -1), (dim1, dim2)).contiguous()


@recorded()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Turns a vector into a diagonal matrix, or copies a matrix's diagonal out as a vector."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, got {describe(input)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@recorded()
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, got {describe(input)}")
    return input.diagonal().sum()


@recorded(writes=True)
def fill_diagonal_(input: Tensor, fill_value: float) -> Tensor:
    """Fills a matrix's main diagonal with `fill_value`, in place."""
    if input.ndim != 2:
        raise NotImplementedError(f"fill_diagonal_: expected a matrix, got {describe(input)}")
    return input.masked_fill_(_diagonal_numbers("fill_diagonal_", input) == 0, fill_value)


def _positions(name: str, positions: Sequence[np.ndarray], options: Options) -> Tensor:
    dtype = chosen_dtype(name, options, dtypes.int64)
    return as_leaf(apply(Constant(np.array(positions, dtype.numpy))), options)


@recorded()
def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows and columns, as `(2, count)`, that `tril` keeps of a `row` by `col` matrix."""
    rows, columns = sizes("tril_indices", row, col)
    return _positions("tril_indices", np.tril_indices(rows, offset, columns), options)


@recorded()
def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows and columns, as `(2, count)`, that `triu` keeps of a `row` by `col` matrix."""
    rows, columns = sizes("triu_indices", row, col)
    return _positions("triu_indices", np.triu_indices(rows, offset, columns), options)
