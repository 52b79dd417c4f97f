"""Finds each input of a replay's program, and guards that inputs overlap only as they did."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.spans import extent
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.cpu.protocol import Test
from treadle.compiler.guards.miss import Miss
from treadle.compiler.guards.proof import Outside, Proof
from treadle.compiler.guards.results import Body, Results
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    Origin,
    Register,
)
from treadle.compiler.program import packed
from treadle.core.devices import layout_of
from treadle.core.memory import address
from treadle.core.state import TensorState, is_tensor
from treadle.core.versions import version_of


def guard_identities(proof: Proof) -> None:
    """Guards that no argument is an object which the call also knows by another name."""
    found = [
        x for x in proof.reach.found.values() if isinstance(x.value, TensorState | list | dict)
    ]
    for i, each in enumerate(found):
        if each.expression is not None:
            kind = TensorState if is_tensor(each.value) else type(each.value)
            rivals = (x for j, x in enumerate(found) if j < i or x.expression is None)
            others = [(x.register, -1, 1) for x in rivals if isinstance(x.value, kind)]
            proof.table.require_apart(each.register, others, each.origin.then("'s identity"))


class Inputs:
    """Adds the guards and the lines of a replay that supply its program's inputs."""

    def __init__(self, proof: Proof, stretch: Stretch, results: Results, body: Body) -> None:
        self._proof, self._stretch, self._results, self._body = proof, stretch, results, body
        self._table, self._name = proof.table, proof.source.name
        self.pointing: list[tuple[int, Register]] = []  # The address for an input of the graph.

    def describe(self, plan: Plan) -> None:
        """Works out where each input of the plan's graph comes from in a later call."""
        stretch, table = self._stretch, self._table
        starts: dict[int, Register] = {}
        for slot in stretch.arrays:
            if (outside := self._results.outside(slot)) is None:
                array = table.constant(table.hold(stretch.arrays[slot]))
                origin = Origin("a constant", "")
            else:
                array, origin = outside.array, outside.found.origin
            if outside is not None and not outside.is_fixed:
                starts[slot] = table.read(array, FIRST_FIELD, origin)
            else:
                starts[slot] = table.constant(address(layout_of(stretch.arrays[slot])))
            if slot in plan.memories:
                self._describe_memory(plan, slot, outside, starts[slot])
        for slot in plan.edited:
            self._count_edit(slot)
        self._guard_aliasing(plan, starts)
        self._describe_floats(plan)

    def _describe_memory(
        self, plan: Plan, slot: int, outside: Outside | None, start: Register
    ) -> None:
        position, is_written = plan.memories.index(slot), slot in plan.written
        is_fixed = outside is None or outside.is_fixed
        if slot not in plan.strided:
            self.pointing.append((position, start))
            if not is_written:
                return
        if is_fixed:
            array, storage = (
                self._name(self._stretch.arrays[slot]),
                self._name(self._stretch.storages[slot]),
            )
        else:
            assert outside is not None
            tensor = self._results.expression(outside.tensor)
            array, storage = f"{tensor}._data", f"{tensor}._storage"
        layout = (
            ""
            if plan.graph.inputs and type(self._stretch.arrays[slot]) is np.ndarray
            else ".layout"
        )
        if is_written:
            self._body.committing.append(f"{storage}.written_at = now")
            if not is_fixed:
                miss = self._name(Miss("an argument became read-only"))
                self._body.opening.append(f"if not {array}{layout}.flags.writeable: return {miss}")
        if slot in plan.strided:
            self._body.making.append(f"p{slot} = {self._name(packed)}({array})")
            self._body.moving[position] = f"p{slot}{layout}"
            if is_written:
                self._body.committing.append(f"{array}[...] = p{slot}")

    def _count_edit(self, slot: int) -> None:
        if (outside := self._results.outside(slot)) is None:
            return
        if outside.is_fixed:
            version = self._name(version_of(outside.tensor))
        else:
            version, tensor = f"version{slot}", self._results.expression(outside.tensor)
            self._body.opening.append(f"{version} = {self._name(version_of)}({tensor})")
        self._body.committing.append(f"{version}.edited_at = now")

    def _guard_aliasing(self, plan: Plan, starts: dict[int, Register]) -> None:
        """Guards that memory which is written overlaps no other, and that aliases stay aliases."""
        stretch = self._stretch
        outsides = {slot: self._results.outside(slot) for slot in starts}
        moving = {slot for slot, x in outsides.items() if x is not None and not x.is_fixed}
        extents = {slot: _extent(stretch.arrays[slot]) for slot in starts}
        written = set(plan.written)
        for slot, first in plan.aliases.items():
            if (outside := outsides[slot if slot in moving else first]) and moving & {slot, first}:
                origin = outside.found.origin.then("'s memory")
                self._table.require_apart(starts[slot], [(starts[first], -1, 1)], origin, False)
        memories = [slot for slot in starts if slot not in plan.aliases]
        for slot in moving.intersection(memories):
            low, high = extents[slot]
            others = [
                (starts[other], extents[other][0] - high, extents[other][1] - low)
                for other in memories
                if (other < slot or other not in moving) and (slot in written or other in written)
            ]
            outside = outsides[slot]
            assert outside is not None
            self._table.require_apart(starts[slot], others, outside.found.origin.then("'s memory"))

    def _describe_floats(self, plan: Plan) -> None:
        """Points the program at its floats.

        Any but a hyperparameter follows from guarded values.
        """
        stretch, table, free = self._stretch, self._table, self._proof.hyperparameters
        assert stretch.step is not None
        values, first = np.array(stretch.floats), 0
        for step in stretch.step.path():
            for condition in step.conditions:
                for position in () if condition.asks_only_if_zero else condition.positions:
                    if (found := free.get(first + position)) is not None:
                        bits = int(values.view(np.int64)[first + position])
                        table.require(found.register, found.origin, Test.SAME, bits)
            first += len(step.floats)
        for position, each in enumerate(plan.float_positions, len(plan.memories)):
            bits = int(values.view(np.int64)[each])
            word = free[each].register if each in free else table.constant(bits)
            self.pointing.append((position, table.constant(word.address)))


def _extent(array: Any) -> tuple[int, int]:
    """How far an array reaches below and above its address."""
    layout = layout_of(array)
    return extent((layout.shape, layout.strides, layout.dtype))
