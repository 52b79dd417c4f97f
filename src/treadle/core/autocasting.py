"""The switch behind `autocast`. What it does to each function is in `precision`."""

from __future__ import annotations

import functools
from typing import Any, Self, cast

from treadle.core import dtypes
from treadle.core.execution import context
from treadle.core.grad_mode import Function


class autocasting:
    """Turns autocast on or off, on this thread, within a block or each call of a function.

    With None it leaves the switch as it is.
    """

    def __init__(self, enabled: bool | None) -> None:
        self.enabled = enabled
        self.previous: list[bool] = []  # A stack, since one object may be entered twice.

    def __enter__(self) -> Self:
        self.previous.append(context.autocast)
        if self.enabled is not None:
            context.autocast = self.enabled
        return self

    def __exit__(self, *exception: object) -> None:
        context.autocast = self.previous.pop()

    def __call__(self, function: Function) -> Function:
        enabled = self.enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            with autocasting(enabled):
                return function(*args, **kwargs)

        return cast(Function, functools.wraps(function)(call))


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is within `autocast` for that device. The default is PyTorch's."""
    return device_type == "cpu" and context.autocast


def get_autocast_dtype(device_type: str) -> dtypes.DType:
    """The type that `autocast` casts down to, which is always bfloat16."""
    return dtypes.bfloat16
