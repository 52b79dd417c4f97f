"""Switches for recording gradients, as context managers and decorators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from treadle.core.execution import context


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    previous, context.grad_enabled = context.grad_enabled, enabled
    try:
        yield
    finally:
        context.grad_enabled = previous


def no_grad() -> AbstractContextManager[None]:
    return recording(False)


def enable_grad() -> AbstractContextManager[None]:
    return recording(True)


def is_grad_enabled() -> bool:
    return context.grad_enabled
