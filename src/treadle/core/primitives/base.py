"""What every primitive states: its result's type, its value in NumPy, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from treadle.core.devices import CPU, Device
from treadle.core.kinds import is_float

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]

# One function per operand, from the result's gradient to that operand's; None if it has none.
# One that reads any other tensor declares it, with `Saving`.
Pullback: TypeAlias = "Callable[[Tensor], Tensor]"
Pullbacks: TypeAlias = "Sequence[Pullback | None]"


class TensorType(NamedTuple):
    """A shape and a NumPy dtype: all that is known of a value before it is computed."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Combine(Enum):
    """How a value joins the one already in its place."""

    SET = "set"
    ADD = "add"
    MULTIPLY = "multiply"
    MAX = "max"
    MIN = "min"

    @cached_property
    def ufunc(self) -> np.ufunc:
        """The NumPy function that combines two values. `SET` has none."""
        return _UFUNCS[self]

    def identity(self, dtype: np.dtype[Any]) -> float:
        """The value that changes nothing when combined with another."""
        if self in (Combine.ADD, Combine.MULTIPLY):
            return int(self is Combine.MULTIPLY)
        if dtype.kind == "b":
            return self is Combine.MIN
        if is_float(dtype):
            return math.inf if self is Combine.MIN else -math.inf
        return np.iinfo(dtype).max if self is Combine.MIN else np.iinfo(dtype).min

    def __repr__(self) -> str:
        return self.value


_UFUNCS: dict[Combine, np.ufunc] = {
    Combine.ADD: np.add,
    Combine.MULTIPLY: np.multiply,
    Combine.MAX: np.maximum,
    Combine.MIN: np.minimum,
}


@dataclass(frozen=True)
class Primitive:
    """An operation with its parameters. Operands arrive checked, and of the types it expects.

    Each subclass names its own operands, hence the open signatures here.
    """

    # Whether it acts outside the process, and so must run exactly once.
    has_effect: ClassVar[bool] = False

    # Whether `evaluate` turns to native code once it has run often enough.
    counts_its_runs: ClassVar[bool] = False

    def infer(self, *operands: Any, **_: Any) -> TensorType:
        """The type of the result, from the types of the operands."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> np.ndarray:
        """The result: a new C-contiguous array, unless the primitive is a `View`."""
        raise NotImplementedError

    def evaluator(self, result: np.ndarray, *operands: np.ndarray) -> Callable[..., np.ndarray]:
        """`evaluate`, or a quicker form of it for arrays that are laid out as these are."""
        return self.evaluate

    def fill(self, result: np.ndarray, *operands: Any, **_: Any) -> None:
        """`evaluate`, into memory that compiled code provides."""
        np.copyto(result, self.evaluate(*operands))

    def rehearse(self, result: np.ndarray, *operands: Any, **_: Any) -> None:
        """Stands in for `fill` in a profile, which must have no effect outside the process."""
        self.fill(result, *operands)

    def vjp(self, *result_and_operands: Any, **_: Any) -> Pullbacks:
        """The pullback of each operand, given the result and the operands as tensors.

        Pullbacks are written in tensor operations, so they can be differentiated and traced. Only
        floating-point results are asked for them.
        """
        return [None] * (len(result_and_operands) - 1)


@dataclass(frozen=True)
class Placed(Primitive):
    """A primitive that names the device of its result. Others follow their operands to the GPU."""

    device: Device = field(default=CPU, kw_only=True, repr=False)
