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
from treadle.compiler.codegen.values import Value, intrinsic
from treadle.compiler.cpu import driver, table
from treadle.compiler.cpu.protocol import NO_VERSION, WORD, Call, GuardEntry, Pool, Test
from treadle.compiler.cpu.table import address_in, word
from treadle.compiler.cpu.target import Target

_BUILT_IN = ir.FunctionType(I64, [I64, POINTER, I64])
_READER = ir.FunctionType(I64, [I64, I64])

_PY_EQ = 2
_SIZE = object.__basicsize__ // WORD  # The word of a dict that counts its entries.
_VERSION = _SIZE + 1


class _Array(IntEnum):
    """The words of a NumPy array. The number of axes takes only the lower half of its word."""

    CLASS = object.__basicsize__ // WORD - 1
    DATA = CLASS + 1
    AXES = CLASS + 2
    SHAPE = CLASS + 3
    STRIDES = CLASS + 4
    DTYPE = CLASS + 6


def source(target: Target) -> str:
    """IR for the driver, and for the built-ins `call`, `repeat`, `point` and `check`."""
    module = driver.shared_module(target)
    _define_call(module, "call", _run_once)
    _define_call(module, "repeat", _run_trips)
    _define_point(module)
    _define_is_equal(module)
    _define_check(module)
    _define_has_layout(module)
    _define_has_keys(module)
    _define_is_apart(module)
    _define_field_unless_none(module)
    return str(module)


def _define_call(
    module: ir.Module, name: str, run: Callable[[Value, ir.Value, ir.Value], Value]
) -> None:
    """Runs a program without the GIL. It is bound to a `Call` and two functions.

    It calls the first if a helper is asleep, and the second, which raises, if a check fails.
    """
    builder, bound, call, arguments = _built_in(module, name)
    pool = address_in(builder, call, Call.POOL)

    def call_back(position: int) -> None:
        result = _api("PyObject_CallNoArgs", _api("PyTuple_GetItem", bound, bound.like(position)))
        _return_if(result.equals(0), lambda: result)
        _api("Py_DecRef", result)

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
    code.when(workers > 1, [], lambda: code.repeat(bound.like(1), workers, 1, [], wake_if_asleep))
    thread = bound.holding(intrinsic(builder, "PyEval_SaveThread", I64, []))
    failed = run(bound, call, arguments)
    _api("PyEval_RestoreThread", thread)
    code.when(failed > 0, [], fail)
    builder.ret(_api("PyBool_FromLong", bound.like(1)).llvm)


def _run_once(like: Value, call: ir.Value, arguments: ir.Value) -> Value:
    builder = like.builder
    return like.holding(builder.call(builder.module.globals["run"], [call]))


def _run_trips(like: Value, call: ir.Value, arguments: ir.Value) -> Value:
    """Runs the program several times, or until a check fails, and moves its slots after each.

    The argument is an array of words: the number of trips, that of slots, and each slot's step in
    bytes. Both numbers are at least one.
    """
    builder = like.builder
    words = address_in(builder, address_in(builder, arguments, 0), _Array.DATA)
    slots = address_in(builder, call, Call.SLOTS)

    def move(slot: Value, _: object) -> None:
        moved = word(builder, slots, slot) + word(builder, words, slot + 2)
        code.store(moved, code.advance(builder, slots, slot * WORD))

    def trip(carried: list[Value]) -> tuple[list[Value], Value]:
        left, failed = carried[0] - 1, _run_once(like, call, arguments)
        code.repeat(like.like(0), word(builder, words, 1), 1, [], move)
        return [left, failed], (left > 0) & failed.equals(0)

    return code.loop([word(builder, words), like.like(0)], trip)[1]


def _define_point(module: ir.Module) -> None:
    """Writes where each of its arrays starts. Its words are how many, and then where to."""
    builder, bound, places, arrays = _built_in(module, "point")

    def point(number: Value, _: object) -> None:
        start = word(builder, address_in(builder, arrays, number), _Array.DATA)
        code.store(start, address_in(builder, places, number + 1))

    code.repeat(bound.like(0), word(builder, places), 1, [], point)
    builder.ret(_api("PyBool_FromLong", bound.like(1)).llvm)


def _define_has_layout(module: ir.Module) -> None:
    """Takes any object, and the words that list a class, dtype, axis count, shape and strides."""
    builder, (subject, key) = code.define(module, "has_layout", _READER)
    array, layout = _pointer(subject), _pointer(key)

    def compare(found: Value, position: Value | int) -> None:
        _return_if(~found.equals(word(builder, layout, position)), lambda: subject.like(0))

    def compare_axis(axis: Value, _: object) -> None:
        for field, first in ((_Array.SHAPE, subject.like(3)), (_Array.STRIDES, axes + 3)):
            compare(word(builder, address_in(builder, array, field), axis), first + axis)

    compare(word(builder, array, _Array.CLASS), 0)
    compare(word(builder, array, _Array.DTYPE), 1)
    axes = word(builder, array, _Array.AXES).astype("i4").astype("i8")
    compare(axes, 2)
    code.when(axes > 0, [], lambda: code.repeat(subject.like(0), axes, 1, [], compare_axis))
    builder.ret(I64(1))


def _define_is_equal(module: ir.Module) -> None:
    """Takes an object or null, and an object. They are equal if they are of one type and say so."""
    builder, (found, expected) = code.define(module, "is_equal", _READER)
    _return_if(found.equals(0), lambda: found)
    kinds = [word(builder, _pointer(each), _Array.CLASS) for each in (found, expected)]
    _return_if(~kinds[0].equals(kinds[1]), lambda: found.like(0))
    answer = _api("PyObject_RichCompareBool", found, expected, found.like(_PY_EQ))
    builder.ret(answer.astype("i4").equals(1).astype("i8").llvm)


def _define_has_keys(module: ir.Module) -> None:
    """Takes a dict, and words: a count, whether equal keys will do, and pairs.

    Each pair is the key that must come next, and room for its value.
    """
    builder, (entries, key) = code.define(module, "has_keys", _READER)
    listed = _pointer(key)
    position, found = (entries.holding(builder.ptrtoint(builder.alloca(I64), I64)) for _ in "ab")
    count = word(builder, listed)
    _return_if(~word(builder, _pointer(entries), _SIZE).equals(count), lambda: count.like(0))
    code.store(count.like(0), _pointer(position))

    def compare(number: Value, _: object) -> None:
        pair = key + (number + 1) * (2 * WORD)
        _api("PyDict_Next", entries, position, found, pair + WORD)
        given, expected = word(builder, _pointer(found)), word(builder, _pointer(pair))

        def compare_values() -> None:
            _return_if(word(builder, listed, 1).equals(0), lambda: count.like(0))
            _return_if(_is_equal(module, given, expected).equals(0), lambda: count.like(0))

        code.when(~given.equals(expected), [], compare_values)

    code.when(count > 0, [], lambda: code.repeat(count.like(0), count, 1, [], compare))
    builder.ret(I64(1))


def _define_is_apart(module: ir.Module) -> None:
    """Takes a word, and triples: a register, and bounds that the difference must not be within."""
    builder, (subject, key) = code.define(module, "is_apart", _READER)

    def compare(entry: ir.Value) -> ir.Value:
        difference = subject - word(builder, address_in(builder, entry, 0))
        is_within = (difference > word(builder, entry, 1)) & (difference < word(builder, entry, 2))
        _return_if(is_within, lambda: subject.like(0))
        return code.advance(builder, entry, 3 * WORD)

    table.each_entry(key, compare)
    builder.ret(I64(1))


def _define_field_unless_none(module: ir.Module) -> None:
    """Takes an object, and words: None and an offset. It gives that field, or None of None."""
    builder, (subject, key) = code.define(module, "field_unless_none", _READER)
    _return_if(subject.equals(word(builder, _pointer(key))), lambda: subject)
    builder.ret(word(builder, _pointer(subject + word(builder, _pointer(key), 1))).llvm)


def _define_check(module: ir.Module) -> None:
    """Goes through a table of guards. It gives None, or the number of the first that fails.

    Its words are where to put its two arguments, None, and the table. A guard of a dict that has
    not changed since it passed is skipped, and its registers still hold what it found.
    """
    builder, bound, words, arguments = _built_in(module, "check")
    for number in range(2):
        place = code.advance(builder, address_in(builder, words, 0), number * WORD)
        code.store(word(builder, arguments, number), place)
    first = word(builder, words, 2)
    size = len(GuardEntry) * WORD

    def check(entry: ir.Value) -> ir.Value:
        def field(name: GuardEntry) -> Value:
            return word(builder, entry, name)

        def release(found: Value) -> None:
            code.when(field(GuardEntry.IS_OWNED) > 0, [], lambda: _release(found))

        def keep(found: Value) -> None:
            """Returns from `check` unless the word passes its test."""

            def look_closer() -> None:
                by_value = test.equals(Test.EQUAL)
                (is_equal,) = code.when(
                    by_value, [bound.like(0)], lambda: [_is_equal(module, found, expected)]
                )
                with builder.if_then(is_equal.equals(0).llvm):
                    release(found)
                    _api("PyErr_Clear", bound.like(0))
                    offset = bound.holding(builder.ptrtoint(entry, I64)) - first
                    number = bound.holding(builder.sdiv(offset.llvm, I64(size)))
                    builder.ret(_api("PyLong_FromLongLong", number).llvm)

            expected, test = field(GuardEntry.EXPECTED), field(GuardEntry.TEST)
            differs = found.equals(expected) ^ ~test.equals(Test.DIFFERENT)
            code.when(differs & ~test.equals(Test.ANY), [], look_closer)
            code.store(found, address_in(builder, entry, GuardEntry.RESULT))

        def read() -> None:
            keep(word(builder, _pointer(subject + field(GuardEntry.KEY))))

        def call() -> None:
            reader = builder.inttoptr(function.llvm, _READER.as_pointer())
            found = bound.holding(builder.call(reader, [subject.llvm, field(GuardEntry.KEY).llvm]))
            keep(found)
            release(found)

        def call_if_changed() -> None:
            place = code.advance(builder, entry, GuardEntry.PASSED_AT * WORD)
            version = word(builder, _pointer(subject), _VERSION)

            def renew() -> None:
                code.store(bound.like(NO_VERSION), place)  # A failure spoils the registers.
                call()
                code.store(version, place)

            code.when(~version.equals(passed_at), [], renew)

        subject = word(builder, address_in(builder, entry, GuardEntry.SUBJECT))
        function, passed_at = field(GuardEntry.FUNCTION), field(GuardEntry.PASSED_AT)
        with builder.if_else(function.equals(0).llvm) as (if_plain, otherwise):
            with if_plain:
                read()
            with otherwise, builder.if_else(passed_at.equals(0).llvm) as (if_any, if_versioned):
                with if_any:
                    call()
                with if_versioned:
                    call_if_changed()
        return code.advance(builder, entry, size)

    table.each_entry(first, check)
    none = word(builder, words, 1)
    _api("Py_IncRef", none)
    builder.ret(none.llvm)


def _release(value: Value) -> None:
    _api("Py_DecRef", value)


def _is_equal(module: ir.Module, found: Value, expected: Value) -> Value:
    return found.holding(
        found.builder.call(module.globals["is_equal"], [found.llvm, expected.llvm])
    )


def _pointer(address: Value) -> ir.Value:
    return address.builder.inttoptr(address.llvm, POINTER)


def _built_in(module: ir.Module, name: str) -> tuple[ir.IRBuilder, Value, ir.Value, ir.Value]:
    """A new function's builder, the tuple that it is bound to, its words and its arguments."""
    builder, (bound, arguments, _) = code.define(module, name, _BUILT_IN)
    words = _api("PyBytes_AsString", _api("PyTuple_GetItem", bound, bound.like(0)))
    return builder, bound, builder.inttoptr(words.llvm, POINTER), arguments


def _api(name: str, *arguments: Value) -> Value:
    first = arguments[0]
    return first.holding(intrinsic(first.builder, name, I64, [x.llvm for x in arguments]))


def _return_if(condition: Value, result: Callable[[], Value]) -> None:
    with condition.builder.if_then(condition.llvm):
        condition.builder.ret(result().llvm)
