"""Guards the code of each function that runs, and the variables that its lines name."""

from __future__ import annotations

import builtins
import functools
import types
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from treadle.compiler.cpu.protocol import Test
from treadle.compiler.guards import allowed
from treadle.compiler.guards.bytecode import Line, Variable, nested_in
from treadle.compiler.guards.found import ABSENT, Found, Unprovable
from treadle.compiler.guards.structure import global_of
from treadle.compiler.guards.table import FIRST_FIELD, Origin

if TYPE_CHECKING:
    from treadle.compiler.guards.reach import Reach


class Functions:
    """Pairs the functions that a call can reach with the lines that it runs, in either order.

    A frame does not say which function it belongs to, so a line counts for every function that
    has its code. `reached` lists those by code, along with any that would make such a function.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self._table = reach, reach.table
        self.reached: dict[types.CodeType, list[Found]] = defaultdict(list)
        self._ran: dict[types.CodeType, list[tuple[Line, str]]] = defaultdict(list)

    def run(self, code: types.CodeType, line: Line, source: str) -> None:
        """Guards what this line names, before it runs. `source` is its `file:line`."""
        if line.obstacle is not None:
            raise Unprovable(line.obstacle, source)
        self._ran[code].append((line, source))
        for function in list(self.reached[code]):
            self._run_in(function, code, line, source)
        for name in line.attributes:
            self._reach.names.spell(name, source)

    def add(self, found: Found) -> None:
        """Takes a function that has been reached. The library's own code is not followed."""
        function = found.value
        if allowed.is_trusted(function.__globals__):
            if callable(inner := vars(function).get("__wrapped__")):  # It may be users' code.
                self._reach.fixed(inner, found.origin, is_visible=False)
            return
        self._reach.names.add_follower(functools.partial(self._follow_name, found))
        for code in nested_in(function.__code__):
            self.reached[code].append(found)
            for line, source in list(self._ran.get(code, ())):
                self._run_in(found, code, line, source)

    def _follow_name(self, found: Found, name: str, line: str) -> None:
        if name == "__name__":  # Its other fields are reflective, and end the proof.
            self._reach.part(found, name)

    def _run_in(self, found: Found, code: types.CodeType, line: Line, source: str) -> None:
        function, register = found.value, found.register
        if self._reach.is_first("body", id(function)):
            origin = Origin(function.__name__, source)
            code_address = self._table.hold(function.__code__)
            self._table.expect(register, 0, origin, code_address, "PyFunction_GetCode")
            for getter, defaults in (
                ("PyFunction_GetDefaults", function.__defaults__),
                ("PyFunction_GetKwDefaults", function.__kwdefaults__),
            ):
                place = self._table.read(register, 0, origin, function=getter)
                self._reach.value(
                    ABSENT if defaults is None else defaults, place, origin.then("'s defaults")
                )
        for variable in line.variables:
            if self._reach.is_first("variable", id(function), variable):
                self._variable(function, variable, source)

    def _variable(self, function: Any, variable: Variable, line: str) -> None:
        """Guards a global or a closure variable, and the attributes that the line takes of it."""
        name, origin = variable.name, Origin(variable.name, line)
        if variable.is_global:
            value, place = global_of(self._table, function.__globals__, name, origin)
            if value is ABSENT:
                value, place = global_of(self._table, function.__builtins__, name, origin)
        elif name in (cells := function.__code__.co_freevars):
            assert function.__closure__ is not None
            cell = function.__closure__[cells.index(name)]
            value = _cell_contents(cell)
            place = self._table.read(self._table.constant(id(cell)), FIRST_FIELD, origin)
        else:
            return  # The call made this cell itself.
        if variable.spells_name and value in (builtins.getattr, builtins.hasattr):
            return self._table.require(place, origin, Test.SAME, id(value))
        attributes = list(variable.attributes)
        while attributes and type(value) is types.ModuleType and attributes[0] in vars(value):
            # The module itself goes nowhere, so no other name is taken of it.
            self._table.require(place, origin, Test.SAME, self._table.watch(value))
            origin = origin.then(f".{attributes[0]}")
            value, place = global_of(self._table, vars(value), attributes.pop(0), origin)
        self._reach.value(value, place, origin)
        for attribute in attributes:
            self._reach.names.spell(attribute, line)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
