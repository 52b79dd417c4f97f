"""Functions that exist for one, two and three spatial axes, and are written once for all."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from treadle.core.recording import recorded

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Spatial:
    """An operation over the last `axes` axes of its input. A subclass defines `__call__`."""

    takes_sizes = False  # As for `recorded`.

    def __init__(self, stem: str, axes: int) -> None:
        self.name, self.axes = f"{stem}{axes}d", axes


def as_function(
    operation: Callable[Parameters, Result], docstring: str
) -> Callable[Parameters, Result]:
    """A `Spatial` operation as a recorded function, with its own name, signature and docstring."""
    assert isinstance(operation, Spatial)

    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return operation(*args, **kwargs)

    function.__name__ = function.__qualname__ = operation.name
    function.__module__, function.__doc__ = type(operation).__module__, docstring
    vars(function)["__signature__"] = inspect.signature(operation)
    return recorded(takes_sizes=operation.takes_sizes)(function)
