"""Keeps the C library out of an object file.

LLVM turns an intrinsic that the processor has no instruction for into a call of the C library,
such as `floorf`. Here those intrinsics get definitions in plain arithmetic instead.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.builder import TextBuilder
from treadle.compiler.codegen.floats import exact_sum, exponent_bias, mantissa_bits
from treadle.compiler.codegen.values import Value, call, select
from treadle.deploy.targets import Platform

NEWTON_STEPS = 4  # Each doubles the 4 bits that the first guess of a square root has right.
_HUGE, _HEADROOM = 2.0**1000, 2.0**8  # Above the one, a product is scaled down by the other.


def freestanding_source(module: ir.Module, platform: Platform) -> str:
    """The module's IR, with its own definition of each intrinsic that would need a library."""
    replaced = []
    for intrinsic in [x for x in module.functions if x.name.startswith("llvm.")]:
        operation = intrinsic.name.split(".")[1]
        if operation == "memset":
            _define_clear(_substitute_for(intrinsic, module), platform.target.lanes)
        elif operation in _FORMULAS and _calls_library(str(intrinsic), operation, platform):
            _define(_substitute_for(intrinsic, module), _FORMULAS[operation])
        else:
            continue
        replaced.append(intrinsic.name)

    def source_of(value: ir.GlobalValue) -> str:
        text = str(value)
        for name in replaced:
            text = text.replace(f'@"{name}"', f'@"own.{name}"')
        return text

    kept = [value for value in module.global_values if value.name not in replaced]
    return "\n".join([*map(source_of, kept), *map(str, module.metadata)])


def _substitute_for(intrinsic: ir.Function, module: ir.Module) -> ir.Function:
    function = ir.Function(module, intrinsic.function_type, f"own.{intrinsic.name}")
    function.linkage = "internal"
    function.attributes.add("nounwind")
    return function


@functools.cache
def _calls_library(declaration: str, operation: str, platform: Platform) -> bool:
    found = re.match(r'declare (.*) (@".*?")(\(.*\))', declaration)
    assert found is not None
    type_, name, arguments = found.groups()
    body = f"%y = call {type_} {name}{arguments} ret {type_} %y"
    probe = f"{declaration}\ndefine {type_} @probe{arguments} {{ {body} }}"
    module = llvm.parse_assembly(probe, llvm.create_context())
    module.triple = platform.target.triple
    return operation.encode() in platform.machine().emit_object(module)  # Among its symbols.


def _define(function: ir.Function, formula: Callable[..., Value]) -> None:
    type_ = function.function_type.return_type
    element, lanes = (
        (type_.element, type_.count) if isinstance(type_, ir.VectorType) else (type_, 1)
    )
    dtype = np.dtype(np.float32 if isinstance(element, ir.FloatType) else np.float64)
    builder = TextBuilder(function.append_basic_block())
    builder.ret(formula(*(Value(builder, x, dtype, lanes) for x in function.args)).llvm)


def _define_clear(function: ir.Function, lanes: int) -> None:
    """Kernels use `memset` only to write zeros."""
    builder = TextBuilder(function.append_basic_block())
    start, nbytes = function.args[0], Value(builder, function.args[2], code.INT64, 1)

    def clear(first: Value, end: Value, zeros: Value) -> None:
        def store(at: Value, _: object) -> None:
            code.store(zeros, code.advance(builder, start, at))

        step = zeros.lanes * zeros.dtype.itemsize
        code.when(first < end, [], lambda: code.repeat(first, end, step, [], store))

    zero = nbytes.like(0)
    vector = code.vector_of(builder, [0] * lanes, np.dtype(np.int32))
    in_vectors = nbytes & -(lanes * vector.dtype.itemsize)
    clear(zero, in_vectors, vector)
    clear(in_vectors, nbytes, zero.astype(code.BYTE))
    builder.ret_void()


def _round_to_even(x: Value) -> Value:
    """Floats from `whole` up are one apart, so adding it rounds."""
    whole = 2.0 ** mantissa_bits(x)
    return select(abs(x) < whole, call("copysign", abs(x) + whole - whole, x), x)


def _floor(x: Value) -> Value:
    nearest = _round_to_even(x)
    return select(nearest > x, nearest - 1, nearest)


def _square_root(x: Value) -> Value:
    """By Newton's method, from a guess that halves the exponent. It is within one ulp."""
    scale = 2.0 ** mantissa_bits(x)
    is_tiny = x < float(np.finfo(x.dtype).smallest_normal)
    normal = select(is_tiny, x * (scale * scale), x)
    root = ((normal.bits() >> 1) + (exponent_bias(x) << mantissa_bits(x) - 1)).view(x.dtype)
    for _ in range(NEWTON_STEPS):
        root = root + (normal / root - root) * 0.5
    root = select(is_tiny, root * (1 / scale), root)
    return select((x > 0) & (x < math.inf), root, select(x < 0, math.nan, x))


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    """With an exact product, so the result is exact whenever a float can hold it."""
    if a.dtype == np.float32:
        wide = [x.astype(np.float64) for x in (a, b, c)]
        return (wide[0] * wide[1] + wide[2]).astype(np.float32)
    is_ordered = abs(a) > abs(b)
    large, small = select(is_ordered, a, b), select(is_ordered, b, a)
    scale = select((abs(large) > _HUGE) | (abs(a * b) > _HUGE), a.like(_HEADROOM), 1)
    large, addend = large / scale, c / scale
    (large_head, large_tail), (small_head, small_tail) = _halves(large), _halves(small)
    product = large * small
    lost = large_head * small_head - product + large_head * small_tail + large_tail * small_head
    total, lost_in_sum = exact_sum(product, addend)
    result = (total + (lost_in_sum + (lost + large_tail * small_tail))) * scale
    return select(result.is_nan(), a * b + c, result)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats that add up to `x`, with so few digits that their products are exact."""
    unit = 1 << (mantissa_bits(x) // 2 + 1)
    head = ((x.bits() + unit // 2) & -unit).view(x.dtype)
    return head, x - head


_FORMULAS: dict[str, Callable[..., Value]] = {
    "floor": _floor,
    "fma": _multiply_add,
    "roundeven": _round_to_even,
    "sqrt": _square_root,
}
