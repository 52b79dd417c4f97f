"""One run down a path of the trie: its operands and results by slot, and how it ends.

A stretch starts out deferred. At the first call whose outcome is unknown it catches up, and is cold
from there on: its calls run at once, and the trie only counts them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.compiler import costs
from treadle.compiler.capture import flushes
from treadle.compiler.capture.families import TooSpecial
from treadle.compiler.capture.keys import Alias, Neighbour, Unkeyable, tensors_in
from treadle.compiler.capture.placeholders import Placeholder, signature_of
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.recovery import first_error, recover, stop_before
from treadle.compiler.capture.spans import Span, span_of, token_among
from treadle.compiler.capture.trace import Made, Outcome, Structure, Trace
from treadle.compiler.capture.trie import Step, Trie
from treadle.compiler.collector import collector_paused
from treadle.compiler.costs import ELEMENTS_PER_CALL, TRACED_AT
from treadle.compiler.program import packed
from treadle.core import settings
from treadle.core.dispatch import needs_grad
from treadle.core.execution import NotDeferrable
from treadle.core.exposure import reclaim
from treadle.core.hooks import retain_grad, stop_retaining
from treadle.core.source import warn_user
from treadle.core.state import UNSEALED, Storage, TensorState, tick
from treadle.core.stretch import LOCK, NEVER, NO_STRETCH, StretchState, deferred
from treadle.core.versions import has_own_version, version_of

if TYPE_CHECKING:
    from treadle.compiler.capture.recorder import Recorder
    from treadle.core.tensor import Tensor

CATCH_UP_HEAT = 0.1  # The part of a path before a miss is seldom worth a program of its own.
# Exposed memory is copied up to these sizes. Larger operands make their call run before it returns.
MOST_COPIED = 4 << 20
MOST_COPIED_TO_MOVE = 64 << 10
COMPARED_AS_BYTES = 16_384  # Below this size, copying takes less time than a call of NumPy.

_allocate, _reference = object.__new__, weakref.ref


class Stretch(StretchState):
    """The calls that a thread has recorded since its last flush, with their tensors by slot."""

    __slots__ = (
        "arrays",
        "calls",
        "edges",
        "elements",
        "exposed",
        "floats",
        "kept",
        "neighbours",
        "new_steps",
        "recorder",
        "references",
        "snapshots",
        "step",
        "storages",
        "trace",
        "trie",
    )

    def __init__(self, recorder: Recorder, trie: Trie) -> None:
        self.is_open = self.is_deferred = True
        self.since = tick()
        self.recorder, self.trie = recorder, trie
        self.shortcuts = trie.root.shortcuts
        self.step: Step | None = trie.root  # None once the trie no longer follows it.
        # By slot. Tensors are held weakly: only those that someone else holds need values.
        self.references: list[Callable[[], Any]] = []
        self.storages: list[Storage] = []  # Kept only while it is deferred.
        self.arrays: dict[int, Any] = {}  # The outside tensors' arrays, also only while deferred.
        self.floats: list[float] = []
        self.edges: list[Callable[[], Any]] = []  # The leaves and older nodes that it uses.
        self.kept: list[object] = []  # Those of them that nothing else may hold.
        self.exposed: dict[int, tuple[int, int]] = {}  # The bounds of memory that NumPy can reach.
        self.snapshots: dict[int, Any] = {}  # Copies of that memory, as the calls saw it.
        self.neighbours: dict[int, list[Span]] = {}  # The operands on a slot's storage.
        self.trace: Trace | None = None
        self.calls = self.new_steps = self.elements = 0  # Of its cold part.
        deferred[self] = None

    # Operands.

    def admit(self, tensor: Tensor) -> Any:
        """Gives the next slot to a tensor from outside, and returns its token for the key."""
        storage, references = tensor._storage, self.references
        slot = len(references)
        if storage.stretch.is_open or storage.is_exposed or tensor._base is not None:
            token = self._token_in_context(tensor, slot)
        else:
            token = tensor._signature or signature_of(tensor)
            storage.stretch, storage.first_slot, storage.first_array = self, slot, tensor._data
        tensor._stretch, tensor._slot = self, slot
        references.append(_reference(tensor))
        if self.is_deferred:
            self.storages.append(storage)
            self.arrays[slot] = tensor._data
            if tensor._path and has_own_version(tensor):
                self.kept.append(tensor)  # Sealing needs its counter.
        if tensor._requires_grad:
            if tensor._grad_fn is None and tensor._hooks is None:
                self.edges.append(references[slot])
            else:
                self.add_edge(tensor._grad_fn or tensor)
        return token

    def add_edge(self, edge: object) -> None:
        """Appends a leaf or an autograd node to `edges`, and keeps it alive while deferred."""
        self.edges.append(_reference(edge))
        if self.is_deferred:
            self.kept.append(edge)

    def _token_in_context(self, tensor: Tensor, slot: int) -> Any:
        """The token for a view, or for memory that NumPy, another operand or thread also has."""
        storage = tensor._storage
        if storage.stretch is not self:
            storage.stretch.end("another thread")
        elif storage.first_array is None or (
            tensor._base is not None and tensor._base._requires_grad and self.has_changed(tensor)
        ):
            raise Unkeyable("an older view of a tensor that was just changed")
        if storage.is_exposed and storage.stretch is not self:
            reclaim(tensor)
        needs_grad(tensor)
        token: Any = tensor._signature or signature_of(tensor)
        signature, data, first, overlaps = token, tensor._data, None, ()
        if storage.stretch is self:
            token = token_among(self.spans_on(storage), signature, span_of(slot, data))
            if type(token) is Alias:
                return token
            _, first, overlaps = token
        else:
            storage.stretch, storage.first_slot, storage.first_array = self, slot, data
        if storage.is_exposed:
            _, low, high, _ = span_of(slot, data)
            if more := [i for i, (a, b) in self.exposed.items() if a < high and low < b]:
                token = Neighbour(signature, first, tuple(sorted({*overlaps, *more})))
            self.exposed[slot] = low, high
        return token

    def spans_on(self, storage: Storage) -> list[Span]:
        """Where the operands on this storage lie, apart from aliases."""
        first = storage.first_slot
        if (spans := self.neighbours.get(first)) is None:
            spans = self.neighbours[first] = [span_of(first, storage.first_array)]
        return spans

    def rewind(self, slots: int, edges: int, floats: int) -> None:
        """Forgets the operands of a call that was not recorded after all."""
        for slot in range(slots, len(self.references)):
            self.arrays.pop(slot, None)
            self.exposed.pop(slot, None)
            self.snapshots.pop(slot, None)
            self.neighbours.pop(slot, None)
            if (tensor := self.references[slot]()) is not None and tensor._stretch is self:
                tensor._stretch, storage = NO_STRETCH, tensor._storage
                if storage.stretch is self and storage.first_slot == slot:
                    storage.stretch = NO_STRETCH
        for others in self.neighbours.values():
            others[:] = [other for other in others if other.slot < slots]
        del self.references[slots:], self.storages[slots:], self.edges[edges:], self.floats[floats:]

    # Deferred calls.

    def _hand_out(self, made: Made) -> Tensor:
        """Makes a pending result, and gives it the next slot."""
        placeholder, root, storage_slot, viewed, path, has_base, requires_grad, grad_fn = made
        references = self.references
        tensor = _allocate(TensorState._concrete)
        base = None
        if root is None:
            storage = self.storages[storage_slot]
            if viewed is not None:
                operand = references[viewed]()
                path = operand._path + path
                if has_base:
                    base = operand if operand._base is None else operand._base
                    tensor._viewed_at = self.since
        else:
            storage = Storage()
            storage.root, storage.stretch = root, self
            storage.written_at = storage.edited_at = 0
            storage.is_exposed, storage.first_array, storage.first_slot = False, None, -1
        tensor._data, tensor._storage, tensor._path = placeholder, storage, path
        tensor._requires_grad, tensor._grad_fn, tensor._base = requires_grad, grad_fn, base
        tensor._grad = tensor._signature = None
        tensor._stretch, tensor._slot = self, len(references)
        references.append(_reference(tensor))
        self.storages.append(storage)
        return tensor

    def check_now(self, outcome: Outcome) -> None:
        """Makes the checks that need no parameter, so that a bad index raises at its own line."""
        assert outcome.early_checks is not None
        slots = outcome.early_checks.slots
        arrays = self.arrays | self.snapshots if self.snapshots else self.arrays
        outcome.early_runner([packed(arrays[slot]) for slot in slots])

    def check_late_ones_now(self, step: Step) -> None:
        """Raises the error, if any, that this call would give at the flush. It stores nothing."""
        trace = Trace.of(step, self.floats)
        if not trace.has_effect and (error := first_error(self, trace, trace.late_checks)):
            raise error

    def defer(self, step: Step, outcome: Outcome) -> Any:
        """Applies a call's outcome, without computing any values, and returns its results."""
        references, journal = self.references, self.recorder.journal
        results = [self._hand_out(made) for made in outcome.made]  # noqa: F841  Held until built.
        self.step, self.shortcuts = step, (step.family or step).shortcuts
        if outcome.late_checks and journal is None:
            journal = self.recorder.start_journal()
        if outcome.written:
            now, written = tick(), [self.storages[slot] for slot in outcome.written]
            versions: list[Any] = [self.storages[slot] for slot in outcome.edited]
            versions += [version_of(references[slot]()) for slot in outcome.edited_apart]
            if journal is not None:
                journal.note_writes(written, versions, step.depth)
            for storage in written:
                storage.written_at = now
            for version in versions:
                version.edited_at = now
        retaining = []
        for slot, requires_grad, grad_fn in outcome.altered:
            if (tensor := references[slot]()) is not None:
                if grad_fn is UNSEALED and stop_retaining(tensor):
                    retaining.append(tensor)
                if journal is not None and type(tensor._data) is not Placeholder:
                    journal.remember(tensor, "_requires_grad")
                    journal.remember(tensor, "_grad_fn")
                tensor._requires_grad, tensor._grad_fn = requires_grad, grad_fn
                tensor._signature = None
                if requires_grad and grad_fn is None:
                    tensor._base = None
        for slot in outcome.new_leaves:
            self.edges.append(references[slot])
        for message in outcome.warnings:
            warn_user(message)
        result = _built(outcome.structure, references)
        for tensor in retaining:  # Its `.grad` is that of the value which it has now.
            retain_grad(tensor)
        return result

    def secure(self, slots: Collection[int], most_bytes: float) -> bool:
        """Copies the exposed memory among these slots. Returns False if any is too large to."""
        is_secure = True
        for slot in self.exposed.keys() & slots - self.snapshots.keys():
            array = self.arrays[slot]
            if type(array) is np.ndarray and array.nbytes <= most_bytes:
                self.snapshots[slot] = np.array(array, order="C")
            else:
                is_secure = False
        return is_secure

    def copy_if_apart(self, array: Any) -> tuple[tuple[int, int], np.ndarray] | None:
        """The bounds of an exposed array and a copy of it, if it is small and overlaps no other."""
        if type(array) is not np.ndarray or array.nbytes > MOST_COPIED_TO_MOVE:
            return None
        _, low, high, _ = span_of(0, array)
        for other_low, other_high in self.exposed.values():
            if other_low < high and low < other_high:
                return None
        return (low, high), array.copy()

    def is_outdated(self, slots: Collection[int]) -> bool:
        """Whether NumPy has changed any of this memory since it was copied."""
        copied = self.snapshots.keys() & slots
        return not all(_same_bits(self.arrays[slot], self.snapshots[slot]) for slot in copied)

    # Cold calls.

    def catch_up(self) -> None:
        """Runs the calls so far, and goes on as a cold stretch."""
        assert self.step is not None
        if self.step.depth:
            plans, step = self.trie.plans, self.step
            self._flush(self.plan(discount=CATCH_UP_HEAT))
            if self.trie.plans > plans:
                step.charge(step.depth)
        self._stop_deferring()

    def mark_results(self, result: Any, makes_leaf: bool) -> None:
        """Gives slots to the results of a cold call, so that later keys can refer to them."""
        references = self.references
        for tensor in tensors_in(result):
            is_new = tensor._stretch is not self
            if is_new:
                tensor._stretch, tensor._slot, tensor._signature = self, len(references), None
                references.append(_reference(tensor))
                self.elements += tensor._data.size
                if (storage := tensor._storage).stretch is not self:
                    storage.stretch, storage.first_array, storage.first_slot = self, None, -1
            if tensor._requires_grad and tensor._grad_fn is None and (is_new or makes_leaf):
                self.edges.append(references[tensor._slot])

    # The end.

    def end(self, cause: str) -> None:
        """Flushes the stretch and closes it. A cold one has already run, and is only counted."""
        with LOCK:
            if not self.is_open:
                return
            step = self.step
            if step is None or not step.depth:
                return self.close()
            self.recorder.note_flush(cause)
            if flushes.log is not None:
                flushes.log.add(cause, step, self.is_deferred)
            if self.is_deferred:
                (step.first.family or step.first).debt -= step.depth * costs.GAIN_PER_CALL
                self.finish(self.plan())
            else:
                floats = self.floats
                self.close()
                self._count(step, floats)

    def finish(self, plan: Plan, is_all_or_nothing: bool = False) -> None:
        """Runs the plan and closes the stretch.

        If a check fails, the calls before the failing one still take effect, unless it
        `is_all_or_nothing`.
        """
        self._flush(plan, is_all_or_nothing)
        if plan.sealing.template is not None:
            self._disown()
        self.close()

    def _disown(self) -> None:
        """Removes the references from its tensors and storages back to this stretch.

        An autograd graph may outlive many stretches, which the collector would keep visiting.
        """
        for storage, reference in zip(self.storages, self.references):
            if storage.stretch is self:
                storage.stretch = NO_STRETCH
            if (tensor := reference()) is not None and tensor._stretch is self:
                tensor._stretch = NO_STRETCH

    def abandon(self, computes: bool) -> None:
        """Ends without changing any older tensor. Held results get values if it `computes`."""
        with LOCK:
            if self.is_deferred:
                assert self.step is not None
                stop_before(self, None, self.step.path() if computes else [], stores_nothing=True)
            self.close()

    def close(self) -> None:
        """Marks the stretch as over and lets go of its tensors. It runs nothing."""
        self._stop_deferring()
        self.is_open, self.since = False, NEVER
        self.step = self.trace = None
        self.references, self.edges, self.neighbours = [], [], {}

    def _stop_deferring(self) -> None:
        if self.is_deferred:
            self.is_deferred = False
            del deferred[self]
            self.shortcuts = NO_STRETCH.shortcuts
            self.storages, self.arrays, self.snapshots, self.kept = [], {}, {}, []
            self.recorder.forget_journal()

    def _count(self, step: Step, floats: list[float]) -> None:
        """Adds a cold run to the path's heat, and traces the path once it is warm enough."""
        counted = step.family or step
        counted.heat += 1 + self.elements / (step.depth * ELEMENTS_PER_CALL)
        is_repeated, counted.is_repeated = counted.is_repeated, True
        if step.outcome is not None or counted.heat < settings.hot_threshold * TRACED_AT:
            return
        if is_repeated or settings.hot_threshold <= 1:
            trace = Trace(self.trie.root)
            with collector_paused():
                for each in step.path():
                    try:
                        trace.advance(each, floats)
                    except NotDeferrable as refusal:
                        return each.run_at_once(str(refusal))
                    except TooSpecial as refusal:
                        return refusal.dissolve()
            step.trace = None if step.family else trace  # The next run is likely another member's.

    def plan(self, discount: float = 1, buffered: Callable[[], Collection[int]] = tuple) -> Plan:
        """The plan for ending the stretch here.

        A new plan is made if a result is held that the last one dropped. It keeps the last one's
        outputs too, so a path soon stops needing new plans.
        """
        step = self.step
        assert step is not None
        if (plan := step.plan) is None or not self._is_enough(plan):
            older = step.family.plan if step.family and step.outcome else plan
            if older is None or not self._is_enough(older):
                with collector_paused():
                    older = self._new_plan(step, older, buffered())
            plan = step.plan = older.at(step.symbols)
            if plan.shared is not None and self.recorder.session is None:
                cost = costs.COST_OF_SIZED_PLAN + step.depth * costs.COST_OF_MEMBER
                step.charge(cost - plan.runner.cost_in_numpy())
        is_rare = plan.is_resized and plan.shared is None
        plan.runner.discount = discount * costs.HEAT_IF_RESIZED if is_rare else discount
        return plan

    def _is_enough(self, plan: Plan) -> bool:
        """Whether it gives a value to each result that is still held."""
        references = self.references
        for slot in plan.dead:  # noqa: SIM110  A generator would take longer than the loop.
            if references[slot]() is not None:
                return False
        return True

    def _new_plan(self, step: Step, older: Plan | None, buffered: Collection[int]) -> Plan:
        live = [slot for slot, reference in enumerate(self.references) if reference() is not None]
        session, trace = self.recorder.session, self.current_trace()
        guards = trace.tracer.assumptions.guards
        known = len(guards)
        plan = Plan(
            trace,
            live if older is None else {*live, *older.live},
            (step.family or step).heat if older is None else older.heat,
            keeps_checks=session is not None,
            buffered=buffered,
            rewrites=self.trie.rewrites,
        )
        plan.is_resized, step.trace = step.is_resized, None
        if step.family is not None:
            step.family.plan = plan
            step.family.require([*guards][known:], step)
        self.trie.plans += 1
        if session is not None:
            session.note_plan(plan)
        return plan

    def current_trace(self) -> Trace:
        """The trace of the calls so far, which is made now if none is at hand."""
        assert self.step is not None
        if self.trace is None or self.trace.step is not self.step:
            self.trace, self.step.trace = self.step.trace, None
            self.trace = self.trace or Trace.of(self.step, self.floats)
        return self.trace

    def _flush(self, plan: Plan, is_all_or_nothing: bool = False) -> None:
        if (session := self.recorder.session) is not None:
            session.before_running(self, plan)
        plan.flag[0] = 0
        try:
            try:
                plan.run(self.arrays, self.snapshots, self.floats)
            except Exception as error:
                raise recover(self, error, plan, is_all_or_nothing) from error.__cause__
            self.commit(plan)
        except BaseException:
            # Ctrl-C must not come between a step's stores and its results.
            if plan.flag[0] and self.is_open:
                self.commit(plan)
                self.close()
            raise

    def commit(self, plan: Plan) -> None:
        """Gives the held tensors the results of a plan that has run."""
        plan.commit(
            self.arrays, self.snapshots, self.floats, self.storages, self.references, self.edges
        )


def _built(structure: Structure, references: list[Callable[[], Any]]) -> Any:
    kind, content = structure
    if kind is None or kind is TensorState:
        return content if kind is None else references[content]()
    items = [_built(item, references) for item in content]
    return items if kind is list else tuple.__new__(kind, items)


def _same_bits(array: np.ndarray, copied: np.ndarray) -> bool:
    if array.nbytes < COMPARED_AS_BYTES:
        return array.tobytes() == copied.tobytes()
    bits = f"u{array.itemsize}"
    return np.array_equal(array.view(bits), copied.view(bits))
