"""bfloat16 in LLVM IR: sixteen bits in memory, and in a register the float32 of the same number.

So widening is free, and arithmetic is float32's followed by a rounding. All of it is plain integer
instructions, which every processor has, and which keep the subnormal numbers that x86's own
conversion would flush to zero.
"""

from __future__ import annotations

import numpy as np

from treadle.compiler.codegen.values import FLOAT32, Value, select
from treadle.core.kinds import numpy_bfloat16

STORED, WORD = np.dtype(np.uint16), np.dtype(np.uint32)
DROPPED_BITS = 16
KEPT = 0xFFFF0000  # The bits of a float32 that a bfloat16 has.
_JUST_UNDER_HALF, _QUIET_NAN = 0x7FFF, 0x7FC00000


def widen(x: Value) -> Value:
    """The same number as a float32."""
    return x.holding(x.llvm, FLOAT32)


def narrow_exactly(x: Value) -> Value:
    """A float32 that is known to be a bfloat16, as one."""
    return x.holding(x.llvm, numpy_bfloat16())


def narrow(x: Value) -> Value:
    """The bfloat16 nearest to a float32. A tie goes to the even one."""
    bits = x.view(WORD)
    rounded = (bits + _JUST_UNDER_HALF + ((bits >> DROPPED_BITS) & 1)) & KEPT
    return narrow_exactly(select(x.is_nan(), _QUIET_NAN, rounded).view(FLOAT32))


def from_stored(bits: Value) -> Value:
    """The bfloat16 with these sixteen bits."""
    return narrow_exactly((bits.astype(WORD) << DROPPED_BITS).view(FLOAT32))


def to_stored(x: Value) -> Value:
    """The sixteen bits of a bfloat16."""
    return (widen(x).view(WORD) >> DROPPED_BITS).astype(STORED)
