"""Two bfloat16 values in one 32-bit word, and the instructions that multiply such pairs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen.bfloat16 import DROPPED_BITS, KEPT, WORD, narrow_exactly, widen
from treadle.compiler.codegen.values import FLOAT32, Value, fma, intrinsic
from treadle.core.primitives import Elementwise, Multiply

PAIR = WORD  # The first value is in its low half.

# By instruction and lanes.
_INTRINSICS = {
    **{("vdpbf16ps", n): f"llvm.x86.avx512bf16.dpbf16ps.{32 * n}" for n in (4, 8, 16)},
    **{("bfdot", n): f"llvm.aarch64.neon.bfdot.v{n}f32.v{2 * n}bf16" for n in (2, 4)},
}


def halves_of(pair: Value) -> list[Value]:
    """Its first value and its second."""
    return [narrow_exactly(bits.view(FLOAT32)) for bits in (pair << DROPPED_BITS, pair & KEPT)]


@dataclass(frozen=True)
class Interleave(Elementwise):
    """Two bfloat16 values as a pair."""

    def result_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return PAIR

    def emit(self, first: Value, second: Value) -> Value:
        return widen(first).view(PAIR) >> DROPPED_BITS | widen(second).view(PAIR)


@dataclass(frozen=True)
class DotPairs(Multiply):
    """The product of two pairs' first values plus that of their second ones, in float32."""

    instruction: str

    def result_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return FLOAT32

    def emit(self, x: Value, y: Value, total: Value | None = None) -> Value:
        """Adds it to `total`, if that is given."""
        total = x.like(0).view(FLOAT32) if total is None else total
        if (name := _INTRINSICS.get((self.instruction, x.lanes))) is None:
            for left, right in zip(halves_of(x), halves_of(y)):
                total = fma(widen(left), widen(right), total)
            return total
        builder, halves = x.builder, ir.VectorType(_BFloat(), 2 * x.lanes)
        operands = [total.llvm, builder.bitcast(x.llvm, halves), builder.bitcast(y.llvm, halves)]
        return total.holding(intrinsic(builder, name, total.llvm.type, operands))


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's own type, which llvmlite lacks and these intrinsics ask for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)
