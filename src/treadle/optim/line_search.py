"""A search along a line for a step that meets the strong Wolfe conditions.

It widens its step until an acceptable one is bracketed, then narrows the bracket, both by cubic
interpolation: algorithms 3.5 and 3.6 of Nocedal and Wright's "Numerical Optimization". The
constants and safeguards are the ones that PyTorch uses, so that the two take the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DECREASE = 1e-4  # The share of the first slope that the loss must fall by.
_FLATNESS = 0.9  # The share of the first slope that may remain.
_LEAST_GROWTH = 0.01  # While widening, a step grows by at least this share of its last growth,
_MOST_GROWTH = 10  # and by at most this factor.
_MARGIN = 0.1  # A step within this share of the bracket from an end barely narrows it.


class Probe(NamedTuple):
    """The objective at distance `step` along the line."""

    step: float
    loss: float
    slope: float
    grad: np.ndarray


def strong_wolfe(
    probe: Callable[[float], Probe], start: Probe, step: float, retries: int, resolution: float
) -> Probe:
    """The best of at most `retries + 1` probes, the first at `step`, or else `start`."""

    def falls_short(point: Probe) -> bool:
        return not point.loss <= start.loss + _DECREASE * point.step * start.slope

    def is_flat(point: Probe) -> bool:
        return abs(point.slope) <= -_FLATNESS * start.slope

    previous, point = start, probe(step)
    for used in range(retries):
        if falls_short(point) or (used > 1 and point.loss >= previous.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.step + _LEAST_GROWTH * (point.step - previous.step)
        farthest = _MOST_GROWTH * point.step
        previous, point = point, probe(_cubic_minimum(previous, point, nearest, farthest))
    else:
        return point if point.loss < start.loss else start

    best, other = (point, previous) if point.loss < previous.loss else (previous, point)
    crept = False
    for _ in range(retries - used):
        low, high = sorted((best.step, other.step))
        if high - low < resolution:
            break
        # A step that hugs an end barely narrows the bracket, so two in a row are not allowed.
        step = _cubic_minimum(best, other, low, high)
        inside = min(max(step, low + _MARGIN * (high - low)), high - _MARGIN * (high - low))
        crept = step != inside and not crept and low < step < high
        point = probe(step if crept else inside)
        if falls_short(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.step - best.step) >= 0 else other
    return best


def _cubic_minimum(first: Probe, second: Probe, low: float, high: float) -> float:
    """Where the cubic through both probes is least, within the bounds; failing that, halfway."""
    a, b = (first, second) if first.step <= second.step else (second, first)
    with np.errstate(all="ignore"):
        width = np.float64(b.step - a.step)
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = np.sqrt(bend * bend - a.slope * b.slope)
        least = float(b.step - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    return (low + high) / 2 if math.isnan(least) else min(max(least, low), high)
