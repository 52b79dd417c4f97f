"""An IR builder that writes the commonest instructions straight as text.

llvmlite makes each instruction a checked object with a unique name, and prints it later, which
takes half as long as LLVM does to compile it. LLVM's parser checks the types anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq"}


class _Line(ir.Value):  # type: ignore[misc]
    """An instruction, in a form that llvmlite's blocks and other instructions accept."""

    def __init__(self, type_: ir.Type, name: str, text: str) -> None:
        self.type, self.name, self.text = type_, name, text

    def get_reference(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.text


def _typed(x: ir.Value) -> str:
    return f"{x.type} {x.get_reference()}"


def _binary(opcode: str) -> Callable[[TextBuilder, ir.Value, ir.Value], ir.Value]:
    def method(self: TextBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.line(x.type, f"{opcode} {x.type} {x.get_reference()}, {y.get_reference()}")

    return method


def _comparison(opcode: str) -> Callable[[TextBuilder, str, ir.Value, ir.Value], ir.Value]:
    def method(self: TextBuilder, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
        test = "icmp eq" if relation == "==" and "icmp" in opcode else opcode + _RELATIONS[relation]
        result = ir.IntType(1)
        if isinstance(x.type, ir.VectorType):
            result = ir.VectorType(result, x.type.count)
        return self.line(result, f"{test} {_typed(x)}, {y.get_reference()}")

    return method


class TextBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Its methods take the operands that llvmlite's do, but no names or flags."""

    _lines = 0

    def line(self, type_: ir.Type, text: str) -> ir.Value:
        self._lines += 1
        name = f'%"{self._lines}"'
        line = _Line(type_, name, text if isinstance(type_, ir.VoidType) else f"{name} = {text}")
        self._insert(line)
        return line

    add, sub, mul = map(_binary, ("add", "sub", "mul"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_, xor, shl, ashr, lshr = map(_binary, ("and", "or", "xor", "shl", "ashr", "lshr"))
    icmp_signed, icmp_unsigned, fcmp_ordered = map(_comparison, ("icmp s", "icmp u", "fcmp o"))

    def select(self, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.line(x.type, f"select {_typed(condition)}, {_typed(x)}, {_typed(y)}")

    def insert_element(self, vector: ir.Value, x: ir.Value, lane: ir.Value) -> ir.Value:
        operands = f"{_typed(vector)}, {_typed(x)}, {_typed(lane)}"
        return self.line(vector.type, f"insertelement {operands}")

    def shuffle_vector(self, x: ir.Value, y: ir.Value, order: ir.Value) -> ir.Value:
        result = ir.VectorType(x.type.element, order.type.count)
        return self.line(result, f"shufflevector {_typed(x)}, {_typed(y)}, {_typed(order)}")

    def gep(self, pointer: ir.Value, indices: Sequence[ir.Value], source_etype: Any = None) -> Any:
        if source_etype is None:
            return super().gep(pointer, indices)
        operands = ", ".join(map(_typed, (pointer, *indices)))
        return self.line(pointer.type, f"getelementptr {source_etype}, {operands}")

    def load(self, pointer: ir.Value, align: int | None = None, typ: Any = None) -> ir.Value:
        if typ is None or align is None:
            return super().load(pointer, align=align, typ=typ)
        return self.line(typ, f"load {typ}, {_typed(pointer)}, align {align}")

    def store(self, x: ir.Value, pointer: ir.Value, align: int | None = None) -> ir.Value:
        if align is None:
            return super().store(x, pointer)
        return self.line(ir.VoidType(), f"store {_typed(x)}, {_typed(pointer)}, align {align}")

    def call(self, function: ir.Value, arguments: Sequence[ir.Value]) -> ir.Value:
        result, listed = function.function_type.return_type, ", ".join(map(_typed, arguments))
        return self.line(result, f"call {result} {function.get_reference()}({listed})")
