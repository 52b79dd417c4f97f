"""LLVM values that know their dtype, so that code which emits a formula reads like the formula.

Each operator is one instruction with LLVM's meaning: floats round once and are never fused or
reordered, integers wrap, and an oversized shift is undefined. `elementwise` builds NumPy's
meaning on top. A Python number next to a `Value` becomes a constant of its type.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from treadle.compiler.codegen.builder import TextBuilder
from treadle.core.kinds import is_float

Operand: TypeAlias = "Value | float"

BOOL, INT32, FLOAT32 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.float32)


@dataclass(slots=True, eq=False)
class Value:
    """`lanes` elements of `dtype`. One lane is a plain scalar, and a boolean is one bit.

    A bfloat16 is held as the float32 of the same number; see `bfloat16`.
    """

    builder: TextBuilder
    llvm: ir.Value
    dtype: np.dtype[Any]
    lanes: int

    def like(self, other: Operand) -> Value:
        """`other` as a `Value`: a number becomes a constant of this dtype and these lanes."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, other, self.dtype, self.lanes)

    def holding(self, llvm: ir.Value, dtype: DTypeLike | None = None) -> Value:
        """Wraps `llvm` as a `Value` with these lanes, and this dtype unless another is given."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return Value(self.builder, llvm, dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        """A scalar in every lane. A value that already has those lanes is returned as it is."""
        if lanes == self.lanes:
            return self
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.llvm, ir.Constant):
            return Value(self.builder, _Literal(vector, f"splat ({self.llvm})"), self.dtype, lanes)
        return Value(self.builder, self.builder.splat(self.llvm, vector), self.dtype, lanes)

    # Conversions.

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as another dtype of the same size."""
        target = llvm_type(np.dtype(dtype), self.lanes)
        return self.holding(self.builder.bitcast(self.llvm, target), dtype)

    def bits(self) -> Value:
        """The same bits as a signed integer."""
        return self.view(f"i{self.dtype.itemsize}")

    def astype(self, dtype: DTypeLike) -> Value:
        """Converts to `dtype`. A float must be within the range of an integer dtype."""
        source, target, builder = self.dtype, np.dtype(dtype), self.builder
        if target == source:
            return self
        if target == BOOL:
            return ~self.equals(0)
        signed = source.kind == "i"
        narrows = target.itemsize < source.itemsize
        if source.kind == "f" and target.kind == "f":
            convert = builder.fptrunc if narrows else builder.fpext
        elif source.kind == "f":
            convert = builder.fptosi if target.kind == "i" else builder.fptoui
        elif target.kind == "f":
            convert = builder.sitofp if signed else builder.uitofp
        else:
            convert = builder.trunc if narrows else builder.sext if signed else builder.zext
        return self.holding(convert(self.llvm, llvm_type(target, self.lanes)), target)

    # Arithmetic.

    def _binary(self, instruction: str, other: Operand) -> Value:
        return self.holding(getattr(self.builder, instruction)(self.llvm, self.like(other).llvm))

    def __add__(self, other: Operand) -> Value:
        return self._binary("fadd" if self.dtype.kind == "f" else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("fsub" if self.dtype.kind == "f" else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("fmul" if self.dtype.kind == "f" else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """As in C, an integer quotient is rounded towards zero."""
        return self._binary({"f": "fdiv", "i": "sdiv", "u": "udiv"}[self.dtype.kind], other)

    def __mod__(self, other: Operand) -> Value:
        """The remainder of integers, with the dividend's sign."""
        return self._binary({"i": "srem", "u": "urem"}[self.dtype.kind], other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.holding(self.builder.fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return call("fabs", self)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    # Bits.

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ (-1 if self.dtype.kind == "i" else np.invert(self.dtype.type(0)))

    def __lshift__(self, count: Operand) -> Value:
        return self._binary("shl", count)

    def __rshift__(self, count: Operand) -> Value:
        return self._binary("ashr" if self.dtype.kind == "i" else "lshr", count)

    # Comparisons, which are false of NaN.

    def _compare(self, relation: str, other: Operand) -> Value:
        if self.dtype.kind == "f":
            compare = self.builder.fcmp_ordered
        elif self.dtype.kind == "i":
            compare = self.builder.icmp_signed
        else:
            compare = self.builder.icmp_unsigned
        return self.holding(compare(relation, self.llvm, self.like(other).llvm), BOOL)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        """Elementwise `==`. The operator itself compares identity, so values can be dict keys."""
        return self._compare("==", other)

    def is_nan(self) -> Value:
        return self.holding(self.builder.fcmp_unordered("uno", self.llvm, self.llvm), BOOL)

    def any(self) -> Value:
        """Whether some lane of a boolean is set, as a scalar."""
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{suffix(self.llvm.type)}"
        found = intrinsic(self.builder, name, llvm_type(BOOL), [self.llvm])
        return Value(self.builder, found, BOOL, 1)


@functools.cache
def llvm_type(dtype: np.dtype[Any], lanes: int = 1) -> ir.Type:
    """The LLVM type that holds `lanes` elements of `dtype` in a register."""
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    if is_float(dtype):
        return ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


def constant(builder: ir.IRBuilder, number: float, dtype: np.dtype[Any], lanes: int = 1) -> Value:
    """`number` rounded to `dtype`, in every lane."""
    return Value(builder, _constant(number, math.copysign(1, number), dtype, lanes), dtype, lanes)


@functools.lru_cache(maxsize=4096)
def _constant(number: float, sign: float, dtype: np.dtype[Any], lanes: int) -> ir.Constant:
    """The cached LLVM constant. `sign` keeps the two zeros apart in the cache."""
    if lanes > 1:
        return _Literal(llvm_type(dtype, lanes), f"splat ({_constant(number, sign, dtype, 1)})")
    if not is_float(dtype):
        return ir.Constant(llvm_type(dtype), int(bool(number) if dtype == BOOL else number))
    # LLVM spells floats of either size with the bits of a double.
    with np.errstate(over="ignore"):
        return _Literal(llvm_type(dtype), "0x" + struct.pack(">d", dtype.type(number)).hex())


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """LLVM's `select`. Either choice may be a number, but not both."""
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value)
    choices = model.like(if_true).llvm, model.like(if_false).llvm
    return model.holding(model.builder.select(condition.llvm, *choices))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c` of floats, rounded once wherever the target has the instruction."""
    return call("fmuladd", a, b, c)


def exact_fma(a: Value, b: Operand, c: Operand) -> Value:
    """`fma` where the product must not be rounded. Without the instruction it is far slower."""
    return call("fma", a, b, c)


# The intrinsics that need no maths library. Calling any other would crash the process.
INSTRUCTIONS = {"ceil", "copysign", "fabs", "floor", "fma", "fmuladd", "roundeven", "sqrt", "trunc"}


def call(name: str, first: Value, *others: Operand) -> Value:
    """The intrinsic `llvm.<name>`, whose operands and result all have the type of `first`.

    It raises `ValueError` for a name outside `INSTRUCTIONS`. Any other intrinsic might become a
    call to a maths library, which compiled code does not have.
    """
    if name not in INSTRUCTIONS:
        raise ValueError(f"llvm.{name} is not known to become an instruction; see INSTRUCTIONS")
    arguments = [first.llvm, *(first.like(other).llvm for other in others)]
    full_name = f"llvm.{name}.{suffix(first.llvm.type)}"
    return first.holding(intrinsic(first.builder, full_name, first.llvm.type, arguments))


def intrinsic(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, args: Sequence[ir.Value]
) -> ir.Value:
    """Calls the intrinsic with this complete name, declaring it on first use."""
    declared = builder.module.globals
    if name not in declared:
        declared[name] = _declaration(name, return_type, *[argument.type for argument in args])
    return builder.call(declared[name], args)


class _Declaration(ir.Function):  # type: ignore[misc]
    """One that all modules share, since llvmlite is slow to make and to print a function."""

    def __init__(self, name: str, signature: ir.FunctionType) -> None:
        super().__init__(ir.Module(), signature, name)
        self.text = super().__str__()

    def __str__(self) -> str:
        return self.text


@functools.cache
def _declaration(name: str, return_type: ir.Type, *arguments: ir.Type) -> _Declaration:
    return _Declaration(name, ir.FunctionType(return_type, arguments))


def suffix(type_: ir.Type) -> str:
    """How a type is spelled in an intrinsic's name, such as `v16f32`."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{suffix(type_.element)}"
    return type_.intrinsic_name


class _Literal(ir.Constant):  # type: ignore[misc]
    """A constant given as text, because llvmlite would build and print a vector lane by lane."""

    def __init__(self, type_: ir.Type, text: str) -> None:
        self.type = type_
        self.constant = text

    def _get_reference(self) -> str:
        return self.constant
