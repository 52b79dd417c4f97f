"""Primitives without operands, the one without a result, and the one that changes device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.core.primitives.base import Placed, Primitive, Pullbacks, TensorType

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Primitive):
    """Fixed values. It owns `array`, and compares by bits, so NaN is NaN and -0.0 is not 0.0."""

    array: np.ndarray

    def infer(self) -> TensorType:
        return TensorType(self.array.shape, self.array.dtype)

    def evaluate(self) -> np.ndarray:
        return self.array

    def evaluator(self, result: np.ndarray, *operands: np.ndarray) -> Callable[..., np.ndarray]:
        return self.array.copy

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and self.infer() == other.infer()
            and self.array.tobytes() == other.array.tobytes()
        )

    def __hash__(self) -> int:
        return hash(self.array.tobytes())

    def __repr__(self) -> str:
        return f"Constant({self.array.item() if self.array.size == 1 else '...'})"


@dataclass(frozen=True)
class Iota(Placed):
    """0, 1, ..., size - 1."""

    size: int

    def infer(self) -> TensorType:
        return TensorType((self.size,), np.dtype(np.int64))

    def evaluate(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int64)


@dataclass(frozen=True)
class SizeOf(Primitive):
    """A size that varies, as an int64 without axes. No back end sees one: it becomes an input."""

    size: int

    def infer(self) -> TensorType:
        return TensorType((), np.dtype(np.int64))

    def evaluate(self) -> np.ndarray:
        return np.array(self.size, np.int64)


class Transfer(Placed):
    """A copy on `device`."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.array(x, order="C")

    def vjp(self, result: Tensor, x: Tensor) -> Pullbacks:
        back = Transfer(device=x.device)
        return [lambda grad: grad._apply(back)]


@dataclass(frozen=True)
class Require(Primitive):
    """Raises `error` unless all of `holds` is true. It runs even though nothing uses its result.

    `witness` is an integer tensor of the same shape. Its entry at a failing position replaces
    `{}` in the message's `template`, and `size` replaces `{size}`.
    """

    __match_args__ = ("error", "message")

    error: type[Exception]
    template: str
    size: int = 0

    def infer(self, holds: TensorType, witness: TensorType) -> TensorType:
        return TensorType((), holds.dtype)

    def evaluate(self, holds: np.ndarray, witness: np.ndarray) -> np.ndarray:
        if np.count_nonzero(holds) < holds.size:  # It is several times as quick as `all`.
            raise self.failure(int(witness[~holds][0]))
        return np.array(True)

    @property
    def message(self) -> str:
        """The template with its size, and with `{}` still in place of the witness."""
        return self.template.replace("{size}", str(self.size))

    def failure(self, witness: int) -> Exception:
        return self.error(self.message.replace("{}", str(witness)))
