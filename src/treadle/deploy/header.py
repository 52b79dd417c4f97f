"""Writes the C header, which is also the export's manual."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterable

import numpy as np

from treadle.compiler.cpu.target import Target
from treadle.compiler.graph import Node
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import Require
from treadle.deploy.interface import Interface, Parameter, Status

WIDTH = 96


def header(interface: Interface, scratch_bytes: int, target: Target, checks: Iterable[Node]) -> str:
    prefix, macro = interface.prefix, interface.prefix.upper()
    processor = _quoted(f"{target.triple}, {target.cpu}")
    sections = [
        _comment(
            f"Exported by treadle for {processor}. Link the object file that was written with this "
            "header. It allocates nothing and keeps nothing between calls, so several threads can "
            "call it at once, each with its own scratch memory, outputs and state."
        ),
        f"#ifndef TREADLE_{prefix}_H\n#define TREADLE_{prefix}_H",
        "#include <stddef.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        _comment(
            "The size of `scratch`, for any number of rows. It needs no alignment or contents."
        )
        + f"\n#define {macro}_SCRATCH_BYTES {scratch_bytes}",
        _rows(interface),
        _sizes(interface),
        _statuses(interface, checks),
        *(_state(interface) if interface.state else []),
        _run(interface),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(filter(None, sections))


def _rows(interface: Interface) -> str:
    if interface.fixed_rows is None:
        return ""
    return (
        _comment(f"`rows` must be exactly this, because {_quoted(interface.why_fixed)}.")
        + f"\n#define {interface.prefix.upper()}_ROWS {interface.fixed_rows}"
    )


def _sizes(interface: Interface) -> str:
    lines = [_comment("The number of elements in each array, or in one row of it.")]
    for each in (*interface.inputs, *interface.outputs):
        name = f"{interface.prefix}_{each.identifier}".upper()
        if each.row_bytes is None:
            lines.append(f"#define {name}_SIZE {each.type.size}")
        else:
            lines.append(f"#define {name}_ROW_SIZE {each.row_bytes // each.type.dtype.itemsize}")
    return "\n".join(lines)


def _statuses(interface: Interface, checks: Iterable[Node]) -> str:
    messages = {x.primitive.message: None for x in checks if isinstance(x.primitive, Require)}
    after = "Outputs are then unspecified"
    after += ", and the state is unchanged." if interface.state else "."
    notes = {
        Status.OK: ["The call succeeded."],
        Status.BAD_ROWS: ["`rows` is not a number that the function takes. Nothing was written."],
        Status.BAD_VALUE: [
            f"A check failed, such as that of an index. {after}",
            *(f"  {_quoted(message)}" for message in messages),
        ],
    }
    return "\n".join(
        f"{_comment(*lines)}\n#define {interface.prefix.upper()}_{status.name} {status.value}"
        for status, lines in notes.items()
    )


def _state(interface: Interface) -> list[str]:
    prefix = interface.prefix
    fields = [
        f"    {_c_type(array.dtype)} {identifier}[{array.size}];"
        f" /* {_described(name, array.shape)} */"
        for identifier, name, array, _ in interface.state
    ]
    return [
        "\n".join(
            [
                _comment(
                    "The tensors that the function updates. It holds no pointers, so it can be "
                    "copied or saved as bytes. It is quickest at a multiple of 64 bytes."
                ),
                f"typedef struct {prefix}_state {{",
                *fields,
                f"}} {prefix}_state;",
            ]
        ),
        _comment("Gives the state the values that it had when it was exported.")
        + f"\nvoid {prefix}_init({prefix}_state *state);",
    ]


def _run(interface: Interface) -> str:
    arrays = [*interface.inputs, *interface.outputs]
    parameters = [f"{interface.prefix}_state *state"] * bool(interface.state)
    parameters += [
        f"{'' if x.is_written else 'const '}{_c_type(x.type.dtype)} *{x.identifier}" for x in arrays
    ]
    parameters += ["size_t rows", "void *scratch"]
    notes = [f"  {x.identifier}: {_note(x, x in interface.inputs)}" for x in arrays]
    summary = (
        "Runs the function, and returns one of the codes above. Arrays are in row-major order, "
        "without gaps, and one that is written must overlap no other."
    )
    listed = ",\n    ".join(parameters)
    return f"{_comment(summary, *notes)}\nint {interface.prefix}_run(\n    {listed});"


def _note(parameter: Parameter, is_input: bool) -> str:
    shape: tuple[object, ...] = parameter.type.shape
    if parameter.row_bytes is not None:
        row, rest = parameter.row_bytes // parameter.type.dtype.itemsize, parameter.type.shape[1:]
        shape = ("rows", *rest) if math.prod(rest) == row else ("rows", row)
    note = _described(parameter.name, shape)
    note += ", each 0 or 1" * (parameter.type.dtype.kind == "b")
    return note + ", updated in place" * (is_input and parameter.is_written)


def _described(name: str, shape: tuple[object, ...]) -> str:
    sizes = f"[{', '.join(map(str, shape))}]" if shape else "one value"
    return f"{_quoted(name)}, {sizes}" if name else sizes


def _c_type(dtype: np.dtype[np.generic]) -> str:
    if is_bfloat16(dtype):
        raise NotImplementedError("export: C has no bfloat16; take, keep and return float32")
    if dtype.kind == "f":
        return "float" if dtype == np.float32 else "double"
    return "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"


def _quoted(text: str) -> str:
    """As a JSON string, without what could end a comment or start a trigraph."""
    return json.dumps(text).replace("*", "\\u002a").replace("??", "?\\u003f")


def _comment(*paragraphs: str) -> str:
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, WIDTH, break_long_words=False, break_on_hyphens=False)
    ]
    return "/* " + "\n * ".join(lines) + " */"
