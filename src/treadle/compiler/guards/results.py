"""Writes the lines of a replay that make what the call returned, and the gradients that it left."""

from __future__ import annotations

import collections
import types
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.compiler.capture.gradients import grad_fns
from treadle.compiler.capture.plan import Output, Plan, viewed
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.guards import allowed
from treadle.compiler.guards.found import Unprovable
from treadle.compiler.guards.miss import Miss
from treadle.compiler.guards.proof import Outside, Proof
from treadle.core.devices import CPU
from treadle.core.exposure import wrap_exposed
from treadle.core.primitives import Reshape
from treadle.core.state import UNSEALED, Backward, is_tensor, tick, wrap
from treadle.core.versions import has_own_version, version_of, views_in, with_new_version

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@dataclass
class Body:
    """The lines of a replay, by when they run."""

    opening: list[str] = field(default_factory=list)  # Finds the outside tensors.
    making: list[str] = field(default_factory=list)
    renewing: list[str] = field(default_factory=list)  # Makes gradients, if the last ones are held,
    renewed: list[str] = field(default_factory=list)  # and assigns them.
    committing: list[str] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)
    moving: dict[int, str] = field(default_factory=dict)  # The variable for an input of the graph.


class Results:
    """Writes the lines of a replay that rebuild what the call returned and assigned.

    It holds the call's tensors, so drop it before the stretch runs.
    """

    def __init__(
        self, proof: Proof, stretch: Stretch | None, plan: Plan | None, body: Body
    ) -> None:
        self._proof, self._stretch, self._plan, self._body = proof, stretch, plan, body
        self._name = proof.source.name
        self._tensors = [reference() for reference in stretch.references] if stretch else []
        self._names: dict[int, str] = {}  # Of the tensors and objects in the function, by `id`.
        self._alive: list[object] = []
        self._storages: dict[int, str] = {}  # The first tensor made on each new storage, by slot.
        self.reused: dict[int, Outside] = {}  # The owner of each buffer that may be used again.

    def describe(self, result: Any) -> str:
        """Returns the name of what a later call returns."""
        proof, plan = self._proof, self._plan
        returned = self.expression(result)
        if plan is not None:
            self._find_reusable(plan)
        reused = {id(owner.tensor) for owner in self.reused.values()}
        for key, tensor in proof.journal.assigned.items():
            if key in proof.outside and key not in reused:
                grad = self.expression(tensor._grad)
                self._body.committing.append(f"{self.expression(tensor)}._grad = {grad}")
            elif key not in proof.outside and not self._is_made(tensor):
                raise Unprovable("the gradient of a tensor that was not reached by name", "")
        if plan is not None:
            self._describe_graphs(plan)
            self._describe_outputs(plan)
        return returned

    def _is_made(self, tensor: Tensor) -> bool:
        return (
            tensor._stretch is self._stretch
            and id(tensor) not in self._proof.outside
            and (self._plan is not None and tensor._slot in self._plan.values)
        )

    def outside(self, slot: int) -> Outside | None:
        """None for a constant that the call made from Python's values."""
        assert self._stretch is not None and self._plan is not None
        tensor = self._tensors[slot]
        if (outside := self._proof.outside.get(id(tensor))) is not None:
            return outside
        is_exposed = self._stretch.storages[slot].is_exposed
        if tensor is not None or is_exposed or slot in self._plan.written:
            raise Unprovable("a tensor that was not reached by name", "")
        return None

    def expression(self, value: Any) -> str:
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
                self._body.making.append(line)
        elif found.value is not value:  # An array among the arguments.
            self._body.opening.append(f"{name} = {self._name(_from_argument)}({found.expression})")
        elif found.expression is not None:
            self._body.opening.append(f"{name} = {found.expression}")
        elif type(value).__weakrefoffset__:
            self._body.opening.append(f"{name} = {self._name(weakref.ref(value))}()")
        else:
            raise Unprovable(f"returning {found.origin.label}", found.origin.line)
        return name

    def _structure(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, tuple | list) and not hasattr(value, "__dict__"):
            items = "".join(f"{self.expression(item)}, " for item in value)
            if kind in (tuple, list):
                return f"({items})" if kind is tuple else f"[{items}]"
            if isinstance(value, tuple) and allowed.is_python_class(kind):
                return f"tuple.__new__({self._name(kind)}, ({items}))"
        elif kind in (dict, collections.OrderedDict):
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            entries = f"{{{', '.join(pairs)}}}"
            return entries if kind is dict else f"{self._name(kind)}({entries})"
        elif _is_plain_instance(value):
            return f"{self._name(_instance)}({self._name(kind)}, {self._structure(vars(value))})"
        raise Unprovable(f"returning a new {kind.__name__}", "")

    def _make_tensor(self, tensor: Tensor, name: str, lines: list[str] | None = None) -> None:
        plan, lines = self._plan, self._body.making if lines is None else lines
        if plan is None or not self._is_made(tensor) or vars(tensor):
            raise Unprovable("returning a tensor that no recorded call made", "")
        if tensor._grad_fn not in (None, UNSEALED):
            raise Unprovable("returning a result of a custom Function, or one with a hook", "")
        slot, path = plan.values[tensor._slot]
        make, views = self._name(wrap), self._name(views_in(path))
        if (output := next((x for x in plan.new if x.slot == slot), None)) is None:
            outside = self.outside(slot)
            if outside is None:
                raise Unprovable("returning a constant that shares its memory", "")
            source = self.expression(outside.tensor)
            array = f"{self._name(viewed)}({source}._data, {views})"
            lines.append(f"{name} = {make}({array}, {source}._storage, {source}._path + {views})")
            if tensor._base is not None and self._is_made(tensor._base):  # By `detach`.
                lines.append(f"{name}._base = {self.expression(tensor._base)}")
            elif tensor._base is not None:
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
                lines.append(f"{name}._base = {self.expression(tensor._base)}")
        if has_own_version(tensor):
            self._give_version(tensor, name, lines)
        if tensor._base is not None:
            self._body.closing.append(f"{name}._viewed_at = {self._name(tick)}()")
        if tensor._requires_grad:
            lines.append(f"{name}._requires_grad = True")
        if tensor._grad is not None:
            self._names[id(tensor)] = name
            lines.append(f"{name}._grad = {self.expression(tensor._grad)}")

    def _give_version(self, tensor: Tensor, name: str, lines: list[str]) -> None:
        """For a tensor that counts its edits apart from its storage, as `.data` does."""
        kin = [x for x in self._tensors if x is not None and version_of(x) is version_of(tensor)]
        if len(kin) == 1:
            lines.append(f"{name}._path = {self._name(with_new_version)}({name}._path)")
        else:
            raise Unprovable("returning a view of .data", "")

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
                self.reused[slot] = proof.outside[key]
                self._make_tensor(grad, f"g{slot}", self._body.renewing)
                self._body.renewing.append(f"w{slot} = {self._name(weakref.ref(tensor))}()")
                self._body.renewed.append(f"w{slot}._grad = g{slot}")

    def _describe_graphs(self, plan: Plan) -> None:
        """Gives autograd nodes to the results, and to the outside tensors that the call alters."""
        assert self._stretch is not None
        for slot in plan.live:
            if slot not in plan.values and (tensor := self._tensors[slot]) is not None:
                if self.outside(slot) is None or tensor._grad_fn not in (None, UNSEALED):
                    raise Unprovable("a custom Function or a hook on a tensor from outside", "")
                name, flag = self.expression(tensor), tensor._requires_grad
                self._body.committing.append(
                    f"{name}._requires_grad, {name}._signature = {flag}, None"
                )
                if flag and tensor._grad_fn is None:
                    self._body.committing.append(f"{name}._base = None")
                elif flag:
                    miss = self._name(Miss("an argument became a view, or retains its gradient"))
                    test = f"{name}._base is not None or {name}.retains_grad"
                    self._body.opening.append(f"if {test}: return {miss}")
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
            wanted = set(template.held_values.values()).union(*template.kin.values())
            held = ", ".join(f"{slot}: lambda: {self._held(slot)}" for slot in sorted(wanted))
            arguments = f"{self._name(plan.sealing)}, {saved}, {floats}, {{{ends}}}, {{{held}}}"
            self._body.closing.append(f"nodes = {self._name(grad_fns)}({arguments})")
        for slot in (*spent, *plan.sealing.outlets):
            if name := self._names.get(id(self._tensors[slot]), ""):
                node = self._name(spent[slot]) if slot in spent else f"nodes[{slot}]"
                self._body.closing.append(f"{name}._grad_fn = {node}")

    def _held(self, slot: int) -> str:
        """A name for the tensor in this slot, or for None if only the call had it."""
        tensor = self._tensors[slot]
        if id(tensor) in self._proof.outside:
            return self.expression(tensor)
        return self._names.get(id(tensor), "None")

    def _edge(self, edge: Any) -> str:
        if not isinstance(edge, Backward):
            return self.expression(edge)
        for outside in self._proof.outside.values():
            if outside.grad_fn is edge:
                name = f"e{len(self._body.opening)}"
                line = f"{name} = {self.expression(outside.tensor)}._grad_fn"
                self._body.opening.append(line)
                return name
        raise Unprovable("returning a result that leads back to a custom Function or a hook", "")

    def _saved_place(self, plan: Plan, slot: int) -> tuple[str, str | None]:
        """The array of a saved value, and its storage if another tensor shares that."""
        assert self._stretch is not None
        if any(output.slot == slot for output in plan.new):
            return f"o{slot}", (
                slot in self._storages and f"{self._storages[slot]}._storage"
            ) or None
        if (outside := self.outside(slot)) is None:
            return self._name(self._stretch.arrays[slot]), None
        name = self.expression(outside.tensor)
        return f"{name}._data", f"{name}._storage"

    def _describe_outputs(self, plan: Plan) -> None:
        for position, output in enumerate(plan.new, len(plan.graph.inputs) - len(plan.buffers)):
            if output.slot not in self._storages:
                self._body.making.append(f"o{output.slot} = {self._allocation(output)}")
            if output.slot not in self.reused:
                self._body.moving[position] = (
                    f"o{output.slot}{'' if output.device is CPU else '.layout'}"
                )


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
