"""Turns a call into a flat key, which has its structure but no tensor's values, and back again.

A key is `(entry, grad_enabled, autocast, *arguments, *keywords)`, and these are its tokens:

| Token | Meaning |
|---|---|
| an integer | the tensor that has this slot in the stretch |
| a `Signature`, `Alias` or `Neighbour` | a tensor from outside, which takes the next slot |
| `float` | the next of the stretch's floats |
| a class of sequence, a length | a sequence of the next items |
| `slice`, `Generator`, `dict`, `DerivedFloat` | one of those, from its parts |
| a pair | a constant, with its type so that `1` is not `True` |
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.capture.placeholders import Signature
from treadle.core.backward import Edges
from treadle.core.devices import Device
from treadle.core.primitives import Primitive
from treadle.core.random import Generator
from treadle.core.recording import Opaque
from treadle.core.sizes import DerivedFloat, SymbolicInt
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.compiler.capture.stretch import Stretch
    from treadle.core.tensor import Tensor

_BY_VALUE = frozenset({int, bool, str, range, frozenset, type(Ellipsis), Device})
# Only an exported function passes symbolic numbers.
_CONSTANT_KINDS = (Opaque, Primitive, enum.Enum, type, SymbolicInt)


class Unkeyable(Exception):
    """An argument is of a kind that the recorder does not know, so the call must run at once."""


class Alias(NamedTuple):
    """A tensor on the very same elements as the one in `slot`."""

    signature: Signature
    slot: int


class Neighbour(NamedTuple):
    """A tensor that shares memory with earlier operands, without being an `Alias`.

    `slot` is the first operand on the same storage, if any. `overlaps` has the slots of those whose
    bytes it may overlap.
    """

    signature: Signature
    slot: int | None
    overlaps: tuple[int, ...]


def describe(values: Any, key: list[Any], stretch: Stretch) -> None:
    """Adds the tokens of `values` to `key`, and their tensors and floats to the stretch."""
    for value in values:
        if isinstance(value, TensorState):
            key.append(value._slot if value._stretch is stretch else stretch.admit(value))  # type: ignore[arg-type]
        elif value is None:
            key.append(None)
        elif (kind := type(value)) is float:
            key.append(float)
            stretch.floats.append(value)
        elif kind in _BY_VALUE:
            key.append((kind, value))
        elif kind is tuple or kind is list:
            key += kind, len(value)
            describe(value, key, stretch)
        else:
            _describe_other(value, key, stretch)


def _describe_other(value: Any, key: list[Any], stretch: Stretch) -> None:
    kind = type(value)
    if kind is Edges:
        if value.stretch is not stretch or len(value) != len(stretch.edges):
            raise Unkeyable("a backward pass")
        key.append(Edges)
    elif isinstance(value, _CONSTANT_KINDS):
        key.append((kind, value))
    elif kind is slice:
        key.append(slice)
        describe((value.start, value.stop, value.step), key, stretch)
    elif kind is DerivedFloat:
        key += DerivedFloat, (object, value.function)
        describe((value.operands,), key, stretch)
    elif kind is dict:
        key += dict, tuple(value)
        describe(value.values(), key, stretch)
    elif kind is Generator:
        key.append(Generator)
        describe((value._state,), key, stretch)
    elif isinstance(value, tuple) and kind.__module__.startswith("treadle."):
        key += kind, len(value)
        describe(value, key, stretch)
    elif isinstance(value, np.floating | np.integer | np.bool_):
        describe((value.item(),), key, stretch)
    else:
        raise Unkeyable(f"an argument of type {kind.__name__}")


class Reader:
    """Builds arguments from the tokens of a key."""

    def __init__(
        self,
        tokens: Iterator[Any],
        tensor: Callable[[Any], Tensor],
        number: Callable[[], Any],
        edges: list[Any],
    ) -> None:
        self._tokens, self._tensor, self._number, self._edges = tokens, tensor, number, edges

    def rest(self) -> list[Any]:
        """The arguments that all the remaining tokens stand for."""
        return [self._value(token) for token in self._tokens]

    def _next(self, count: int) -> list[Any]:
        return [self._value(next(self._tokens)) for _ in range(count)]

    def _value(self, token: Any) -> Any:
        if token is None:
            return None
        if type(token) is tuple:
            return token[1]
        if not isinstance(token, type):
            return self._tensor(token)
        if token is float:
            return self._number()
        if token is Edges:
            return Edges(self._edges)
        if token is slice:
            return slice(*self._next(3))
        if token is DerivedFloat:
            return DerivedFloat(*self._next(2))
        if token is Generator:
            generator = object.__new__(Generator)
            (generator._state,) = self._next(1)
            return generator
        if token is dict:
            names = next(self._tokens)
            return dict(zip(names, self._next(len(names))))
        items = self._next(next(self._tokens))
        return items if token is list else tuple.__new__(token, items)


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors in what a recorded call returns, in order."""
    if isinstance(result, TensorState):
        return [result]  # type: ignore[list-item]
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []
