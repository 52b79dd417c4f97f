"""Native functions that Python calls as it does its own built-ins, far more quickly than ctypes.

They know the interpreter through its C API, and arrays through NumPy's ABI. Each is bound to a
tuple, whose first item is bytes that hold its words.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, POINTER
from treadle.compiler.codegen.values import Value, intrinsic, select
from treadle.compiler.cpu import driver
from treadle.compiler.cpu.protocol import WORD, Call, Pool
from treadle.compiler.cpu.table import address_in, word
from treadle.compiler.cpu.target import Target

_BUILT_IN = ir.FunctionType(I64, [I64, POINTER, I64])


class ArrayWord(IntEnum):
    """The words of a NumPy array. The number of axes takes only the lower half of its word."""

    CLASS = object.__basicsize__ // WORD - 1
    DATA = CLASS + 1
    AXES = CLASS + 2
    SHAPE = CLASS + 3
    STRIDES = CLASS + 4
    DTYPE = CLASS + 6


def source(target: Target) -> str:
    """IR for the driver, and for the built-ins `call` and `point`."""
    module = driver.shared_module(target)
    _define_call(module)
    _define_point(module)
    return str(module)


def _define_call(module: ir.Module) -> None:
    """Runs a program without the GIL. It is bound to a `Call` and two functions.

    It calls the first if a helper is asleep, and the second, which raises, if a check fails.
    """
    builder, bound, call, _ = define_built_in(module, "call")
    pool = address_in(builder, call, Call.POOL)

    def call_back(position: int) -> None:
        result = call_python(
            "PyObject_CallNoArgs", call_python("PyTuple_GetItem", bound, bound.like(position))
        )
        return_if(result.equals(0), lambda: result)
        call_python("Py_DecRef", result)

    def wake_if_asleep(worker: Value, _: object) -> None:
        flag = code.load(
            builder, code.advance(builder, pool, worker + Pool.ASLEEP * WORD), code.BYTE
        )
        code.when(flag > 0, [], lambda: call_back(1))

    def fail() -> None:
        # Here, since Ctrl-C can skip Python code, and the next call would then fail too.
        code.store(bound.like(0), address_in(builder, call, Call.FAILED))
        call_back(2)

    workers = word(builder, call, Call.WORKERS)
    start, end = (word(builder, address_in(builder, pool, Pool.OPENMP), i) for i in range(2))
    start = select(workers > 1, start, 0)
    code.when(
        (workers > 1) & start.equals(0),
        [],
        lambda: code.repeat(bound.like(1), workers, 1, [], wake_if_asleep),
    )
    thread = bound.holding(intrinsic(builder, "PyEval_SaveThread", I64, []))
    failed = driver.with_guests(pool, workers, [start, end], lambda: driver.run_once(bound, call))
    call_python("PyEval_RestoreThread", thread)
    code.when(failed > 0, [], fail)
    builder.ret(call_python("PyBool_FromLong", bound.like(1)).llvm)


def _define_point(module: ir.Module) -> None:
    """Writes where each of its arrays starts. Its words are how many, and then where to."""
    builder, bound, places, arrays = define_built_in(module, "point")

    def point(number: Value, _: object) -> None:
        start = word(builder, address_in(builder, arrays, number), ArrayWord.DATA)
        code.store(start, address_in(builder, places, number + 1))

    code.repeat(bound.like(0), word(builder, places), 1, [], point)
    builder.ret(call_python("PyBool_FromLong", bound.like(1)).llvm)


def define_built_in(module: ir.Module, name: str) -> tuple[ir.IRBuilder, Value, ir.Value, ir.Value]:
    """A new function's builder, the tuple that it is bound to, its words and its arguments."""
    builder, (bound, arguments, _) = code.define(module, name, _BUILT_IN)
    words = call_python("PyBytes_AsString", call_python("PyTuple_GetItem", bound, bound.like(0)))
    return builder, bound, builder.inttoptr(words.llvm, POINTER), arguments


def call_python(name: str, *arguments: Value) -> Value:
    """Calls a function of Python's C API, on words."""
    first = arguments[0]
    return first.holding(intrinsic(first.builder, name, I64, [x.llvm for x in arguments]))


def return_if(condition: Value, result: Callable[[], Value]) -> None:
    with condition.builder.if_then(condition.llvm):
        condition.builder.ret(result().llvm)
