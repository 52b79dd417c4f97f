"""Python functions that are written at run time, where a loop over data would take too long."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


class Source:
    """Every object in the source is a name bound in its globals, so no user's text becomes code."""

    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._names:
            name = self._names[id(value)] = f"c{len(self._names)}"
            self._namespace[name] = value
        return self._names[id(value)]

    def function(self, parameters: str, body: Iterable[str], file: str) -> Callable[..., Any]:
        text = "\n".join([f"def function({parameters}):", *indented(body)])
        exec(compile(text, file, "exec"), self._namespace)
        return self._namespace.pop("function")  # Left there, it would be in a reference cycle.


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
