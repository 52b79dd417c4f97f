"""Arrays that start on a cache line, so that no vector load straddles two."""

from __future__ import annotations

import math
from ctypes import addressof, c_char
from typing import Any

import numpy as np

CACHE_LINE = 64
ALIGNED_FROM = 4096  # Aligning an array of fewer elements costs more than it saves.


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    block = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    offset = -addressof(c_char.from_buffer(block.data)) % CACHE_LINE
    return np.ndarray(shape, dtype, block, offset)
