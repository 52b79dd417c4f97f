"""The generators that shuffling and users' datasets draw from, and their states as plain values."""

from __future__ import annotations

import contextlib
import json
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import treadle
from treadle import Generator
from treadle.core.random import get_default_generator
from treadle.utils.holdings import walk

KINDS = Generator, random.Random, np.random.RandomState, np.random.Generator


def draw_seed(generator: Generator | None) -> int:
    return int(treadle.randint(2**62, (), generator=generator, device="cpu"))


def numpy_generator(generator: Generator | None) -> np.random.Generator:
    """A NumPy generator that is seeded from one of treadle's.

    Loaders shuffle with it, since NumPy takes linear time where `randperm` sorts.
    """
    return np.random.Generator(np.random.SFC64(draw_seed(generator)))


def seed_all(seed: int) -> None:
    treadle.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


def generator_states(*roots: object) -> list[str]:
    """The states of the global generators, and then of any that `roots` hold, as JSON texts."""
    return [as_json([_kind(x), get_state(x)]) for x in generators_in(roots)]


def set_generator_states(states: list[str], *roots: object) -> None:
    """Restores what `generator_states` gave.

    If `roots` now hold other kinds of generator than they did, only the global ones are set.
    """
    generators, saved = generators_in(roots), list(map(json.loads, states))
    if [kind for kind, _ in saved] != list(map(_kind, generators)):
        generators = generators_in(())
    for generator, (_, state) in zip(generators, saved):
        set_state(generator, state)


@contextlib.contextmanager
def seeded(*roots: object) -> Iterator[None]:
    """A context in which the global generators, and those in `roots`, start from a fixed state.

    Afterwards they are put back as they were.
    """
    generators = generators_in(roots)
    states = list(map(get_state, generators))
    try:
        for generator in generators:
            if isinstance(generator, Generator):
                set_state(generator, [0, 0])
            elif isinstance(generator, np.random.Generator):
                set_state(generator, type(generator.bit_generator)(0).state)
            else:
                generator.seed(0)
        yield
    finally:
        for generator, state in zip(generators, states):
            set_state(generator, state)


def generators_in(roots: Iterable[object]) -> list[Any]:
    found = (value for _, value in walk(roots))
    own = [x for x in found if isinstance(x, KINDS) and not isinstance(x, random.SystemRandom)]
    return [get_default_generator(), random, np.random, *own]


def get_state(generator: Any) -> Any:
    match generator:
        case Generator():
            return generator.get_state().tolist()
        case np.random.Generator():
            return generator.bit_generator.state
        case _ if hasattr(generator, "getstate"):
            return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    match generator:
        case Generator():
            generator.set_state(treadle.tensor(state))
        case np.random.Generator():
            generator.bit_generator.state = state
        case _ if hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        case _:
            generator.set_state(state)


def as_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())


def _kind(generator: Any) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__
