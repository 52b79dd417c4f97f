"""Tensors that a module adopts as its state when they are assigned to an attribute."""

from __future__ import annotations

from typing import Self, TypeVar, cast

import treadle
from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType

Kind = TypeVar("Kind", bound=Tensor)


def _alias(kind: type[Kind], data: Tensor | None) -> Kind:
    """A leaf of class `kind` on the memory of `data`."""
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{kind.__name__}: expected a tensor, got {type(data).__name__}")
    alias = (treadle.empty(0) if data is None else data).detach()
    alias.__class__ = kind
    return cast(Kind, alias)


class Parameter(Tensor):
    """A tensor that is trained. A module lists it in `parameters()` once it is an attribute.

    It shares the memory of `data`, and requires grad by default.

    Examples:
        >>> nn.Parameter(treadle.zeros(2))
        Parameter containing:
        tensor([0., 0.], requires_grad=True)
    """

    __slots__ = ()

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        parameter = _alias(cls, data)
        parameter.requires_grad_(requires_grad)
        return parameter

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a module keeps but does not train, such as a running mean.

    Assign it as an attribute. It is in the `state_dict` if it is `persistent`.
    """

    __slots__ = ()

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        buffer = _alias(cls, data)
        buffer.persistent = persistent
        return buffer


def blank(shape: tuple[int, ...], device: DeviceLike | None, dtype: DType | None) -> Parameter:
    """A parameter of zeros, for a layer to initialise in place."""
    return Parameter(treadle.zeros(shape, device=device, dtype=dtype))
