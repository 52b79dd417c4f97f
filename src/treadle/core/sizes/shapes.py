"""Ranges and broadcasting, for sizes that may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.core.sizes.integers import SymbolicInt, as_integer, polynomial_of


@dataclass(frozen=True, slots=True)
class Span:
    """A `range` whose start or length is symbolic."""

    start: int
    count: int
    step: int

    @property
    def stop(self) -> int:
        """The position one step past the last, as for a `range`."""
        return self.start + self.count * self.step


def span(start: int, count: int, step: int = 1) -> range:
    """`count` positions from `start`. It is a real range unless one of the two is symbolic."""
    if SymbolicInt in map(type, (start, count)):
        return Span(start, count, int(step))  # type: ignore[return-value]
    return range(start, start + count * step, step)


def whole(shape: Sequence[int]) -> list[range]:
    """The ranges of a slice that keeps everything."""
    return [range(size) if type(size) is int else span(0, size) for size in shape]


def is_surely(first: int, second: int) -> bool:
    """Whether two sizes are equal whatever those that vary are. Unlike `==`, it leaves no guard."""
    if type(first) is type(second) is int:
        return first == second
    return polynomial_of(first) == polynomial_of(second)


def length(kept: range | Span) -> int:
    """How many positions a range has. Unlike `len`, it may give a symbolic size."""
    return len(kept) if isinstance(kept, range) else kept.count


def sliced(size: int, key: slice) -> range:
    """The positions that `key` keeps along an axis of this size."""
    if SymbolicInt not in map(type, (size, key.start, key.stop)):
        return range(size)[key]
    step = 1 if key.step is None else int(as_integer(key.step))
    if step <= 0:
        return range(size)[key]
    start = 0 if key.start is None else _clipped(as_integer(key.start), size)
    stop = size if key.stop is None else _clipped(as_integer(key.stop), size)
    return span(start, max(stop - start + step - 1, 0) // step, step)


def _clipped(bound: int, size: int) -> int:
    """A slice's bound as a position from 0 to `size`.

    Of two equal operands `min` gives the first, so a bound that just fits keeps its own symbol.
    """
    return size - min(-bound, size) if bound < 0 else min(bound, size)


def broadcast(*shapes: tuple[Any, ...]) -> tuple[int, ...]:
    """The shape that these broadcast to. Raises `ValueError` if there is none."""
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if len(shape) > len(result):
            result, shape = shape, result
        if shape and shape is not result:
            added = len(result) - len(shape)
            result = (*result[:added], *map(_broadcast_size, result[added:], shape))
    return result


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether broadcasting can make `target` of `shape`."""
    if len(shape) > len(target):
        return False
    last = target[len(target) - len(shape) :]
    return shape == last or all(size in (1, wanted) for size, wanted in zip(shape, last))


def _broadcast_size(first: int, second: int) -> int:
    """The size that two broadcast to. It compares a symbol with 1 last, which leaves a guard."""
    if type(second) is int and second == 1:
        return first
    if type(first) is int and first == 1:
        return second
    if first == second:
        return second if type(second) is int else first
    if 1 not in (first, second):
        raise ValueError(f"sizes {first} and {second} do not broadcast")
    return first if second == 1 else second
