"""Writes the function that makes a proved call again, without its Python.

A small step takes less time than a loop over its results would. So all that Python still has to do
is one flat function.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.compiler.capture.layouts import hollow
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.cpu.protocol import WORD
from treadle.compiler.guards.inputs import Inputs, guard_identities
from treadle.compiler.guards.miss import BUSY, EXPIRED, FAILED, Misses
from treadle.compiler.guards.proof import FIELDS, LAYOUT, Outside, Proof
from treadle.compiler.guards.results import Body, Results
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    REFERENCES,
    TYPE_OFFSET,
    Origin,
    Register,
    Table,
    slot_offset,
)
from treadle.compiler.source import indented
from treadle.core.devices import CPU, DeviceArray
from treadle.core.memory import address
from treadle.core.primitives import TensorType
from treadle.core.state import Storage, TensorState, is_tensor, tick
from treadle.core.stretch import StretchState, deferred

if TYPE_CHECKING:
    pass

_IS_EXPOSED, _STRETCH = (slot_offset(vars(Storage)[name]) for name in ("is_exposed", "stretch"))
_IS_DEFERRED = slot_offset(vars(StretchState)["is_deferred"])


class Replay(NamedTuple):
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    table: Table
    plan: Plan | None


class Writer:
    """Call `describe` before the stretch runs, and `finish` once it has run natively."""

    def __init__(self, proof: Proof, plan: Plan | None) -> None:
        self._proof, self._table, self._plan = proof, proof.table, plan
        self._name = proof.source.name
        self._body = Body()
        self._reused: dict[int, Outside] = {}
        self._pointing: list[tuple[int, Register]] = []
        self._returned = "None"

    def describe(self, stretch: Stretch | None, result: Any) -> None:
        results = Results(self._proof, stretch, self._plan, self._body)
        guard_identities(self._proof)
        if stretch is not None and self._plan is not None:
            inputs = Inputs(self._proof, stretch, results, self._body)
            inputs.describe(self._plan)
            self._pointing = inputs.pointing
        self._returned, self._reused = results.describe(result), results.reused

    def finish(self, lock: Any) -> Replay:
        plan, table, name = self._plan, self._table, self._name
        running = [*self._body.committing]
        if plan is not None and not plan.is_empty:
            running = self._running(plan)
        table.note_use()
        guards = [*table.guards]
        is_at_rest = name(self._guard_rest())
        check, misses = name(table.emit(guards)), name(Misses(guards).__getitem__)
        body = [
            f"failed = {check}(args, kwargs)",
            f"if failed is not None: return {misses}(failed)",
            f"if {name(deferred)} and {is_at_rest}(args, kwargs) is not None: return {name(BUSY)}",
            *self._body.opening,
            *self._body.making,
            *running,
        ]
        if plan is not None and (has_expired := plan.runner.expiry()) is not None:
            body.insert(2, f"if {name(has_expired)}(): return {name(EXPIRED)}")
        locks = [lock] + ([] if plan is None else [plan.runner.executable.lock])
        lines = [f"with {', '.join(name(_holder(x)) for x in locks)}:", *indented(body)]
        lines += self._body.closing
        lines.append(f"return {self._returned}")
        call = self._proof.source.function("args, kwargs", lines, "<compiled call>")
        return Replay(call, table, plan)

    def _guard_rest(self) -> Callable[..., int | None]:
        """Guards that no deferred call of another thread uses our tensors."""
        table, count = self._table, len(self._table.guards)
        for _, found, _, _ in self._proof.outside.values():
            if is_tensor(found.value):
                storage = table.read(found.register, FIELDS["_storage"], found.origin)
                stretch = table.read(storage, _STRETCH, found.origin)
                table.expect(stretch, _IS_DEFERRED, found.origin, id(False))
        guards = table.guards[count:]
        del table.guards[count:]
        return table.emit(guards)

    def _running(self, plan: Plan) -> list[str]:
        """Source lines that run the program and then do what the call does to Python's objects.

        Ctrl-C must not separate the two. CPython delivers signals only at calls and in loops, so
        the lines that commit contain neither.
        """
        table, name, program = self._table, self._name, plan.runner.executable.program
        first, origin = ctypes.addressof(program.addresses), Origin("the program's inputs", "")
        flag = table.block([0])
        flag_position = len(plan.memories) + len(plan.float_positions)
        for position, start in [*self._pointing, (flag_position, table.constant(address(flag)))]:
            table.read(
                table.constant(start.address), 0, origin, result=Register(first + WORD * position)
            )
        lines = _pointing(self._body.moving, program, name)
        if self._reused:
            lines += self._reusing(plan, first, program)
        if plan.has_stores:
            lines += [f"{name(flag.data)}[0] = 0", f"now = {name(tick)}()"]
        lines += ["try:", f"    {name(program.run)}()", "except Exception:"]
        lines.append("    raise" if plan.has_effect else f"    return {name(FAILED)}")
        committing = [
            *self._body.committing,
            *(["if renews:", *indented(self._body.renewed)] if self._reused else []),
        ]
        if not plan.has_stores:
            return [*lines, *committing]
        return [
            *lines,
            "finally:",
            f"    if {name(flag.data)}[0]:",
            *indented(indented(committing or ["pass"])),
        ]

    def _reusing(self, plan: Plan, first: int, program: Any) -> list[str]:
        """Separate guards say whether the last gradients are plain, and held by nothing else."""
        table, count = self._table, len(self._table.guards)
        renewed = {}
        for position, output in enumerate(plan.buffers, len(plan.graph.inputs) - len(plan.buffers)):
            if (owner := self._reused.get(output.slot)) is None:
                continue
            origin = owner.found.origin
            grad = table.read(owner.found.register, FIELDS["_grad"], origin)
            table.expect(grad, TYPE_OFFSET, origin, id(TensorState._concrete))
            table.expect(grad, REFERENCES, origin, 1)
            table.expect(grad, FIELDS["_requires_grad"], origin, id(False))
            storage = table.read(grad, FIELDS["_storage"], origin)
            table.expect(storage, REFERENCES, origin, 1)
            table.expect(storage, _IS_EXPOSED, origin, id(False))
            array = table.read(grad, FIELDS["_data"], origin)
            if output.device is not CPU:
                table.expect(array, TYPE_OFFSET, origin, id(DeviceArray))
                array = table.read(array, LAYOUT, origin)
            table.require_layout(
                array, hollow(TensorType(owner.tensor.shape, output.dtype)), origin
            )
            table.read(array, FIRST_FIELD, origin, result=Register(first + WORD * position))
            renewed[position] = f"o{output.slot}{'' if output.device is CPU else '.layout'}"
        are_free = self._name(table.emit(table.guards[count:]))
        del table.guards[count:]
        renewing = [*self._body.renewing, *_pointing(renewed, program, self._name)]
        return [
            f"renews = {are_free}(args, kwargs) is not None",
            "if renews:",
            *indented(renewing),
        ]


def _holder(lock: Any) -> object:
    """Stands for the lock in a `with`, which then need not bind two methods on every call."""
    return type("Holder", (), {"__enter__": lock.acquire, "__exit__": lock.__exit__})()


def _pointing(arrays: dict[int, str], program: Any, name: Callable[[object], str]) -> list[str]:
    from treadle.compiler.cpu.runtime import built_in  # LLVM loads only when it is needed.

    places = [ctypes.addressof(program.addresses) + WORD * position for position in arrays]
    point = built_in("point", [len(places), *places], program)
    return [f"{name(point)}({', '.join(arrays.values())})"] if places else []
