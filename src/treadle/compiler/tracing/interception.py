"""Reports which attributes are read and assigned, by wrapping classes for the length of a trace.

Bytecode alone cannot say whose `step` or `training` a function reads. Guarding every attribute
would retrace whenever some unrelated counter moved, and would slow every call.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from treadle.compiler.tracing.records import MISSING

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Gets the object, the attribute's name, and the name of the module whose code asked.
Listener = Callable[[Any, str, str], None]


def can_intercept(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


class Interception:
    def __init__(self, on_read: Listener, on_assign: Listener) -> None:
        self._listeners = {"__getattribute__": on_read, "__setattr__": on_assign}
        self._originals: dict[type, dict[str, Any]] = {}
        self._listening_to: int | None = threading.get_ident()

    def add(self, kind: type) -> None:
        if kind not in self._originals:
            self._originals[kind] = {
                name: vars(kind).get(name, MISSING) for name in self._listeners
            }
            for name, listener in self._listeners.items():
                type.__setattr__(kind, name, self._reporting(getattr(kind, name), listener))

    def close(self) -> None:
        self._listening_to = None
        while self._originals:
            kind, originals = self._originals.popitem()
            for name, original in originals.items():
                if original is not MISSING:
                    type.__setattr__(kind, name, original)
                elif name in vars(kind):
                    type.__delattr__(kind, name)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._listening(None)

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        return self._listening(threading.get_ident())

    @contextlib.contextmanager
    def _listening(self, to: int | None) -> Iterator[None]:
        thread, self._listening_to = self._listening_to, to
        try:
            yield
        finally:
            self._listening_to = thread

    def _reporting(self, original: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
        def access(owner: object, name: str, *value: object) -> Any:
            if self._listening_to == threading.get_ident():
                with self.paused():
                    listener(owner, name, sys._getframe(1).f_globals.get("__name__", ""))
            return original(owner, name, *value)

        return access
