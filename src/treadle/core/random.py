"""Random bits as a hash of a seed and a counter (SplitMix64; Steele, Lea and Flood, 2014).

A generator's state is a tensor and the hash is tensor code. So compiled code draws the same
numbers as eager code, on any number of threads, without knowing that they are random.
"""

from __future__ import annotations

import functools
import math
import operator
import os
from typing import TYPE_CHECKING

import numpy as np

from treadle.core import dtypes, settings
from treadle.core.devices import CPU, Device, DeviceLike, resolve
from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.functions.creation import iota, tensor
from treadle.core.functions.promotion import convert
from treadle.core.kinds import float_limits
from treadle.core.primitives import Shape
from treadle.core.recording import note_effect, with_routines
from treadle.core.state import wrap
from treadle.core.stretch import LOCK

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


_INCREMENT = _signed(0x9E3779B97F4A7C15)
_MIXING_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def high_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)) & ((1 << count) - 1)


@with_routines
def _claimed(state: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The counter of the next word, and a generator's `state` after `count` words."""
    seed, drawn = state.unbind()
    return (drawn + 1) * _INCREMENT + seed, state + tensor([0, count])


@with_routines
def _hashed(first: Tensor, shape: Shape, device: Device) -> Tensor:
    """The words from the one whose counter is `first`."""
    words = iota(math.prod(shape), device).view(shape) * _INCREMENT + first
    for shift, multiplier in _MIXING_ROUNDS:
        words = (words ^ high_bits(words, 64 - shift)) * multiplier
    return words ^ high_bits(words, 33)


class Generator:
    """A stream of random numbers, which sampling functions take as `generator`.

    Its state is its seed and a count of the words drawn. That stays on the CPU, and one stream
    serves every device.
    """

    def __init__(self, device: DeviceLike | None = None) -> None:
        self.device = resolve("Generator", device)
        self._state = wrap(np.zeros(2, np.int64))

    def manual_seed(self, seed: int) -> Generator:
        """Restarts the stream from `seed`, and returns the generator."""
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed {seed} does not fit in 64 bits")
        return self.set_state(tensor([_signed(seed), 0]))

    def seed(self) -> int:
        """Starts again from an unpredictable seed, and returns that."""
        note_effect("seed()")
        seed = int.from_bytes(os.urandom(8))
        self.manual_seed(seed)
        return seed

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return operator.index(self._state[0]) % 2**64

    def get_state(self) -> Tensor:
        """A copy of the state, as a tensor of two integers."""
        return self._state.clone()

    def set_state(self, new_state: Tensor) -> Generator:
        """Restores what `get_state` gave, and returns the generator."""
        if new_state.shape != (2,) or new_state.dtype is not dtypes.int64:
            raise RuntimeError("set_state: expected a tensor that get_state returned")
        self._state.copy_(new_state)
        return self

    def words(self, shape: Shape, device: Device = CPU) -> Tensor:
        """The next int64 values, with all 64 bits random."""
        with LOCK:  # No other thread may claim the same words, at once or in a stretch.
            first, advanced = _claimed(self._state, math.prod(shape))
            self._state.copy_(advanced)
        return _hashed(first, shape, device)

    def fractions(self, shape: Shape, dtype: DType, device: Device) -> Tensor:
        """The next floats, evenly spread over [0, 1)."""
        digits = float_limits(dtype.numpy).nmant + 1
        return convert(high_bits(self.words(shape, device), digits), dtype) * 2.0**-digits


@functools.cache
def get_default_generator() -> Generator:
    generator = Generator()
    generator.seed()
    return generator


def chosen(generator: Generator | None) -> Generator:
    """The generator that a call draws from."""
    return generator or context.generator or get_default_generator()


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator, so that a run repeats, and returns it.

    The numbers differ from PyTorch's for the same seed.

    Examples:
        >>> first = treadle.rand(3, generator=treadle.manual_seed(7))
        >>> treadle.equal(first, treadle.rand(3, generator=treadle.manual_seed(7)))
        True
    """
    # Compiled code rounds differently, so a seeded run must reach it at the same call.
    settings.reset_counts("manual_seed()")
    return get_default_generator().manual_seed(seed)


def seed() -> int:
    """Gives the default generator an unpredictable seed, and returns that."""
    return get_default_generator().seed()


def initial_seed() -> int:
    """The seed that the default generator started from."""
    return get_default_generator().initial_seed()


def get_rng_state() -> Tensor:
    """A copy of the default generator's state, as a tensor of two integers."""
    return get_default_generator().get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restores the default generator to what `get_rng_state` gave."""
    get_default_generator().set_state(new_state)
