"""A call of a compiled function that also tries to prove that later ones can skip the Python."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.arguments import Arguments
from treadle.compiler.capture.journal import CallJournal
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Session
from treadle.compiler.capture.trie import Trie
from treadle.compiler.cpu.protocol import WORD, Test
from treadle.compiler.guards.found import Found, Unprovable
from treadle.compiler.guards.reach import Reach
from treadle.compiler.guards.structure import attributes_of, entries_of, has_type, items_of
from treadle.compiler.guards.table import (
    FIRST_FIELD,
    MAX_REGISTERS,
    TYPE_OFFSET,
    Origin,
    Register,
    Table,
    TooManyGuards,
    slot_offset,
)
from treadle.compiler.guards.watch import Watch
from treadle.compiler.source import Source
from treadle.core import settings
from treadle.core.devices import DeviceArray
from treadle.core.execution import context
from treadle.core.optimizers import Optimizing, Rule
from treadle.core.random import get_default_generator
from treadle.core.source import user_line
from treadle.core.state import Backward, TensorState

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

FIELDS = {name: slot_offset(vars(TensorState)[name]) for name in TensorState.__slots__[2:]}
LAYOUT = slot_offset(vars(DeviceArray)["layout"])

# The switches of a thread, and the names by which users know them.
_MODES = {"grad_enabled": "no_grad", "autocast": "autocast", "detects_anomalies": "detect_anomaly"}


class Outside(NamedTuple):
    """A captured tensor: one that existed before the call. The fields are as they were then."""

    tensor: Tensor
    found: Found
    array: Register  # Of its NumPy array, or on the GPU of its layout.
    grad_fn: Backward | None

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same object on the same memory in every call."""
        return self.found.expression is None


class Hyperparameter(NamedTuple):
    """A float that only an optimizer's update reads, so that it may change freely."""

    register: Register
    origin: Origin


class Proof(Session):
    """A session that collects guards as the function runs, until it meets an obstacle.

    If `is_thorough`, it goes on after an obstacle, so that `explain` can name more tensors.
    """

    def __init__(
        self,
        recorder: Recorder,
        trie: Trie,
        note_plan: Callable[[Plan], None],
        is_thorough: bool = False,
    ) -> None:
        super().__init__(recorder, trie, note_plan)
        self.journal = _ReportingJournal(recorder, self)
        self.trusts_exposed = True
        self.table = Table()
        self.source = Source()  # It names what the expressions of found objects refer to.
        self.reach = Reach(self.table, self._add_tensor, self.source.name)
        self.watch = Watch(self.reach, self.attempt)
        self.outside: dict[int, Outside] = {}  # By the `id` of the tensor.
        self.read: set[int] = set()  # Those whose earlier `.grad` the call looks at.
        self.hyperparameters: dict[int, Hyperparameter] = {}  # By position among the floats.
        self._converted: dict[int, Tensor] = {}
        self._groups: dict[int, list[tuple[dict[str, Any], dict[str, Register], Origin]]] = {}
        self._is_thorough = is_thorough
        self._modes = context.grad_enabled, context.autocast

    def run(self, function: Any, arguments: Arguments, args: Any, kwargs: Any) -> Any:
        self._converted = arguments.tensors
        self.attempt(self._reach_roots, function, args, kwargs)
        try:
            if self.obstacle is None or self._is_thorough:
                self.watch.start()
            result = function(*arguments.args, **arguments.kwargs)
        finally:
            self.trusts_exposed = False  # None of the user's code comes before the flush.
            self.stop()
            arguments.pass_changes_back()
        self._require_unchanged(args, kwargs)
        if self.recorder.stretch is get_default_generator()._state._stretch:
            state, origin = get_default_generator()._state, Origin("generator", "")
            self.attempt(self.reach.fixed, state, origin, False)
        return result

    def line_of(self, label: str) -> str:
        """The user's line that reaches the value with this label."""
        lines = (guard.origin.line for guard in self.table.guards if guard.origin.label == label)
        return next(filter(None, lines), self.watch.first_line)

    def stop(self) -> None:
        """Stops watching. If something replaced the trace function meanwhile, the proof fails."""
        if self.watch.is_on and not self.watch.stop():
            self.hinder("a debugger", "")

    def _require_unchanged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Fails the proof unless the guards, taken before the lines ran, hold at the return."""
        if (context.grad_enabled, context.autocast) != self._modes:
            self.hinder("a change of the gradient mode or of autocast", "")
        if self.obstacle is None:
            guards = [guard for guard in self.table.guards if not guard.is_of_tensor]
            if (failed := self.table.emit(guards)(args, kwargs)) is not None:
                label, line = guards[failed].origin
                name = re.split(r"[.\]]", label.partition("'s ")[0])[-1]
                is_new_attribute = label.endswith("'s attributes") or label.startswith("the class")
                stored = self.watch.stores.get("." if is_new_attribute else name)
                self.hinder(f"a change to {label}", stored or line or self.watch.first_line)

    def attempt(self, action: Callable[..., object], *args: Any) -> None:
        """Runs a piece of the proof, unless that has already failed."""
        if self.obstacle is None or self._is_thorough:
            try:
                action(*args)
            except Unprovable as refusal:
                self.hinder(*refusal.args)
            except TooManyGuards:
                self._is_thorough = False
                self.hinder(f"reaching more than {MAX_REGISTERS:,} values")

    def hinder(self, cause: str, line: str | None = None) -> None:
        super().hinder(cause, line)
        if not self._is_thorough:
            self.watch.stop()
        if self.trusts_exposed:
            self.trusts_exposed = False
            self.recorder.secure_exposed()

    def pause(self) -> Callable[[], None]:
        if not self.watch.is_on:
            return super().pause()
        self.stop()
        return lambda: self.watch.start() if self.obstacle is None or self._is_thorough else None

    def _reach_roots(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Guards the thread's modes and the settings, and reaches the function and arguments."""
        table, reach = self.table, self.reach
        modes = table.constant(table.hold(context))
        for name, label in _MODES.items():
            expected = id(getattr(context, name))
            table.expect(modes, table.hold(name), Origin(label, ""), expected, "PyObject_GetAttr")
        origin = Origin("the default dtype or the number of threads", "")
        items = table.read(table.constant(id(settings.version)), FIRST_FIELD + WORD, origin)
        table.expect(items, 0, origin, table.hold(settings.version[0]))
        reach.arguments(args, kwargs)
        reach.fixed(function, Origin(getattr(function, "__name__", "self"), ""), is_visible=False)
        reach.fixed(TensorState._concrete, Origin("Tensor", ""))

    # Tensors.

    def _add_tensor(self, found: Found) -> None:
        """Guards a captured tensor's memory, or an argument's layout, and its autograd state."""
        value, place, origin, expression = found
        table, was_of_tensor = self.table, self.table.is_of_tensor
        if type(value) is np.ndarray:
            table.require_layout(place, value, origin.then("'s shape or dtype"))
            tensor = self._converted.get(id(value))
            if tensor is None:
                raise Unprovable(f"{origin.label}, which is a NumPy array", origin.line)
            self.outside[id(tensor)] = Outside(tensor, found, place, None)
            return
        if value._base is not None and value._base._requires_grad:
            raise Unprovable(f"{origin.label}, a view of a tensor that requires grad", origin.line)
        table.is_of_tensor, data = True, value._data
        array = table.read(place, FIELDS["_data"], origin)
        if expression is None:
            table.require(array, origin.then("'s memory"), Test.SAME, table.hold(data))
        if type(data) is DeviceArray:
            table.expect(array, TYPE_OFFSET, origin.then("'s device"), id(DeviceArray))
            array = table.read(array, LAYOUT, origin)
        if expression is not None:
            layout = context.numpy.layout(value)
            table.require_layout(array, layout, origin.then("'s shape, dtype or strides"))
        flag = origin.then(".requires_grad")
        table.expect(place, FIELDS["_requires_grad"], flag, id(value._requires_grad))
        if value._requires_grad:
            test = Test.SAME if value._grad_fn is None else Test.DIFFERENT
            table.read(place, FIELDS["_grad_fn"], origin.then(".grad_fn"), test, id(None))
        if expression is not None or value._base is not None:
            base = table.read(place, FIELDS["_base"], flag)
            field = table.block([id(None), FIELDS["_requires_grad"]]).ctypes.data
            table.read(base, field, flag, Test.DIFFERENT, id(True), "field_unless_none")
        table.is_of_tensor = was_of_tensor
        self.outside[id(value)] = Outside(value, found, array, value._grad_fn)

    def note_gradient(self, tensor: Tensor) -> None:
        """Guards the `.grad` of a captured tensor, if the call reads it before assigning it."""
        key = id(tensor)
        if key in self.outside and key not in self.read and not self.journal.has_assigned(key):
            self.read.add(key)
            _, place, origin, expression = self.outside[key].found
            if type(self.outside[key].found.value) is np.ndarray:
                return
            owner = expression or f"{self.source.name(weakref.ref(tensor))}()"
            self.table.is_of_tensor, origin = True, origin.then(".grad")
            try:
                grad = self.table.read(place, FIELDS["_grad"], origin)
                self.reach.value(tensor._grad, grad, origin, f"{owner}._grad")
            finally:
                self.table.is_of_tensor = False

    # Optimizers. Their groups are guarded here, since users' code need not be able to see them.

    def note_groups(self, optimizer: Optimizing) -> None:
        """Guards the structure of an optimizer's `param_groups`, and reaches its parameters."""
        if id(optimizer) in self._groups:
            return
        reach = self.reach
        groups = self._groups[id(optimizer)] = []
        listed, origin = self._attribute(optimizer, "param_groups")
        self._require_type(optimizer.param_groups, list, listed, origin)
        for i, (group, place) in enumerate(
            items_of(self.table, optimizer.param_groups, listed, origin)
        ):
            inner = origin.then(f"[{i}]")
            self._require_type(group, dict, place, inner)
            registers = entries_of(self.table, group, place, inner)
            reach.privately(group["params"], registers["params"], inner.then("['params']"))
            groups.append((group, registers, inner))

    def note_update(self, optimizer: Optimizing, rule: Rule) -> None:
        """Guards an optimizer's state and options. Its float hyperparameters become inputs."""
        self.note_groups(optimizer)
        self.reach.privately(optimizer.state, *self._attribute(optimizer, "state"))
        stretch = self.recorder.stretch
        positions = itertools.count(len(stretch.floats) if stretch.is_open else 0)
        for group, registers, origin in self._groups[id(optimizer)]:
            for name in rule.hyperparameters:
                self._hyperparameter(
                    group[name], registers[name], origin.then(f"[{name!r}]"), positions
                )
            for name, value in group.items():
                if name not in rule.hyperparameters and (value is None or type(value) is bool):
                    self.reach.value(value, registers[name], origin.then(f"[{name!r}]"))
            for parameter in group["params"]:
                self.note_gradient(parameter)

    def _hyperparameter(
        self, value: Any, place: Register, origin: Origin, positions: Iterator[int]
    ) -> None:
        """Makes a nonzero float an input of the program, and guards any other value as it is."""
        if type(value) in (tuple, list):
            has_type(self.table, value, place, origin)
            for item, register in items_of(self.table, value, place, origin):
                self._hyperparameter(item, register, origin, positions)
        elif type(value) in (float, np.float64) and value != 0:
            has_type(self.table, value, place, origin)
            bits = self.table.read(place, FIRST_FIELD, origin, Test.DIFFERENT, 0)
            self.hyperparameters[next(positions)] = Hyperparameter(bits, origin)
        else:
            if isinstance(value, float | np.floating):
                next(positions)
            self.reach.value(value, place, origin)

    def _attribute(self, optimizer: object, name: str) -> tuple[Register, Origin]:
        found = self.reach.found.get(id(optimizer))
        registers = {} if found is None else attributes_of(self.table, found)
        if found is None or name not in registers or hasattr(type(optimizer), name):
            raise Unprovable("an optimizer that is new, or computes its groups", user_line())
        return registers[name], found.origin.then(f".{name}")

    def _require_type(self, value: object, kind: type, place: Register, origin: Origin) -> None:
        if type(value) is not kind:
            raise Unprovable(f"{origin.label}, which is a {type(value).__name__}", origin.line)
        has_type(self.table, value, place, origin)


class _ReportingJournal(CallJournal):
    """Tells the proof of what the library reads and writes for the call."""

    def __init__(self, recorder: Recorder, proof: Proof) -> None:
        super().__init__(recorder)
        self._proof = weakref.proxy(proof)

    def note_read(self, tensor: Tensor) -> None:
        if not self.has_assigned(id(tensor)):
            self._report(self._proof.note_gradient, tensor)

    def note_hook(self, tensor: Tensor) -> None:
        if id(tensor) in self._proof.outside:
            self._proof.hinder("a hook on a tensor from outside")

    def note_parameters(self, optimizer: Optimizing, are_shown: bool = False) -> None:
        self._report(self._proof.note_groups, optimizer)
        for group in optimizer.param_groups if are_shown else ():
            self._report(self._proof.reach.fixed, group["params"], Origin("params", user_line()))

    def note_step(self, optimizer: Optimizing, rule: Rule) -> list[Any]:
        resume = self._proof.pause()
        try:
            work = super().note_step(optimizer, rule)
            self._proof.attempt(self._proof.note_update, optimizer, rule)
        finally:
            resume()
        return work

    def _report(self, action: Callable[..., None], *args: Any) -> None:
        resume = self._proof.pause()
        try:
            self._proof.attempt(action, *args)
        finally:
            resume()
