"""Copies that change which loop is contiguous, a square of vectors at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I64, POINTER
from treadle.compiler.codegen.values import Value, select
from treadle.compiler.loops.kernels import Address, Kernel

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

    def line(
        start: ir.Value, step: Value, number: int, lines: Value, used: Value
    ) -> tuple[ir.Value, Value | None]:
        """Where a line of the square is, and which of its lanes exist."""
        if not partial:
            return code.advance(builder, start, step * number), None
        # Even a fully masked access is slow on a page that is not mapped, so it stays on line 0.
        exists = lines > number
        used = select(exists, select(used < width, used, width), 0).astype(np.int32)
        pointer = code.advance(builder, start, select(exists, step * number, 0))
        return pointer, lanes < used.splat(width)

    sources = (line(source, source_step, i, height, length) for i in range(width))
    vectors = [code.load(builder, pointer, dtype, width, mask) for pointer, mask in sources]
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
        code.store(vector, *line(target, target_step, i, length, height))
    builder.ret_void()
    return builder.function
