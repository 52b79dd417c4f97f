"""A traced stretch as one graph, and what must be done with its outputs."""

from __future__ import annotations

import copy
import struct
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.capture.gradients import grad_fns, plan_sealing
from treadle.compiler.capture.running import Runner, SizedGraph, SizedRunner
from treadle.compiler.capture.trace import Trace, extract
from treadle.compiler.graph import Node, operands_first
from treadle.compiler.graph.rewriting import rewrite
from treadle.compiler.graph.simplify import Rule
from treadle.compiler.program import allocator, packed
from treadle.core import settings
from treadle.core.devices import Device, DeviceArray
from treadle.core.primitives import Cast, Constant, Shape, TensorType
from treadle.core.sizes import Symbol, is_symbolic, substitute
from treadle.core.state import Storage, tick, wrap
from treadle.core.versions import VersionCounter, version_of

if TYPE_CHECKING:
    from treadle.core.state import Path
    from treadle.core.tensor import Tensor


class Output(NamedTuple):
    """A new storage that the plan fills.

    `slot` is the slot of a tensor on it. If no such tensor has one, it is a number past the last
    slot.
    """

    slot: int
    allocate: Callable[..., Any]
    shape: Shape
    dtype: np.dtype[Any]
    device: Device


class Value(NamedTuple):
    """A tensor as views of the array in `slot`."""

    slot: int
    path: Path


class Plan:
    """How to finish a stretch that ends with a given step, if only the `live` slots are held.

    The graph's inputs are the outside `memories`, the floats, a flag, and the `buffers`. A buffer
    is an output that the graph stores to, so that a failed check leaves its old contents alone.
    The flag is raised with the stores: after Ctrl-C, it says whether they took place.

    If sizes vary in the trace, the plan is its family's, and `at` gives a member's.
    """

    def __init__(
        self,
        trace: Trace,
        live: Collection[int],
        heat: float,
        keeps_checks: bool = False,
        buffered: Collection[int] = (),
        stores_nothing: bool = False,
        checks: Sequence[Node] | None = None,
        rewrites: Sequence[Rule] = (),
    ) -> None:
        self.live = sorted(trace.changed.intersection(live))
        self.dead = sorted(trace.changed.difference(live))
        self.has_effect, self.slot_count = trace.has_effect, len(trace.tensors)
        saved: list[Tensor] = []
        self.sealing = trace.run(plan_sealing, trace, self.live, saved)
        self._slots = dict(trace.storage_slots)
        self._roots: dict[int, Node] = {}
        self.values = {
            slot: self._value(trace, trace.tensors[slot])
            for slot in self.live
            if slot in trace.made
        }
        self.saved = [self._value(trace, tensor) for tensor in saved]
        # Runs whose graphs are alive together share one tensor for an operand, such as a weight.
        template = self.sealing.template
        own = {*template.leaf_values, *template.held_values, *template.kin} if template else ()
        self._last_saved: dict[int, Callable[[], Any]] = {
            number: lambda: None
            for number, tensor in enumerate(saved)
            if tensor._storage in trace.tracer.memories and not (tensor._path or number in own)
        }
        self.views = [slot for slot in self.live if trace.tensors[slot]._base is not None]

        tracer = trace.tracer
        memories = {memory.initial: memory for memory in tracer.memories.values()}
        written = [
            m for m in memories.values() if m.storage in tracer.current and not stores_nothing
        ]
        stores = {memory.initial: tracer.current[memory.storage] for memory in written}
        in_buffers = {
            self.values[slot].slot for slot in buffered if slot in self.values
        } & self._roots.keys()
        buffers = {
            slot: tracer.input(x.type, x.device)
            for slot, x in self._roots.items()
            if slot in in_buffers
        }
        stores |= {node: self._roots[slot] for slot, node in buffers.items()}
        outputs = {slot: node for slot, node in self._roots.items() if slot not in buffers}
        if checks is None:
            checks = tracer.checks if keeps_checks else trace.late_checks
        raised = Node(Constant(np.ones((), np.int64)))
        flag = tracer.input(raised.type)
        self.has_stores = bool(stores)
        if stores:
            stores[flag] = raised

        needed = set(operands_first([*checks, *outputs.values(), *stores.values(), *stores]))
        arrays = [node for node in memories if node in needed]
        floats = [node for node in trace.float_inputs if node in needed]
        inputs = [*arrays, *floats, flag, *buffers.values()]
        traced = extract(inputs, list(outputs.values()), stores, checks)
        self.is_empty = not (stores or outputs or checks)
        self.is_resized = False  # Whether its path has been taken before with other sizes.
        self.shared: SizedGraph | None = None
        self.runner: Any = None  # A `Runner`, or for a member of a family a `SizedRunner`.
        if tracer.has_symbols:
            self.shared = SizedGraph(traced, tracer.assumptions.resolver(), heat, rewrites)
            self.graph, self.fired = traced, self.shared.fired
        else:
            self.fired = Counter()
            self.graph = rewrite(traced, rewrites, self.fired)
            self.runner = Runner(self.graph, heat)

        self.memories = [memories[node].slot for node in arrays]
        self.aliases = {  # Outside tensors on the very elements of an earlier one.
            slot: first
            for slot, tensor in enumerate(trace.tensors)
            if slot not in trace.made and (first := trace.storage_slots[tensor._storage]) != slot
        }
        self.written = [memory.slot for memory in written]
        self.edited = [  # The outside tensors whose count of edits goes up.
            slot
            for slot, tensor in enumerate(trace.tensors)
            if slot not in trace.made and version_of(tensor).edited_at
        ]
        self.strided = [memories[node].slot for node in arrays if memories[node].traits.strides]
        self.float_positions = [trace.float_inputs[node] for node in floats]
        self.buffers = [_output(slot, node) for slot, node in buffers.items()]
        self.outputs = [_output(slot, node) for slot, node in outputs.items()]
        self.new = [*self.buffers, *self.outputs]
        del self._slots, self._roots

        # One stretch runs at a time, so these can be shared.
        block = np.zeros(len(floats))
        self._pack_floats = struct.Struct(f"{len(floats)}d").pack_into
        self._float_block = block.data
        flag_array = np.zeros(1, np.int64)
        self.flag = flag_array.data
        self._fixed = [*(block[i, ...] for i in range(len(floats))), flag_array[0, ...]]

    @property
    def heat(self) -> float:
        """The heat earned so far, which a plan that replaces this one starts with."""
        return self.runner.heat if self.shared is None else self.shared.earned_heat

    @property
    def is_hot(self) -> bool:
        """Whether it has earned native code."""
        return self.heat >= settings.hot_threshold

    def at(self, symbols: Mapping[Symbol, int]) -> Plan:
        """The plan for these sizes. It shares the programs of this one."""
        if self.shared is None:
            return self
        plan = copy.copy(self)
        plan.runner, plan.sealing = SizedRunner(self.shared, symbols), self.sealing.at(symbols)
        plan.values = {slot: substitute(value, symbols) for slot, value in self.values.items()}
        plan.saved = substitute(self.saved, symbols)
        plan.buffers, plan.outputs = (
            [_sized(output, symbols) for output in group] for group in (self.buffers, self.outputs)
        )
        plan.new = [*plan.buffers, *plan.outputs]
        return plan

    def _value(self, trace: Trace, tensor: Tensor) -> Value:
        storage: Storage = tensor._storage
        slot = self._slots.setdefault(storage, self.slot_count + len(self._slots))
        if storage not in trace.tracer.memories:
            node = trace.tracer.root(storage)
            self._roots[slot] = node if node.operands else Node(Cast(node.dtype), (node,))
        return Value(slot, tensor._path)

    def run(
        self, arrays: dict[int, Any], snapshots: dict[int, Any], floats: Sequence[float]
    ) -> None:
        """Runs the graph on the arrays of these slots, and adds the new ones to them."""
        if self.is_empty:
            return
        if self.strided:
            snapshots.update({x: packed(snapshots.get(x, arrays[x])) for x in self.strided})
        source = arrays | snapshots if snapshots else arrays
        operands = [source[slot] for slot in self.memories]
        operands += self._fixed
        for slot, allocate, shape, dtype, _ in self.new:
            array = arrays[slot] = allocate(shape, dtype)
            operands.append(array)
        if self.float_positions:
            self._pack_floats(self._float_block, 0, *[floats[i] for i in self.float_positions])
        self.runner(operands)

    def commit(
        self,
        arrays: dict[int, Any],
        snapshots: dict[int, Any],
        floats: Sequence[float],
        storages: Sequence[Storage],
        references: Sequence[Callable[[], Any]],
        edges: Sequence[Callable[[], Any]],
    ) -> None:
        """Gives the live tensors their values and autograd nodes. Doing it twice does no harm."""
        for slot in self.written if snapshots else ():
            if slot in snapshots:
                arrays[slot][...] = snapshots[slot]
        count = self.slot_count
        for output in self.new:
            if output.slot < count:
                storages[output.slot].root = arrays[output.slot]
        for slot, (root, path) in self.values.items():
            if (tensor := references[slot]()) is not None:
                tensor._data = viewed(arrays[root], path) if path else arrays[root]
        if self.sealing.template is not None or self.sealing.spent:
            saved = self.saved_tensors(
                arrays, dict(enumerate(storages[:count])) if self.saved else {}
            )
            ends = [edge() for edge in edges] if self.sealing.template is not None else ()
            for slot, node in grad_fns(self.sealing, saved, floats, ends, references).items():
                if (tensor := references[slot]()) is not None:
                    tensor._grad_fn, tensor._requires_grad, tensor._signature = node, True, None
        for slot in self.views:
            if (tensor := references[slot]()) is not None:
                tensor._viewed_at = tick()

    def saved_tensors(self, arrays: dict[int, Any], storages: dict[int, Storage]) -> list[Tensor]:
        """The values that the autograd node keeps. They share `storages`, to notice later edits."""
        tensors = []
        for number, (slot, path) in enumerate(self.saved):
            array, storage = arrays[slot], storages.get(slot)
            if number in self._last_saved:
                tensor = self._last_saved[number]()
                if tensor is None or tensor._data is not array or tensor._storage is not storage:
                    tensor = wrap(array, storage)
                    self._last_saved[number] = weakref.ref(tensor)
            elif path:
                storage = storages[slot] = storage or wrap(array)._storage
                tensor = wrap(viewed(array, path), storage, path)
            else:
                tensor = wrap(array, storage)
                storages[slot] = tensor._storage
            tensors.append(tensor)
        return tensors


def _output(slot: int, node: Node) -> Output:
    allocate = np.empty if is_symbolic(node.shape) else allocator(node.type, node.device)
    return Output(slot, allocate, node.shape, node.dtype, node.device)


def _sized(output: Output, symbols: Mapping[Symbol, int]) -> Output:
    if (shape := substitute(output.shape, symbols)) is output.shape:
        return output
    allocate = allocator(TensorType(shape, output.dtype), output.device)
    return output._replace(shape=shape, allocate=allocate)


def viewed(array: Any, path: Path) -> Any:
    """An array of either device, seen through these views."""
    for view in path:
        if type(view) is not VersionCounter:
            array = array.viewed(view) if type(array) is DeviceArray else view.evaluate(array)  # type: ignore[arg-type, union-attr]
    return array
