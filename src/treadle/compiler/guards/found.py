"""What the search for a call's state gives: an object that it found, or a reason to give up."""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle.compiler.guards.table import Origin, Register

ABSENT: Any = object()  # Stands for the value of a name, a cell or a slot that has none.


class Unprovable(Exception):
    """The Python cannot be skipped. Its arguments are the cause, and the user's line."""


class Found(NamedTuple):
    """An object that the call can reach, and the register in which the guards find it.

    `expression` is Python source that gives the object, if each call brings its own as an argument.
    It is None for an object that must be the very same in every call.
    """

    value: Any
    register: Register
    origin: Origin
    expression: str | None
