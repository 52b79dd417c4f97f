"""Finds the objects that a dataset, a loss or a model holds, so that their state can be saved.

The walk follows the items of containers, the attributes of objects, and the closure variables,
globals and class members that the code names. Its order is the same in every process, and saved
lists of generator states depend on that order.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle import Tensor

# State is looked for among settings, not in data.
LONGEST_CONTAINER, MOST_VALUES = 64, 100_000

SCALARS = type(None), bool, int, float, str
_LEAVES = *SCALARS, bytes, complex, range, enum.Enum, np.generic, np.dtype, np.ufunc
_OPAQUE_PACKAGES = "_thread", "threading", "_queue", "queue", "logging", "pathlib"
_CALLED = "__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward"
_STANDARD = sysconfig.get_path("stdlib"), sys.base_prefix


class Scope(NamedTuple):
    """Variables that can be assigned: the items of a dict or list, or some attributes."""

    owner: Any
    names: tuple[str, ...] | None = None  # None for all the items of a container.

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if isinstance(owner, types.CellType):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                return {"cell_contents": owner.cell_contents}
            return {}
        if self.names is not None:
            members = owner if isinstance(owner, dict) else vars(owner)
            return {name: members[name] for name in self.names if name in members}
        if len(owner) > LONGEST_CONTAINER and not isinstance(owner, dict):
            return {}
        return dict(owner.items() if isinstance(owner, dict) else enumerate(owner))

    def write(self, key: Any, value: Any) -> None:
        if isinstance(self.owner, dict | list | deque):
            self.owner[key] = value
        else:
            setattr(self.owner, key, value)


def walk(
    roots: Iterable[object], enters: Callable[[object], bool] = lambda _: True
) -> Iterator[tuple[str, Any]]:
    """Each object and `Scope` once, nearest first, with a path that names it in any process.

    It does not look inside an object for which `enters` is false.
    """
    pending = deque[tuple[str, Any]]((str(i), root) for i, root in enumerate(roots))
    seen: dict[int, object] = {}
    names = set(_CALLED)  # Those that the code found so far spells.
    namespaces: dict[Any, tuple[str, set[str]]] = {}  # Classes and modules, and the members taken.
    while pending and len(seen) < MOST_VALUES:
        path, value = pending.popleft()
        if id(value) not in seen and not _is_leaf(value):
            seen[id(value)] = value
            yield path, value
            if isinstance(value, type | types.ModuleType):
                namespaces[value] = path, set()
            elif isinstance(value, types.FunctionType) and _may_call_users_code(value):
                names |= _names_in(value.__code__)
            if enters(value):
                pending += ((f"{path}.{key}", part) for key, part in _parts(value))
        for owner, (path, taken) in () if pending else namespaces.items():
            if (new := (names & vars(owner).keys()) - taken) and enters(owner):
                taken |= new
                pending.append((f"{path}.members", Scope(owner, tuple(sorted(new)))))


def is_library(module_name: object) -> bool:
    """Whether a module is treadle's, Python's or installed, and so not the user's own program."""
    if str(module_name).partition(".")[0] == "treadle" or _is_standard(module_name):
        return True
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return module_name != "__main__" and "-packages" in file


def _is_standard(module_name: object) -> bool:
    """Whether it is Python's or NumPy's. A user's module may have the name of one of Python's."""
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package == "numpy"
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_STANDARD)


def _is_leaf(value: object) -> bool:
    if isinstance(value, type):
        return _is_standard(value.__module__) or value.__module__.startswith("treadle.core")
    return isinstance(value, _LEAVES) or type(value).__module__ in _OPAQUE_PACKAGES


def _may_call_users_code(function: types.FunctionType) -> bool:
    """Whether the names in a function are worth following: it is the user's, or a method.

    A library's methods count, since they may call those of the user's subclass.
    """
    module, is_method = function.__module__, "." in function.__qualname__
    return not _is_standard(module) and (is_method or not is_library(module))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that it spells, and its strings, which `getattr` may take."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return frozenset(code.co_names).union((x for x in code.co_consts if isinstance(x, str)), *inner)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    names = {x.argval for x in steps if x.opname.endswith("_GLOBAL") or x.opname == "LOAD_NAME"}
    inner = [_globals_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return tuple(sorted(names.union(*inner)))


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    match value:
        case Scope():
            return ((_label(key), part) for key, part in value.read().items())
        case Tensor() | np.ndarray() | types.ModuleType():
            return []
        case type():
            return enumerate(value.__bases__)
        case types.FunctionType():
            return _parts_of_function(value)
        case dict() | tuple() if len(value) > LONGEST_CONTAINER:
            return []
        case list() | deque() | dict():
            return [("items", Scope(value)), ("class", type(value))]
        case tuple():
            return [*enumerate(value), ("class", type(value))]
        case types.MethodType():
            return [("function", value.__func__), ("self", value.__self__)]
        case types.BuiltinMethodType():
            return [("self", value.__self__)]
        case functools.partial():
            return enumerate([value.keywords, value.args, value.func])
        case property():
            return [("getter", value.fget)]
        case staticmethod() | classmethod():
            return [("function", value.__func__)]
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        return [("attributes", Scope(attributes)), ("class", type(value))]
    return []


def _parts_of_function(function: types.FunctionType) -> list[tuple[object, object]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    parts: list[tuple[object, object]] = [(name, Scope(cell)) for name, cell in cells]
    if not is_library(function.__module__):
        names = _globals_in(function.__code__)
        parts.append(("defaults", function.__defaults__))
        parts.append(("keywords", tuple((function.__kwdefaults__ or {}).values())))
        parts.append(("globals", Scope(function.__globals__, names)))
    return parts


def _label(key: object) -> str:
    """A key as a part of a path. Only scalars are spelt out: other keys print their address."""
    return str(key) if isinstance(key, SCALARS) else type(key).__name__
