"""Writes the function that makes a proved call again, without its Python.

A small step takes less time than a loop over its results would. So all that Python still has to do
is one flat function.
"""

from __future__ import annotations

import collections
import ctypes
import types
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle.compiler.capture.gradients import grad_fns
from treadle.compiler.capture.placeholders import hollow
from treadle.compiler.capture.plan import Output, Plan, viewed
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.cpu.protocol import WORD, Test
from treadle.compiler.guards import allowed
from treadle.compiler.guards.proof import FIELDS, LAYOUT, Outside, Proof
from treadle.compiler.guards.reach import Unprovable
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    REFERENCES,
    TYPE_OFFSET,
    Guard,
    Origin,
    Register,
    Table,
    slot_offset,
)
from treadle.compiler.program import address, packed
from treadle.compiler.source import indented
from treadle.core.devices import CPU, DeviceArray, layout_of
from treadle.core.exposure import wrap_exposed
from treadle.core.primitives import Reshape, TensorType
from treadle.core.state import UNSEALED, Backward, Storage, TensorState, is_tensor, tick, wrap
from treadle.core.stretch import StretchState, deferred

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

_IS_EXPOSED, _STRETCH = (slot_offset(vars(Storage)[name]) for name in ("is_exposed", "stretch"))
_IS_DEFERRED = slot_offset(vars(StretchState)["is_deferred"])


class Miss(NamedTuple):
    """What a replay returns, having changed nothing, if it does not apply."""

    cause: str
    progress: int = 0  # How many guards had passed.


FAILED, _BUSY = Miss("a check failed"), Miss("another thread was using a tensor")


class Replay(NamedTuple):
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    table: Table
    plan: Plan | None


class Writer:
    """Call `describe` before the stretch runs, and `finish` once it has run natively."""

    def __init__(self, proof: Proof, stretch: Stretch | None, plan: Plan | None) -> None:
        self._proof, self._table, self._plan = proof, proof.table, plan
        self._name = proof.source.name
        self._tensors = [reference() for reference in stretch.references] if stretch else []
        self._stretch = stretch
        self._names: dict[int, str] = {}  # Of the tensors and objects in the function, by `id`.
        self._alive: list[object] = []
        self._opening: list[str] = []  # Finds the outside tensors.
        self._making: list[str] = []
        self._renewing: list[str] = []  # Makes gradients, if the last ones cannot be used again,
        self._renewed: list[str] = []  # and assigns them.
        self._committing: list[str] = []
        self._closing: list[str] = []
        self._storages: dict[int, str] = {}  # The first tensor made on each new storage, by slot.
        self._reused: dict[int, Outside] = {}  # The owner of each buffer that may be used again.
        self._pointing: list[tuple[int, Register]] = []  # An array for each input of the graph,
        self._moving: dict[int, str] = {}  # or the variable that holds one.
        self._floats: list[tuple[Register, int]] = []
        self._returned = "None"

    # Describing the call.

    def describe(self, result: Any) -> None:
        proof, plan = self._proof, self._plan
        self._guard_identities()
        if plan is not None:
            self._describe_inputs(plan)
        self._returned = self._expression(result)
        if plan is not None:
            self._find_reusable(plan)
        reused = {id(owner.tensor) for owner in self._reused.values()}
        for key, tensor in proof.journal.assigned.items():
            if key in proof.outside and key not in reused:
                grad = self._expression(tensor._grad)
                self._committing.append(f"{self._expression(tensor)}._grad = {grad}")
            elif key not in proof.outside and not self._is_made(tensor):
                raise Unprovable("the gradient of a tensor that was not reached by name", "")
        if plan is not None:
            self._describe_graphs(plan)
            self._describe_outputs(plan)
        self._stretch, self._tensors, self._alive = None, [], []

    def _guard_identities(self) -> None:
        """An argument must not turn out to be an object that the call knows by another name."""
        found = [
            x
            for x in self._proof.reach.found.values()
            if isinstance(x.value, TensorState | list | dict)
        ]
        for i, each in enumerate(found):
            if each.expression is not None:
                kind = TensorState if is_tensor(each.value) else type(each.value)
                rivals = (x for j, x in enumerate(found) if j < i or x.expression is None)
                others = [(x.register, -1, 1) for x in rivals if isinstance(x.value, kind)]
                self._table.require_apart(each.register, others, each.origin.then("'s identity"))

    def _is_made(self, tensor: Tensor) -> bool:
        return (
            tensor._stretch is self._stretch
            and id(tensor) not in self._proof.outside
            and (self._plan is not None and tensor._slot in self._plan.values)
        )

    def _outside(self, slot: int) -> Outside | None:
        """None for a constant that the call made from Python's values."""
        assert self._stretch is not None and self._plan is not None
        tensor = self._tensors[slot]
        if (outside := self._proof.outside.get(id(tensor))) is not None:
            return outside
        is_exposed = self._stretch.storages[slot].is_exposed
        if tensor is not None or is_exposed or slot in self._plan.written:
            raise Unprovable("a tensor that was not reached by name", "")
        return None

    def _describe_inputs(self, plan: Plan) -> None:
        stretch, table = self._stretch, self._table
        assert stretch is not None and stretch.step is not None
        starts: dict[int, Register] = {}
        for slot in stretch.arrays:
            if (outside := self._outside(slot)) is None:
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
        self._guard_aliasing(plan, starts)
        self._describe_floats(plan)

    def _describe_memory(
        self, plan: Plan, slot: int, outside: Outside | None, start: Register
    ) -> None:
        assert self._stretch is not None
        position, is_written = plan.memories.index(slot), slot in plan.written
        is_fixed = outside is None or outside.is_fixed
        if slot not in plan.strided:
            self._pointing.append((position, start))
            if not is_written:
                return
        if is_fixed:
            array, storage = (
                self._name(self._stretch.arrays[slot]),
                self._name(self._stretch.storages[slot]),
            )
        else:
            assert outside is not None
            tensor = self._expression(outside.tensor)
            array, storage = f"{tensor}._data", f"{tensor}._storage"
        layout = (
            ""
            if plan.graph.inputs and type(self._stretch.arrays[slot]) is np.ndarray
            else ".layout"
        )
        if is_written:
            self._committing.append(f"{storage}.written_at = now")
            if not is_fixed:
                miss = self._name(Miss("an argument became read-only"))
                self._opening.append(f"if not {array}{layout}.flags.writeable: return {miss}")
        if slot in plan.strided:
            self._making.append(f"p{slot} = {self._name(packed)}({array})")
            self._moving[position] = f"p{slot}{layout}"
            if is_written:
                self._committing.append(f"{array}[...] = p{slot}")

    def _guard_aliasing(self, plan: Plan, starts: dict[int, Register]) -> None:
        """Memory that is written must overlap no other, and two names for one must stay so."""
        stretch = self._stretch
        assert stretch is not None
        outsides = {slot: self._outside(slot) for slot in starts}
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
        """Any float but a hyperparameter follows from guarded values, and so stays as it is."""
        stretch, table, free = self._stretch, self._table, self._proof.hyperparameters
        assert stretch is not None and stretch.step is not None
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
            self._pointing.append((position, table.constant(word.address)))

    # Results.

    def _expression(self, value: Any) -> str:
        """A name for the counterpart of `value` in a later call."""
        kind = type(value)
        if allowed.is_constant(value) or allowed.is_number(value) or kind is float:
            return self._name(value)
        if id(value) not in self._names:
            self._alive.append(value)
            self._names[id(value)] = ""
            self._names[id(value)] = self._define(value, f"r{len(self._names)}")
        if not self._names[id(value)]:
            raise Unprovable(f"a result with a {kind.__name__} that contains itself", "")
        return self._names[id(value)]

    def _define(self, value: Any, name: str) -> str:
        outside = self._proof.outside.get(id(value))
        found = outside.found if outside else self._proof.reach.found.get(id(value))
        if found is None:
            if is_tensor(value):
                self._make_tensor(value, name)
            else:
                line = f"{name} = {self._structure(value)}"
                self._making.append(line)
        elif found.value is not value:  # An array among the arguments.
            self._opening.append(f"{name} = {self._name(_from_argument)}({found.expression})")
        elif found.expression is not None:
            self._opening.append(f"{name} = {found.expression}")
        elif type(value).__weakrefoffset__:
            self._opening.append(f"{name} = {self._name(weakref.ref(value))}()")
        else:
            raise Unprovable(f"returning {found.origin.label}", found.origin.line)
        return name

    def _structure(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, tuple | list) and not hasattr(value, "__dict__"):
            items = "".join(f"{self._expression(item)}, " for item in value)
            if kind in (tuple, list):
                return f"({items})" if kind is tuple else f"[{items}]"
            if isinstance(value, tuple) and allowed.is_python_class(kind):
                return f"tuple.__new__({self._name(kind)}, ({items}))"
        elif kind in (dict, collections.OrderedDict):
            pairs = (f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items())
            entries = f"{{{', '.join(pairs)}}}"
            return entries if kind is dict else f"{self._name(kind)}({entries})"
        elif _is_plain_instance(value):
            return f"{self._name(_instance)}({self._name(kind)}, {self._structure(vars(value))})"
        raise Unprovable(f"returning a new {kind.__name__}", "")

    def _make_tensor(self, tensor: Tensor, name: str, lines: list[str] | None = None) -> None:
        plan, lines = self._plan, self._making if lines is None else lines
        if plan is None or not self._is_made(tensor) or vars(tensor):
            raise Unprovable("returning a tensor that no recorded call made", "")
        if tensor._grad_fn not in (None, UNSEALED):
            raise Unprovable("returning a result of a custom Function, or one with a hook", "")
        slot, path = plan.values[tensor._slot]
        make, views = self._name(wrap), self._name(path)
        if (output := next((x for x in plan.new if x.slot == slot), None)) is None:
            outside = self._outside(slot)
            if outside is None:
                raise Unprovable("returning a constant that shares its memory", "")
            source = self._expression(outside.tensor)
            array = f"{self._name(viewed)}({source}._data, {views})"
            lines.append(f"{name} = {make}({array}, {source}._storage, {source}._path + {views})")
            if tensor._base is not None:
                lines.append(
                    f"{name}._base = {source} if {source}._base is None else {source}._base"
                )
        else:
            if slot not in self._storages:
                self._storages[slot] = name if not path else f"s{slot}"
                lines.append(f"o{slot} = {self._allocation(output)}")
                lines.append(f"{self._storages[slot]} = {make}(o{slot})")
            if self._storages[slot] != name:
                array = f"{self._name(viewed)}(o{slot}, {views})"
                lines.append(f"{name} = {make}({array}, {self._storages[slot]}._storage, {views})")
            if tensor._base is not None:
                lines.append(f"{name}._base = {self._expression(tensor._base)}")
        if tensor._base is not None:
            self._closing.append(f"{name}._viewed_at = {self._name(tick)}()")
        if tensor._requires_grad:
            lines.append(f"{name}._requires_grad = True")
        if tensor._grad is not None:
            self._names[id(tensor)] = name
            lines.append(f"{name}._grad = {self._expression(tensor._grad)}")

    def _allocation(self, output: Output) -> str:
        return (
            f"{self._name(output.allocate)}({self._name(output.shape)}, {self._name(output.dtype)})"
        )

    def _find_reusable(self, plan: Plan) -> None:
        """A gradient that the call only replaces can reuse the last one's memory, if free."""
        proof, shared = self._proof, [value.slot for value in (*plan.values.values(), *plan.saved)]
        buffers = {output.slot for output in plan.buffers}
        for key, tensor in proof.journal.assigned.items():
            grad = tensor._grad
            if key not in proof.outside or key in proof.read or not is_tensor(grad):
                continue
            if not self._is_made(grad) or id(grad) in self._names or grad._requires_grad:
                continue
            slot, path = plan.values[grad._slot]
            is_whole = all(type(view) is Reshape for view in path) and grad._base is None
            is_own = sum(x._grad is grad for x in proof.journal.assigned.values()) == 1
            is_plain = proof.outside[key].is_fixed and grad._grad is None
            if slot in buffers and shared.count(slot) == 1 and is_whole and is_own and is_plain:
                self._reused[slot] = proof.outside[key]
                self._make_tensor(grad, f"g{slot}", self._renewing)
                self._renewing.append(f"w{slot} = {self._name(weakref.ref(tensor))}()")
                self._renewed.append(f"w{slot}._grad = g{slot}")

    def _describe_graphs(self, plan: Plan) -> None:
        """Gives autograd nodes to the results, and to the outside tensors that the call alters."""
        assert self._stretch is not None
        for slot in plan.live:
            if slot not in plan.values and (tensor := self._tensors[slot]) is not None:
                if self._outside(slot) is None or tensor._grad_fn not in (None, UNSEALED):
                    raise Unprovable("a custom Function or a hook on a tensor from outside", "")
                name, flag = self._expression(tensor), tensor._requires_grad
                self._committing.append(f"{name}._requires_grad, {name}._signature = {flag}, None")
                if flag and tensor._grad_fn is None:
                    self._committing.append(f"{name}._base = None")
                elif flag:
                    miss = self._name(Miss("an argument became a view"))
                    self._opening.append(f"if {name}._base is not None: return {miss}")
        template, spent = plan.sealing.template, plan.sealing.spent
        if template is not None:
            edges = [self._stretch.edges[position]() for position in template.edges]
            ends = ", ".join(f"{i}: {self._edge(x)}" for i, x in zip(template.edges, edges))
            slots = list(dict.fromkeys(value.slot for value in plan.saved))
            places = [self._saved_place(plan, slot) for slot in slots]
            arrays = ", ".join(f"{slot}: {array}" for slot, (array, _) in zip(slots, places))
            storages = ", ".join(f"{slot}: {x}" for slot, (_, x) in zip(slots, places) if x)
            saved = f"{self._name(plan.saved_tensors)}({{{arrays}}}, {{{storages}}})"
            floats = self._name(self._stretch.floats)
            sealing = (
                f"{self._name(grad_fns)}({self._name(plan.sealing)}, {saved}, {floats}, {{{ends}}})"
            )
            self._closing.append(f"nodes = {sealing}")
        for slot in (*spent, *plan.sealing.outlets):
            if name := self._names.get(id(self._tensors[slot]), ""):
                node = self._name(spent[slot]) if slot in spent else f"nodes[{slot}]"
                self._closing.append(f"{name}._grad_fn = {node}")

    def _edge(self, edge: Any) -> str:
        if not isinstance(edge, Backward):
            return self._expression(edge)
        for outside in self._proof.outside.values():
            if outside.grad_fn is edge:
                name = f"e{len(self._opening)}"
                line = f"{name} = {self._expression(outside.tensor)}._grad_fn"
                self._opening.append(line)
                return name
        raise Unprovable("returning a result that leads back to a custom Function or a hook", "")

    def _saved_place(self, plan: Plan, slot: int) -> tuple[str, str | None]:
        """The array of a saved value, and its storage if another tensor shares that."""
        assert self._stretch is not None
        if any(output.slot == slot for output in plan.new):
            return f"o{slot}", (
                slot in self._storages and f"{self._storages[slot]}._storage"
            ) or None
        if (outside := self._outside(slot)) is None:
            return self._name(self._stretch.arrays[slot]), None
        name = self._expression(outside.tensor)
        return f"{name}._data", f"{name}._storage"

    def _describe_outputs(self, plan: Plan) -> None:
        for position, output in enumerate(plan.new, len(plan.graph.inputs) - len(plan.buffers)):
            if output.slot not in self._storages:
                self._making.append(f"o{output.slot} = {self._allocation(output)}")
            if output.slot not in self._reused:
                self._moving[position] = (
                    f"o{output.slot}{'' if output.device is CPU else '.layout'}"
                )

    # Writing the function.

    def finish(self, lock: Any) -> Replay:
        plan, table, name = self._plan, self._table, self._name
        running = [*self._committing]
        if plan is not None and not plan.is_empty:
            running = self._running(plan)
        table.note_use()
        guards = [*table.guards]
        is_at_rest = name(self._guard_rest())
        check, misses = name(table.emit(guards)), name(_Misses(guards).__getitem__)
        body = [
            f"failed = {check}(args, kwargs)",
            f"if failed is not None: return {misses}(failed)",
            f"if {name(deferred)} and {is_at_rest}(args, kwargs) is not None: return {name(_BUSY)}",
            *self._opening,
            *self._making,
            *running,
        ]
        locks = [lock] + ([] if plan is None else [plan.runner.executable.lock])
        lines = [f"with {', '.join(map(name, locks))}:", *indented(body), *self._closing]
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
        lines = _pointing(self._moving, program, name)
        if self._reused:
            lines += self._reusing(plan, first, program)
        if plan.has_stores:
            lines += [f"{name(flag.data)}[0] = 0", f"now = {name(tick)}()"]
        lines += ["try:", f"    {name(program.run)}()", "except Exception:"]
        lines.append("    raise" if plan.has_effect else f"    return {name(FAILED)}")
        committing = [
            *self._committing,
            *(["if renews:", *indented(self._renewed)] if self._reused else []),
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
        renewing = [*self._renewing, *_pointing(renewed, program, self._name)]
        return [
            f"renews = {are_free}(args, kwargs) is not None",
            "if renews:",
            *indented(renewing),
        ]


class _Misses:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards

    def __getitem__(self, number: int) -> Miss:
        return Miss(f"{self._guards[number].origin.label} changed", number)


def _pointing(arrays: dict[int, str], program: Any, name: Callable[[object], str]) -> list[str]:
    from treadle.compiler.cpu.runtime import built_in  # LLVM loads only when it is needed.

    places = [ctypes.addressof(program.addresses) + WORD * position for position in arrays]
    point = built_in("point", [len(places), *places], program)
    return [f"{name(point)}({', '.join(arrays.values())})"] if places else []


def _extent(array: Any) -> tuple[int, int]:
    """How far an array reaches below and above its address."""
    layout = layout_of(array)
    low, high = byte_bounds(layout)
    return low - address(layout), high - address(layout)


def _from_argument(array: np.ndarray) -> Tensor:
    return wrap_exposed(array.view())


def _is_plain_instance(value: object) -> bool:
    """Whether all its state is in its `__dict__`."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    bases = [each for each in kind.__mro__ if each in allowed.BASES]
    return (
        bases == [object]
        and hasattr(value, "__dict__")
        and not has_slots
        and allowed.is_python_class(kind)
    )


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    vars(instance).update(attributes)
    return instance
