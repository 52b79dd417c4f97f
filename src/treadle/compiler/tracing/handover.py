"""Writes the statements that give a history to each tensor that leaves a trace with one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from treadle.compiler.graph import Node
from treadle.compiler.tracing import history
from treadle.compiler.tracing.history import History, Scene
from treadle.compiler.tracing.native import Programs
from treadle.compiler.tracing.outsiders import HISTORY_FIELDS, MEMORY_FIELDS, Boundary
from treadle.compiler.tracing.records import MISSING
from treadle.compiler.tracing.results import Results
from treadle.compiler.tracing.watch import Watch
from treadle.core.backward import Edge
from treadle.core.state import is_tensor, note_alteration, wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Handover:
    def __init__(self, name: str, watch: Watch, results: Results, programs: Programs) -> None:
        self._name = name
        self._watch = watch
        self._tracer = watch.tracer
        self._script = watch.script
        self._results = results
        self._programs = programs

    def statements(self) -> list[str]:
        constant = self._script.constant
        views = dict(self._results.views)
        lines, live = [], {}
        for tensor, name in [*self._results.tensors.values(), *self._results.rewritten]:
            if tensor._grad_fn is None or name in views:
                continue
            if history.is_freed(tensor._grad_fn):
                freed = constant(history.freed_like(tensor._grad_fn))
                lines.append(f"{name}._grad_fn, {name}._requires_grad = {freed}, True")
            else:
                live[name] = tensor
        if self._results.rewritten:
            lines.append(f"{constant(note_alteration)}()")
        if live:
            lines.insert(0, self._attaching(live))
        return lines + [
            f"{name}._base, {name}._viewed_at = {base}, -1" for name, base in views.items()
        ]

    def _attaching(self, live: dict[str, Tensor]) -> str:
        outside: dict[int, tuple[Edge, str]] = {}
        for tensor in live.values():
            assert tensor._grad_fn is not None
            for edge in history.behind(tensor._grad_fn):
                if isinstance(edge, Boundary):
                    outside[id(edge)] = edge, edge.source
                elif is_tensor(edge) and (name := self._results.name_of(edge)):
                    outside[id(edge)] = edge, name
        scene = Scene(self._name, self._tracer, self._programs, list(self._settings()))
        past = History(scene, list(live.values()), [edge for edge, _ in outside.values()])
        constant = self._script.constant
        kept = {node: f"{list(live)[i]}.detach()" for node, i in past.kept_results().items()}
        saved = [
            f"{constant(node)}: {kept.get(node) or self._saving(node)}"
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
        before = self._watch.changes()
        try:
            with self._watch.interception.resumed():
                nodes = past.needs({*kept, *(m.current for m in memories if m.is_written)})
            for record, changed in self._watch.changes().items():
                for key, value in changed.items():
                    if before.get(record, {}).get(key, MISSING) is not value:
                        raise RuntimeError(f"its backward pass assigns to {record.name(key)}")
        except Exception as error:
            past.error, nodes = str(error), []
        for memory in memories:
            memory.current = stored.get(memory, memory.initial)
        return nodes

    def _saving(self, node: Node) -> str:
        """An expression for a tensor that holds the node's values after the call."""
        constant = self._script.constant
        if node in self._tracer.scalars:
            variable, _ = self._tracer.scalars[node]
            return f"{constant(wrap)}({constant(np.array)}({variable}, float))"
        memory = self._tracer.memories.get(node)
        storage = next(iter(memory.storages.values())) if memory else None
        if memory is None or storage is None or memory.is_written:
            return self._results.output(node)
        return f"{constant(wrap)}({memory.source}, {self._script.variable(storage)})"
