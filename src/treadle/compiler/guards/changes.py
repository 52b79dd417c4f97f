"""Finds a Python value that a call changes, such as a counter, which an export cannot keep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from treadle.compiler.guards import allowed
from treadle.compiler.guards.found import ABSENT, Unprovable
from treadle.compiler.guards.reach import Reach
from treadle.compiler.guards.table import Origin, Register, Table, TooManyGuards
from treadle.compiler.guards.watch import Watch
from treadle.core.state import is_tensor


class _ValueReach(Reach):
    """Guards numbers, text and the sizes of containers, and not which object holds them."""

    def value(
        self, value: Any, place: Register, origin: Origin, expression: str | None = None
    ) -> None:
        is_plain = allowed.is_constant(value) or allowed.is_number(value)
        with contextlib.suppress(Unprovable):
            if is_plain or value is ABSENT or isinstance(value, float | tuple):
                super().value(value, place, origin)
            elif not is_tensor(value):
                self.fixed(value, origin)


@contextlib.contextmanager
def watching(function: Callable[..., Any]) -> Iterator[list[str]]:
    """For a block that calls `function`. Afterwards the list names what it changed first, if any.

    Unlike a proof, it passes over what it cannot follow, such as the state of C code.
    """
    table, changed = Table(), list[str]()
    reach = _ValueReach(table, lambda found: None, repr)
    watch = Watch(reach, _attempt)
    _attempt(reach.fixed, function, Origin(getattr(function, "__name__", "self"), ""), False)
    watch.start()
    try:
        yield changed
    finally:
        watch.stop()
    if (failed := table.emit(table.guards)((), {})) is not None:
        changed.append(table.guards[failed].origin.label)


def _attempt(action: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(Unprovable, TooManyGuards):
        action(*args)
