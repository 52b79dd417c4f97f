"""Primitives that read and write the rows of a table at computed positions.

The table is `(*shared, rows, *features)` and the index `(*shared, *picks)`, where `shared` is the
first `batch_axes` axes; the picked values are `(*shared, *picks, *features)`. An index outside
the table names an empty slot, which reads as zero and takes no write. So no index is unsafe, and
a caller that wants an error asks for one with `Require`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.primitives.base import Combine, Primitive, Pullbacks, TensorType

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@dataclass(frozen=True)
class Gather(Primitive):
    batch_axes: int = 0

    def infer(self, table: TensorType, index: TensorType) -> TensorType:
        return TensorType(index.shape + table.shape[self.batch_axes + 1 :], table.dtype)

    def evaluate(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        present = (index >= 0) & (index < table.shape[self.batch_axes])
        if not present.any():
            return np.zeros(index.shape + table.shape[self.batch_axes + 1 :], table.dtype)
        picked = table[(*_shared(index, self.batch_axes), np.where(present, index, 0))]
        result = np.asarray(picked, order="C")
        result[~present] = 0
        return result

    def vjp(self, result: Tensor, table: Tensor, index: Tensor) -> Pullbacks:
        shape = table.shape
        adjoint = Scatter(Combine.ADD, self.batch_axes)
        return [lambda grad: grad._zeros(shape)._apply(adjoint, index, grad), None]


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
        """Writes into `table` itself, in time that does not depend on its size."""
        present = (index >= 0) & (index < table.shape[self.batch_axes])
        places = tuple(
            np.broadcast_to(positions, index.shape)[present]
            for positions in (*_shared(index, self.batch_axes), index)
        )
        if self.combine is Combine.SET:
            table[places] = values[present]
        else:
            self.combine.ufunc.at(table, places, values[present])

    def vjp(self, result: Tensor, table: Tensor, index: Tensor, values: Tensor) -> Pullbacks:
        gather = Gather(self.batch_axes)
        shape = values.shape
        if self.combine is Combine.ADD:
            return [lambda grad: grad, None, lambda grad: grad._apply(gather, index)]
        if self.combine is not Combine.SET:
            raise NotImplementedError(f"{self} has no gradient of its own")
        return [
            lambda grad: grad._apply(self, index, grad._zeros(shape)),
            None,
            lambda grad: grad._apply(gather, index),
        ]


def _shared(index: np.ndarray, batch_axes: int) -> list[np.ndarray]:
    """The position along each shared axis, shaped to broadcast against `index`."""
    return [
        np.arange(size).reshape(size, *[1] * (index.ndim - axis - 1))
        for axis, size in enumerate(index.shape[:batch_axes])
    ]
