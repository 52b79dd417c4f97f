"""Copies that change which loop is contiguous, a square of vectors at a time.

A square takes long to compile, so extents and strides are all sizes, and one function serves
nearly every transposition of a dtype.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.values import Value, select
from treadle.compiler.loops.kernels import Address, Kernel

USUAL_DEPTH = 4  # Fewer loops than this are padded with some that run once.


class Transposition(NamedTuple):
    itemsize: int
    width: int
    depth: int


class _Level(NamedTuple):
    """A loop's sizes. A square's rows are contiguous in the source, its columns in the target."""

    extent: Any = 1
    step: Any = 1
    source_stride: Any = 0
    target_stride: Any = 0
    counts_rows: Any = 0
    counts_columns: Any = 0


def form_of(kernel: Kernel, width: int) -> tuple[Transposition, list[int]]:
    """The function that a transposing kernel needs, and the sizes to call it with."""
    (read,), (write,) = kernel.operations, kernel.writes
    rows, columns = kernel.lane, kernel.transposed_loop
    assert isinstance(read, Address) and rows is not None and columns is not None
    levels = [_Level()] * (USUAL_DEPTH - len(kernel.extents))
    for loop, extent in enumerate(kernel.extents):
        strides = read.strides[loop], write.address.strides[loop]
        step = width if loop in (rows, columns) else 1
        levels.append(_Level(extent, step, *strides, int(loop == rows), int(loop == columns)))
    sizes = [read.strides[rows], write.address.strides[columns]]
    sizes += [size for level in levels for size in level]
    return Transposition(read.dtype.itemsize, width, len(levels)), sizes


def transpose(
    form: Transposition, sizes: Iterator[Value], source: ir.Value, target: ir.Value
) -> None:
    source_step, target_step = next(sizes), next(sizes)
    builder, zero = source_step.builder, source_step.like(0)

    def nest(depth: int, source: ir.Value, target: ir.Value, height: Value, length: Value) -> None:
        if depth == form.depth:
            _square(form, _Lines(source, source_step, height), _Lines(target, target_step, length))
            return
        level = _Level(*(next(sizes) for _ in _Level._fields))

        def inside(counter: Value, _: object) -> None:
            left = level.extent - counter
            nest(
                depth + 1,
                code.advance(builder, source, counter * level.source_stride),
                code.advance(builder, target, counter * level.target_stride),
                height + left * level.counts_rows,
                length + left * level.counts_columns,
            )

        code.repeat(zero, level.extent, level.step, [], inside, is_opaque=True)

    nest(0, source, target, zero, zero)


class _Lines(NamedTuple):
    """Where the lines of a square lie. Only the first `left` of them exist."""

    start: ir.Value
    step: Value
    left: Value

    def pointers(self, width: int, is_partial: bool) -> list[ir.Value]:
        """A line that does not exist is taken to be the first."""
        distances = [self.step * number for number in range(1, width)]
        if is_partial:
            distances = [select(self.left > i, x, 0) for i, x in enumerate(distances, 1)]
        return [self.start, *(code.advance(self.step.builder, self.start, x) for x in distances)]

    def mask(self, width: int) -> Value:
        """The lanes that exist in a line of the other side."""
        used = select(self.left < width, self.left, width).astype(np.int32)
        return code.vector_of(self.step.builder, range(width), used.dtype) < used.splat(width)


def _square(form: Transposition, source: _Lines, target: _Lines) -> None:
    itemsize, width, _ = form
    builder = source.step.builder
    dtype: np.dtype[Any] = np.dtype(f"{'f' if itemsize >= 4 else 'i'}{itemsize}")

    def load(mask: Value | None) -> list[Value]:
        pointers = source.pointers(width, is_partial=mask is not None)
        return [code.load(builder, pointer, dtype, width, mask) for pointer in pointers]

    def store(mask: Value | None) -> None:
        pointers = target.pointers(width, is_partial=mask is not None)
        # Backwards, so that the first line is written after those that stand in its place.
        for line, pointer in reversed(list(zip(lines, pointers))):
            code.store(line, pointer, mask)

    is_partial = (source.left < width) | (target.left < width)
    lines = code.either(is_partial, lambda: load(target.mask(width)), lambda: load(None))
    # Each round swaps the off-diagonal blocks of one size, and all the sizes make a transposition.
    for size in (1 << bit for bit in range(width.bit_length() - 1)):
        upper = [width + j - size if j & size else j for j in range(width)]
        lower = [width + j if j & size else j + size for j in range(width)]
        for i in range(width):
            if not i & size:
                pair = lines[i], lines[i + size]
                lines[i], lines[i + size] = code.shuffle(*pair, upper), code.shuffle(*pair, lower)
    code.either(is_partial, lambda: store(source.mask(width)), lambda: store(None))
