"""Primitives that read and write the rows of a table at computed positions.

The table is `(*shared, rows, *features)` and the index `(*shared, *picks)`, where `shared` is the
first `batch_axes` axes; the picked values are `(*shared, *picks, *features)`. An index outside
the table names an empty slot, which reads as zero and takes no write. So no index is unsafe, and
a caller that wants an error asks for one with `Require`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.kinds import is_bfloat16, widened
from treadle.core.primitives.base import Combine, Primitive, Pullbacks, TensorType
from treadle.core.primitives.saving import Saving

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


@dataclass(frozen=True)
class Gather(Primitive):
    """The rows of `table` that `index` names, with zeros for an index that is out of range."""

    batch_axes: int = 0

    def infer(self, table: TensorType, index: TensorType) -> TensorType:
        return TensorType(index.shape + table.shape[self.batch_axes + 1 :], table.dtype)

    def evaluate(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        present = _present(index, table.shape[self.batch_axes])
        if present is None:
            return self.pick(table, index)
        if not present.any():
            return np.zeros(index.shape + table.shape[self.batch_axes + 1 :], table.dtype)
        result = self.pick(table, np.where(present, index, 0))
        result[~present] = 0
        return result

    def pick(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        if not self.batch_axes and table.flags.c_contiguous:  # `take` copies any other table whole.
            return np.asarray(table.take(index, 0))
        return np.array(table[(*_shared(index, self.batch_axes), index)], order="C", copy=None)

    def vjp(self, result: Tensor, table: Tensor, index: Tensor) -> Pullbacks:
        shape = table.shape
        adjoint = Scatter(Combine.ADD, self.batch_axes)
        return [Saving([index], lambda grad: grad._zeros(shape)._apply(adjoint, index, grad)), None]


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of the table with `values` combined into it. Of two that are set, the later stays."""

    combine: Combine
    batch_axes: int = 0

    def infer(self, table: TensorType, index: TensorType, values: TensorType) -> TensorType:
        return table

    def evaluate(self, table: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        result = np.array(table, order="C")
        self.update(result, index, values)
        return result

    def update(self, table: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        """Writes into `table` itself, in time that does not depend on its size.

        The exception is combining into bfloat16, where each total is rounded only at its end.
        """
        if is_bfloat16(table.dtype) and self.combine is not Combine.SET:
            table[...] = self.evaluate(widened(table), index, widened(values))
            return
        places = [*_shared(index, self.batch_axes), index]
        present = _present(index, table.shape[self.batch_axes])
        if present is not None:
            places = [np.broadcast_to(along, index.shape)[present] for along in places]
            values = values[present]
        if self.combine is Combine.SET:
            table[tuple(places)] = values
        elif table.flags.c_contiguous and values.size:
            # `ufunc.at` is many times quicker with one index for each element.
            width = math.prod(table.shape[len(places) :])
            rows = np.ravel_multi_index(places, table.shape[: len(places)])
            elements = np.add.outer(rows * width, np.arange(width))
            self.combine.ufunc.at(table.reshape(-1), elements.reshape(-1), values.reshape(-1))
        else:
            self.combine.ufunc.at(table, tuple(places), values)

    def vjp(self, result: Tensor, table: Tensor, index: Tensor, values: Tensor) -> Pullbacks:
        gather = Gather(self.batch_axes)
        shape = values.shape
        if self.combine is Combine.ADD:
            return [
                lambda grad: grad,
                None,
                Saving([index], lambda grad: grad._apply(gather, index)),
            ]
        if self.combine is not Combine.SET:
            raise NotImplementedError(f"{self} has no gradient of its own")
        return [
            Saving([index], lambda grad: grad._apply(self, index, grad._zeros(shape))),
            None,
            Saving([index], lambda grad: grad._apply(gather, index)),
        ]


def _present(index: np.ndarray, rows: int) -> np.ndarray | None:
    """Which entries of `index` name a row, or None if all of them do."""
    # As unsigned numbers, the negative ones are too large.
    present = index.astype(_INT64, copy=False).view(_UINT64) < rows
    return None if np.count_nonzero(present) == index.size else present


def _shared(index: np.ndarray, batch_axes: int) -> list[np.ndarray]:
    """The position along each shared axis, shaped to broadcast against `index`."""
    return [
        np.arange(size).reshape(size, *[1] * (index.ndim - axis - 1))
        for axis, size in enumerate(index.shape[:batch_axes])
    ]
