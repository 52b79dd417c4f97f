"""Lists the globals, closure variables and attributes that each line names, from its bytecode.

These are what must be guarded before a compiled function may skip that line. A line that could
reach a name without spelling it out gets an *obstacle*, and then the Python is never skipped.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

# These instructions touch only the stack and local variables, or call special methods, which are
# Python code that is watched in turn. One that this file does not list is an obstacle.
_HARMLESS = frozenset(
    """
    BEFORE_WITH CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_KW CHECK_EXC_MATCH COMPARE_OP
    CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_FAST DELETE_SUBSCR DICT_MERGE DICT_UPDATE
    END_FOR END_SEND EXTENDED_ARG FOR_ITER GET_ITER GET_LEN GET_YIELD_FROM_ITER IS_OP KW_NAMES
    LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_SMALL_INT LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_KEYS MATCH_MAPPING
    MATCH_SEQUENCE NOP NOT_TAKEN PRECALL PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME SEND
    SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_SLICE STORE_SUBSCR SWAP TO_BOOL
    WITH_EXCEPT_START YIELD_VALUE CLEANUP_THROW
    """.split()  # noqa: SIM905
)
_HARMLESS_FAMILIES = (
    *("BINARY_", "BUILD_", "FORMAT_", "JUMP", "LOAD_FAST", "POP_"),
    *("RETURN_", "STORE_FAST", "UNARY_", "UNPACK_"),
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTES = (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_CELLS = ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF")
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
# Left out, so that the instructions of one expression are next to each other.
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")

# Through these, code can reach attributes that it does not spell.
_REFLECTIVE = frozenset({"format", "format_map", "mro"})
_PLAIN_SPECIAL_NAMES = frozenset(
    "__call__ __class__ __contains__ __getitem__ __init__ __iter__ __len__ __name__".split()  # noqa: SIM905
)
_FRAME_ATTRIBUTES = frozenset({"f_back", "f_globals", "f_locals", "gi_frame", "tb_frame"})


@dataclass(frozen=True)
class Variable:
    """A global or closure variable, and the attributes that are taken of it straight away."""

    name: str
    is_global: bool
    attributes: tuple[str, ...]
    spells_name: bool = False  # It is `getattr` or `hasattr`, called with a literal name.


@dataclass
class Line:
    """The names that one line uses. `obstacle` says why it prevents skipping, if it does."""

    variables: list[Variable] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)  # Taken of objects that are not known.
    # The variables and attributes that it assigns or deletes, and "." if any is an attribute.
    stores: list[str] = field(default_factory=list)
    obstacle: str | None = None


@functools.lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    """What each line of `code` uses, by its number. None has the instructions of no line."""
    instructions = [
        x for x in dis.get_instructions(code) if x.opname not in _PADDING or x.is_jump_target
    ]
    lines: dict[int | None, Line] = defaultdict(Line)
    chained: set[int] = set()  # The attribute loads that a global's `Variable` already holds.
    for i, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        line = lines[instruction.positions.lineno if instruction.positions else None]
        if operation in _ATTRIBUTES:
            if _is_reflective(name):
                line.obstacle = f"the attribute {name}, through which any name can be reached"
            if i not in chained:
                line.attributes.append(name)
        elif operation in _GLOBALS or operation in _CELLS:
            is_load, is_global = operation.startswith("LOAD"), operation in _GLOBALS
            chain = _attribute_chain(instructions, i + 1) if is_load else ()
            if is_global:  # A cell may be the call's own, and then its value is not known here.
                chained.update(range(i + 1, i + 1 + len(chain)))
            spelled = _literal_name(instructions, i + 1) if name in ("getattr", "hasattr") else None
            if spelled is not None and not _is_reflective(spelled):
                line.attributes.append(spelled)
                line.variables.append(Variable(name, is_global, (), spells_name=True))
            else:
                line.variables.append(Variable(name, is_global, chain))
        elif operation not in _HARMLESS and not operation.startswith(_HARMLESS_FAMILIES):
            line.obstacle = f"the instruction {operation}"
        if operation.startswith(("STORE_", "DELETE_")) and operation in (
            *_ATTRIBUTES,
            *_GLOBALS,
            *_CELLS,
        ):
            line.stores += [name, "."] if operation in _ATTRIBUTES else [name]
    return dict(lines)


@functools.lru_cache(4096)
def nested_in(code: CodeType) -> tuple[CodeType, ...]:
    """`code`, and the code of every function that it can define."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (code, *(each for constant in inner for each in nested_in(constant)))


def _is_reflective(name: str) -> bool:
    """Whether this attribute lets code reach names that it does not spell."""
    is_special = name.startswith("__") and name.endswith("__") and name not in _PLAIN_SPECIAL_NAMES
    return is_special or name in _REFLECTIVE or name in _FRAME_ATTRIBUTES


def _attribute_chain(instructions: Sequence[dis.Instruction], start: int) -> tuple[str, ...]:
    """The names in `.a.b.c`, if such loads begin at instruction `start`."""
    names = []
    for instruction in instructions[start:]:
        if instruction.opname not in _ATTRIBUTE_LOADS or instruction.is_jump_target:
            break
        names.append(instruction.argval)
    return tuple(names)


def _literal_name(instructions: Sequence[dis.Instruction], start: int) -> str | None:
    """The name in `(variable.a.b, "name")` or `(variable, "name", default)`, if those follow."""
    if instructions[start].opname not in (*_SIMPLE_LOADS, "LOAD_GLOBAL"):
        return None
    at = start + 1 + len(_attribute_chain(instructions, start + 1))
    literal, *rest = instructions[at : at + 3]
    if literal.opname != "LOAD_CONST" or type(literal.argval) is not str or not rest:
        return None
    defaults = int(rest[0].opname in (*_SIMPLE_LOADS, "LOAD_GLOBAL"))
    call = instructions[at + 1 + defaults]
    if any(each.is_jump_target for each in instructions[start : at + 2 + defaults]):
        return None
    return literal.argval if call.opname == "CALL" and call.arg == 2 + defaults else None
