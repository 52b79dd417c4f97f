"""In-place functions that have no out-of-place form."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.core import devices, short
from treadle.core.dispatch import needs_grad
from treadle.core.execution import context
from treadle.core.functions.arguments import describe
from treadle.core.functions.creation import tensor
from treadle.core.functions.promotion import Operand, convert, moved
from treadle.core.mutation import write
from treadle.core.recording import recorded
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@recorded(writes=True, only_moves=True, short=short.copy)
def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrites the tensor with `src`, which is broadcast, converted and moved to fit."""
    value = convert(src, input.dtype)
    if devices.backend is not None:
        value = moved(value, input.device)
    if value._data.shape != input._data.shape:
        try:
            value = value.expand(input.shape)
        except RuntimeError:
            raise RuntimeError(f"copy_: {describe(value)} does not fit {describe(input)}") from None
    return write(input, value)


@recorded(writes=True, only_moves=True)
def fill_(input: Tensor, value: Operand) -> Tensor:
    """Sets every element to `value`."""
    if is_tensor(value) and value.ndim:
        raise RuntimeError(f"fill_: the value must have no axes, got {describe(value)}")
    return write(input, convert(value, input.dtype))


@recorded(writes=True, only_moves=True)
def zero_(input: Tensor) -> Tensor:
    """Sets every element to zero."""
    return fill_(input, 0)


def apply_(input: Tensor, callable: Callable[[Any], float]) -> Tensor:
    """Replaces each element `x` with `callable(x)`. It runs Python, so it cannot be compiled."""
    return _map("apply_", callable, input)


def map_(input: Tensor, tensor: Tensor, callable: Callable[[Any, Any], float]) -> Tensor:
    """Replaces each element `x` with `callable(x, y)`, where `y` comes from `tensor`."""
    return _map("map_", callable, input, tensor.expand(input.shape))


def _map(name: str, function: Callable[..., float], *operands: Tensor) -> Tensor:
    if any(map(needs_grad, operands)):
        raise RuntimeError(f"{name}: cannot be used on a tensor that requires grad; detach() it")
    target = operands[0]
    columns = [context.executor.read(x, f"{name}()").ravel().tolist() for x in operands]
    return write(
        target, tensor(list(map(function, *columns)), dtype=target.dtype).view(target.shape)
    )
