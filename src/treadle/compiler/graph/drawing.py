"""A graph in Graphviz's language. Colours tell the families of primitives apart.

Single constants are written into the boxes that use them, where they are easier to read.
"""

from __future__ import annotations

import dataclasses
import html
import os
import string

from treadle.compiler.graph.nodes import Graph, Input, Node
from treadle.core import primitives as p

_FILLS: list[tuple[tuple[type[p.Primitive], ...], str]] = [
    ((Input,), "#d3e5f7"),
    ((p.Contract,), "#fbd5a5"),
    ((p.Reduce, p.Scan, p.ArgSort), "#fdf0b8"),
    ((p.Gather, p.Scatter, p.Update, p.Concatenate), "#e5daf3"),
    ((p.Require,), "#f8d3d3"),
    ((p.Elementwise,), "#f0f2f4"),
    ((p.Primitive,), "#ffffff"),
]
_END_FILL = "#cdebd3"
_HEADER = """digraph {
  graph [nodesep=0.25, ranksep=0.28, pad=0.2];
  node [shape=box, style="rounded,filled", color="#8c959f", margin="0.1,0.05", height=0.3,
        fontname="Helvetica", fontsize=11];
  edge [color="#6e7781", arrowsize=0.6, fontcolor="#57606a", fontname="Helvetica", fontsize=9];"""
_COMMUTATIVE = (p.Add, p.Multiply, p.Maximum, p.Minimum, p.Equal, p.And, p.Or, p.Xor, p.Require)


def dot(graph: Graph) -> str:
    """The graph as source for Graphviz's `dot`."""
    ends = {f"output {i}": node for i, node in enumerate(graph.outputs)}
    ends |= {f"store to input {i}": node for i, node in graph.stores.items()}
    at_ends = set(ends.values())
    drawn = [node for node in graph.nodes if node in at_ends or _number(node) is None]
    numbers = {node: number for number, node in enumerate(drawn)}
    lines = [_HEADER]
    for node, number in numbers.items():
        fill = next(fill for kinds, fill in _FILLS if isinstance(node.primitive, kinds))
        details = [str(node.type)]
        if not isinstance(node.primitive, p.View) and node.operands and node.source:
            details.append(os.path.basename(node.source))
        lines.append(_box(str(number), fill, _title(node), details))
        arrows = [(i, x) for i, x in enumerate(node.operands) if _number(x) is None]
        is_ordered = len(arrows) > 1 and not isinstance(node.primitive, _COMMUTATIVE)
        for position, operand in arrows:
            label = f' [label=" {position + 1}"]' if is_ordered else ""
            lines.append(f"  {numbers[operand]} -> {number}{label};")
    for number, (name, node) in enumerate(ends.items()):
        lines += [_box(f"end{number}", _END_FILL, name, []), f"  {numbers[node]} -> end{number};"]
    return "\n".join([*lines, "}\n"])


def _number(node: Node) -> str | None:
    """The text of a node that is a single constant, or else None."""
    if isinstance(node.primitive, p.Constant) and node.type.size == 1:
        value = node.primitive.array.item()
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    return None


def _title(node: Node) -> str:
    """The primitive, those of its parameters that its type does not show, and its constants."""
    numbers = list(map(_number, node.operands))
    constants = f"({', '.join(text or '·' for text in numbers)})" if any(numbers) else ""
    match primitive := node.primitive:
        case Input(position):
            return f"input {position}"
        case p.Constant():
            return _number(node) or "Constant"
        case p.Require(error):
            return f"Require, or {error.__name__}"
    return f"{type(primitive).__name__}{constants} {_parameters(primitive)}".rstrip()


def _parameters(primitive: p.Primitive) -> str:
    match primitive:
        case p.Cast() | p.Reshape() | p.Expand() | p.Iota():
            return ""
        case p.Contract(left, right, result):
            letters = dict(zip(dict.fromkeys(left + right), string.ascii_letters * 3))
            x, y, z = ("".join(map(letters.__getitem__, term)) for term in (left, right, result))
            return f"{x},{y} → {z}"
        case p.Reduce(combine, axes):
            return f"{combine.value} over {', '.join(map(str, axes))}"
        case p.Slice(ranges):
            bounds = (f"{r.start}:{r.stop}" + (f":{r.step}" if r.step != 1 else "") for r in ranges)
            return f"[{', '.join(bounds)}]"
        case p.Update(view, combine):
            return f"{combine.value} in {type(view).__name__} {_parameters(view)}"
    fields = dataclasses.asdict(primitive)
    return ", ".join(f"{name}={value!r}" for name, value in fields.items())


def _box(name: str, fill: str, title: str, details: list[str]) -> str:
    small = f'<br/><font point-size="8" color="#57606a">{_text("  ".join(details))}</font>'
    return f'  {name} [fillcolor="{fill}", label=<{_text(title)}{small if details else ""}>];'


def _text(text: str) -> str:
    """Escapes text, such as a file's name, so that Graphviz finds no markup or backslash in it."""
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return html.escape(printable).replace("\\", "\\\\")
