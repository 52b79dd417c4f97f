"""Follows all that a call can get at, and guards each value before the call can change it.

The bytecode does not say which object an attribute is taken of. So each name that a line spells is
followed on every object that has been reached, and each object is searched for every such name.
Containers are followed whole.
"""

from __future__ import annotations

import abc
import builtins
import collections
import dataclasses
import functools
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.cpu.protocol import WORD, Test
from treadle.compiler.guards import allowed
from treadle.compiler.guards.bytecode import Line, Variable, nested_in
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    TYPE_OFFSET,
    Origin,
    Register,
    Table,
    slot_offset,
    version_offset,
    word_at,
)
from treadle.core.random import Generator
from treadle.core.state import TensorState

MAX_NESTING = 100

_ABSENT: Any = object()
_LOOKUP = "PyDict_GetItemWithError"
_RULE_NAMES = ("forward", "backward", "setup_context")  # What autograd calls of a `Function`.
_INERT_MEMBERS = (types.GetSetDescriptorType, type(collections.namedtuple("Pair", "x").x))  # type: ignore[attr-defined]

Follower = Callable[[str, str], None]  # Follows one name, from one line, on one object.


class Unprovable(Exception):
    """Its arguments are the cause, and the user's line."""


class Found(NamedTuple):
    """An object that has been reached. `expression` gives it, if each call brings its own."""

    value: Any
    register: Register
    origin: Origin
    expression: str | None


class Reach:
    """`on_tensor` is told of each tensor, and of each array among the arguments."""

    def __init__(
        self, table: Table, on_tensor: Callable[[Found], None], name_of: Callable[[object], str]
    ) -> None:
        self.table = table
        self.found: dict[int, Found] = {}  # The mutable ones, by `id`.
        self.functions: dict[types.CodeType, list[Found]] = defaultdict(list)  # Or their makers.
        self._on_tensor, self._name_of = on_tensor, name_of
        self._names: dict[str, str] = {}  # With the line that first spelled each.
        self._followers: list[Follower] = []
        self._done: set[object] = set()
        self._ran: dict[types.CodeType, list[tuple[Line, str]]] = defaultdict(list)
        self._depth = 0
        self._is_private = False

    # What the watch reports.

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._items(Found(args, self.table.args, Origin("", ""), "args"))
        self._keyed_items(Found(kwargs, self.table.kwargs, Origin("", ""), "kwargs"))

    def privately(self, value: Any, place: Register, origin: Origin) -> None:
        """Reaches tensors in containers that only the library looks at, so far."""
        self._is_private = True
        try:
            self.value(value, place, origin)
        finally:
            self._is_private = False

    def run(self, code: types.CodeType, line: Line, source: str) -> None:
        """This line is about to run."""
        if line.obstacle is not None:
            raise Unprovable(line.obstacle, source)
        self._ran[code].append((line, source))
        for function in list(self.functions[code]):
            self._run_in(function, code, line, source)
        for name in line.attributes:
            self.spell(name, source)

    def spell(self, name: str, line: str) -> None:
        if name not in self._names:
            self._names[name] = line
            for follow in list(self._followers):
                follow(name, line)

    def _follow_names(self, follow: Follower) -> None:
        self._followers.append(follow)
        for name, line in list(self._names.items()):
            follow(name, line)

    def _is_first(self, *what: object) -> bool:
        is_first = what not in self._done
        self._done.add(what)
        return is_first

    # Functions.

    def _function(self, found: Found) -> None:
        function = found.value
        if allowed.is_trusted(function.__globals__):
            if callable(inner := vars(function).get("__wrapped__")):  # It may be users' code.
                self.fixed(inner, found.origin, is_visible=False)
            return
        for code in nested_in(function.__code__):
            self.functions[code].append(found)
            for line, source in list(self._ran.get(code, ())):
                self._run_in(found, code, line, source)

    def _run_in(self, found: Found, code: types.CodeType, line: Line, source: str) -> None:
        function, register = found.value, found.register
        if self._is_first("body", id(function)):
            origin = Origin(function.__name__, source)
            code_address = self.table.hold(function.__code__)
            self.table.expect(register, 0, origin, code_address, "PyFunction_GetCode")
            for getter, defaults in (
                ("PyFunction_GetDefaults", function.__defaults__),
                ("PyFunction_GetKwDefaults", function.__kwdefaults__),
            ):
                place = self.table.read(register, 0, origin, function=getter)
                self.value(
                    _ABSENT if defaults is None else defaults, place, origin.then("'s defaults")
                )
        for variable in line.variables:
            if self._is_first("variable", id(function), variable):
                self._variable(function, variable, source)

    def _variable(self, function: Any, variable: Variable, line: str) -> None:
        name, origin = variable.name, Origin(variable.name, line)
        if variable.is_global:
            value, place = self._entry(function.__globals__, name, origin)
            if value is _ABSENT:
                value, place = self._entry(function.__builtins__, name, origin)
        elif name in (cells := function.__code__.co_freevars):
            assert function.__closure__ is not None
            cell = function.__closure__[cells.index(name)]
            value = _contents(cell)
            place = self.table.read(self.table.constant(id(cell)), FIRST_FIELD, origin)
        else:
            return  # The call made this cell itself.
        if variable.spells_name and value in (builtins.getattr, builtins.hasattr):
            return self.table.require(place, origin, Test.SAME, id(value))
        attributes = list(variable.attributes)
        while attributes and type(value) is types.ModuleType and attributes[0] in vars(value):
            # The module itself goes nowhere, so no other name is taken of it.
            self.table.require(place, origin, Test.SAME, self.table.watch(value))
            origin = origin.then(f".{attributes[0]}")
            value, place = self._entry(vars(value), attributes.pop(0), origin)
        self.value(value, place, origin)
        for attribute in attributes:
            self.spell(attribute, line)

    def _entry(self, namespace: dict[str, Any], name: str, origin: Origin) -> tuple[Any, Register]:
        """Of globals that a reached function or module holds."""
        if type(namespace) is not dict:
            raise Unprovable(f"the namespace of {origin.label}", origin.line)
        subject, key = self.table.constant(id(namespace)), self.table.hold(name)
        value = namespace.get(name, _ABSENT)
        test = Test.SAME if value is _ABSENT else Test.ANY
        return value, self.table.read(subject, key, origin, test, 0, _LOOKUP)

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
        if value is _ABSENT:
            table.require(place, origin, Test.SAME, 0)
        elif type(value) is float:
            self.has_type(value, place, origin)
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
            self.has_type(value, place, origin)
            self._object(value, place, origin, expression)
        else:
            table.require(place, origin, Test.SAME, table.watch(value))
            if not _can_be_watched(value):
                self.has_type(value, place, origin)
            self._object(value, place, origin, None)

    def has_type(self, value: object, place: Register, origin: Origin) -> None:
        last = self.table.guards[-1]
        if last.result != place or last.test is not Test.SAME:
            self.table.require(place, origin, Test.DIFFERENT, 0)
        self.table.expect(place, TYPE_OFFSET, origin, self.table.watch(type(value)))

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
            if not is_hidden and (
                isinstance(value, tuple) or self._is_first("attributes", id(value))
            ):
                self._attributes(found)
        finally:
            self._depth -= 1

    def _contents(self, found: Found) -> None:
        value, _, origin, expression = found
        kind = type(value)
        if isinstance(value, TensorState) or (expression and kind is np.ndarray):
            self._on_tensor(found)
        elif isinstance(value, type):
            return self._class(value, origin)
        elif kind is types.FunctionType:
            return self._function(found)
        elif kind is types.ModuleType:
            follow = functools.partial(self._module_attribute, value, origin)
            follow("__getattr__", origin.line)
            return self._follow_names(follow)
        elif (parts := _PARTS.get(kind)) is not None:
            for name in parts:
                self._part(found, name)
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
            self._part(found, "default_factory")
        if isinstance(value, dict | set | frozenset):
            self._keyed_items(found)
        elif isinstance(value, list | tuple):
            self._items(found)

    def _part(self, found: Found, name: str) -> None:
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

    def items_of(
        self, sequence: Any, place: Register, origin: Origin
    ) -> Iterator[tuple[Any, Register]]:
        """Guards the length of a list or tuple, and gives each item with its register."""
        is_list = isinstance(sequence, list)
        items = list((list if is_list else tuple).__iter__(sequence))
        length = origin.then("'s length") if origin.label else Origin("the list of arguments", "")
        self.table.expect(place, FIRST_FIELD, length, len(items))
        start, offset = place, tuple.__basicsize__
        if is_list and items:
            start, offset = self.table.read(place, FIRST_FIELD + WORD, origin), 0
        for i, item in enumerate(items):
            yield item, self.table.read(start, offset + WORD * i, origin)

    def _items(self, found: Found) -> None:
        value, place, origin, expression = found
        base = "list" if isinstance(value, list) else "tuple"
        for i, (item, register) in enumerate(self.items_of(value, place, origin)):
            inner = origin.then(f"[{i}]") if origin.label else Origin(f"argument {i}", origin.line)
            if type(value) in (list, tuple):
                self.value(item, register, inner, expression and f"{expression}[{i}]")
            else:
                self.value(
                    item, register, inner, expression and f"{base}.__getitem__({expression}, {i})"
                )

    def entries_of(
        self, entries: dict[Any, Any], place: Register, origin: Origin, what: str = "keys"
    ) -> dict[Any, Register]:
        """Guards the keys of a dict and their order, and gives the register of each value."""
        keys, table = list(dict.keys(entries)), self.table
        are_values = all(type(key) in (str, int) for key in keys)
        addresses = [table.watch(key) if _can_be_watched(key) else table.hold(key) for key in keys]
        block = table.block([len(keys), are_values, *(x for key in addresses for x in (key, 0))])
        table.expect(place, block.ctypes.data, origin.then(f"'s {what}"), 1, "has_keys")
        return {key: Register(block.ctypes.data + WORD * (3 + 2 * i)) for i, key in enumerate(keys)}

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
        for key, register in self.entries_of(value, place, origin).items():
            is_plain = type(key) in (str, int)
            inner = origin.then(f"[{key!r}]" if is_plain else f"[{self._label(key)}]")
            if not origin.label:
                inner = Origin(f"argument {key}", origin.line)
            self.fixed(key, inner)
            taken = expression and f"dict.__getitem__({expression}, {self._name_of(key)})"
            self.value(dict.__getitem__(value, key), register, inner, taken)

    def _label(self, value: object) -> str:
        found = self.found.get(id(value))
        return type(value).__name__ if found is None else found.origin.label

    # Attributes.

    def attributes_of(self, found: Found) -> Mapping[str, Register]:
        """Guards which attributes an object has in its `__dict__`, and gives their registers."""
        value, place, origin, _ = found
        if not type(value).__dictoffset__:
            return {}
        namespace = self.table.read(place, 0, origin, function="PyObject_GenericGetDict")
        return self.entries_of(
            object.__getattribute__(value, "__dict__"), namespace, origin, "attributes"
        )

    def _attributes(self, found: Found) -> None:
        value, place, origin, expression = found
        kind = type(value)
        if kind in (list, tuple, dict, np.ndarray) or kind in _PARTS:
            return
        if (
            found.expression is None
            and kind.__flags__ & (1 << 9)
            and kind is not TensorState._concrete
        ):
            self.table.expect(place, TYPE_OFFSET, origin, id(kind))
        registers = self.attributes_of(found)
        namespace = dict(object.__getattribute__(value, "__dict__")) if registers else {}
        followed = set()

        def follow(name: str, line: str) -> None:
            if name in followed:
                return
            followed.add(name)
            inner = Origin(f"{origin.label}.{name}", line)
            taken = expression and f"getattr({expression}, {self._name_of(name)})"
            member = _class_member(kind, name)
            if type(member) is types.MemberDescriptorType and allowed.is_python_class(kind):
                if isinstance(value, TensorState):
                    raise Unprovable(f"the private attribute {inner.label}", line)
                try:
                    held = member.__get__(value)
                except AttributeError:
                    held = _ABSENT
                self.value(held, self.table.read(place, slot_offset(member), inner), inner, taken)
            elif name in registers:
                self.value(namespace[name], registers[name], inner, taken)

        # C code shows and compares all of a namespace, and the library reads these of its own.
        implied = list(namespace) if isinstance(value, types.SimpleNamespace) else []
        implied += ["_state"] * (kind is Generator) + ["_hooks"] * isinstance(value, TensorState)
        implied += ["__wrapped__"] * (
            getattr(kind, "__module__", "") == "treadle.compiler.compiled"
        )
        for name in implied:
            follow(name, origin.line)
        if kind.__module__ != "treadle.compiler.compiled":
            self._follow_names(follow)

    def _module_attribute(self, module: Any, origin: Origin, name: str, line: str) -> None:
        inner = Origin(f"{origin.label}.{name}", line)
        value, place = self._entry(vars(module), name, inner)
        if value is not _ABSENT:
            self.value(value, place, inner)

    def _class(self, kind: type, origin: Origin) -> None:
        if kind.__module__ == "typing":
            return
        if not allowed.is_python_class(kind):
            raise Unprovable(f"the extension type {kind.__qualname__}", origin.line)
        hasattr(kind, "__doc__"), hasattr(kind, "_")  # A lookup gives it a tag.
        if not (version := word_at(kind, version_offset())) & 0xFFFFFFFF:
            raise Unprovable(f"the class {kind.__name__}, which keeps changing", origin.line)
        origin = Origin(f"the class {kind.__name__}", origin.line)
        self.table.expect(self.table.constant(id(kind)), version_offset(), origin, version)
        self.fixed(type(kind), origin)
        if isinstance(kind, abc.ABCMeta) and self._is_first("registry"):
            token, getter = abc.get_cache_token(), self.table.constant(id(abc.get_cache_token))
            self.table.read(
                getter, 0, origin, Test.EQUAL, self.table.hold(token), "PyObject_CallNoArgs"
            )
        # `super()` can reach a member that a subclass hides.
        namespaces = [dict(vars(each)) for each in kind.__mro__ if each.__flags__ & (1 << 9)]

        def follow(name: str, line: str, is_visible: bool = True) -> None:
            for namespace in namespaces:
                if name in namespace:
                    inner = Origin(f"{kind.__name__}.{name}", line)
                    self._class_member(namespace[name], inner, is_visible)

        for name in {name for namespace in namespaces for name in namespace if name[:2] == "__"}:
            member = _class_member(kind, name)
            if callable(member) or isinstance(member, staticmethod | classmethod | property):
                follow(name, origin.line, is_visible=False)
        for name in _RULE_NAMES if _class_member(kind, "setup_context") is not _ABSENT else ():
            follow(name, origin.line, is_visible=False)
        self._follow_names(follow)

    def _class_member(self, member: Any, origin: Origin, is_visible: bool) -> None:
        if type(member) in (staticmethod, classmethod):
            self.fixed(member.__func__, origin, is_visible)
        elif type(member) is property:
            for accessor in (member.fget, member.fset, member.fdel):
                self.fixed(accessor, origin, is_visible=False)
        elif not isinstance(member, (*_INERT_MEMBERS, types.MemberDescriptorType)):
            self.fixed(member, origin, is_visible)


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _class_member(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), _ABSENT)


def _is_names(value: object) -> bool:
    return type(value) is tuple and all(type(item) is str for item in value)


def _can_be_watched(value: object) -> bool:
    return bool(type(value).__weakrefoffset__)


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
