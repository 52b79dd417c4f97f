"""What can be told about code without running it: whose it is, and what it can get at."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
import sysconfig
import types
import weakref
from collections.abc import MappingView
from types import CodeType
from typing import NamedTuple

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STANDARD = sysconfig.get_path("stdlib")


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_standard(module_name: object) -> bool:
    """Whether a module is Python's own or NumPy's. A user's may have the name of one of those."""
    package = package_of(module_name)
    if package not in sys.stdlib_module_names:
        return package == "numpy"
    return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD).startswith(
        (_STANDARD, sys.base_prefix)
    )


def is_library(module_name: object) -> bool:
    """Whether a module is ours, Python's or installed: no part of the program that is running."""
    if package_of(module_name) == "treadle" or is_standard(module_name):
        return True
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return module_name != "__main__" and (file.startswith(_INSTALLED) or "-packages" in file)


class Names(NamedTuple):
    """The names in a function and those within it. Variables come with a line that uses them."""

    globals: dict[str, str]
    cells: dict[str, str]
    imports: frozenset[str]
    attributes: frozenset[str]  # With its strings, since `getattr` takes those.


def names_in(code: CodeType) -> Names:
    return _names_in(code, code.co_filename)  # Equal code objects may be from different files.


@functools.lru_cache(maxsize=1024)
def _names_in(outermost: CodeType, file: str) -> Names:
    variables: dict[str, dict[str, str]] = {"GLOBAL": {}, "DEREF": {}}
    imports, attributes = set[str](), set[str]()
    pending = [outermost]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        attributes.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        for instruction in dis.get_instructions(code):
            action, _, scope = instruction.opname.replace("LOAD_NAME", "LOAD_GLOBAL").partition("_")
            line = f"{file}:{instruction.positions and instruction.positions.lineno}"
            if instruction.opname == "IMPORT_NAME":
                imports.add(instruction.argval)
            elif scope in variables and (
                action != "LOAD" or instruction.argval not in variables[scope]
            ):
                variables[scope][instruction.argval] = line
    return Names(variables["GLOBAL"], variables["DEREF"], frozenset(imports), frozenset(attributes))


_SEALED = (
    tuple,
    frozenset,
    slice,
    property,
    staticmethod,
    classmethod,
    functools.partial,
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
    types.MappingProxyType,
    MappingView,
)


def fixed_parts(value: object) -> list[object]:
    """What a value holds for good: a tuple's items, a method's object, a decorator's function."""
    if isinstance(value, _SEALED):
        return gc.get_referents(value)
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return [value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    return [inspect.getattr_static(value, "__wrapped__", None)]
