"""Follows all that a call can get at, and guards each value before the call can change it.

The bytecode does not say which object an attribute is taken of. So each name that a line spells is
followed on every object that has been reached, and each object is searched for every such name.
Containers are followed whole.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.compiler.cpu.protocol import Test
from treadle.compiler.guards import allowed
from treadle.compiler.guards.attributes import follow_class, follow_instance, follow_module
from treadle.compiler.guards.found import ABSENT, Found, Unprovable
from treadle.compiler.guards.functions import Functions
from treadle.compiler.guards.names import Names
from treadle.compiler.guards.structure import can_be_watched, entries_of, has_type, items_of
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    Origin,
    Register,
    Table,
    word_at,
)
from treadle.core.state import TensorState

MAX_NESTING = 100


# The attributes that built-in classes keep in fields of their own.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class Reach:
    """Walks the objects that a call can reach, and adds their guards to `table`.

    `on_tensor` is told of each tensor, and of each array among the arguments. `name_of` gives the
    name by which generated source can refer to an object.
    """

    def __init__(
        self, table: Table, on_tensor: Callable[[Found], None], name_of: Callable[[object], str]
    ) -> None:
        self.table = table
        self.found: dict[int, Found] = {}  # The mutable ones, by `id`.
        self.names = Names()
        self.functions = Functions(self)
        self.name_of = name_of
        self._on_tensor = on_tensor
        self._done: set[object] = set()
        self._depth = 0
        self._is_private = False

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Guards the call's arguments. Data among them need only be alike in later calls."""
        self._items(Found(args, self.table.args, Origin("", ""), "args"))
        self._keyed_items(Found(kwargs, self.table.kwargs, Origin("", ""), "kwargs"))

    def privately(self, value: Any, place: Register, origin: Origin) -> None:
        """Reaches tensors in containers that only the library looks at, so far."""
        self._is_private = True
        try:
            self.value(value, place, origin)
        finally:
            self._is_private = False

    def is_first(self, *what: object) -> bool:
        """Whether this is the first time that it is asked about `what`."""
        is_first = what not in self._done
        self._done.add(what)
        return is_first

    # Values.

    def fixed(self, value: Any, origin: Origin, is_visible: bool = True) -> None:
        """Reaches a value that an earlier guard already holds in its place."""
        if not (allowed.is_constant(value) or allowed.is_number(value) or type(value) is float):
            self._object(
                value, self.table.constant(self.table.watch(value)), origin, None, is_visible
            )

    def value(
        self, value: Any, place: Register, origin: Origin, expression: str | None = None
    ) -> None:
        """Guards that `place` holds this value. With an `expression`, one like it will do."""
        table = self.table
        if value is ABSENT:
            table.require(place, origin, Test.SAME, 0)
        elif type(value) is float:
            has_type(self.table, value, place, origin)
            table.expect(place, FIRST_FIELD, origin, word_at(value, FIRST_FIELD))
        elif isinstance(value, np.floating) and not value:  # The two zeros are equal.
            table.require(place, origin, Test.SAME, table.hold(value))
        elif allowed.is_number(value) or _is_names(value):
            table.require(place, origin, Test.EQUAL, table.hold(value))
        elif allowed.is_constant(value):
            table.require(place, origin, Test.SAME, table.hold(value))
        elif (known := self.found.get(id(value))) is not None:
            if known.expression is None:
                table.require(place, origin, Test.SAME, id(value))
            else:
                same = [(known.register, -1, 1)]
                table.require_apart(place, same, origin.then("'s identity"), are_apart=False)
            self._object(value, place, origin, known.expression)
        elif isinstance(value, tuple | slice | types.MethodType) or (expression and _varies(value)):
            has_type(self.table, value, place, origin)
            self._object(value, place, origin, expression)
        else:
            table.require(place, origin, Test.SAME, table.watch(value))
            if not can_be_watched(value):
                has_type(self.table, value, place, origin)
            self._object(value, place, origin, None)

    def _object(
        self,
        value: Any,
        place: Register,
        origin: Origin,
        expression: str | None,
        is_visible: bool = True,
    ) -> None:
        """Follows what is in an object. One that is not visible has no attribute taken of it."""
        found, kind = self.found.get(id(value)), type(value)
        if self._depth > MAX_NESTING:
            raise Unprovable(f"objects nested more than {MAX_NESTING} deep", origin.line)
        self._depth += 1
        try:
            is_container = isinstance(value, list | dict)
            if found is None:
                found = Found(value, place, origin, expression)
                if not isinstance(value, tuple | slice | types.MethodType):
                    self.found[id(value)] = found
                if is_container and self._is_private:
                    self._done.add(("private", id(value)))
                self._contents(found)
            elif is_container and not self._is_private and ("private", id(value)) in self._done:
                self._done.remove(("private", id(value)))
                self._contents(found)
            is_ours = kind is types.FunctionType and allowed.is_trusted(value.__globals__)
            is_hidden = self._is_private and isinstance(value, TensorState)
            is_visible |= kind is not types.FunctionType and callable(value)  # It is its `self`.
            is_hidden |= is_ours or isinstance(value, type | types.ModuleType) or not is_visible
            is_hidden |= kind in (list, tuple, dict, np.ndarray) or kind in _PARTS
            if not is_hidden and (
                isinstance(value, tuple) or self.is_first("attributes", id(value))
            ):
                follow_instance(self, found)
        finally:
            self._depth -= 1

    def _contents(self, found: Found) -> None:
        value, _, origin, expression = found
        kind = type(value)
        if isinstance(value, TensorState) or (expression and kind is np.ndarray):
            self._on_tensor(found)
        elif isinstance(value, type):
            return follow_class(self, value, origin)
        elif kind is types.FunctionType:
            return self.functions.add(found)
        elif kind is types.ModuleType:
            return follow_module(self, value, origin)
        elif (parts := _PARTS.get(kind)) is not None:
            for name in parts:
                self.part(found, name)
        elif kind is weakref.ref:
            return self.fixed(value(), origin)
        elif kind is types.BuiltinMethodType and type(value.__self__) in allowed.BASES:
            return self.fixed(value.__self__, origin)
        elif not allowed.is_python_class(kind):
            what = "C code" if callable(value) else f"a {kind.__name__}"
            raise Unprovable(f"{origin.label}, which is {what}", origin.line)
        if kind not in _PARTS and kind is not np.ndarray:
            self.fixed(kind, Origin(kind.__name__, origin.line))
        if isinstance(value, collections.defaultdict):
            self.part(found, "default_factory")
        if isinstance(value, dict | set | frozenset):
            self._keyed_items(found)
        elif isinstance(value, list | tuple):
            self._items(found)

    def part(self, found: Found, name: str) -> None:
        """An attribute that a built-in class keeps in a field of its own."""
        origin = found.origin.then(f".{name}")
        key = self.table.hold(name)
        place = self.table.read(found.register, key, origin, function="PyObject_GetAttr")
        part = getattr(found.value, name)
        if name == "__func__" and not isinstance(part, type):
            self.table.require(place, origin, Test.SAME, self.table.watch(part))
            self.fixed(part, origin, is_visible=False)
        else:
            self.value(part, place, found.origin if name == "__self__" else origin)

    def _items(self, found: Found) -> None:
        value, place, origin, expression = found
        base = "list" if isinstance(value, list) else "tuple"
        for i, (item, register) in enumerate(items_of(self.table, value, place, origin)):
            inner = origin.then(f"[{i}]") if origin.label else Origin(f"argument {i}", origin.line)
            if type(value) in (list, tuple):
                self.value(item, register, inner, expression and f"{expression}[{i}]")
            else:
                self.value(
                    item, register, inner, expression and f"{base}.__getitem__({expression}, {i})"
                )

    def _keyed_items(self, found: Found) -> None:
        value, place, origin, expression = found
        if isinstance(value, set | frozenset | collections.OrderedDict):
            # These keep an order of their own, which only iterating shows.
            is_plain = type(value) in allowed.BASES and all(type(x) in (str, int) for x in value)
            if not is_plain:
                raise Unprovable(f"the order of {origin.label}", origin.line)
            order = self.table.hold(tuple(value))
            self.table.read(place, 0, origin, Test.EQUAL, order, "PySequence_Tuple")
            if not isinstance(value, dict):
                return
        for key, register in entries_of(self.table, value, place, origin).items():
            is_plain = type(key) in (str, int)
            inner = origin.then(f"[{key!r}]" if is_plain else f"[{self._label(key)}]")
            if not origin.label:
                inner = Origin(f"argument {key}", origin.line)
            self.fixed(key, inner)
            taken = expression and f"dict.__getitem__({expression}, {self.name_of(key)})"
            self.value(dict.__getitem__(value, key), register, inner, taken)

    def _label(self, value: object) -> str:
        found = self.found.get(id(value))
        return type(value).__name__ if found is None else found.origin.label


def _is_names(value: object) -> bool:
    return type(value) is tuple and all(type(item) is str for item in value)


def _varies(value: Any) -> bool:
    """Whether an argument is data, of which each call brings its own, and not a model."""
    if (
        isinstance(value, TensorState | list | dict | types.SimpleNamespace)
        or type(value) is np.ndarray
    ):
        return True
    if callable(value) or not allowed.is_python_class(type(value)):
        return False
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    return any(isinstance(part, TensorState) for part in parts) and not any(map(callable, parts))
