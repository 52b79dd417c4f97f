"""Lets a pass be replayed without the loop that ran between its batches.

A shuffle buffer and the loop's dropout may draw from one generator. A replay has no dropout, so
the buffer would get other numbers. The log notes how far the loop moved such a generator before
each batch, and the replay moves it as far.
"""

from __future__ import annotations

import itertools
import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle.utils.data.randomness import as_json, get_state, set_state

Item = TypeVar("Item")

# The state of `random` and of `numpy.random` is a Mersenne Twister's 624 words, too many to log for
# each batch. They are renewed, or twisted, once in 624 draws, so the log counts twists instead.
TWISTER_WORDS = 624
MOST_TWISTS = 256  # After more than these, or a new seed, the words are logged.

_END: Any = object()


def logged(items: Iterator[Item], generators: Sequence[Any], log: bytearray) -> Iterator[Item]:
    """The same items. It follows the lines that `log` has, and appends those for later items."""
    jumps = defaultdict(list)
    for line in log.splitlines():
        index, number, *jump = json.loads(line)
        jumps[index].append((number, jump))
    left = list(map(_snapshot, generators))  # Each generator as the items' source last left it.
    for index in itertools.count():
        # If the program now has other generators than it had, some are gone.
        replayed = [entry for entry in jumps.pop(index, []) if entry[0] < len(generators)]
        for number, jump in replayed:
            set_state(generators[number], _after_jump(pickle.loads(left[number]), *jump))
        before = list(map(_snapshot, generators))
        item = next(items, _END)
        for number, after in enumerate(map(_snapshot, generators)):
            if after == before[number]:
                continue
            if before[number] != left[number] and not replayed:
                jump = _jump(pickle.loads(left[number]), pickle.loads(before[number]))
                log += as_json([index, number, *jump]).encode() + b"\n"
            left[number] = after
        if item is _END:
            return
        yield item


def _snapshot(generator: Any) -> bytes:
    """A state in a form that is quick to compare. It never leaves this process."""
    return pickle.dumps(get_state(generator))


def _jump(old: Any, new: Any) -> list[Any]:
    """The new state, and the number of twists that stand for its words, or None."""
    if (words := _words(old)) is not None and (wanted := _words(new)) is not None:
        for twists, found in zip(range(MOST_TWISTS), _twisting(words)):
            if np.array_equal(found, wanted):
                return [_with_words(new, []), twists]
    return [new, None]


def _after_jump(old: Any, new: Any, twists: int | None) -> Any:
    if twists is None:
        return new
    words = next(itertools.islice(_twisting(_words(old)), twists, None))
    return _with_words(new, words.tolist())


def _twisting(words: Any) -> Iterator[np.ndarray]:
    yield words
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": TWISTER_WORDS}}
    while True:
        twister.random_raw(TWISTER_WORDS, output=False)
        yield twister.state["state"]["key"]


def _words(state: Any) -> np.ndarray | None:
    match state:
        case {"bit_generator": "MT19937"}:
            return state["state"]["key"]
        case (_, tuple(words_and_position), _):
            return np.array(words_and_position[:-1], np.uint32)
    return None


def _with_words(state: Any, words: list[int]) -> Any:
    if isinstance(state, dict):
        return state | {"state": state["state"] | {"key": words}}
    return state[0], [*words, state[1][-1]], state[2]
