"""The tensors that a function sees under `vmap`. Each stands for one example of a batch.

A `Batched` wraps a tensor that has the batch as its first axis. That one is `Batched` too if an
outer `vmap` maps it. The innermost is the *physical* tensor: an ordinary one with a leading axis
for each level, outermost first. Only it has memory, and a place in the autograd graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from treadle.core.devices import device_of
from treadle.core.dispatch import apply, needs_grad
from treadle.core.identity import is_same_view
from treadle.core.primitives import Expand
from treadle.core.stretch import NO_STRETCH
from treadle.core.tensor import Tensor


@dataclass(frozen=True, order=True)
class Level:
    """One running call of a mapped function. The level of a call nested in it compares greater."""

    size: int = field(compare=False)
    randomness: str = field(compare=False)
    has_examples: bool = field(default=True, compare=False)  # If not, it only governs draws.
    serial: int = field(default_factory=itertools.count().__next__)


class _Example:
    """The `Data` of a batched tensor: the type of one example, and no values."""

    __slots__ = ("device", "dtype", "shape", "size")

    def __init__(self, batch: Any) -> None:
        self.shape, self.dtype, self.device = batch.shape[1:], batch.dtype, device_of(batch)
        self.size = math.prod(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "vmap: a batched tensor was used outside its function; return it instead of storing it"
        )


def _in_place_view(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def become(input: Batched, *args: Any, **kwargs: Any) -> Tensor:
        viewed: Any = view(input, *args, **kwargs)
        input.inner, input._data, input._path = viewed.inner, viewed._data, viewed._path
        return input

    return become


def refuse_autograd(*_: object) -> NoReturn:
    raise RuntimeError(
        "vmap: backward(), requires_grad_() and hooks do not work on batched tensors; "
        "use treadle.func.grad, or differentiate outside vmap"
    )


def _keep_data(tensor: Tensor, data: Tensor) -> None:
    """The setter of a batched tensor's `.data`, which refuses anything but that same view.

    That one case is allowed because `x.data += y` ends by assigning `x.data` to itself.
    """
    if not is_same_view(data, tensor):
        raise RuntimeError("vmap: cannot assign to .data of a batched tensor; use copy_()")


class Batched(Tensor):
    """A tensor with the shape of one example, which wraps the whole batch of one level."""

    __slots__ = ("inner", "level")

    inner: Tensor
    level: Level
    _is_batched = True

    def __new__(cls, inner: Tensor, level: Level) -> Batched:
        tensor = object.__new__(cls)
        tensor.inner, tensor.level, tensor._data = inner, level, _Example(inner._data)
        tensor._storage, tensor._path, tensor._stretch = inner._storage, inner._path, NO_STRETCH
        tensor._grad = tensor._base = tensor._signature = None
        return tensor

    _requires_grad: Any = property(lambda self: needs_grad(self.inner))
    _grad_fn: Any = property(refuse_autograd, refuse_autograd)
    grad_fn: Any = property(lambda self: self.inner.grad_fn)
    is_leaf: Any = property(lambda self: self.inner.is_leaf)
    data: Any = property(Tensor.detach, _keep_data)

    squeeze_ = _in_place_view(Tensor.squeeze)
    t_ = _in_place_view(Tensor.t)
    transpose_ = _in_place_view(Tensor.transpose)
    unsqueeze_ = _in_place_view(Tensor.unsqueeze)

    def __repr__(self) -> str:
        return f"Batched({self.inner!r})"


def unwrapped(x: Tensor) -> tuple[Tensor, tuple[Level, ...]]:
    """The physical tensor within `x`, and the levels of its leading axes."""
    levels: tuple[Level, ...] = ()
    while type(x) is Batched:
        levels = (x.level, *levels)
        x = x.inner
    return x, levels


def is_batched(x: object, level: Level) -> bool:
    return type(x) is Batched and (x.level is level or is_batched(x.inner, level))


def hide_axis(x: Tensor, level: Level) -> Tensor:
    """Makes the first axis of `x` the batch axis of `level`, so that `x` looks like one example."""
    if type(x) is Batched and x.level > level:
        return Batched(hide_axis(x.inner.transpose(0, 1), level), x.level)
    return Batched(x, level)


def show_axis(x: Tensor, level: Level) -> Tensor:
    """Undoes `hide_axis`: the batch of `level` becomes a first axis.

    If `x` is not batched at that level, it is repeated along the new axis.
    """
    if type(x) is not Batched or not is_batched(x, level):
        return apply(Expand((level.size, *x._data.shape)), x)
    if x.level is level:
        return x.inner
    return Batched(show_axis(x.inner, level).transpose(0, 1), x.level)


def hide_axes(x: Tensor, levels: Sequence[Level]) -> Tensor:
    for level in levels:
        x = hide_axis(x, level)
    return x


def show_axes(x: Tensor, levels: Sequence[Level]) -> Tensor:
    for level in reversed(levels):
        x = show_axis(x, level)
    return x


def spread(x: Tensor, levels: Sequence[Level]) -> Tensor:
    """Makes `x` batched at all of `levels`, by repeating it at those where it is not."""
    for level in levels:
        if not is_batched(x, level):
            x = hide_axis(show_axis(x, level), level)
    return x
