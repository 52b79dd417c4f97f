"""Guards on one object's type, length or keys, which give the registers of its parts."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.compiler.cpu.protocol import WORD, Test
from treadle.compiler.guards.found import ABSENT, Found, Unprovable
from treadle.compiler.guards.table import FIRST_FIELD, TYPE_OFFSET, Origin, Register, Table


def has_type(table: Table, value: object, place: Register, origin: Origin) -> None:
    """Guards that `place` holds an object of exactly the type of `value`."""
    last = table.guards[-1]
    if last.result != place or last.test is not Test.SAME:
        table.require(place, origin, Test.DIFFERENT, 0)
    table.expect(place, TYPE_OFFSET, origin, table.watch(type(value)))


def items_of(
    table: Table, sequence: Any, place: Register, origin: Origin
) -> Iterator[tuple[Any, Register]]:
    """Guards the length of a list or tuple, and gives each item with its register."""
    is_list = isinstance(sequence, list)
    items = list((list if is_list else tuple).__iter__(sequence))
    length = origin.then("'s length") if origin.label else Origin("the list of arguments", "")
    table.expect(place, FIRST_FIELD, length, len(items))
    start, offset = place, tuple.__basicsize__
    if is_list and items:
        start, offset = table.read(place, FIRST_FIELD + WORD, origin), 0
    for i, item in enumerate(items):
        yield item, table.read(start, offset + WORD * i, origin)


def entries_of(
    table: Table, entries: dict[Any, Any], place: Register, origin: Origin, what: str = "keys"
) -> dict[Any, Register]:
    """Guards the keys of a dict and their order, and gives the register of each value."""
    keys = list(dict.keys(entries))
    are_values = all(type(key) in (str, int) for key in keys)
    addresses = [table.watch(key) if can_be_watched(key) else table.hold(key) for key in keys]
    block = table.block([len(keys), are_values, *(x for key in addresses for x in (key, 0))])
    table.expect(place, block.ctypes.data, origin.then(f"'s {what}"), 1, "has_keys")
    return {key: Register(block.ctypes.data + WORD * (3 + 2 * i)) for i, key in enumerate(keys)}


def namespace_of(value: object) -> dict[str, Any]:
    """An object's own attributes, even if its class has no `__dict__` member, as `TypeVar` may."""
    return _generic_dict(ctypes.py_object(value), None)


_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def attributes_of(table: Table, found: Found) -> Mapping[str, Register]:
    """Guards which attributes an object has in its `__dict__`, and gives their registers."""
    value, place, origin, _ = found
    if not type(value).__dictoffset__:
        return {}
    namespace = table.read(place, 0, origin, function="PyObject_GenericGetDict")
    return entries_of(table, namespace_of(value), namespace, origin, "attributes")


def global_of(
    table: Table, namespace: dict[str, Any], name: str, origin: Origin
) -> tuple[Any, Register]:
    """The value of a name in a module's namespace, and its register. An absent one must stay so."""
    if type(namespace) is not dict:
        raise Unprovable(f"the namespace of {origin.label}", origin.line)
    subject, key = table.constant(id(namespace)), table.hold(name)
    value = namespace.get(name, ABSENT)
    test = Test.SAME if value is ABSENT else Test.ANY
    return value, table.read(subject, key, origin, test, 0, "PyDict_GetItemWithError")


def can_be_watched(value: object) -> bool:
    """Whether a weak reference can tell when it dies."""
    return bool(type(value).__weakrefoffset__)
