"""Switches for recording gradients, as context managers and decorators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from treadle.core.execution import context

Function = TypeVar("Function", bound=Callable[..., Any])


class recording:
    """Records gradients or not, on this thread, within a block or each call of a function."""

    __slots__ = ("enabled", "previous")

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.previous: list[bool] = []  # A stack, since one object may be entered twice.

    def __enter__(self) -> None:
        self.previous.append(context.grad_enabled)
        context.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        context.grad_enabled = self.previous.pop()

    def __call__(self, function: Function) -> Function:
        enabled = self.enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            with recording(enabled):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from _resumed_with(enabled, function(*args, **kwargs)))

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))


def _resumed_with(enabled: bool, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """`generator`, with the mode in force while it runs but not while it is suspended."""
    resume: Callable[[Any], Any] = generator.send
    received = None
    while True:
        try:
            with recording(enabled):
                value = resume(received)
        except StopIteration as stop:
            return stop.value
        try:
            resume, received = generator.send, (yield value)
        except BaseException as error:
            resume, received = generator.throw, error


class set_grad_enabled(recording):
    """Turns the recording of gradients on or off for this thread.

    It takes effect at once. Used as a context manager, it is undone at the end of the block.
    """

    __slots__ = ()

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self.previous:
            super().__enter__()

    def __call__(self, function: Function) -> Function:
        if self.previous:
            self.__exit__()
        return super().__call__(function)


@overload
def no_grad() -> recording: ...
@overload
def no_grad(function: Function, /) -> Function: ...
def no_grad(function: Function | None = None, /) -> recording | Function:
    """A context manager or decorator within which operations are not recorded for gradients.

    Use it to evaluate a model, or to change parameters in place.

    Examples:
        >>> x = treadle.ones(1, requires_grad=True)
        >>> with treadle.no_grad():
        ...     y = 2 * x
        >>> y.requires_grad
        False
    """
    return recording(False) if function is None else recording(False)(function)


@overload
def enable_grad() -> recording: ...
@overload
def enable_grad(function: Function, /) -> Function: ...
def enable_grad(function: Function | None = None, /) -> recording | Function:
    """A context manager or decorator that records gradients again, inside `no_grad`."""
    return recording(True) if function is None else recording(True)(function)


@overload
def inference_mode(mode: bool = True) -> recording: ...
@overload
def inference_mode(mode: Function) -> Function: ...
def inference_mode(mode: bool | Function = True) -> recording | Function:
    """The same as `no_grad`. Unlike in PyTorch, the tensors made under it are ordinary ones."""
    return no_grad(mode) if callable(mode) else recording(not mode)


def is_grad_enabled() -> bool:
    """Whether this thread is recording operations for gradients."""
    return context.grad_enabled
