"""Rows of varying length as rectangular arrays, in the form that `F.sparse_linear` takes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

import treadle
from treadle import Tensor

Rows = Sequence[Sequence[Any]]


@overload
def pad_ragged(indices: Rows, values: None = None, *, width: int | None = None) -> Tensor: ...
@overload
def pad_ragged(
    indices: Rows, values: Rows, *, width: int | None = None
) -> tuple[Tensor, Tensor]: ...
def pad_ragged(
    indices: Rows, values: Rows | None = None, *, width: int | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Pads lists of indices with -1 to make one tensor, as `F.sparse_linear` takes it.

    Given `values`, it returns those too, padded with 0. `width` is by default that of the longest
    row.

    Examples:
        >>> treadle.utils.data.pad_ragged([[3, 7], [5]])
        tensor([[ 3,  7],
                [ 5, -1]], dtype=treadle.int32)
    """
    lengths = np.fromiter(map(len, indices), np.int64)
    filled = _filled("pad_ragged", lengths, width)
    padded = _indices("pad_ragged", np.array(list(itertools.chain.from_iterable(indices))), filled)
    if values is None:
        return padded
    if list(map(len, values)) != lengths.tolist():
        raise ValueError("pad_ragged: each row needs as many values as it has indices")
    return padded, _values(np.array(list(itertools.chain.from_iterable(values))), filled)


def pad_csr(matrix: Any, *, width: int | None = None) -> tuple[Tensor, Tensor]:
    """Turns a SciPy sparse matrix into the indices and values that `F.sparse_linear` takes.

    Each row lists its columns, padded with -1, and its values, padded with 0.
    """
    if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
        raise TypeError(f"pad_csr: expected a 2-D SciPy sparse matrix, got {type(matrix).__name__}")
    rows = matrix.tocsr()
    filled = _filled("pad_csr", np.diff(rows.indptr), width)
    return _indices("pad_csr", rows.indices, filled), _values(rows.data, filled)


def _filled(call: str, lengths: np.ndarray, width: int | None) -> np.ndarray:
    """Which slots hold an entry."""
    longest = int(lengths.max(initial=0))
    if width is not None and width < longest:
        raise ValueError(f"{call}: a row has {longest} entries, which is more than width={width}")
    return np.arange(longest if width is None else width) < lengths[:, None]


def _indices(call: str, flat: np.ndarray, filled: np.ndarray) -> Tensor:
    if flat.size and (flat.dtype.kind not in "iu" or flat.min() < -1 or flat.max() >= 2**63):
        raise ValueError(f"{call}: indices must be integers from 0 up, or -1 for an empty slot")
    padded = np.full(filled.shape, -1, np.int32 if flat.max(initial=0) < 2**31 else np.int64)
    padded[filled] = flat
    return treadle.from_numpy(padded)


def _values(flat: np.ndarray, filled: np.ndarray) -> Tensor:
    padded = treadle.zeros(filled.shape)
    padded.numpy()[filled] = flat
    return padded
