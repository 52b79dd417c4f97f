"""What a C program sees of an export: its names, parameters, state and scratch memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from treadle.core.memory import CACHE_LINE
from treadle.core.primitives import TensorType
from treadle.deploy.blocks import Blocks


class Status(IntEnum):
    OK = 0
    BAD_ROWS = 1
    BAD_VALUE = 2


class Parameter(NamedTuple):
    """An input or an output, which the program finds in `slot`."""

    identifier: str
    name: str
    type: TensorType  # With the example's rows.
    slot: int
    row_bytes: int | None  # None if every block of rows sees all of it.
    is_written: bool


class Field(NamedTuple):
    """A tensor in the state."""

    identifier: str
    name: str
    initial: np.ndarray
    slot: int


@dataclass(frozen=True)
class Interface:
    prefix: str
    inputs: list[Parameter]
    outputs: list[Parameter]
    state: list[Field]  # In the order of the struct, which has no gaps.
    fixed_rows: int | None
    why_fixed: str


def interface_of(name: str, arguments: Sequence[str], blocks: Blocks) -> Interface:
    example, is_rowwise = blocks.example, not blocks.why_fixed
    graph = example.graph
    types = [*graph.inputs, *(node.type for node in graph.outputs)]
    output_slots = range(len(graph.inputs), len(types))
    with_rows = {*blocks.row_inputs, *output_slots} if is_rowwise else set()

    def parameter(identifier: str, name: str, slot: int) -> Parameter:
        row_bytes = _row_bytes(blocks, slot) if slot in with_rows else None
        is_written = slot in graph.stores or slot in output_slots
        return Parameter(identifier, name, types[slot], slot, row_bytes, is_written)

    results = example.output_names
    inputs = list(map(parameter, _identifiers("in", arguments), arguments, range(len(arguments))))
    outputs = list(map(parameter, _identifiers("out", results), results, output_slots))
    slots = sorted(slot for slot in graph.stores if slot >= example.arguments)
    kept = [slot - example.arguments for slot in slots]
    names = [example.array_names[i] for i in kept]
    arrays = [example.arrays[i] for i in kept]
    unique = _identifiers("tensor", [each or str(i) for i, each in enumerate(names)])
    state = [x for x in map(Field, unique, names, arrays, slots) if x.initial.size]
    state.sort(key=lambda field: -min(field.initial.nbytes & -field.initial.nbytes, CACHE_LINE))
    prefix = identifier_from(name)
    prefix = prefix if prefix[:1].isalpha() else f"model_{prefix}".rstrip("_")
    rows = None if is_rowwise else next(iter(blocks.graphs))
    return Interface(prefix, inputs, outputs, state, rows, blocks.why_fixed)


def _row_bytes(blocks: Blocks, slot: int) -> int:
    graph = blocks.graphs[1]
    type_ = [*graph.inputs, *(node.type for node in graph.outputs)][slot]
    return type_.size * type_.dtype.itemsize


def identifier_from(name: str) -> str:
    """Letters outside ASCII become their code points, and anything else one underscore."""
    spelled = "".join(c if c.isascii() or not c.isalnum() else f"u{ord(c):04x}" for c in name)
    return re.sub("[^A-Za-z0-9]+", "_", spelled).strip("_")


def _identifiers(role: str, names: Iterable[str]) -> list[str]:
    """Distinct ones, in upper case too. With the role in front, none is a keyword or a macro."""
    taken: dict[str, str] = {}
    for name in names:
        identifier = f"{role}_{identifier_from(name)}".rstrip("_")
        while identifier.upper() in taken:
            identifier += f"_{len(taken)}"
        taken[identifier.upper()] = identifier
    return list(taken.values())
