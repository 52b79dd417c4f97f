"""Versions of Python's built-ins under which a symbolic size passes for an integer.

`len`, `int` and `float` must give real numbers, which would tie a trace to one size, and `type`
would tell a symbol apart. So a module that uses one has that name shadowed until the trace ends.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from treadle.compiler.guards.allowed import is_support
from treadle.core.sizes import DerivedFloat, SymbolicInt
from treadle.core.tensor import Tensor

CONVERSIONS = ("len", "int", "float")


@contextlib.contextmanager
def replacing(namespace: dict[str, Any], name: str) -> Iterator[None]:
    """Shadows this built-in among a module's globals."""
    namespace[name] = _STAND_INS[name]
    try:
        yield
    finally:
        namespace.pop(name, None)  # Another thread may be exporting too.


@contextlib.contextmanager
def replacing_type() -> Iterator[None]:
    """Shadows `type` for each of the user's functions that names it, as that function starts.

    A symbol cannot tell that it is given to `type`, as it can with the conversions.
    """

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if "type" in frame.f_code.co_names and "type" not in frame.f_globals:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package != "treadle" and not is_support(frame):
                replaced.enter_context(replacing(frame.f_globals, "type"))

    with contextlib.ExitStack() as replaced:
        replaced.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield


def _len(value: Any) -> int:
    is_plain = getattr(type(value), "__len__", None) is Tensor.__len__ and value.ndim
    return value.shape[0] if is_plain else len(value)


class _StandIn(type):
    """The class of a stand-in for a built-in class, which is its one base.

    Other threads see it too, so it passes for the real class in all but its own job.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__[0])

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__[0]) or _real_class(value) is cls.__bases__[0]


class _Number(_StandIn):
    """For `int` and `float`. It leaves a symbolic number symbolic."""

    @property
    def dtype(cls) -> np.dtype[Any]:
        """NumPy would take `dtype=float` to mean objects."""
        return np.dtype(cls.__bases__[0])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = cls.__bases__[0]
        kind = type(args[0]) if len(args) == 1 else None
        if kind is SymbolicInt or (kind is DerivedFloat and real is float):
            return args[0] * real(1)
        return real(*args, **kwargs)


class _Type(_StandIn):
    """For `type`. It gives the class that its caller knows as `int`, `float` or `type`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        real = _real_class(args[0])
        known = sys._getframe(1).f_globals.get(real.__name__)
        return known if isinstance(known, _StandIn) and known == real else real

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


def _real_class(value: object) -> type:
    """The class that the value would have if no size were symbolic."""
    kind = type(value)
    return int if kind is SymbolicInt else float if kind is DerivedFloat else kind


_STAND_INS = {
    "len": _len,
    "int": _Number("int", (int,), {}),
    "float": _Number("float", (float,), {}),
    "type": _Type("type", (type,), {}),
}
