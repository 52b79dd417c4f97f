"""The error function on arrays, which NumPy lacks: a short Taylor series from the nearest knot."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

_KNOTS_PER_UNIT = 64
_SATURATED = 6  # From here on erf is one, even in float64.
_DEGREES = {4: 4, 8: 7}  # By the size of a float: what it takes to reach its last digit.


@functools.cache
def _coefficients(dtype: np.dtype[Any]) -> np.ndarray:
    """Row `n` holds the coefficient of `offset ** n` at each knot."""
    knots = np.arange(_SATURATED * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    rows = [np.vectorize(math.erf)(knots), 2 / math.sqrt(math.pi) * np.exp(-knots * knots)]
    for n in range(_DEGREES[dtype.itemsize] - 1):  # The terms of erf'' = -2 x erf'.
        rows.append(-2 * (knots * (n + 1) * rows[-1] + n * rows[-2]) / ((n + 1) * (n + 2)))
    return np.array(rows, dtype)


def erf(x: np.ndarray) -> np.ndarray:
    magnitude = np.minimum(np.abs(x), _SATURATED)
    nearest = np.rint(np.fmax(magnitude, 0) * _KNOTS_PER_UNIT)  # A NaN takes the first knot.
    offset = magnitude - nearest / _KNOTS_PER_UNIT
    knot = nearest.astype(np.intp)
    *lower, highest = _coefficients(x.dtype)
    total = highest.take(knot, mode="clip")  # That is quicker than checking.
    for row in reversed(lower):
        total *= offset
        total += row.take(knot, mode="clip")
    return np.asarray(np.copysign(total, x), order="C")
