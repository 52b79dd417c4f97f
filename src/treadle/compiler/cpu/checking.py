"""The native loop that goes through a table of guards, and the functions that guards call."""

from __future__ import annotations

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, POINTER
from treadle.compiler.codegen.values import Value
from treadle.compiler.cpu import table
from treadle.compiler.cpu.bridge import ArrayWord, call_python, define_built_in, return_if
from treadle.compiler.cpu.protocol import NO_VERSION, WORD, GuardEntry, Test
from treadle.compiler.cpu.table import address_in, word

_READER = ir.FunctionType(I64, [I64, I64])

_PY_EQ = 2
_SIZE = object.__basicsize__ // WORD  # The word of a dict that counts its entries.
_VERSION = _SIZE + 1


def source() -> str:
    """IR for the built-in `check`, and for those functions."""
    module = ir.Module()
    _define_is_equal(module)
    _define_check(module)
    _define_has_layout(module)
    _define_has_keys(module)
    _define_is_apart(module)
    _define_field_unless_none(module)
    return str(module)


def _define_has_layout(module: ir.Module) -> None:
    """Takes any object, and the words that list a class, dtype, axis count, shape and strides."""
    builder, (subject, key) = code.define(module, "has_layout", _READER)
    array, layout = _pointer(subject), _pointer(key)

    def compare(found: Value, position: Value | int) -> None:
        return_if(~found.equals(word(builder, layout, position)), lambda: subject.like(0))

    def compare_axis(axis: Value, _: object) -> None:
        for field, first in ((ArrayWord.SHAPE, subject.like(3)), (ArrayWord.STRIDES, axes + 3)):
            compare(word(builder, address_in(builder, array, field), axis), first + axis)

    compare(word(builder, array, ArrayWord.CLASS), 0)
    compare(word(builder, array, ArrayWord.DTYPE), 1)
    axes = word(builder, array, ArrayWord.AXES).astype("i4").astype("i8")
    compare(axes, 2)
    code.when(axes > 0, [], lambda: code.repeat(subject.like(0), axes, 1, [], compare_axis))
    builder.ret(I64(1))


def _define_is_equal(module: ir.Module) -> None:
    """Takes an object or null, and an object. They are equal if they are of one type and say so."""
    builder, (found, expected) = code.define(module, "is_equal", _READER)
    return_if(found.equals(0), lambda: found)
    kinds = [word(builder, _pointer(each), ArrayWord.CLASS) for each in (found, expected)]
    return_if(~kinds[0].equals(kinds[1]), lambda: found.like(0))
    answer = call_python("PyObject_RichCompareBool", found, expected, found.like(_PY_EQ))
    builder.ret(answer.astype("i4").equals(1).astype("i8").llvm)


def _define_has_keys(module: ir.Module) -> None:
    """Takes a dict, and words: a count, whether equal keys will do, and pairs.

    Each pair is the key that must come next, and room for its value.
    """
    builder, (entries, key) = code.define(module, "has_keys", _READER)
    listed = _pointer(key)
    position, found = (entries.holding(builder.ptrtoint(builder.alloca(I64), I64)) for _ in "ab")
    count = word(builder, listed)
    return_if(~word(builder, _pointer(entries), _SIZE).equals(count), lambda: count.like(0))
    code.store(count.like(0), _pointer(position))

    def compare(number: Value, _: object) -> None:
        pair = key + (number + 1) * (2 * WORD)
        call_python("PyDict_Next", entries, position, found, pair + WORD)
        given, expected = word(builder, _pointer(found)), word(builder, _pointer(pair))

        def compare_values() -> None:
            return_if(word(builder, listed, 1).equals(0), lambda: count.like(0))
            return_if(_is_equal(module, given, expected).equals(0), lambda: count.like(0))

        code.when(~given.equals(expected), [], compare_values)

    code.when(count > 0, [], lambda: code.repeat(count.like(0), count, 1, [], compare))
    builder.ret(I64(1))


def _define_is_apart(module: ir.Module) -> None:
    """Takes a word, and triples: a register, and bounds that the difference must not be within."""
    builder, (subject, key) = code.define(module, "is_apart", _READER)

    def compare(entry: ir.Value) -> ir.Value:
        difference = subject - word(builder, address_in(builder, entry, 0))
        is_within = (difference > word(builder, entry, 1)) & (difference < word(builder, entry, 2))
        return_if(is_within, lambda: subject.like(0))
        return code.advance(builder, entry, 3 * WORD)

    table.each_entry(key, compare)
    builder.ret(I64(1))


def _define_field_unless_none(module: ir.Module) -> None:
    """Takes an object, and words: None and an offset. It gives that field, or None of None."""
    builder, (subject, key) = code.define(module, "field_unless_none", _READER)
    return_if(subject.equals(word(builder, _pointer(key))), lambda: subject)
    builder.ret(word(builder, _pointer(subject + word(builder, _pointer(key), 1))).llvm)


def _define_check(module: ir.Module) -> None:
    """Goes through a table of guards. It gives None, or the number of the first that fails.

    Its words are where to put its two arguments, None, and the table. A guard of a dict that has
    not changed since it passed is skipped, and its registers still hold what it found.
    """
    builder, bound, words, arguments = define_built_in(module, "check")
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
                    call_python("PyErr_Clear", bound.like(0))
                    offset = bound.holding(builder.ptrtoint(entry, I64)) - first
                    number = bound.holding(builder.sdiv(offset.llvm, I64(size)))
                    builder.ret(call_python("PyLong_FromLongLong", number).llvm)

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
    call_python("Py_IncRef", none)
    builder.ret(none.llvm)


def _release(value: Value) -> None:
    call_python("Py_DecRef", value)


def _is_equal(module: ir.Module, found: Value, expected: Value) -> Value:
    return found.holding(
        found.builder.call(module.globals["is_equal"], [found.llvm, expected.llvm])
    )


def _pointer(address: Value) -> ir.Value:
    return address.builder.inttoptr(address.llvm, POINTER)
