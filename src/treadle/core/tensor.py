"""The tensor that users hold. Its methods are the public functions, bound here by name."""

from __future__ import annotations

from treadle.core import backward, dtypes
from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import context
from treadle.core.functions.promotion import convert
from treadle.core.primitives import Expand, Primitive, Shape
from treadle.core.state import Backward, TensorState, wrap


class Tensor(TensorState):
    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.BY_NUMPY[self._data.dtype]

    @property
    def requires_grad(self) -> bool:
        return needs_grad(self)

    @property
    def grad_fn(self) -> Backward | None:
        return self._grad_fn if needs_grad(self) else None

    @property
    def grad(self) -> Tensor | None:
        return context.executor.get_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        context.executor.set_grad(self, grad)

    def detach(self) -> Tensor:
        return wrap(self._data, self._storage, self._path)

    backward = backward.backward

    # Gradient rules sit below `apply`, and reach it through their tensors.

    def _apply(self, primitive: Primitive, *others: Tensor) -> Tensor:
        return apply(primitive, self, *others)

    def _zeros(self, shape: Shape) -> Tensor:
        """Zeros of this tensor's type that take no memory."""
        return apply(Expand(shape), convert(0, self.dtype))


TensorState._concrete = Tensor
