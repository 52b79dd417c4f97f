"""Random tensors, made from a generator's evenly spread numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from treadle.core import dtypes
from treadle.core.devices import CUDA, Device
from treadle.core.dtypes import DType
from treadle.core.functions import arguments
from treadle.core.functions.arguments import Integers, check_floating, describe
from treadle.core.functions.checks import require
from treadle.core.functions.creation import (
    Options,
    as_leaf,
    chosen_device,
    chosen_dtype,
    like,
    size_argument,
)
from treadle.core.functions.ordering import searchsorted
from treadle.core.functions.promotion import (
    Number,
    Operand,
    broadcast_shape,
    convert,
    result_type,
)
from treadle.core.mutation import write
from treadle.core.primitives import Shape
from treadle.core.random import Generator, chosen, high_bits
from treadle.core.recording import recorded
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _uniform(
    name: str, shape: Shape, dtype: DType, device: Device, generator: Generator | None
) -> Tensor:
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{name}: expected a floating-point type, got {dtype}")
    return chosen(generator).fractions(shape, dtype, device)


def _finer(dtype: DType) -> DType:
    """The type to draw fractions in. The 256 of bfloat16 would leave a distribution no tail."""
    return dtypes.float32 if dtype is dtypes.bfloat16 else dtype


def _exponential(
    name: str, shape: Shape, dtype: DType, device: Device, generator: Generator | None
) -> Tensor:
    return convert(-(-_uniform(name, shape, _finer(dtype), device, generator)).log1p(), dtype)


def _normal(
    name: str, shape: Shape, dtype: DType, device: Device, generator: Generator | None
) -> Tensor:
    """The Box-Muller transform."""
    fine = _finer(dtype)
    radius = (-2 * (1 - _uniform(name, shape, fine, device, generator)).log()).sqrt()
    angle = math.tau * _uniform(name, shape, fine, device, generator)
    return convert(radius * angle.cos(), dtype)


@recorded(draws=True, is_long=True, takes_sizes=True)
def rand(
    *sizes: Integers,
    size: Integers | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of uniform random numbers from 0 up to, but not including, 1."""
    shape = arguments.sizes("rand", *size_argument("rand", sizes, size))
    dtype, device = chosen_dtype("rand", options), chosen_device(options)
    return as_leaf(_uniform("rand", shape, dtype, device, generator), options)


@recorded(draws=True, is_long=True, takes_sizes=True)
def randn(
    *sizes: Integers,
    size: Integers | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of normal random numbers, with mean 0 and variance 1.

    Examples:
        >>> treadle.randn(2, 3).shape
        treadle.Size([2, 3])
    """
    shape = arguments.sizes("randn", *size_argument("randn", sizes, size))
    dtype, device = chosen_dtype("randn", options), chosen_device(options)
    return as_leaf(_normal("randn", shape, dtype, device, generator), options)


@recorded(draws=True, is_long=True)
def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of uniform random integers from `low` up to, but not including, `high`.

    `randint(high, size)` starts at 0.
    """
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    low, high = operator.index(low), operator.index(high)
    dtype = chosen_dtype("randint", options, dtypes.int64)
    least, most = _whole_numbers(dtype)
    if not least <= low < high <= most + 1 or high - low > 2**63:
        raise RuntimeError(f"randint: cannot draw {dtype} values from [{low}, {high})")
    shape = arguments.sizes("randint", size)
    offsets = _below(high - low, shape, chosen_device(options), chosen(generator))
    return as_leaf(convert(offsets + low, dtype), options)


def _below(limit: int, shape: Shape, device: Device, generator: Generator) -> Tensor:
    """Integers under `limit`, from so many more bits than it has that none is favoured."""
    values = high_bits(generator.words(shape, device), 63)
    if limit < 2**63:
        values = values.fmod(limit)
    if limit > 2**32 and limit.bit_count() > 1:
        extra = generator.words(shape, device)
        for bit in range(32):  # values = (2 * values + bit) % limit, without overflow.
            doubled = values - limit + values + ((extra >> bit) & 1)
            values = (doubled + limit).where(doubled < 0, doubled)
    return values


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The ends of the run of integers that `dtype` holds exactly."""
    if dtype.is_floating_point:
        limit = round(2 / dtypes.FloatInfo(dtype).eps)
        return -limit, limit
    if dtype is dtypes.bool_:
        return 0, 1
    limits = dtypes.IntegerInfo(dtype)
    return limits.min, limits.max


@recorded(draws=True, is_long=True)
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers from 0 to `n - 1`, in a random order."""
    dtype = chosen_dtype("randperm", options, dtypes.int64)
    if n - 1 > _whole_numbers(dtype)[1]:
        raise RuntimeError(f"randperm: {dtype} cannot count to {n}")
    shape = arguments.sizes("randperm", n)
    words = chosen(generator).words(shape, chosen_device(options))
    return as_leaf(convert(words.argsort(), dtype), options)


@recorded(draws=True, is_long=True)
def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`rand`, with the shape, dtype and device of `input`."""
    return rand(input.shape, generator=generator, **like(input, options))


@recorded(draws=True, is_long=True)
def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`randn`, with the shape, dtype and device of `input`."""
    return randn(input.shape, generator=generator, **like(input, options))


@recorded(draws=True, is_long=True)
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint`, with the shape, dtype and device of `input`. A single bound is `high`."""
    return randint(low, high, input.shape, generator=generator, **like(input, options))


@recorded(draws=True, is_long=True)
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal random numbers with the given mean and standard deviation, which may be tensors.

    The shape is `size`, or else that of the two broadcast together. No gradient flows to either.
    """
    natural = result_type(mean, std, 0.0)
    dtype = chosen_dtype("normal", options, natural)
    centre, spread = (convert(x, dtype).detach() for x in (mean, std))
    require(spread >= 0, RuntimeError, "normal: std cannot be negative")
    if size is None:
        shape = broadcast_shape("normal", [centre.shape, spread.shape])
    else:
        shape = arguments.sizes("normal", size)
    device = CUDA if centre.is_cuda or spread.is_cuda else chosen_device(options)
    return as_leaf(_normal("normal", shape, dtype, device, generator) * spread + centre, options)


def _coin_flips(x: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    chance = p.detach() if is_tensor(p) else convert(p, dtypes.float32)
    require((chance >= 0) & (chance <= 1), RuntimeError, "bernoulli: p must be between 0 and 1")
    return _uniform("bernoulli", x.shape, _finer(chance.dtype), x.device, generator) < chance


@recorded(draws=True, is_long=True)
def bernoulli(
    input: Tensor, p: Number | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Draws 1 with the probability in each element of `input`, or with `p`, and otherwise 0."""
    return convert(_coin_flips(input, input if p is None else p, generator), input.dtype)


@recorded(draws=True, is_long=True)
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draws `num_samples` indices from a vector of weights, or from each row of a matrix.

    An index is drawn in proportion to its weight, and only once unless `replacement` is set.
    """
    check_floating("multinomial", input)
    if input.ndim not in (1, 2) or not 0 < num_samples <= (
        math.inf if replacement else input.size(-1)
    ):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} samples from {describe(input)}")
    weights = convert(input.detach(), dtypes.float64)
    message = "multinomial: weights must be finite, not negative, and not all zero"
    require((weights >= 0) & (weights < math.inf), RuntimeError, message)
    require(weights.sum(-1) > 0, RuntimeError, message)
    if replacement and num_samples > 1:
        totals = weights.cumsum(-1)
        draws = _uniform(
            "multinomial", (*input.shape[:-1], num_samples), weights.dtype, input.device, generator
        )
        return searchsorted(totals / totals[..., -1:], draws, right=True)
    # A race: each item waits an exponential time at its own rate, and the first to finish win.
    waits = (
        _exponential("multinomial", input.shape, weights.dtype, input.device, generator) / weights
    )
    waits = waits.where(weights > 0, math.inf)
    if num_samples == 1:
        return waits.argmin(-1, keepdim=True)
    return waits.argsort()[..., :num_samples].contiguous()


@recorded(writes=True, draws=True, is_long=True)
def uniform_(
    input: Tensor, a: Number = 0, b: Number = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with uniform random numbers from `a` up to `b`."""
    low, high = convert(a, input.dtype), convert(b, input.dtype)
    require(low <= high, RuntimeError, "uniform_: the lower bound exceeds the upper")
    return write(
        input,
        _uniform("uniform_", input.shape, input.dtype, input.device, generator) * (high - low)
        + low,
    )


@recorded(writes=True, draws=True, is_long=True)
def normal_(
    input: Tensor, mean: Number = 0, std: Number = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with normal random numbers."""
    return write(input, normal(mean, std, input.shape, generator=generator, **like(input, {})))


@recorded(writes=True, draws=True, is_long=True)
def exponential_(input: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with exponential random numbers of rate `lambd`, and so mean `1 / lambd`."""
    if not lambd > 0:
        raise RuntimeError(f"exponential_: the rate must be positive, got {lambd}")
    draws = _exponential("exponential_", input.shape, input.dtype, input.device, generator) / lambd
    return write(input, draws.clamp_min(dtypes.FloatInfo(input.dtype).tiny))  # Its log is finite.


@recorded(writes=True, draws=True, is_long=True)
def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fills each element with 1 with probability `p`, and otherwise with 0."""
    return input.copy_(_coin_flips(input, p, generator))


@recorded(writes=True, draws=True, is_long=True)
def random_(
    input: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fills the tensor with uniform random integers from `low` up to, but not including, `to`.

    `random_(to)` starts at 0, and `random_()` goes as high as the dtype holds every integer.
    """
    if low is None and to is None:
        to = _whole_numbers(input.dtype)[1] + 1
    return write(input, randint_like(input, low or 0, to, generator=generator))
