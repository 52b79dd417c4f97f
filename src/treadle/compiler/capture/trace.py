"""Replays a path of the trie on tensors without values, to learn what each of its calls does."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.capture import families, keys
from treadle.compiler.capture.floats import Call, Condition, RuntimeFloat
from treadle.compiler.capture.placeholders import Placeholder, Signature
from treadle.compiler.capture.running import Runner, SizedGraph, SizedRunner
from treadle.compiler.capture.tracer import Memory, Tracer
from treadle.compiler.capture.trie import Step
from treadle.compiler.graph import Graph, Input, Node, operands_first
from treadle.core.devices import CPU
from treadle.core.dispatch import needs_grad
from treadle.core.execution import context, executed_by
from treadle.core.primitives import TensorType
from treadle.core.sizes import Symbol, is_symbolic, substitute
from treadle.core.state import UNSEALED, Backward, Storage, TensorState, is_tensor, wrap
from treadle.core.versions import VersionCounter, version_of

if TYPE_CHECKING:
    from treadle.core.state import Path
    from treadle.core.tensor import Tensor

# A check is made at its own line if no parameter is behind it, and no more nodes than this.
MAX_EARLY_NODES = 256

_FLOAT = TensorType((), np.dtype(np.float64))

# What a call returns: `(TensorState, slot)`, `(None, constant)`, or a sequence's class and items.
Structure = tuple[Any, Any]


class Boundary(Backward):
    """Stands for an autograd node that was made outside the stretch."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(None, tensor._data, [], ())


class Made(NamedTuple):
    """A new tensor that a call returns."""

    placeholder: Placeholder
    root: Placeholder | None  # Of its storage, if that is new.
    storage_slot: int  # Otherwise, the slot of a tensor on it.
    viewed_slot: int | None  # The operand that it is a view of, if any.
    path: Path  # From that operand, or else from the storage.
    has_base: bool
    requires_grad: bool
    grad_fn: Backward | None


class Subgraph(NamedTuple):
    """A graph, and the slot of the tensor that each of its inputs is."""

    graph: Graph
    slots: list[int]


@dataclass(slots=True)
class Outcome:
    """All that a deferred call must do at once: hand out tensors, and alter some that it got."""

    structure: Structure
    made: list[Made]
    altered: list[tuple[int, bool, Backward | None]]  # Slots, with `requires_grad` and `grad_fn`.
    new_leaves: list[int]
    used: list[int]  # The slots of the outside memories that it reads or writes.
    written: list[int]  # A slot for each storage,
    edited: list[int]  # and for each whose own count of edits goes up.
    edited_apart: list[int]  # An operand for each `VersionCounter` that does.
    early_checks: Subgraph | None
    late_checks: list[Node]
    has_effect: bool
    warnings: list[str]
    early_runner: Any = None  # It makes the early checks. If their sizes vary, a `SizedGraph`.
    is_symbolic: bool = False

    def at(self, symbols: Mapping[Symbol, int]) -> Outcome:
        """A family's outcome with the sizes of one member.

        An exporter gives no sizes, and its results stay symbolic.
        """
        if not self.is_symbolic:
            return self
        runner = self.early_runner
        return replace(
            self,
            structure=substitute(self.structure, symbols) if symbols else self.structure,
            made=substitute(self.made, symbols) if symbols else self.made,
            early_runner=SizedRunner(runner, symbols) if type(runner) is SizedGraph else runner,
        )


class Trace:
    """The tensors of a stretch by slot, and the graph behind them, as they are after `step`."""

    def __init__(self, root: Step, is_trial: bool = False) -> None:
        """Starts an empty trace at the trie's root.

        A trial uses real sizes in place of symbols, and gives no step an outcome. It shows whether
        an error is the call's own or comes from its symbolic sizes.
        """
        self.step, self._is_trial = root, is_trial
        self.tracer = Tracer()
        self.tensors: list[Tensor] = []
        self.edges: list[Any] = []  # The leaves and boundaries, in the stretch's own order.
        self.changed: set[int] = set()  # The slots of tensors that a call made or altered.
        self.made: set[int] = set()
        self.storage_slots: dict[Storage, int] = {}
        self.float_inputs: dict[Node, int] = {}  # With their positions among the stretch's floats.
        self.early_checks: list[Node] = []
        self.late_checks: list[Node] = []
        self.has_effect = False
        self._slots: dict[int, int] = {}  # By `id`.
        self._states: list[tuple[bool, Backward | None]] = []
        self._sharing: dict[Storage, list[int]] = defaultdict(list)
        self._operands: list[int] = []
        self._float_count = 0
        self._parameters: set[Node] = set()  # Inputs that a check at its own line must not need.

    @staticmethod
    def of(end: Step, floats: Sequence[float], is_trial: bool = False) -> Trace:
        """Traces a whole path, with the floats of one of its runs."""
        path = end.path()
        trace = Trace((path[0].parent or end) if path else end, is_trial)
        for step in path:
            trace.advance(step, floats)
        return trace

    def advance(self, step: Step, floats: Sequence[float]) -> None:
        """Traces the next call, and gives its step an outcome.

        After an error the trace must not be used again.
        """
        if self._is_trial:
            self._call(step, step.key, floats)
            return
        if step.outcome is None:
            families.join(step, most_variants=math.inf)
        family, assumptions = step.family, self.tracer.assumptions
        known = len(assumptions.guards)
        assumptions.followed = family.guards if family and family.outcome else None
        try:
            key = step.key if family is None else families.symbolic_key(step, assumptions)
            conditions, outcome = self._call(step, key, floats)
        except Exception:
            if not step.symbols:
                raise
            outcome = None
        if outcome is None:
            Trace.of(step, floats, is_trial=True)  # If the call itself is at fault, this raises.
            raise families.whole_path(step)
        if family is None:
            if step.outcome is None:
                step.conditions, step.outcome = conditions, outcome.at({})
            return
        if family.outcome is None:
            family.learn(conditions, outcome, step)
        family.require([*assumptions.guards][known:], step)
        if step.outcome is None:
            family.equip(step)

    def _call(
        self, step: Step, key: tuple[Any, ...], floats: Sequence[float]
    ) -> tuple[list[Condition], Any]:
        entry, grad_enabled, autocast, *tokens = key
        tracer, conditions = self.tracer, list[Condition]()
        tracer.source, tracer.written, tracer.used, tracer.warnings = step.source, {}, {}, []
        tracer.edited = {}
        checks_before, effects_before = len(tracer.checks), tracer.effects
        own = list(floats[self._float_count : self._float_count + len(step.floats)])
        call = Call(own, self._float_count, conditions)
        numbers = (self._number(step, call, i) for i in range(len(own)))
        self._operands = []
        saved = context.executor, context.recorder, context.grad_enabled, context.generator
        outer_autocast = context.autocast
        try:
            context.executor, context.recorder = tracer, None
            context.grad_enabled, context.autocast = grad_enabled, autocast
            reader = keys.Reader(iter(tokens), self._operand, numbers.__next__, self.edges)
            args = reader.rest()
            context.generator = args.pop() if entry.draws else None
            kwargs = args.pop() if args and type(args[-1]) is dict else {}
            function = entry.function
            result = function(self, *args) if entry.edits_trace else function(*args, **kwargs)
            self._float_count += len(own)
            outcome = self._outcome(step, result, tracer.checks[checks_before:])
            outcome.has_effect = tracer.effects > effects_before
        finally:
            context.executor, context.recorder, context.grad_enabled, context.generator = saved
            context.autocast = outer_autocast
        self.has_effect |= outcome.has_effect
        self.step = step
        return conditions, outcome

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that works on the trace's tensors."""
        return executed_by(self.tracer, function, *args)

    def slot_of(self, tensor: Tensor) -> int | None:
        """The tensor's slot, or None for one that stays within a call."""
        return self._slots.get(id(tensor))

    def give_boundary(self, tensor: Tensor) -> None:
        """Makes the tensor's `grad_fn` a new `Boundary`, as the real tensor gets a real node.

        The boundary becomes the next of the edges.
        """
        tensor._grad_fn, tensor._requires_grad = Boundary(tensor), True
        self.edges.append(tensor._grad_fn)
        self._states[self._slots[id(tensor)]] = _state(tensor)
        self.changed.add(self._slots[id(tensor)])

    def subgraph(self, checks: Sequence[Node]) -> Subgraph:
        """A graph of just these checks, which must need no float."""
        slots = {memory.initial: memory.slot for memory in self.tracer.memories.values()}
        inputs = [node for node in operands_first(checks) if node in slots]
        return Subgraph(extract(inputs, [], {}, checks), [slots[node] for node in inputs])

    # Arguments.

    def _number(self, step: Step, call: Call, i: int) -> Any:
        if i not in step.varying:
            return call.floats[i]
        node = self.tracer.input(_FLOAT)
        self.float_inputs[node] = self._float_count + i
        self._parameters.add(node)
        return RuntimeFloat(wrap(node), operator.itemgetter(i), frozenset({i}), call)

    def _operand(self, token: int | Signature | keys.Alias | keys.Neighbour) -> Tensor:
        if not isinstance(token, int):
            token = self._admit(token)
        self._operands.append(token)
        return self.tensors[token]

    def _admit(self, token: Signature | keys.Alias | keys.Neighbour) -> int:
        traits = (token if isinstance(token, Signature) else token.signature).traits
        if isinstance(token, keys.Alias):
            memory = self._memory(token.slot)
            memory.storage.is_partial |= traits.is_view
        else:
            memory = self.tracer.new_memory(len(self.tensors), traits)
        if isinstance(token, keys.Neighbour):
            if token.slot is not None:
                memory.same_storage = self._memory(token.slot).same_storage
                memory.same_storage.append(memory)
            for other in map(self._memory, token.overlaps):
                memory.overlaps.append(other)
                other.overlaps.append(memory)
        if traits.requires_grad or traits.is_parameter or traits.device is not CPU:
            self._parameters.add(memory.initial)
        versions = [VersionCounter()] if traits.has_own_version else []
        memory.versions += versions
        tensor = wrap(memory.initial, memory.storage, tuple(versions))
        tensor._requires_grad = traits.requires_grad
        tensor._grad_fn = Boundary(tensor) if traits.has_grad_fn else None
        if traits.requires_grad:
            self.edges.append(tensor._grad_fn or tensor)
        return self._give_slot(tensor)

    def _memory(self, slot: int) -> Memory:
        return self.tracer.memories[self.tensors[slot]._storage]

    def _give_slot(self, tensor: Tensor) -> int:
        slot = self._slots[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self._states.append(_state(tensor))
        self.storage_slots.setdefault(tensor._storage, slot)
        self._sharing[tensor._storage].append(slot)
        return slot

    # Results.

    def _outcome(self, step: Step, result: Any, checks: list[Node]) -> Outcome:
        tracer, altered = self.tracer, self._altered()
        written = [self.storage_slots[s] for s in tracer.written if s in self.storage_slots]
        versions = {version_of(self.tensors[slot]): slot for slot in self._operands}
        made, new_leaves = [], []
        for tensor in keys.tensors_in(result):
            is_new = id(tensor) not in self._slots
            if is_new:
                needs_grad(tensor)
                made.append(self._made(tensor))
                self.made.add(self._give_slot(tensor))
                self.changed.add(self._slots[id(tensor)])
            is_leaf = tensor._requires_grad and tensor._grad_fn is None
            if is_leaf and (is_new or step.entry.makes_leaf):
                self.edges.append(tensor)
                new_leaves.append(self._slots[id(tensor)])
        early = [check for check in checks if self._can_be_early(check)]
        late = [check for check in checks if check not in early]
        self.early_checks += early
        self.late_checks += late
        outcome = Outcome(
            self._structure(result),
            made,
            altered,
            new_leaves,
            [memory.slot for memory in tracer.used],
            written,
            [slot for slot in written if self.tensors[slot]._storage in tracer.edited],
            [versions[x] for x in tracer.edited if type(x) is VersionCounter and x in versions],
            self.subgraph(early) if early else None,
            late,
            False,
            tracer.warnings,
        )
        graph = outcome.early_checks and outcome.early_checks.graph
        if graph and tracer.has_symbols and is_symbolic([x.primitive for x in graph.nodes]):
            outcome.early_runner = SizedGraph(graph, tracer.assumptions.resolver())
            outcome.is_symbolic = True
        elif graph:
            outcome.early_runner = Runner(graph)
        outcome.is_symbolic |= tracer.has_symbols and is_symbolic([outcome.structure, made])
        return outcome

    def _altered(self) -> list[tuple[int, bool, Backward | None]]:
        """Lists the tensors whose `requires_grad` or `grad_fn` the call changed, as in `Outcome`.

        A write can give a `grad_fn` to its target, to that one's base, and to other views.
        """
        altered = []
        sharing = (slot for storage in self.tracer.written for slot in self._sharing[storage])
        for slot in dict.fromkeys([*self._operands, *sharing]):
            tensor = self.tensors[slot]
            if self._states[slot][1] is not UNSEALED:
                needs_grad(tensor)
            if (state := _state(tensor)) != self._states[slot]:
                self._states[slot] = state
                self.changed.add(slot)
                altered.append((slot, *state))
        return altered

    def _made(self, tensor: Tensor) -> Made:
        storage, path, tracer = tensor._storage, tensor._path, self.tracer
        placeholder = Placeholder(tracer.layout(tensor), tensor.device)
        root, viewed = None, None
        if storage not in self.storage_slots:
            whole = wrap(storage.root, storage)
            root = Placeholder(tracer.layout(whole), whole.device) if path else placeholder
        for slot in self._operands:
            operand = self.tensors[slot]
            if operand._storage is storage and path[: len(operand._path)] == operand._path:
                viewed, path = slot, path[len(operand._path) :]
                break
        slot = self.storage_slots.get(storage, -1)
        return Made(
            placeholder, root, slot, viewed, path, tensor._base is not None, *_state(tensor)
        )

    def _structure(self, result: Any) -> Structure:
        if is_tensor(result):
            return TensorState, self._slots[id(result)]
        if type(result) is list or keys.tensors_in(result):
            return type(result), [self._structure(item) for item in result]
        return None, result

    def _can_be_early(self, check: Node) -> bool:
        seen, pending = {check}, [check]
        while pending and len(seen) <= MAX_EARLY_NODES:
            node = pending.pop()
            if node in self._parameters or node.primitive.has_effect or node.device is not CPU:
                return False
            pending += set(node.operands) - seen
            seen.update(node.operands)
        return not pending and any(isinstance(node.primitive, Input) for node in seen)


def _state(tensor: Tensor) -> tuple[bool, Backward | None]:
    """The `requires_grad` and `grad_fn` to give the real tensor.

    A node that exists only in the trace is given as `UNSEALED`.
    """
    node = tensor._grad_fn
    return tensor._requires_grad, node if node is None or type(node) is Boundary else UNSEALED


def extract(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    stores: dict[Node, Node],
    checks: Iterable[Node],
) -> Graph:
    """A graph of its own for these nodes, whose inputs are numbered in the given order."""
    checks = list(checks)
    copies: dict[Node, Node] = {}
    for position, node in enumerate(inputs):
        copies[node] = Node(Input(position, node.type, device=node.device))
        copies[node].serial = node.serial  # Back ends keep to the order that nodes were made in.
    for node in operands_first([*checks, *outputs, *stores.values()]):
        if node not in copies:
            copies[node] = node.on(tuple([copies[operand] for operand in node.operands]))
    positions = {node: position for position, node in enumerate(inputs)}
    return Graph(
        tuple(node.type for node in inputs),
        tuple(copies[node] for node in outputs),
        {positions[target]: copies[value] for target, value in stores.items()},
        tuple(copies[node] for node in checks),
    )
