"""The values that a call may reach and still be skipped. Any other makes the Python run."""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import itertools
import math
import operator
import sys
import types
from typing import Any, Generic

import numpy as np

from treadle.compiler.source import GENERATED
from treadle.core.devices import Device
from treadle.core.recording import Opaque

# The library's own machinery is not watched. It reports its effects itself, by `note_effect`.
_TRUSTED_PACKAGES = ("treadle.core.", "treadle.compiler.", "treadle.autograd.", "treadle.func.")
_DATACLASS_METHOD = "__create_fn__."  # How the name of its code begins.

COMPARED_BY_VALUE = frozenset({int, str, bytes, complex, range})
CONSTANT = frozenset({type(None), bool, type(Ellipsis), type(NotImplemented), object, Device})

# Built-in classes whose instances hold nothing but their items and attributes.
BASES: tuple[type, ...] = (
    *(object, tuple, list, dict, set, frozenset, int, float, str),
    *(collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, functools.partial),
)

_PURE_BUILTINS = """
    abs all any bool bytes callable classmethod complex dict divmod enumerate filter float frozenset
    int isinstance issubclass iter len list map max min next object pow property range reversed
    round set slice sorted staticmethod str sum super tuple type zip
""".split()  # noqa: SIM905
_REFLECTIVE_OPERATORS = ("attrgetter", "methodcaller")

_PURE: list[Any] = [
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(x for x in vars(builtins).values() if isinstance(x, type) and issubclass(x, BaseException)),
    *(x for name, x in vars(math).items() if callable(x) and name[0] != "_"),
    *(x for name, x in vars(itertools).items() if callable(x) and name[0] != "_"),
    *(getattr(operator, name) for name in operator.__all__ if name not in _REFLECTIVE_OPERATORS),
    *(*BASES, type(None), types.MappingProxyType, functools.reduce, np.ndarray),
    # `isinstance` with an abstract class. The guards hold the token of their registry.
    *(vars(abc)[name] for name in ("_abc_instancecheck", "_abc_subclasscheck")),
    # Since Python 3.12 these are C code, which only calls Python code that is watched.
    *(x for x in vars(Generic).values() if isinstance(x, types.ClassMethodDescriptorType)),
]
_PURE_IDS = frozenset(map(id, _PURE))

_IS_IMMUTABLE_TYPE, IS_HEAP_TYPE = 1 << 8, 1 << 9  # Bits of a class's `__flags__`.
_NATIVE_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinMethodType)


def is_pure(value: object) -> bool:
    """Whether it is a C callable whose result depends on its arguments alone."""
    if isinstance(value, types.WrapperDescriptorType | types.MethodDescriptorType):
        is_reflective = "attr" in value.__name__ or value.__name__.startswith("format")
        return value.__objclass__ in BASES and not is_reflective
    if isinstance(value, types.BuiltinMethodType) and value.__name__ == "__new__":
        return value.__self__ in BASES
    return id(value) in _PURE_IDS


def is_constant(value: object) -> bool:
    """Whether nothing about it can change."""
    return type(value) in CONSTANT or isinstance(value, Opaque | np.dtype) or is_pure(value)


def is_number(value: object) -> bool:
    """Whether it is a number, a string or a range, which guards compare by value."""
    return type(value) in COMPARED_BY_VALUE or isinstance(value, np.number | np.bool_)


def is_python_class(kind: type) -> bool:
    """Whether a `class` statement made it, on bases that hide no state."""
    for each in kind.__mro__:
        if each in BASES or each is type or each.__module__ == "typing":
            continue
        if each.__flags__ & _IS_IMMUTABLE_TYPE or not each.__flags__ & IS_HEAP_TYPE:
            return False
        if any(isinstance(x, _NATIVE_MEMBERS) and not is_pure(x) for x in vars(each).values()):
            return False
    return True


def is_trusted(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module of the library's machinery."""
    name = namespace.get("__name__")
    if type(name) is not str or not name.startswith(_TRUSTED_PACKAGES):
        return False
    return getattr(sys.modules.get(name), "__dict__", None) is namespace


def is_support(frame: types.FrameType) -> bool:
    """Whether it runs code that the machinery calls for itself.

    That is the standard library, NumPy and its bfloat16, llvmlite, and what is generated for the
    library's own use.
    """
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "treadle":
        return frame.f_code.co_qualname.startswith(_DATACLASS_METHOD)
    return (
        package in sys.stdlib_module_names
        or package in ("numpy", "ml_dtypes", "llvmlite", GENERATED)
        or package.startswith("namedtuple_")
    )


def is_housekeeping(frame: types.FrameType) -> bool:
    """Whether a weak container is dropping a dead entry, which can happen under any line."""
    is_weak = frame.f_globals.get("__name__") in ("weakref", "_weakrefset")
    return is_weak and frame.f_code.co_qualname.endswith(("<locals>.remove", "<locals>._remove"))
