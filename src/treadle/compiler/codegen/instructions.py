"""Loops, branches and memory accesses in LLVM IR, on top of `Value`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from treadle.compiler.codegen import bfloat16
from treadle.compiler.codegen.builder import TextBuilder
from treadle.compiler.codegen.values import BOOL, Value, constant, intrinsic, llvm_type, suffix
from treadle.core.kinds import is_bfloat16

INT64, BYTE = np.dtype(np.int64), np.dtype(np.uint8)
POINTER, I64, I32, I8 = ir.PointerType(), ir.IntType(64), ir.IntType(32), ir.IntType(8)


def define(
    module: ir.Module, name: str, signature: ir.FunctionType
) -> tuple[ir.IRBuilder, list[Any]]:
    """Starts a function, and gives its builder and arguments.

    A 64-bit integer comes as a `Value`.
    """
    function = ir.Function(module, signature, name)
    function.attributes.add("noinline")
    function.attributes.add("nounwind")
    builder = TextBuilder(function.append_basic_block())
    return builder, [Value(builder, a, INT64, 1) if a.type == I64 else a for a in function.args]


def integer(builder: ir.IRBuilder, number: int) -> Value:
    """A 64-bit constant."""
    return constant(builder, number, INT64)


def vector_of(builder: ir.IRBuilder, numbers: Sequence[int], dtype: np.dtype[Any]) -> Value:
    """A constant vector of these integers."""
    literal = _vector(tuple(map(int, numbers)), llvm_type(dtype))
    return Value(builder, literal, dtype, len(numbers))


@functools.lru_cache(maxsize=1024)
def _vector(numbers: tuple[int, ...], element: ir.Type) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(numbers)), list(numbers))


def mask_of(bits: Value, lanes: int) -> Value:
    """The low bits of an integer, one in each lane."""
    builder = bits.builder
    low = builder.trunc(bits.llvm, ir.IntType(lanes))
    return Value(builder, builder.bitcast(low, llvm_type(BOOL, lanes)), BOOL, lanes)


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    """LLVM's `shufflevector`: the lanes `order` of the two vectors laid end to end."""
    picked = first.builder.shuffle_vector(first.llvm, second.llvm, _vector(tuple(order), I32))
    return Value(first.builder, picked, first.dtype, len(order))


def loop(
    carried: Sequence[Value], body: Callable[[list[Value]], tuple[Sequence[Value], Value]]
) -> list[Value]:
    """Emits a do-while loop, and gives the last of its loop-carried values.

    `body` takes those values, and gives their next ones and whether to go round again.
    """
    builder = carried[0].builder
    entry, start = builder.block, builder.append_basic_block()
    builder.branch(start)
    builder.position_at_end(start)
    current = [value.holding(builder.phi(value.llvm.type)) for value in carried]
    updated, again = body(current)
    for phi, first, later in zip(current, carried, updated):
        phi.llvm.add_incoming(first.llvm, entry)
        phi.llvm.add_incoming(later.llvm, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(again.llvm, start, after)
    builder.position_at_end(after)
    return list(updated)


def repeat(
    start: Value,
    stop: Value | int,
    step: Value | int,
    carried: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value] | None],
    is_opaque: bool = False,
) -> list[Value]:
    """Emits a loop over `range(start, stop, step)`, which must not be empty.

    `body` takes the counter and the loop-carried values, and gives their next ones. `is_opaque`
    hides the counter from LLVM's strength reduction.
    """

    def iteration(values: list[Value]) -> tuple[list[Value], Value]:
        counter, *rest = values
        updated = body(counter, rest) or ()
        following = counter + step
        if is_opaque:
            same = intrinsic(start.builder, "llvm.expect.i64", I64, [following.llvm, I64(0)])
            following = following.holding(same)
        return [following, *updated], following < stop

    return loop([start, *carried], iteration)[1:]


def when(
    condition: Value, carried: Sequence[Value], body: Callable[[], Sequence[Value] | None]
) -> list[Value]:
    """Emits an `if`.

    It gives the values of `body` if `condition` holds, and otherwise `carried`.
    """
    builder = condition.builder
    skipped = builder.block
    with builder.if_then(condition.llvm):
        updated = body() or ()
        taken = builder.block
    merged = [value.holding(builder.phi(value.llvm.type)) for value in carried]
    for phi, old, new in zip(merged, carried, updated):
        phi.llvm.add_incoming(old.llvm, skipped)
        phi.llvm.add_incoming(new.llvm, taken)
    return merged


def either(
    condition: Value,
    if_true: Callable[[], Sequence[Value] | None],
    if_false: Callable[[], Sequence[Value] | None],
) -> list[Value]:
    """Emits an `if` with an `else`, and gives the values of the branch that is taken."""
    builder, arms = condition.builder, []
    with builder.if_else(condition.llvm) as branches:
        for branch, body in zip(branches, (if_true, if_false)):
            with branch:
                arms.append((body() or (), builder.block))
    merged = [value.holding(builder.phi(value.llvm.type)) for value in arms[0][0]]
    for values, block in arms:
        for phi, value in zip(merged, values):
            phi.llvm.add_incoming(value.llvm, block)
    return merged


def advance(builder: ir.IRBuilder, pointer: ir.Value, by: Value | int) -> ir.Value:
    """`pointer` plus `by` bytes. A vector of distances gives a vector of pointers."""
    if isinstance(by, int):
        return builder.offset(pointer, by) if by else pointer
    return builder.gep(pointer, [by.llvm], source_etype=I8)


def load(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    dtype: np.dtype[Any] = INT64,
    lanes: int = 1,
    mask: Value | None = None,
) -> Value:
    """Emits a load, or for a vector of pointers a gather.

    Lanes outside `mask` read nothing: zero.
    """
    if dtype == BOOL:
        return load(builder, pointer, BYTE, lanes, mask).astype(BOOL)
    if is_bfloat16(dtype):
        return bfloat16.from_stored(load(builder, pointer, bfloat16.STORED, lanes, mask))
    type_ = llvm_type(dtype, lanes)
    if mask is None:
        return Value(builder, builder.load(pointer, align=dtype.itemsize, typ=type_), dtype, lanes)
    name = _masked(pointer, type_, "load", "gather")
    arguments = [pointer, I32(1), mask.llvm, constant(builder, 0, dtype, lanes).llvm]
    return Value(builder, intrinsic(builder, name, type_, arguments), dtype, lanes)


def store(value: Value, pointer: ir.Value, mask: Value | None = None) -> None:
    """Emits a store, or for a vector of pointers a scatter. Lanes outside `mask` write nothing."""
    if value.dtype == BOOL:
        value = value.astype(BYTE)
    elif is_bfloat16(value.dtype):
        value = bfloat16.to_stored(value)
    if _is_first_lane_alone(mask) and not isinstance(pointer.type, ir.VectorType):
        # LLVM makes a plain store of this itself, but too wide a one if the value was narrowed.
        first = value.builder.extract_element(value.llvm, I32(0))
        value, mask = Value(value.builder, first, value.dtype, 1), None
    if mask is None:
        value.builder.store(value.llvm, pointer, align=value.dtype.itemsize)
    else:
        name = _masked(pointer, value.llvm.type, "store", "scatter")
        intrinsic(value.builder, name, ir.VoidType(), [value.llvm, pointer, I32(1), mask.llvm])


def _is_first_lane_alone(mask: Value | None) -> bool:
    if mask is None:
        return False
    first = vector_of(mask.builder, [i == 0 for i in range(mask.lanes)], BOOL)
    return isinstance(mask.llvm, ir.Constant) and mask.llvm == first.llvm


def clear(builder: ir.IRBuilder, pointer: ir.Value, nbytes: Value) -> None:
    """Emits a `memset` to zero."""
    zero, is_volatile = I8(0), ir.IntType(1)(0)
    intrinsic(
        builder, "llvm.memset.p0.i64", ir.VoidType(), [pointer, zero, nbytes.llvm, is_volatile]
    )


def prefetch(builder: ir.IRBuilder, pointer: ir.Value, *, to_write: bool) -> None:
    """Emits a prefetch into the L1 cache."""
    write, into_l1, data = I32(int(to_write)), I32(3), I32(1)
    intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, write, into_l1, data])


def _masked(pointer: ir.Value, type_: ir.Type, contiguous: str, scattered: str) -> str:
    """The name of the masked intrinsic for one pointer, or for a vector of them."""
    if isinstance(pointer.type, ir.VectorType):
        return f"llvm.masked.{scattered}.{suffix(type_)}.v{type_.count}p0"
    return f"llvm.masked.{contiguous}.{suffix(type_)}.p0"
