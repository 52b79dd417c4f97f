"""Finds where a graph, in the order that it was written, does the same thing many times over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.compiler.graph import Node
from treadle.core.primitives import Slice, Update

LONGEST_PERIOD = 1000  # In nodes. A match must also be this long to count as one.


class Repetition(NamedTuple):
    """The nodes from `start` to `stop` repeat every `period`, apart from where their slices lie."""

    start: int
    stop: int
    period: int


def repetitions(nodes: Sequence[Node]) -> Iterator[Repetition]:
    """In order, and none overlapping another. It looks at operations, and not yet at operands."""
    kinds: dict[object, int] = {}
    tokens = np.array([kinds.setdefault(_kind(node), len(kinds)) for node in nodes], np.uint32)
    # As text, with a character for each token, the search runs in C.
    text, done, anchor = "".join(map(chr, tokens.tolist())), 0, 0
    while anchor + LONGEST_PERIOD < len(text):
        window = text[anchor : anchor + LONGEST_PERIOD]
        period = text.find(window, anchor + 1, anchor + 2 * LONGEST_PERIOD) - anchor
        if period > 0:
            breaks = np.flatnonzero(tokens[:-period] != tokens[period:])
            start = max(int(breaks[breaks < anchor].max(initial=-1)) + 1, done)
            done = int(breaks[breaks > anchor].min(initial=len(text) - period)) + period
            yield Repetition(start, done, period)
        anchor = max(anchor + LONGEST_PERIOD // 2, done)


def _kind(node: Node) -> object:
    primitive = node.primitive
    if isinstance(primitive, Slice):
        return Slice, node.type
    if isinstance(primitive, Update) and isinstance(primitive.view, Slice):
        return primitive.combine, node.type, node.operands[1].type
    return primitive, node.type, len(node.operands)
