"""Guards as data, and the one emitter that turns them into a table for native code.

A guard reads one word, from an object or through Python's C API, tests it, and keeps it in a
register for later guards to read from. So the table holds no object alive: each is found anew from
the one before. The same table points the program at its inputs.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.cpu.protocol import NO_VERSION, WORD, Test

MAX_REGISTERS = 40_000  # Checking more would take longer than running the Python.

TYPE_OFFSET = object.__basicsize__ - WORD
FIRST_FIELD = object.__basicsize__  # A float's value, an array's data, a sequence's length.
REFERENCES = 0


class TooManyGuards(Exception):
    """Checking the call's state would take longer than running its Python."""

    pass


class Register(NamedTuple):
    """A word of memory, by its address."""

    address: int


class Origin(NamedTuple):
    """What a value is called, and the user's line that reached it."""

    label: str
    line: str

    def then(self, suffix: str) -> Origin:
        return Origin(self.label + suffix, self.line)


@dataclass(slots=True)
class Guard:
    """`function(subject, key)`, or else the word at offset `key` of the subject, passes `test`."""

    function: str | None
    subject: Register
    key: int
    test: Test
    expected: int
    result: Register
    origin: Origin
    is_of_tensor: bool  # Then the call itself may change it, as a step changes `.grad`.


_RETURN_NEW_REFERENCES = frozenset(
    {"PyObject_GenericGetDict", "PyObject_GetAttr", "PyObject_CallNoArgs", "PySequence_Tuple"}
)
# These depend only on a dict's entries. Before Python 3.13, any change to those gives the dict a
# version that no other has had. Later ones set an object's attributes without that.
_FOLLOW_VERSION = ("has_keys", "PyDict_GetItemWithError") if sys.version_info < (3, 13) else ()


class Table:
    """The guards of one call. Registers `args` and `kwargs` receive its arguments."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.is_of_tensor = False  # For the guards that are added next.
        self._blocks: list[np.ndarray] = []
        self._free: range = range(0)
        self._count = 0
        self._held: list[object] = []  # What the words refer to.
        self._watchers: list[weakref.ref[Any]] = []
        self.on_death: list[Callable[[], None]] = []
        self._state = self.block([0, 0, 1, 0])
        self.args, self.kwargs, self._is_alive, self._was_used = (
            Register(self._state.ctypes.data + WORD * i) for i in range(4)
        )
        self._scratch = self.register()
        origin = Origin("an object that has been dropped", "")
        self.read(self.constant(self._is_alive.address), 0, origin, Test.SAME, 1)

    # Memory.

    def block(self, words: Sequence[int]) -> np.ndarray:
        """New memory for these words, which lives as long as the table."""
        self._count += len(words)
        if self._count > MAX_REGISTERS * 4:
            raise TooManyGuards
        self._blocks.append(np.array(words, np.int64))
        return self._blocks[-1]

    def register(self) -> Register:
        """A new register."""
        if not self._free:
            start = self.block([0] * 128).ctypes.data
            self._free = range(start, start + 128 * WORD, WORD)
        address, self._free = self._free[0], self._free[1:]
        return Register(address)

    def constant(self, word: int) -> Register:
        """A new register that holds `word`."""
        register = self.register()
        ctypes.c_int64.from_address(register.address).value = word
        return register

    def hold(self, value: object) -> int:
        """The address of an object, which the table keeps alive."""
        self._held.append(value)
        return id(value)

    def watch(self, value: object) -> int:
        """The address of an object. If that dies, the guards fail, so it need not be held."""
        try:
            death = functools.partial(_die, self._state, self.on_death)
            self._watchers.append(weakref.ref(value, death))
        except TypeError:
            pass  # Its address may be used again, so the caller guards its type and contents.
        return id(value)

    # Guards.

    def read(
        self,
        subject: Register,
        key: int,
        origin: Origin,
        test: Test = Test.ANY,
        expected: int = 0,
        function: str | None = None,
        result: Register | None = None,
    ) -> Register:
        """Adds a guard, and returns the register of the word that it reads."""
        if len(self.guards) >= MAX_REGISTERS:
            raise TooManyGuards
        result = result or self.register()
        guard = Guard(function, subject, key, test, expected, result, origin, self.is_of_tensor)
        self.guards.append(guard)
        return result

    def expect(
        self, subject: Register, key: int, origin: Origin, word: int, function: str | None = None
    ) -> None:
        """Adds a guard that what it reads is `word`."""
        self.read(subject, key, origin, Test.SAME, word, function, self._scratch)

    def require(self, register: Register, origin: Origin, test: Test, expected: int) -> None:
        """Tests what is in a register, as part of the guard that put it there if possible."""
        last = self.guards[-1]
        if last.result == register and last.test is Test.ANY:
            last.test, last.expected, last.origin = test, expected, origin
        else:
            self.read(
                self.constant(register.address), 0, origin, test, expected, None, self._scratch
            )

    def require_apart(
        self,
        subject: Register,
        others: Iterable[tuple[Register, int, int]],
        origin: Origin,
        are_apart: bool = True,
    ) -> None:
        """Guards that the subject's word, less each other's, is not strictly within its bounds."""
        if words := [word for other, low, high in others for word in (other.address, low, high)]:
            listed = self.block([*words, 0]).ctypes.data
            self.expect(subject, listed, origin, int(are_apart), "is_apart")

    def require_layout(self, array: Register, like: np.ndarray, origin: Origin) -> None:
        """Guards that it is an array with the dtype, shape and strides of `like`."""
        dtype = like.dtype  # In the end, the one that NumPy keeps for ever.
        dtype = np.dtype(dtype.type if dtype.name == "bfloat16" else dtype.str)
        words = [id(np.ndarray), self.hold(dtype), like.ndim, *like.shape, *like.strides]
        self.expect(array, self.block(words).ctypes.data, origin, 1, "has_layout")

    def note_use(self) -> None:
        """Adds a last guard, after which `was_used` is true."""
        origin = self.guards[0].origin
        self.read(self.constant(self._is_alive.address), 0, origin, result=self._was_used)

    @property
    def was_used(self) -> bool:
        return bool(self._state[3])

    def emit(self, guards: Sequence[Guard]) -> Callable[..., int | None]:
        """A function of `args` and `kwargs`, which gives the number of the first guard to fail."""
        from treadle.compiler.cpu import runtime  # LLVM loads only when it is needed.

        words: list[int] = []
        for guard in guards:
            function = 0 if guard.function is None else runtime.address(guard.function)
            is_owned = guard.function in _RETURN_NEW_REFERENCES
            words += guard.subject.address, function, guard.key, guard.expected
            words += guard.test, guard.result.address, is_owned
            words.append(NO_VERSION if guard.function in _FOLLOW_VERSION else 0)
        entries = np.array([*words, 0], np.int64)
        bound = self.args.address, id(None), entries.ctypes.data
        return runtime.built_in("check", bound, entries, self._blocks, self._held, self._watchers)


def _die(state: np.ndarray, callbacks: list[Callable[[], None]], reference: object) -> None:
    state[2] = 0
    while callbacks:
        callbacks.pop()()


@functools.lru_cache(1024)
def slot_offset(member: types.MemberDescriptorType) -> int:
    """Where in an instance one of its class's `__slots__` is, by CPython's `PyMemberDef`."""
    definition = ctypes.c_void_p.from_address(id(member) + FIRST_FIELD + 3 * WORD).value
    assert definition is not None
    return ctypes.c_ssize_t.from_address(definition + 2 * WORD).value


def word_at(value: object, offset: int) -> int:
    """The word at this offset in an object's memory."""
    return ctypes.c_int64.from_address(id(value) + offset).value


@functools.cache
def version_offset() -> int:
    """Where a class keeps the tag that CPython replaces whenever it, or a base, is changed."""
    probe: Any = type("Probe", (), {})
    seen = []
    for value in (1, 2):
        probe.value = value
        hasattr(probe, "value")  # A lookup gives it a tag.
        seen.append([word_at(probe, at) for at in range(FIRST_FIELD, type.__basicsize__, WORD)])
    # Since Python 3.13, a later field changes too: it counts the tags that the class has had.
    position = next(i for i, (old, new) in enumerate(zip(*seen)) if old != new)
    return FIRST_FIELD + position * WORD
