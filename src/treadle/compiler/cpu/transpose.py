"""Copies that change which loop is contiguous, a square of vectors at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen.values import Value, select
from treadle.compiler.cpu import instructions as code
from treadle.compiler.cpu.instructions import I64, POINTER
from treadle.compiler.cpu.kernels import Address, Kernel

_SQUARE = ir.FunctionType(ir.VoidType(), [POINTER, I64, POINTER, I64, I64, I64])


def transpose(
    builder: ir.IRBuilder, kernel: Kernel, width: int, source: ir.Value, target: ir.Value
) -> None:
    (read,), (write,) = kernel.operations, kernel.writes
    rows, columns = kernel.lane, kernel.transposed_loop
    assert isinstance(read, Address) and rows is not None and columns is not None
    zero = code.integer(builder, 0)

    def nest(counters: list[Value]) -> None:
        loop = len(counters)
        if loop < len(kernel.extents):
            step = width if loop in (rows, columns) else 1
            code.repeat(zero, kernel.extents[loop], step, [], lambda i, _: nest([*counters, i]))
            return
        source_at, target_at = (
            code.advance(builder, pointer, sum(map(Value.__mul__, counters, strides), zero))
            for pointer, strides in ((source, read.strides), (target, write.address.strides))
        )
        height, length = (kernel.extents[loop] - counters[loop] for loop in (rows, columns))
        arguments = [source_at, I64(read.strides[rows])]
        arguments += [target_at, I64(write.address.strides[columns]), height.llvm, length.llvm]

        def call(partial: bool) -> None:
            builder.call(_square(builder.module, read.dtype.itemsize, width, partial), arguments)

        sizes = kernel.extents[rows], kernel.extents[columns]
        if min(sizes) < width or not any(size % width for size in sizes):
            call(partial=min(sizes) < width)
            return
        with builder.if_else(((height < width) | (length < width)).llvm) as (edge, inside):
            with edge:
                call(partial=True)
            with inside:
                call(partial=False)

    nest([])


def _square(module: ir.Module, itemsize: int, width: int, partial: bool) -> ir.Function:
    """One function for all of a module's transpositions: a square takes long to compile."""
    name = f"transpose_{itemsize}_{'partial' if partial else 'full'}"
    if name in module.globals:
        return module.globals[name]
    builder, (source, source_step, target, target_step, height, length) = code.define(
        module, name, _SQUARE
    )
    builder.function.linkage = "internal"
    dtype: np.dtype[Any] = np.dtype(f"{'f' if itemsize >= 4 else 'i'}{itemsize}")
    lanes = code.vector_of(builder, range(width), np.dtype(np.int32))

    def mask(line: int, lines: Value, used: Value) -> Value | None:
        if not partial:
            return None
        used = select(lines > line, select(used < width, used, width), 0)
        return lanes < used.astype(np.int32).splat(width)

    vectors = [
        code.load(
            builder,
            code.advance(builder, source, source_step * i),
            dtype,
            width,
            mask(i, height, length),
        )
        for i in range(width)
    ]
    # Each round swaps the off-diagonal blocks of one size, and all the sizes make a transposition.
    for size in (1 << bit for bit in range(width.bit_length() - 1)):
        upper = [width + j - size if j & size else j for j in range(width)]
        lower = [width + j if j & size else j + size for j in range(width)]
        for i in range(width):
            if not i & size:
                pair = vectors[i], vectors[i + size]
                vectors[i], vectors[i + size] = (
                    code.shuffle(*pair, upper),
                    code.shuffle(*pair, lower),
                )
    for i, vector in enumerate(vectors):
        code.store(vector, code.advance(builder, target, target_step * i), mask(i, length, height))
    builder.ret_void()
    return builder.function
