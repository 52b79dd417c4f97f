"""Finds the place in the user's program that the library is working for."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType

# `contextlib` stands between the user and any function that a context manager decorates.
_LIBRARY = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def user_line() -> str:
    """The innermost call from outside the library, as `file:line`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
