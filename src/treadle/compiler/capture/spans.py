"""Where operands lie in memory, which tells a key how those on one storage relate."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.capture.keys import Alias, Neighbour
from treadle.compiler.capture.placeholders import Signature
from treadle.core.memory import address

MAX_ARRANGEMENTS = 1024

Arrangement = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # Shape, strides and dtype.


class Span(NamedTuple):
    """The operand in `slot` has its bytes from address `low` up to `high`."""

    slot: int
    low: int
    high: int
    arrangement: Arrangement


def span_of(slot: int, array: Any) -> Span:
    """The span of an array on either device."""
    layout = array if type(array) is np.ndarray else array.layout
    arrangement, start = (layout.shape, layout.strides, layout.dtype), address(layout)
    below, above = extent(arrangement)
    return tuple.__new__(Span, (slot, start + below, start + above, arrangement))


@functools.lru_cache(MAX_ARRANGEMENTS)
def extent(arrangement: Arrangement) -> tuple[int, int]:
    """How far such an array reaches below and above the address of its first element."""
    shape, strides, dtype = arrangement
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(shape, strides)]
    return sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + dtype.itemsize


def token_among(others: list[Span], signature: Signature, span: Span) -> Alias | Neighbour:
    """The token for an operand on the same storage as these. A neighbour is added to them."""
    _, low, high, arrangement = span
    overlaps = []
    for slot, other_low, other_high, other_arrangement in others:
        if other_low == low and other_arrangement == arrangement:
            return tuple.__new__(Alias, (signature, slot))
        if other_low < high and low < other_high:
            overlaps.append(slot)
    others.append(span)
    return tuple.__new__(Neighbour, (signature, others[0].slot, tuple(overlaps)))
