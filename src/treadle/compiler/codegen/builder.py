"""An IR builder that writes the commonest instructions straight as text.

llvmlite makes each instruction a checked object with a unique name, and prints it later, which
takes half as long as LLVM does to compile it. LLVM's parser checks the types anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq"}
_BIT = ir.IntType(1)


class _Line(ir.Value):  # type: ignore[misc]
    """An instruction's result, in a form that llvmlite's instructions accept."""

    def __init__(self, type_: ir.Type, name: str) -> None:
        self.type, self.reference, self.typed = type_, name, f"{type_} {name}"

    def get_reference(self) -> str:
        return self.reference


class _Phi(_Line):
    """A phi instruction. It stays an object in its block, since a loop adds to it later."""

    incoming = ""

    def add_incoming(self, value: ir.Value, block: ir.Block) -> None:
        self.incoming += f", [{value.get_reference()}, {block.get_reference()}]"

    def __str__(self) -> str:
        return f"{self.reference} = phi {self.type}{self.incoming[1:]}"


def _typed(x: ir.Value) -> str:
    """An operand's type and name. They are kept on it, since constants are used again and again."""
    if (text := getattr(x, "typed", None)) is None:
        text = x.typed = f"{x.type} {x.get_reference()}"
    return text


def _binary(opcode: str) -> Callable[[TextBuilder, ir.Value, ir.Value], ir.Value]:
    def method(self: TextBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.line(x.type, f"{opcode} {_typed(x)}, {y.get_reference()}")

    return method


def _conversion(opcode: str) -> Callable[[TextBuilder, ir.Value, ir.Type], ir.Value]:
    def method(self: TextBuilder, x: ir.Value, type_: ir.Type) -> ir.Value:
        return x if x.type == type_ else self.line(type_, f"{opcode} {_typed(x)} to {type_}")

    return method


@functools.cache
def _vector_type(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _comparison(opcode: str) -> Callable[[TextBuilder, str, ir.Value, ir.Value], ir.Value]:
    def method(self: TextBuilder, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
        test = "icmp eq" if relation == "==" and "icmp" in opcode else opcode + _RELATIONS[relation]
        result = _vector_type(_BIT, x.type.count) if type(x.type) is ir.VectorType else _BIT
        return self.line(result, f"{test} {_typed(x)}, {y.get_reference()}")

    return method


class TextBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Its methods take the operands that llvmlite's do, but no names or flags."""

    _lines = 0

    def line(self, type_: ir.Type, text: str) -> ir.Value:
        self._lines += 1
        name = f"%_{self._lines}"
        self._block.instructions.insert(self._anchor, f"{name} = {text}")
        self._anchor += 1
        return _Line(type_, name)

    def _put(self, instruction: object) -> None:
        """A block only prints its instructions, so text will do."""
        self._block.instructions.insert(self._anchor, instruction)
        self._anchor += 1

    def phi(self, type_: ir.Type) -> ir.Value:
        self._lines += 1
        self._put(phi := _Phi(type_, f"%_{self._lines}"))
        return phi

    add, sub, mul = map(_binary, ("add", "sub", "mul"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_, xor, shl, ashr, lshr = map(_binary, ("and", "or", "xor", "shl", "ashr", "lshr"))
    icmp_signed, icmp_unsigned, fcmp_ordered = map(_comparison, ("icmp s", "icmp u", "fcmp o"))
    sext, zext, trunc = map(_conversion, ("sext", "zext", "trunc"))
    fpext, fptrunc, bitcast = map(_conversion, ("fpext", "fptrunc", "bitcast"))

    def select(self, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.line(x.type, f"select {_typed(condition)}, {_typed(x)}, {_typed(y)}")

    def insert_element(self, vector: ir.Value, x: ir.Value, lane: ir.Value) -> ir.Value:
        operands = f"{_typed(vector)}, {_typed(x)}, {_typed(lane)}"
        return self.line(vector.type, f"insertelement {operands}")

    def extract_element(self, vector: ir.Value, lane: ir.Value) -> ir.Value:
        return self.line(vector.type.element, f"extractelement {_typed(vector)}, {_typed(lane)}")

    def shuffle_vector(self, x: ir.Value, y: ir.Value, order: ir.Value) -> ir.Value:
        result = x.type
        if order.type.count != result.count:
            result = _vector_type(result.element, order.type.count)
        return self.line(result, f"shufflevector {_typed(x)}, {_typed(y)}, {_typed(order)}")

    def gep(self, pointer: ir.Value, indices: Sequence[ir.Value], source_etype: Any = None) -> Any:
        if source_etype is None:
            return super().gep(pointer, indices)
        (index,) = indices
        result = pointer.type
        if type(index.type) is ir.VectorType:
            result = _vector_type(ir.PointerType(), index.type.count)
        operands = f"{source_etype}, {_typed(pointer)}, {_typed(index)}"
        return self.line(result, f"getelementptr {operands}")

    def offset(self, pointer: ir.Value, nbytes: int) -> ir.Value:
        """`pointer` plus a constant number of bytes."""
        return self.line(pointer.type, f"getelementptr i8, {_typed(pointer)}, i64 {nbytes}")

    def splat(self, x: ir.Value, vector: ir.Type) -> ir.Value:
        """A vector of this type, with `x` in every lane."""
        first = self.line(vector, f"insertelement {vector} poison, {_typed(x)}, i32 0")
        order = f"<{vector.count} x i32> zeroinitializer"
        return self.line(vector, f"shufflevector {first.typed}, {vector} poison, {order}")

    def load(self, pointer: ir.Value, align: int | None = None, typ: Any = None) -> ir.Value:
        if typ is None or align is None:
            return super().load(pointer, align=align, typ=typ)
        return self.line(typ, f"load {typ}, {_typed(pointer)}, align {align}")

    def store(self, x: ir.Value, pointer: ir.Value, align: int | None = None) -> Any:
        if align is None:
            return super().store(x, pointer)
        return self._put(f"store {_typed(x)}, {_typed(pointer)}, align {align}")

    def call(self, function: ir.Value, arguments: Sequence[ir.Value]) -> ir.Value:
        result, listed = function.function_type.return_type, ", ".join(map(_typed, arguments))
        text = f"call {result} {function.get_reference()}({listed})"
        return self._put(text) if type(result) is ir.VoidType else self.line(result, text)
