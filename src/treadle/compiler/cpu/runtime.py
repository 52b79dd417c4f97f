"""Loads the native code that all programs share: the driver, and the checking of guards."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from treadle.compiler.collector import making_lasting_objects
from treadle.compiler.cpu.protocol import PYTHON_API
from treadle.compiler.cpu.together import together

if TYPE_CHECKING:
    from treadle.compiler.cpu import jit
    from treadle.compiler.cpu.target import Target

_METH_FASTCALL = 0x80
_RUNNING = {"call", "trips", "point", "serve", "stamp"}  # What `library` has.
_PASSES = [f"treadle.compiler.{x}" for x in ("cpu.linker", "schedule.search", "schedule.fusion")]

_libraries: dict[str, jit.Library] = {}


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


_new_built_in = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def library(meanwhile: Callable[[], object] = lambda: None) -> jit.Library:
    """The driver, and the built-ins that run a program.

    If LLVM has to build it, the calling thread runs `meanwhile`.
    """

    def source(target: Target) -> str:
        from treadle.compiler.cpu import bridge  # Slow to import, and seldom needed.

        return bridge.source(target)

    return _libraries.get("runtime") or _load("runtime", source, meanwhile)


@functools.cache
@making_lasting_objects()
def _guards_library() -> jit.Library:
    """A compiled function needs this first, and `library` can be built while it is planned."""

    def source(_: Target) -> str:
        from treadle.compiler.cpu import checking

        return checking.source()

    # If the cache is empty, a program will be compiled next.
    return _load("guards", source, lambda: [*map(importlib.import_module, _PASSES)])


def _load(
    name: str, source: Callable[[Target], str], meanwhile: Callable[[], object]
) -> jit.Library:
    from treadle.compiler import cache
    from treadle.compiler.cpu import jit
    from treadle.compiler.cpu.target import runnable_targets

    def build() -> bytes:
        return together([meanwhile, functools.partial(jit.object_code, source(target), target)])[1]

    target = next(iter(runnable_targets().values()))
    for function in PYTHON_API:
        jit.provide(function, getattr(ctypes.pythonapi, function))
    content = cache.cached(f"{name} {target}".encode(), build)
    return _libraries.setdefault(name, immortal(jit.Library([content], target)))


@functools.cache
def address(name: str) -> int:
    """Of a function that runs programs, of one that guards call, or else of Python's C API."""
    found = (library if name in _RUNNING else _guards_library)().address(name)
    return found or ctypes.c_int64.from_buffer(ctypes.pythonapi[name]).value


def built_in(name: str, words: Iterable[int], *objects: object) -> Callable[..., Any]:
    """A function of the bridge, bound to its words and to `objects`, which it keeps alive."""
    return _new_built_in(_definition(name), (array.array("q", words).tobytes(), *objects), None)


def immortal(value: Any) -> Any:
    """Keeps it while the interpreter shuts down, when native code may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _definition(name: str) -> _MethodDefinition:
    return immortal(_MethodDefinition(name.encode(), address(name), _METH_FASTCALL))
