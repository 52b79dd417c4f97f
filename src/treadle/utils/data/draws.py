"""Lets a pass be replayed without the loop that ran between its batches.

A shuffle buffer and the loop's dropout may draw from one generator. A replay has no dropout, so
the buffer would get other numbers. The log notes how far the loop moved such a generator before
each batch, and the replay moves it as far.
"""

from __future__ import annotations

import ctypes
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle.utils.data.randomness import as_json, get_state, set_state

Item = TypeVar("Item")

# The state of `random` and of `numpy.random` is a Mersenne Twister's 624 words, too many to log for
# each batch. They are renewed, or twisted, once in 624 draws, so the log counts twists instead.
TWISTER_WORDS = 624
TWISTER_BYTES = 4 * (TWISTER_WORDS + 1)  # With the position among them.
MOST_TWISTS = 256  # After more than these, or a new seed, the words are logged.

_END: Any = object()


def logged(items: Iterator[Item], generators: Sequence[Any], log: bytearray) -> Iterator[Item]:
    """Yields `items`, and logs how far other code moved the generators before each one.

    Where `log` already has a line for an item, the generator is moved as that line says.
    """
    jumps = defaultdict(list)
    for line in log.splitlines():
        index, number, *jump = json.loads(line)
        jumps[index].append((number, jump))
    watched = list(map(_Watched, generators))
    for index in itertools.count():
        # If the program now has other generators than it had, some are gone.
        replayed = [entry for entry in jumps.pop(index, []) if entry[0] < len(generators)]
        for number, jump in replayed:
            set_state(generators[number], _after_jump(watched[number].left, *jump))
        states = [generator.read() for generator in watched]
        item = next(items, _END)
        for number, (generator, before) in enumerate(zip(watched, states)):
            if _is_same(after := generator.read(), before):
                continue
            if not (replayed or _is_same(before, generator.left)):
                log += as_json([index, number, *_jump(generator.left, before)]).encode() + b"\n"
            generator.left, generator.is_used = after, True
        if item is _END:
            return
        yield item


class _Watched:
    """Reads a generator's state. `left` is the state after the items' source last drew from it."""

    def __init__(self, generator: Any) -> None:
        self._generator, self.is_used = generator, False
        # NumPy takes longer to give its global state than a small batch takes to make. So until
        # the source uses it, it is read only when the twister's memory has changed.
        twister = np.random.get_bit_generator() if generator is np.random else None
        self._twister = twister if isinstance(twister, np.random.MT19937) else None
        self._memory = b""
        self.left = self.read()

    def read(self) -> Any:
        if self._twister and not self.is_used:
            memory = ctypes.string_at(self._twister.ctypes.state_address, TWISTER_BYTES)
            if memory == self._memory:
                return self._state
            self._memory = memory
        self._state: Any = get_state(self._generator)
        return self._state


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_same(first[x], second[x]) for x in first)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


def _jump(old: Any, new: Any) -> list[Any]:
    """Encodes a change of a generator's state for the log, as `[state, twists]`.

    If a few twists lead from the old words to the new, the state leaves them out. Otherwise
    `twists` is None.
    """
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
