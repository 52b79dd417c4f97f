"""Primitives that LAPACK evaluates, on the last two axes. Compiled code makes them host calls."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.primitives.base import Primitive, Pullbacks, Shape, TensorType
from treadle.core.primitives.saving import Saving

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class LinAlgError(RuntimeError):
    """A matrix has no factorisation of the kind that was asked for."""


@dataclass(frozen=True)
class Solve(Primitive):
    """The `x` with `a @ x == b`. Both are stacks of matrices, with the same leading axes."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return b

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        try:
            return np.ascontiguousarray(np.linalg.solve(a, b))
        except np.linalg.LinAlgError:
            raise LinAlgError("linalg: the matrix is singular") from None

    def vjp(self, result: Tensor, a: Tensor, b: Tensor) -> Pullbacks:
        return [
            Saving([result, a], lambda grad: -a.mT._apply(self, grad) @ result.mT),
            Saving([a], lambda grad: a.mT._apply(self, grad)),
        ]


@dataclass(frozen=True)
class Factorize(Primitive):
    """The results of a function of `numpy.linalg`, flattened and joined along the last axis.

    `shapes` are those of the results for one matrix. Their gradient is the caller's.
    """

    function: str
    shapes: tuple[Shape, ...]
    options: tuple[str | bool, ...] = ()

    @property
    def lengths(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def infer(self, a: TensorType) -> TensorType:
        return TensorType((*a.shape[:-2], sum(self.lengths)), a.dtype)

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        if self.function == "svd" and not np.isfinite(a).all():  # LAPACK might never return.
            raise LinAlgError("linalg.svd: the matrix has values that are not finite")
        try:
            results = getattr(np.linalg, self.function)(a, *self.options)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"linalg.{self.function}: {error}") from None
        parts = [np.reshape(x, (*a.shape[:-2], n)) for x, n in zip(results, self.lengths)]
        return np.ascontiguousarray(np.concatenate(parts, -1, dtype=a.dtype))

    def vjp(self, result: Tensor, a: Tensor) -> Pullbacks:
        raise NotImplementedError(f"{self} has no gradient of its own")
