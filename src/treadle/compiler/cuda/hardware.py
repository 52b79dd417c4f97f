"""What a kernel needs of the GPU beyond plain LLVM: indices, barriers, shuffles and atomics."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import elementwise
from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import BYTE, I32
from treadle.compiler.codegen.values import BOOL, Value, constant, intrinsic
from treadle.compiler.loops.kernels import Write
from treadle.compiler.loops.nests import COMBINERS
from treadle.core.primitives import Combine

WARP_BITS, BLOCK_BITS = 5, 8
WARP, THREADS = 1 << WARP_BITS, 1 << BLOCK_BITS  # Even at 255 registers each, a block fits.
SHARED_BYTES = 48 << 10  # What every GPU gives a block without being asked for more.
SECTOR = 8  # How many float32 values global memory serves at once.

GLOBAL, SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)
INT32 = np.dtype(np.int32)


def thread_number(builder: ir.IRBuilder) -> Value:
    """`threadIdx.x`."""
    return Value(builder, intrinsic(builder, "llvm.nvvm.read.ptx.sreg.tid.x", I32, []), INT32, 1)


def block_number(builder: ir.IRBuilder) -> Value:
    """`blockIdx.x`."""
    return Value(builder, intrinsic(builder, "llvm.nvvm.read.ptx.sreg.ctaid.x", I32, []), INT32, 1)


def barrier(builder: ir.IRBuilder) -> None:
    """Waits for every thread of the block, and for what they have written."""
    intrinsic(builder, "llvm.nvvm.barrier.cta.sync.aligned.all", ir.VoidType(), [I32(0)])


def exchange(value: Value, bit: int) -> Value:
    """A butterfly shuffle: `value` as the thread whose number differs in `bit` has it.

    The whole warp must take part.
    """
    if value.dtype.kind == "f":
        return exchange(value.bits(), bit).view(value.dtype)
    if value.dtype.itemsize == 8:
        low, high = (exchange(x.astype("u4"), bit).astype("i8") for x in (value, value >> 32))
        return high << 32 | low
    arguments = [I32(-1), value.astype(INT32).llvm, I32(1 << bit), I32(WARP - 1)]
    other = intrinsic(value.builder, "llvm.nvvm.shfl.sync.bfly.i32", I32, arguments)
    return value.holding(other, INT32).astype(value.dtype)


def commit(write: Write, value: Value, pointer: ir.Value) -> None:
    """Stores `value`, or combines it into memory that no other thread writes."""
    if write.combine is not Combine.SET and not write.fresh:
        old = code.load(value.builder, pointer, value.dtype)
        value = elementwise.emit(COMBINERS[write.combine], [old, value])
    code.store(value, pointer)


def combine_atomically(combine: Combine, value: Value, pointer: ir.Value) -> None:
    """Combines `value` into memory that other threads may be writing too."""
    builder, dtype = value.builder, value.dtype
    if combine is Combine.ADD and dtype != BOOL:
        builder.atomic_rmw("fadd" if dtype.kind == "f" else "add", pointer, value.llvm, "monotonic")
    elif combine in (Combine.MAX, Combine.MIN) and dtype.kind == "i":
        builder.atomic_rmw(combine.value, pointer, value.llvm, "monotonic")
    else:
        _compare_and_swap(combine, value, pointer)


def _compare_and_swap(combine: Combine, value: Value, pointer: ir.Value) -> None:
    builder, dtype = value.builder, value.dtype

    def attempt(carried: list[Value]) -> tuple[list[Value], Value]:
        (seen,) = carried
        old = seen.astype(BOOL) if dtype == BOOL else seen.view(dtype)
        new = elementwise.emit(COMBINERS[combine], [old, value])
        bits = new.astype(BYTE) if dtype == BOOL else new.bits()
        outcome = builder.cmpxchg(pointer, seen.llvm, bits.llvm, "monotonic")
        found = seen.holding(builder.extract_value(outcome, 0))
        return [found], ~found.equals(seen)

    # It starts from a guess, since a plain load would race with the other threads' atomics.
    code.loop([constant(builder, 0, np.dtype(f"i{dtype.itemsize}"))], attempt)
