"""The addresses of arrays, and arrays that start on a cache line."""

from __future__ import annotations

import math
import sys
from ctypes import c_int64
from typing import Any

import numpy as np

CACHE_LINE = 64
ALIGNED_FROM = 4096  # Aligning an array of fewer elements costs more than it saves.

# An array's data pointer follows its object header, by NumPy's ABI. `_POINTERS[id(array) >> 3]`
# reads it in a twentieth of the time of `array.ctypes.data`.
_POINTERS: Any = (c_int64 * (sys.maxsize // 16)).from_address(object.__basicsize__)


def address(array: np.ndarray) -> int:
    """Where an array's first element is."""
    return _POINTERS[id(array) >> 3]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised array that starts on a cache line, so that no vector load straddles two."""
    block = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    offset = -address(block) % CACHE_LINE
    return np.ndarray(shape, dtype, block, offset)
