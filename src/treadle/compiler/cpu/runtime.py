"""Loads the native code that all programs share: the driver, and its bridge to Python."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from treadle.compiler.collector import collector_paused
from treadle.compiler.cpu.protocol import PYTHON_API
from treadle.compiler.cpu.together import together

if TYPE_CHECKING:
    from treadle.compiler.cpu import jit

_METH_FASTCALL = 0x80
_PASSES = [f"treadle.compiler.{x}" for x in ("cpu.linker", "schedule.search", "schedule.fusion")]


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


@functools.cache
@collector_paused()  # These imports make enough objects to set off a full collection.
def library() -> jit.Library:
    from treadle.compiler import cache
    from treadle.compiler.cpu import jit
    from treadle.compiler.cpu.target import runnable_targets

    target = next(iter(runnable_targets().values()))

    def build() -> bytes:
        from treadle.compiler.cpu import bridge  # Slow to import, and seldom needed.

        # The cache is empty, so a program will be compiled next. Its passes load while LLVM works.
        compile_ = functools.partial(jit.object_code, bridge.source(target), target)
        return together([lambda: [*map(importlib.import_module, _PASSES)], compile_])[1]

    for name in PYTHON_API:
        jit.provide(name, getattr(ctypes.pythonapi, name))
    return immortal(jit.Library([cache.cached(f"runtime {target}".encode(), build)], target))


@functools.cache
def address(name: str) -> int:
    """Of a function of the library, or else of Python's C API."""
    return library().address(name) or ctypes.c_int64.from_buffer(ctypes.pythonapi[name]).value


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
