"""Nests as text: `t3[a, b] += in0[a, c] * t2[c, b]`."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.compiler.loops.nests import (
    CHUNK,
    Access,
    Apply,
    Axis,
    Buffer,
    Expr,
    Index,
    Literal,
    Lookup,
    Nest,
    Position,
)
from treadle.core import primitives as p
from treadle.core.primitives import Combine

_OPERATORS: dict[type[p.Primitive], str] = {
    p.Add: "+",
    p.Subtract: "-",
    p.Multiply: "*",
    p.Divide: "/",
    p.Less: "<",
    p.LessEqual: "<=",
    p.Equal: "==",
}
_ASSIGNMENTS = {Combine.SET: "=", Combine.ADD: "+=", Combine.MULTIPLY: "*="}


class NestPrinter:
    """Gives a buffer the same name in every nest."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._numbers: dict[Buffer, int] = {}
        self.names: Sequence[str] = ()  # The user's, for the inputs and then the outputs.

    def nest(self, nest: Nest, row_axis: Axis | None = None) -> list[str]:
        """Its loops, with the one that tiles cut marked as rows, and then its statements."""
        names = _variable_names(nest)
        loops = [f"{name}<{v.extent}{' (rows)' * (v is row_axis)}" for v, name in names.items()]
        heading = "NumPy" if nest.on_host else f"for {', '.join(loops)}" if loops else "once"
        return [f"{heading}:", *(f"    {line}" for line in self.statements(nest))]

    def loops(self, nest: Nest, row_axis: Axis | None, rows: int, lane: Axis | None) -> str:
        names = _variable_names(nest)
        ranges = [f"{name}<{rows if v is row_axis else v.extent}" for v, name in names.items()]
        return " ".join(ranges) + (
            f", lanes {names[lane]}" if lane else ", scalar" if names else "scalar"
        )

    def statements(self, nest: Nest) -> list[str]:
        names = _variable_names(nest) | {CHUNK: "chunk"}
        texts: dict[Expr, str] = {}
        shared: list[str] = []
        uses = [x for expr in nest.expressions if isinstance(expr, Apply) for x in expr.operands]
        uses += [statement.value for statement in nest.statements]

        def index(index: Index) -> str:
            terms = [
                ("" if coefficient == 1 else f"{coefficient}*")
                + (texts[axis.value] if isinstance(axis, Lookup) else names.get(axis, ":"))
                for axis, coefficient in index.terms
            ]
            return "+".join(terms + [str(index.offset)] * (index.offset != 0 or not terms))

        def text(expr: Expr) -> str:
            match expr:
                case Access(buffer, indices):
                    return self._name(buffer) + f"[{', '.join(map(index, indices))}]" * bool(
                        indices
                    )
                case Literal():
                    return f"{expr.value:.7g}"
                case Position():
                    return f"({index(expr.index)})"
                case Apply(primitive, operands, dtype):
                    parts = [texts[operand] for operand in operands]
                    if type(primitive) in _OPERATORS:
                        return f"({f' {_OPERATORS[type(primitive)]} '.join(parts)})"
                    name = dtype.name if isinstance(primitive, p.Cast) else type(primitive).__name__
                    return f"{name.lower()}({', '.join(parts)})"

        for expr in nest.expressions:
            texts[expr] = text(expr)
            if isinstance(expr, Apply) and uses.count(expr) > 1:
                shared.append(f"v{len(shared)} = {texts[expr]}")
                texts[expr] = f"v{len(shared) - 1}"
        return shared + [
            f"{text(each.target)} {_ASSIGNMENTS.get(each.combine, f'{each.combine.value}=')} "
            f"{texts[each.value]}"
            for each in nest.statements
        ]

    def _name(self, buffer: Buffer) -> str:
        if buffer.slot is None:
            return f"t{self._numbers.setdefault(buffer, len(self._numbers))}"
        if buffer.slot < len(self.names):
            return self.names[buffer.slot]
        if buffer.slot < self._inputs:
            return f"in{buffer.slot}"
        number = buffer.slot - self._inputs
        return f"out{number}" if number < self._outputs else f"fixed{number - self._outputs}"


def _variable_names(nest: Nest) -> dict[Axis, str]:
    return {v: chr(ord("a") + i) if i < 19 else f"a{i}" for i, v in enumerate(nest.variables)}
