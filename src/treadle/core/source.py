"""Finds the place in the user's program that the library is working for."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from types import FrameType

# `contextlib` stands between the user and any function that a context manager decorates.
_LIBRARY: tuple[str, ...] = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


def count_as_library(folder: str) -> None:
    """From now on, reports and warnings name the line that called the code in this folder."""
    global _LIBRARY
    _LIBRARY += (folder + os.sep,)


def user_line(frame: FrameType | None = None) -> str:
    """The innermost call from outside the library, as `file:line`."""
    found, _ = _user_frame(frame or sys._getframe(1))
    return "" if found is None else f"{found.f_code.co_filename}:{found.f_lineno}"


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the innermost call from outside the library."""
    _, depth = _user_frame(sys._getframe())
    warnings.warn(message, category, stacklevel=depth + 1)


def _user_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    depth = 0
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        frame, depth = frame.f_back, depth + 1
    return frame, depth
