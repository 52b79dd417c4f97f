"""Ends a stretch early, after a failed check or for a compiled function that has raised."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np

from treadle.compiler.capture.placeholders import Placeholder
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.trace import Trace
from treadle.compiler.capture.trie import Step
from treadle.compiler.graph import Node
from treadle.core.primitives import Require
from treadle.core.state import wrap
from treadle.core.stretch import StretchState

if TYPE_CHECKING:
    from treadle.compiler.capture.stretch import Stretch


class Failure(StretchState):
    """Stands in as the stretch of results that an error left without values."""

    __slots__ = ("_error",)

    def __init__(self, error: Exception) -> None:
        self.is_open = self.is_deferred = True
        self.since = -1
        self._error = copy.copy(error)  # Without its traceback, which holds the user's frames.

    def end(self, cause: str) -> None:
        """Raises a copy of the error, since the values that are needed will never come."""
        error = copy.copy(self._error)
        error.__notes__ = [*getattr(error, "__notes__", ()), "so this tensor was never computed"]
        raise error


def recover(stretch: Stretch, error: Exception, plan: Plan, is_all_or_nothing: bool) -> Exception:
    """After a failed run, leaves all as if Python had stopped at the call that failed.

    The program itself has changed nothing. This returns the error to raise.
    """
    assert stretch.step is not None
    path, trace = stretch.step.path(), Trace(stretch.trie.root)
    done = 0
    for step in () if plan.has_effect else path:  # A collective must not run again.
        count = len(trace.late_checks)
        trace.advance(step, stretch.floats)
        if (found := first_error(stretch, trace, trace.late_checks[count:])) is not None:
            error, done = found, step.depth - 1
            break
    stretch.recorder.undo(0 if is_all_or_nothing or not done else done + 1)
    stop_before(stretch, error, path[:done], stores_nothing=is_all_or_nothing)
    stretch.close()
    return error


def first_error(stretch: Stretch, trace: Trace, checks: list[Node]) -> Exception | None:
    """Makes these checks one at a time, and returns the error of the first that fails."""
    for check in checks:
        assert isinstance(check.primitive, Require)
        plan = Plan(trace, (), -np.inf, stores_nothing=True, checks=[check]).at(trace.step.symbols)
        try:
            plan.run(dict(stretch.arrays), dict(stretch.snapshots), stretch.floats)
        except check.primitive.error as error:
            error.add_note(f"raised by the call at {check.source}, which had been deferred")
            return error
    return None


def stop_before(
    stretch: Stretch, error: Exception | None, path: list[Step], stores_nothing: bool
) -> None:
    """Finishes just the calls of `path`. Later results will raise `error`."""
    pending = {
        slot: tensor
        for slot, reference in enumerate(stretch.references)
        if (tensor := reference()) is not None
    }
    if stores_nothing:
        pending = {i: x for i, x in pending.items() if type(x._data) is Placeholder}
    if path and (pending or not stores_nothing):
        trace = Trace.of(path[-1], stretch.floats)
        plan = Plan(trace, pending, -np.inf, stores_nothing=stores_nothing, checks=())
        plan = plan.at(trace.step.symbols)
        if not plan.has_effect:
            plan.run(stretch.arrays, stretch.snapshots, stretch.floats)
            stretch.commit(plan)
    failure = Failure(error or RuntimeError("the call that made this tensor was taken back"))
    for tensor in pending.values():
        if type(tensor._data) is Placeholder:
            tensor._storage = wrap(tensor._data)._storage
            tensor._storage.stretch = tensor._stretch = failure
            tensor._grad_fn = tensor._base = None
