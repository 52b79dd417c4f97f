"""Remembers the NumPy calls that a small call came down to, and makes just those the next time.

Most of a small call's time goes into checking its arguments and choosing its primitives. Both
depend only on the operands' layouts and on the other arguments, which make the call's *key*. So a
key that keeps coming gets a *routine*, which `routine_writer` derives from the function itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any

from treadle.core.devices import Device
from treadle.core.dtypes import DType, get_default_dtype
from treadle.core.execution import context
from treadle.core.functions.arguments import Size
from treadle.core.primitives import Combine
from treadle.core.routine_writer import Routine, write_routine
from treadle.core.short import LARGE, plain
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.core.recording import Entry
    from treadle.core.tensor import Tensor

WRITTEN_AFTER = 8  # Calls with one key. By then they have lost about the time that writing takes.
MOST_KEYS = 4096  # At this many routines, or keys being counted, all of them are forgotten.
MOST_HELD_BYTES = 16 << 20  # So they are when their constants take this much.
LONGEST_SEQUENCE = 16  # The key of a longer list would take too long to make.

_CONSTANT_TYPES = frozenset({int, bool, str, type, NoneType, EllipsisType, DType, Device, Combine})
_SEQUENCE_TYPES = frozenset({tuple, list, Size})

_Key = tuple[Any, ...]
_routines: dict[_Key, Routine | None] = {}  # None for a call that has to be left to its function.
_counts: dict[_Key, int] = {}
_held_bytes = 0


def by_routine(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """The result of a call that runs at once, or `NotImplemented` if it has no routine."""
    parts: list[Any] = []
    tensors: list[Tensor] = []
    if not _describe(args, parts, tensors):
        return NotImplemented
    if kwargs:
        parts.append(tuple(kwargs))
        if not _describe(kwargs.values(), parts, tensors):
            return NotImplemented
    key = entry, context.grad_enabled, context.autocast, get_default_dtype(), *parts
    try:
        routine = _routines[key]
    except KeyError:
        routine = _count(key, entry, args, kwargs or {}, tensors)
    return NotImplemented if routine is None else context.numpy.quietly(routine, *tensors)


def _describe(values: Iterable[Any], parts: list[Any], tensors: list[Tensor]) -> bool:
    """Adds arguments to the parts of a key, and lists their tensors. False if one has no key."""
    for value in values:
        kind = type(value)
        if kind is TensorState._concrete:
            if (data := plain(value)) is None:
                return False
            parts += data.shape, data.strides, data.dtype
            tensors.append(value)
        elif kind in _CONSTANT_TYPES:
            parts += kind, value  # The type tells 1 from True.
        elif kind is float:
            parts += kind, value or str(value)  # The two zeros are equal.
        elif kind is slice:
            parts.append(kind)
            bounds = value.start, value.stop, value.step
            if not {int, NoneType}.issuperset(map(type, bounds)):
                return False
            parts += bounds
        elif kind in _SEQUENCE_TYPES and len(value) <= LONGEST_SEQUENCE:
            parts += kind, len(value)
            if not _describe(value, parts, tensors):
                return False
        else:
            return False
    return True


def _count(
    key: _Key, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Routine | None:
    """Counts a call that has no routine yet, and writes one if the call has come often enough."""
    global _held_bytes
    count = _counts.pop(key, 0) + 1
    if count < WRITTEN_AFTER:
        if len(_counts) >= MOST_KEYS:
            _counts.clear()
        _counts[key] = count
        return None
    if len(_routines) >= MOST_KEYS or _held_bytes >= MOST_HELD_BYTES:
        _routines.clear()
        _held_bytes = 0
    is_small = entry.only_moves or all(x._data.size < LARGE for x in tensors)
    routine, held_bytes = write_routine(entry.function, args, kwargs) if is_small else (None, 0)
    _routines[key] = routine
    _held_bytes += held_bytes
    return routine
