"""What every tensor knows of deferred execution: the stretch of calls that last used it.

A stretch is the run of recorded calls since Python last needed a value. While it is deferred, its
results have no values and its writes have not happened. Code that is about to look at or change
memory calls one of the functions here first.
"""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

NEVER = sys.maxsize

# Held to add to a stretch or to end one, since any thread may need another's results.
LOCK = threading.RLock()


class StretchState:
    """The part of a stretch that core reads. `compiler.capture` adds the record itself."""

    __slots__ = ("is_deferred", "is_open", "shortcuts", "since")

    def __init__(self) -> None:
        self.is_open = False
        self.is_deferred = False
        self.shortcuts: dict[Any, Any] = {}  # Quick ways to record the likely next calls, by entry.
        self.since = NEVER  # While it is open: when it began, on the clock of writes.

    def end(self, cause: str) -> None:
        """Finishes all its calls. `cause` is the user's call that needs them finished."""

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether one of its calls made or altered this tensor, or wrote to its memory."""
        is_result = tensor._stretch is self and tensor._signature is None
        return is_result or tensor._storage.written_at > self.since


NO_STRETCH = StretchState()

# The stretches of all threads whose work is still to be done, oldest first.
deferred: dict[StretchState, None] = {}


def finish_changes(tensor: Tensor, cause: str) -> None:
    """Runs any deferred calls that make or change a tensor, so that its values can be read."""
    stretch = tensor._storage.stretch
    if stretch.is_open and stretch.has_changed(tensor):
        stretch.end(cause)


def finish_uses(tensor: Tensor, cause: str) -> None:
    """Runs any deferred calls that use a tensor, before it may change unseen by the recorder."""
    stretch = tensor._storage.stretch
    if stretch.is_open:
        stretch.end(cause)


def finish_all(cause: str) -> None:
    """Runs the deferred calls of every thread."""
    for stretch in list(deferred):
        stretch.end(cause)
