"""bullet's schedules, for the learning rate and for the weight of the game's result.

A schedule is any function of a `Moment`. Where one is expected, a number stands for a constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias


class Moment(NamedTuple):
    """A point in a run: `superbatch` counts from 1, and `batch` from 0 within the superbatch."""

    superbatch: int  # From 1.
    batch: int = 0  # From 0, within the superbatch.
    last_superbatch: int = 1


Schedule: TypeAlias = Callable[[Moment], float] | float


def value_at(schedule: Schedule, moment: Moment) -> float:
    """A schedule's value at `moment`. A number is a constant schedule."""
    return float(schedule(moment) if callable(schedule) else schedule)


def drop(start: float, gamma: float, after: int) -> Schedule:
    """Multiplies by `gamma` once, after the superbatch `after`."""
    return lambda now: start if now.superbatch <= after else start * gamma


def step(start: float, gamma: float, every: int) -> Schedule:
    """Multiplies by `gamma` after every so many superbatches."""
    _check_positive("step", every=every)
    return lambda now: start * gamma ** ((now.superbatch - 1) // every)


def linear(start: float, end: float, until: int | None = None) -> Schedule:
    """`start + p * (end - start)`, where `p = min(superbatch / until, 1)`.

    `until` is by default the last superbatch.
    """
    progress = _progress("linear", until)
    return lambda now: start + progress(now) * (end - start)


def cosine(start: float, end: float, until: int | None = None) -> Schedule:
    """`start + (1 - cos(pi * p)) / 2 * (end - start)`, with `p` as in `linear`."""
    progress = _progress("cosine", until)
    return lambda now: start + (1 - math.cos(math.pi * progress(now))) / 2 * (end - start)


def exponential(start: float, end: float, until: int | None = None) -> Schedule:
    """`start * (end / start) ** p`, with `p` as in `linear`."""
    _check_positive("exponential", start=start, end=end)
    progress = _progress("exponential", until)
    return lambda now: start * (end / start) ** progress(now)


def ramp(start: float, end: float) -> Schedule:
    """A line from `start` at the first superbatch to `end` at the last: bullet's `LinearWDL`."""
    return lambda now: (
        start + (end - start) * (now.superbatch - 1) / max(now.last_superbatch - 1, 1)
    )


def warmup(inner: Schedule, batches: int) -> Schedule:
    """Divides `inner` by the number of warm-up batches that are left in the first superbatch."""
    return lambda now: (
        value_at(inner, now) / (max(batches - now.batch, 1) if now.superbatch == 1 else 1)
    )


def sequence(first: Schedule, second: Schedule, after: int) -> Schedule:
    """`first` up to the superbatch `after`, and then `second`, each as if it were a whole run."""

    def schedule(now: Moment) -> float:
        if now.superbatch <= after:
            return value_at(first, now._replace(last_superbatch=after))
        return value_at(
            second, Moment(now.superbatch - after, now.batch, now.last_superbatch - after)
        )

    return schedule


def _progress(name: str, until: int | None) -> Callable[[Moment], float]:
    if until is not None:
        _check_positive(name, until=until)
    return lambda now: min(now.superbatch / (until or now.last_superbatch), 1)


def _check_positive(name: str, **values: float) -> None:
    for argument, value in values.items():
        if not value > 0:
            raise ValueError(f"{name}: {argument} must be positive, got {value}")
