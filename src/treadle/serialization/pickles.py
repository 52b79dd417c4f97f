"""Reading a pickle as data.

Python's unpickler, even with a list of allowed names, lets a file set attributes on what it names
and ask for any amount of memory. Here `pickletools` decodes the instructions, and a name is only
a `Global` record: what a call of it gives is the caller's decision.
"""

from __future__ import annotations

import pickletools
from collections.abc import Sized
from dataclasses import dataclass
from typing import IO, Any, Protocol

# A pickle can refer to a large value many times. It may have this many items looked at for each
# byte that it has, where a real one needs about two.
_ITEMS_PER_BYTE = 32
_MAX_KEY_SIZE = 1000

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set, "EMPTY_TUPLE": tuple}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_CONTAINERS = (str, bytes, bytearray, list, tuple, dict)


@dataclass(frozen=True)
class Global:
    """The name of a class or function. Nothing is imported for it."""

    name: str


class Vocabulary(Protocol):
    """What the names in a pickle mean. Each method raises `ValueError` for what it refuses."""

    def find(self, name: str) -> object: ...
    def call(self, name: str, arguments: tuple[Any, ...]) -> object: ...
    def set_state(self, target: object, state: object) -> None: ...
    def persistent(self, key: object) -> object: ...


def checked_key(key: Any) -> Any:
    """Returns a dict's key or a set's member, unless it is too deep or too large to hash.

    Hashing a deep tuple would overflow the C stack, and hashing a wide one might never end.
    """
    waiting = [key]
    for item in waiting:
        if isinstance(item, tuple | frozenset):
            waiting += item
        bits = item.bit_length() if isinstance(item, int) else 0
        if max(len(waiting), bits) > _MAX_KEY_SIZE:
            raise ValueError(f"it has a key of more than {_MAX_KEY_SIZE} items or bits")
    return key


def read(file: IO[bytes], vocabulary: Vocabulary) -> Any:
    """The next pickle in the file. A faulty one gives LookupError, TypeError or ValueError."""
    machine, start = _Machine(vocabulary), file.tell()
    for opcode, argument, _ in pickletools.genops(file):
        machine.step(opcode.name, argument)
        if machine.items_seen > _ITEMS_PER_BYTE * (file.tell() - start):
            raise ValueError("its pickle builds far more than it holds")
    return machine.stack.pop()


class _Machine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.items_seen = 0

    def take(self, opcode: str) -> list[Any]:
        """Pops as many operands as the instruction has, or all that follow the last mark."""
        start = len(self.stack) - _COUNTS[opcode] if opcode in _COUNTS else self.marks.pop()
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def count_items(self, value: Any) -> None:
        """Charges for a value that a builder may copy, and for the values directly in it."""
        parts = (value, *value) if isinstance(value, tuple) else (value,)
        sized: list[Sized] = [part for part in parts if isinstance(part, _CONTAINERS)]
        self.items_seen += sum(map(len, sized))

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.take(opcode)))
            case "FROZENSET":
                stack.append(frozenset(map(checked_key, self.take(opcode))))
            case "APPEND" | "APPENDS":
                items = self.take(opcode)
                self.top(list).extend(items)
            case "ADDITEMS":
                items = self.take(opcode)
                self.top(set).update(map(checked_key, items))
            case "SETITEM" | "SETITEMS":
                items = self.take(opcode)
                pairs = zip(map(checked_key, items[::2]), items[1::2], strict=True)
                dict_ = self.top(dict)
                for key, value in pairs:
                    dict_[key] = value
            case "GLOBAL":
                stack.append(self.vocabulary.find(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                name, module = stack.pop(), stack.pop()
                self.count_items((module, name))
                stack.append(self.vocabulary.find(".".join([module, name])))
            case "REDUCE" | "NEWOBJ":
                self.count_items(arguments := self.top(tuple))
                stack.pop()
                stack[-1] = self.vocabulary.call(self.top(Global).name, arguments)
            case "BUILD":
                self.count_items(state := stack.pop())
                self.vocabulary.set_state(stack[-1], state)
            case "BINPERSID":
                stack[-1] = self.vocabulary.persistent(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the instruction {opcode}, which data never needs")

    def top(self, kind: type) -> Any:
        if not isinstance(value := self.stack[-1], kind):
            raise ValueError(f"its pickle has a {type(value).__name__} for a {kind.__name__}")
        return value
