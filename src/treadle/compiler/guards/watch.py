"""Lists the lines of Python that a call runs, each just before it first does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from treadle.compiler.collector import collector_paused
from treadle.compiler.guards import allowed
from treadle.compiler.guards.bytecode import lines_of
from treadle.compiler.guards.found import Unprovable
from treadle.compiler.guards.reach import Reach
from treadle.core.recording import members
from treadle.core.source import user_line
from treadle.core.stretch import LOCK


class Watch:
    """A trace function for this thread. `attempt` runs a piece of the proof, and may stop it."""

    def __init__(self, reach: Reach, attempt: Callable[..., None]) -> None:
        self._reach, self._attempt = reach, attempt
        self._seen: set[tuple[CodeType, int | None]] = set()
        self._outer: Any = None  # A debugger's or a coverage tool's.
        self._tracer = self._on_call  # One object, to recognise it by.
        self.is_on = False
        self._pause = contextlib.ExitStack()
        # The line that assigns to each name; "." is any attribute.
        self.stores: dict[str, str] = {}
        self.first_line = ""

    def start(self) -> None:
        """Installs the trace function."""
        self._outer, self.is_on = sys.gettrace(), True
        # A collection would run finalisers and callbacks that the call has nothing to do with.
        self._pause.enter_context(collector_paused())
        sys.settrace(self._tracer)

    def stop(self) -> bool:
        """Removes the trace function, and returns whether it stayed installed throughout."""
        was_on, self.is_on = self.is_on, False
        if saw_all := was_on and sys.gettrace() is self._tracer:
            sys.settrace(self._outer)
        self._pause.close()
        return saw_all

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if code in self._reach.functions.reached:
            self._see(frame, None)
            return self._on_line
        if code is members.__code__:
            for name in frame.f_locals["names"]:
                self._attempt(self._reach.names.spell, name, user_line(frame))
        elif not allowed.is_trusted(frame.f_globals) and not self._serves_library(frame):
            self._attempt(
                _refuse,
                f"a call of {code.co_qualname}, which was not reached by name",
                user_line(frame.f_back),
            )
        return None

    def _serves_library(self, frame: FrameType | None) -> bool:
        """Whether the frame runs for the library's machinery, and not for the user's code."""
        if LOCK._is_owned():  # type: ignore[attr-defined]
            return True  # The recorder is at work, compiling perhaps, and calls no user's code.
        while frame is not None and allowed.is_support(frame):
            if allowed.is_housekeeping(frame):
                return True
            if frame.f_code in self._reach.functions.reached:
                return False
            frame = frame.f_back
        return frame is not None and allowed.is_trusted(frame.f_globals)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and self.is_on:
            self._see(frame, frame.f_lineno)
        return self._on_line

    def _see(self, frame: FrameType, number: int | None) -> None:
        code = frame.f_code
        if (code, number) not in self._seen:
            self._seen.add((code, number))
            if (line := lines_of(code).get(number)) is not None:
                source = user_line(frame)
                self.first_line = self.first_line or source
                self.stores |= dict.fromkeys(line.stores, source)
                self._attempt(self._reach.functions.run, code, line, source)


def _refuse(cause: str, line: str) -> None:
    raise Unprovable(cause, line)
