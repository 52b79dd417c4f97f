"""The generators that shuffling and users' datasets draw from, and their states as plain values."""

from __future__ import annotations

import json
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

import treadle
from treadle import Generator
from treadle.core.random import get_default_generator
from treadle.utils.holdings import walk

_KINDS = Generator, random.Random, np.random.RandomState, np.random.Generator


def draw_seed(generator: Generator | None) -> int:
    return int(treadle.randint(2**62, (), generator=generator, device="cpu"))


def numpy_generator(generator: Generator | None) -> np.random.Generator:
    """NumPy shuffles in linear time, where `randperm`, which has to trace, sorts."""
    return np.random.Generator(np.random.SFC64(draw_seed(generator)))


def seed_all(seed: int) -> None:
    treadle.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


def generator_states(*roots: object) -> list[str]:
    """Those of the global generators, and then of any others that `roots` can get at."""
    return list(map(_state, _generators(roots)))


def set_generator_states(states: list[str], *roots: object) -> None:
    """If the program now has other generators than it had, only the global ones are set."""
    generators, saved = _generators(roots), list(map(json.loads, states))
    if [kind for kind, _ in saved] != list(map(_kind, generators)):
        generators = _generators(())
    for generator, (_, state) in zip(generators, saved):
        match generator:
            case Generator():
                generator.set_state(treadle.tensor(state))
            case np.random.Generator():
                generator.bit_generator.state = state
            case _ if hasattr(generator, "setstate"):
                generator.setstate((state[0], tuple(state[1]), state[2]))
            case _:
                generator.set_state(state)


def _generators(roots: Iterable[object]) -> list[Any]:
    found = (value for _, value in walk(roots))
    own = [x for x in found if isinstance(x, _KINDS) and not isinstance(x, random.SystemRandom)]
    return [get_default_generator(), random, np.random, *own]


def _kind(generator: Any) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__


def _state(generator: Any) -> str:
    """As text, which is quick to save and to compare."""
    state: Any
    match generator:
        case Generator():
            state = generator.get_state()
        case np.random.Generator():
            state = generator.bit_generator.state
        case _ if hasattr(generator, "getstate"):
            state = generator.getstate()
        case _:
            state = generator.get_state(legacy=False)
    return json.dumps([_kind(generator), state], default=lambda array: array.tolist())
