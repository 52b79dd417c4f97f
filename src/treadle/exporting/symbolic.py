"""Traces a function whose own code sees symbolic sizes, so that all it asks of them is known.

Python's `len`, `int` and `float` must give real numbers, which would tie the trace to one size.
So a module that calls one on a size is given its own version of that name, until the trace ends.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from treadle.core import sizes
from treadle.core.sizes import Assumptions, DerivedFloat, Polynomial, Symbol, SymbolicInt
from treadle.core.source import user_line
from treadle.core.tensor import Tensor

Result = TypeVar("Result")


class NotFree(Exception):
    """Says how the function depends on a size in a way that an export cannot follow."""


class _Pinned(BaseException):
    """The code in a frame needs a size as a real number. No `except Exception` may catch this."""

    def __init__(self, frame: FrameType) -> None:
        self.namespace, self.names, self.line = frame.f_globals, frame.f_code.co_names, user_line()


class ExportAssumptions(Assumptions):
    """They refuse to fix a size. Once the trace `is_over` they take no more guards, and so
    confirm only the equalities that are known.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_over = False

    def is_zero(self, polynomial: Polynomial) -> bool:
        if not self.is_over:
            return super().is_zero(polynomial)
        trial = self._trial()
        return trial.is_zero(polynomial) and len(trial.guards) == len(self.guards)

    def is_negative(self, polynomial: Polynomial) -> bool:
        return Assumptions.is_negative(self._trial() if self.is_over else self, polynomial)

    def spell(self, polynomial: Polynomial) -> str:
        return str(polynomial)

    def as_array(self, size: SupportsIndex, dtype: Any) -> np.ndarray:
        """Of one object, so that `numpy.prod(x.shape)` is symbolic."""
        held = np.empty(1, object)
        held[0] = size
        return held.reshape(()) if dtype is None else super().as_array(size, dtype)

    def pin(self, polynomial: Polynomial) -> int:
        if (constant := self.resolve(polynomial).constant) is not None:
            return constant
        if self.is_over:
            raise NotFree("one of its operations needs a size that is fixed")
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__package__") == sizes.__name__:
            frame = frame.f_back
        raise _Pinned(frame)

    def _trial(self) -> Assumptions:
        trial = Assumptions()
        vars(trial).update({name: copy.copy(part) for name, part in vars(self).items()})
        return trial


def with_symbols(
    trace: Callable[[Mapping[Symbol, Any]], Result],
    values: Mapping[Symbol, int],
    symbols: Collection[Symbol],
) -> tuple[Result, ExportAssumptions]:
    """What `trace` gives for sizes with these values, and what it assumed of the symbolic ones."""
    with contextlib.ExitStack() as replaced:
        while True:
            assumptions, given = ExportAssumptions(), dict[Symbol, Any](values)
            for symbol, value in values.items():
                if symbol in symbols and value >= sizes.SMALLEST_VARYING:
                    assumptions.values[symbol] = value  # `declare` would merge equal ones.
                    given[symbol] = SymbolicInt(Polynomial.of(symbol), assumptions)
            try:
                return trace(given), assumptions
            except _Pinned as pinned:
                if (name := _name_to_replace(pinned)) is None:
                    cause = f"it needs the size as a Python number at {pinned.line}"
                    raise NotFree(cause) from pinned
                replaced.enter_context(_replacing(pinned.namespace, name))
            finally:
                assumptions.is_over = True


def _name_to_replace(pinned: _Pinned) -> str | None:
    """treadle's own code also tells values apart by `type(x) is int`, so it keeps the classes."""
    is_ours = pinned.namespace.get("__name__", "").startswith("treadle.")
    names = ["len"] if is_ours else _STAND_INS
    return next((x for x in names if x in pinned.names and x not in pinned.namespace), None)


@contextlib.contextmanager
def _replacing(namespace: dict[str, Any], name: str) -> Iterator[None]:
    namespace[name] = _STAND_INS[name]
    try:
        yield
    finally:
        namespace.pop(name, None)  # Another thread may be exporting too.


def _len(value: Any) -> int:
    is_plain = getattr(type(value), "__len__", None) is Tensor.__len__ and value.ndim
    return value.shape[0] if is_plain else len(value)


class _Number(type):
    """The class of a stand-in for `int` or `float`, which leaves a symbolic number symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = cls.__bases__[0]
        if len(args) == 1 and type(args[0]) in _SYMBOLIC_KINDS[real]:
            return args[0] * real(1)
        return real(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        real = cls.__bases__[0]
        return isinstance(value, (real, _SYMBOLIC_KINDS[real][0]))


_SYMBOLIC_KINDS: dict[type, tuple[type, ...]] = {
    int: (SymbolicInt,),
    float: (DerivedFloat, SymbolicInt),
}
_STAND_INS = {"len": _len, **{x.__name__: _Number(x.__name__, (x,), {}) for x in _SYMBOLIC_KINDS}}
