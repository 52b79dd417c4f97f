"""Runs a function once on stand-ins, and turns all that it did into a replayable call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.compiler.graph import Node
from treadle.compiler.tracing import aliasing, bytecode, history
from treadle.compiler.tracing.call import Call
from treadle.compiler.tracing.history import History, Scene
from treadle.compiler.tracing.native import Programs
from treadle.compiler.tracing.outsiders import (
    HISTORY_FIELDS,
    MEMORY_FIELDS,
    Boundary,
    Lessons,
    Retry,
)
from treadle.compiler.tracing.records import MISSING, Fields, Record
from treadle.compiler.tracing.results import Results
from treadle.compiler.tracing.script import Script
from treadle.compiler.tracing.tracer import Tracer, unreplayable
from treadle.compiler.tracing.watch import Sightings, Watch
from treadle.core.backward import Edge
from treadle.core.dtypes import get_default_dtype
from treadle.core.execution import NumpyExecutor, context, executing_with
from treadle.core.random import get_default_generator
from treadle.core.state import Storage, is_tensor, wrap
from treadle.core.threads import get_num_threads

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Changes = dict[Record, dict[Any, Any]]


def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    earlier: Sightings,
    programs: Programs,
) -> Trace:
    """Traces a call, and leaves every tensor and Python object as it found them."""
    lessons = Lessons()

    def attempt() -> Trace:
        while True:
            with contextlib.suppress(Retry):
                return Trace(
                    function, args, kwargs, Watch(Tracer(Script()), earlier, lessons), programs
                )

    with history.TRACING:
        first = attempt()
        if first.counted:
            # An integer that was read and changed is a counter if the next call changes it again.
            try:
                for record, key, value in first.counted:
                    record.put(key, value)
                again = {(id(record.owner), key) for record, key, _ in attempt().counted}
            finally:
                for record, key, _ in first.counted:
                    record.put(key, record.before[key])
            for record, key, _ in first.counted:
                if (id(record.owner), key) in again or record in first.arguments:
                    line = record.assigned.get(key) or record.guarded[key]
                    remedy = "count outside the function, or in a tensor with add_(1)"
                    raise unreplayable(f"the counter {record.name(key)}", line, remedy)
        return first


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watch: Watch,
        programs: Programs,
    ) -> None:
        self.sightings = watch.sightings
        self.arguments = watch.arguments.records
        self._name = getattr(function, "__name__", type(function).__name__)
        self._watch = watch
        self._tracer = watch.tracer
        self._script = watch.script
        self._programs = programs
        try:
            returned = self._run(function, args, kwargs)
            with watch.interception.paused():
                self._conclude(returned)
        finally:
            self._undo()

    def _run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        watch = self._watch
        self._guard_modes()
        watch.own_packages.add(bytecode.package_of(getattr(function, "__module__", None)))
        with watch.interception.paused():
            stand_ins, named_stand_ins = watch.arguments.bind_call(args, kwargs)
        watch.reach(function, self._name, "")
        watch.settle()
        self._tracer.on_grad = watch.outsiders.on_grad
        try:
            with executing_with(self._tracer):
                return function(*stand_ins, **named_stand_ins)
        finally:  # The confusion may be what made the function raise.
            with watch.interception.paused():
                self._pin(watch.arguments.confused())

    def _guard_modes(self) -> None:
        constant, guard = self._script.constant, self._script.guard
        source = constant(context)
        guard(f"type({source}.executor) is {constant(NumpyExecutor)}", "the executor")
        modes = Fields(context, source, "autograd", "", ("grad_enabled", "detects_anomalies"))
        for mode, value in self._watch.add(modes).before.items():
            self._script.guard_equal(modes.reading(self._script, mode), value, modes.name(mode))
        guard(f"{constant(get_num_threads)}() == {get_num_threads()}", "the number of threads")
        dtype = constant(get_default_dtype())
        guard(f"{constant(get_default_dtype)}() is {dtype}", "the default dtype")
        self._tracer.captured.add(get_default_generator()._state._storage)

    def _pin(self, arguments: list[object]) -> None:
        """Starts again, with these arguments captured as they are."""
        if arguments:
            self._watch.lessons.pinned |= {id(argument): argument for argument in arguments}
            raise Retry

    def _conclude(self, returned: object) -> None:
        watch = self._watch
        for probe in watch.probes:
            if probe.has_changed():
                raise probe.error
        self._tracer.settle_borrowed()
        for boundary in watch.outsiders.boundaries:
            boundary.lessons = None
        results = Results(watch, self._tracer)
        with executing_with(self._tracer):
            changes = self._changes()
            for record, changed in changes.items():
                results.replay(record, changed)
            self._refuse_hidden_bases(results)
            state = {tensor._storage for tensor, _ in results.tensors.values()}
            returning = f"return {results.expression(returned)}"
            results.finish()
            closing = [*self._histories(results), returning]
        self.counted = [
            (record, key, value)
            for record, changed in changes.items()
            for key, value in changed.items()
            if key in record.guarded and type(value) is type(record.before.get(key)) is int
            if value != record.before[key]
        ]
        self.call = Call(self._tracer, results, closing)
        self._check_memories(self._tracer.captured | state)
        watch.arguments.guard_identities()
        self.not_reusable = self._why_not_reusable(results)

    def _changes(self) -> Changes:
        return {record: changed for record in self._watch.records if (changed := record.changes())}

    def _refuse_hidden_bases(self, results: Results) -> None:
        """A write through a view changes its base's history, and a stand-in has no base."""
        rewritten = {id(tensor) for tensor, _ in results.rewritten}
        for bound in self._watch.arguments.bound.values():
            if id(bound.stand_in) in rewritten and is_tensor(bound.value):
                self._pin([] if bound.value._base is None else [bound.value])
                self._script.guard(f"{bound.source}._base is None", f"the base of {bound.label}")

    def _check_memories(self, held: set[Storage]) -> None:
        """`held` are the storages of the captured tensors, and of state that the trace made."""
        for pair in aliasing.clashes(self.call.memories):
            self._pin([memory.owner for memory in pair if memory.owner is not None])
            what = "a write to memory that two tensors got separately from NumPy"
            raise unreplayable(what, "", "make one a view of the other, or clone it")
        arrays = [x for x in self._watch.reached.values() if isinstance(x, np.ndarray)]
        for memory in self.call.memories:
            if not memory.is_written:
                continue
            if not memory.array.flags.writeable:
                raise ValueError(f"compile: {memory.label} is written to, but it is read-only")
            # NumPy code in the function would have seen the values from before the write.
            is_borrowed = memory.owner is None and held.isdisjoint(memory.storages)
            if is_borrowed or any(np.may_share_memory(memory.array, x) for x in arrays):
                what = "a write through a tensor to a NumPy array"
                raise unreplayable(what, memory.current.source, "copy it with treadle.tensor")

    def _why_not_reusable(self, results: Results) -> str | None:
        if self._watch.outsiders.uses_up_history():
            return "its backward pass goes on into a history that was made outside it"
        return "it makes state, or keeps a tensor on a NumPy array" if results.kept else None

    def _undo(self) -> None:
        watch = self._watch
        watch.interception.close()
        self._tracer.on_grad = None
        for record in reversed(watch.records):
            record.restore()
        for bound in watch.arguments.bound.values():
            if is_tensor(bound.stand_in):
                bound.stand_in._grad = None  # A history may keep the stand-in.
        for probe in watch.probes:
            if probe.has_changed():
                probe.undo()
        for storage, written_at in self._tracer.written_at.items():
            storage.written_at = written_at

    # Histories for the tensors that leave.

    def _histories(self, results: Results) -> list[str]:
        constant = self._script.constant
        views = dict(results.views)
        lines, live = [], {}
        for tensor, name in [*results.tensors.values(), *results.rewritten]:
            if tensor._grad_fn is None or name in views:
                continue
            if history.is_freed(tensor._grad_fn):
                freed = constant(history.freed_like(tensor._grad_fn))
                lines.append(f"{name}._grad_fn, {name}._requires_grad = {freed}, True")
            else:
                live[name] = tensor
        if live:
            lines.insert(0, self._attaching(results, live))
        return lines + [
            f"{name}._base, {name}._viewed_at = {base}, -1" for name, base in views.items()
        ]

    def _attaching(self, results: Results, live: dict[str, Tensor]) -> str:
        outside: dict[int, tuple[Edge, str]] = {}
        for tensor in live.values():
            assert tensor._grad_fn is not None
            for edge in history.behind(tensor._grad_fn):
                if isinstance(edge, Boundary):
                    outside[id(edge)] = edge, edge.source
                elif is_tensor(edge) and (name := results.name_of(edge)):
                    outside[id(edge)] = edge, name
        scene = Scene(self._name, self._tracer, self._programs, list(self._settings()))
        past = History(scene, list(live.values()), [edge for edge, _ in outside.values()])
        constant = self._script.constant
        kept = {node: f"{list(live)[i]}.detach()" for node, i in past.kept_results().items()}
        saved = [
            f"{constant(node)}: {kept.get(node) or self._saving(results, node)}"
            for node in self._needs(past, kept)
        ]
        operands = ", ".join(name for _, name in outside.values())
        return f"{constant(past)}.attach([{', '.join(live)}], [{operands}], {{{', '.join(saved)}}})"

    def _settings(self) -> Iterator[history.Setting]:
        for storage in self._tracer.written_at:
            yield storage, "written_at", storage.written_at
        for record in self._watch.outsiders.records.values():
            for field in (*HISTORY_FIELDS, *MEMORY_FIELDS):
                yield record.owner, field, record.get(field)

    def _needs(self, past: History, kept: Iterable[Node]) -> list[Node]:
        """Rehearses the backward pass. What goes wrong there is an error only if it is ever run."""
        memories = self._tracer.memories.values()
        stored = {memory: memory.current for memory in memories}
        before = self._changes()
        try:
            with self._watch.interception.resumed():
                nodes = past.needs({*kept, *(m.current for m in memories if m.is_written)})
            for record, changed in self._changes().items():
                for key, value in changed.items():
                    if before.get(record, {}).get(key, MISSING) is not value:
                        raise RuntimeError(f"its backward pass assigns to {record.name(key)}")
        except Exception as error:
            past.error, nodes = str(error), []
        for memory in memories:
            memory.current = stored.get(memory, memory.initial)
        return nodes

    def _saving(self, results: Results, node: Node) -> str:
        """An expression for a tensor that holds the node's values after the call."""
        constant = self._script.constant
        if node in self._tracer.scalars:
            variable, _ = self._tracer.scalars[node]
            return f"{constant(wrap)}({constant(np.array)}({variable}, float))"
        memory = self._tracer.memories.get(node)
        storage = memory and next(iter(memory.storages.values()))
        if memory is None or storage is None or memory.is_written:
            return results.output(node)
        return f"{constant(wrap)}({memory.source}, {self._script.variable(storage)})"
