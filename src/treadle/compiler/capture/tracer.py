"""The executor that adds primitives to a graph.

A tensor is a storage and a path of views. The tracer keeps the node that each storage holds now:
reading a tensor replays its path on that node, and writing replaces the node. So the graph is pure.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.capture.layouts import hollow, seen_through
from treadle.compiler.capture.placeholders import Traits
from treadle.compiler.graph import Input, Node, operands_first
from treadle.compiler.graph.interpreter import FOLDED_UP_TO
from treadle.core import devices
from treadle.core.devices import CPU, CUDA, Device
from treadle.core.dispatch import apply
from treadle.core.execution import NotDeferrable, context, involves_gpu
from treadle.core.grad_mode import recording
from treadle.core.mutation import put
from treadle.core.primitives import (
    Cast,
    Constant,
    Iota,
    Primitive,
    Pullbacks,
    Require,
    Reshape,
    Scatter,
    TensorType,
    Transfer,
)
from treadle.core.sizes import Assumptions, DerivedFloat, is_symbolic
from treadle.core.state import Backward, Storage, saved_by, tick, wrap
from treadle.core.versions import VersionCounter, version_of, views_in

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class OperandStorage(Storage):
    """The storage of an outside tensor in a trace. It `is_partial` if that tensor is a view."""

    __slots__ = ("is_partial",)


@dataclass(eq=False)
class Memory:
    """An array from outside the stretch, which came with the tensor in `slot`."""

    slot: int
    traits: Traits
    storage: OperandStorage
    overlaps: list[Memory] = field(default_factory=list)
    same_storage: list[Memory] = field(default_factory=list)  # One list, shared by its members.
    versions: list[VersionCounter] = field(default_factory=list)  # Those that came with it.

    @property
    def initial(self) -> Node:
        """The input node for its values when the stretch began."""
        return self.storage.root

    @property
    def layout(self) -> np.ndarray:
        """An array with its shape and strides, and no memory."""
        return hollow(self.initial.type, self.traits.strides)


class GradientRule(NamedTuple):
    """How an autograd node got its pullbacks, so that it can be built again on real tensors."""

    vjp: Callable[..., Pullbacks]
    tensors: tuple[Tensor, ...]  # The result, then the operands.
    edges: tuple[Any, ...]  # Where each operand's gradient went at the time, or None.
    saved: frozenset[int]  # The positions of those among `tensors` that the pullbacks read.


class Tracer:
    """An `Executor` that adds each primitive to a graph, where NumPy's would evaluate it."""

    def __init__(self) -> None:
        self.source = ""  # The user's line for new nodes.
        self.effects = 0  # How many of its nodes act outside the process.
        self.assumptions = Assumptions()  # About the sizes that vary, if any do.
        self.checks: list[Node] = []
        self.warnings: list[str] = []
        self.memories: dict[Storage, Memory] = {}
        self.rules: dict[Backward, GradientRule] = {}
        self.current: dict[Storage, Node] = {}  # The node that each written storage holds now.
        # Ordered sets of what one call has touched. `Trace` clears them before each call.
        self.written: dict[Storage, None] = {}
        self.edited: dict[VersionCounter | Storage, None] = {}
        self.used: dict[Memory, None] = {}
        self._interned: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}
        self._constants: set[Node] = set()  # The nodes on the CPU that depend on no input.
        self._input_count = 0

    @property
    def has_symbols(self) -> bool:
        """Whether any size in the trace varies."""
        return bool(self.assumptions.values)

    # What an executor does.

    def run(self, primitive: Primitive, operands: Sequence[Tensor]) -> Node:
        """Adds the node for a primitive. A `Require` joins `checks`, unless it is decided now."""
        node = self.intern(primitive, tuple([self.node(operand) for operand in operands]))
        if devices.backend is not None and involves_gpu(primitive, operands) and node.device is CPU:
            raise NotDeferrable(f"a copy from {CUDA} to the CPU")
        self.effects += primitive.has_effect
        if isinstance(primitive, Require):
            if node in self._constants and _is_small(node):
                self._evaluate(node)
            elif node not in self.checks:
                self.checks.append(node)
        return node

    def constant(self, array: np.ndarray) -> Node:
        """The node for a constant array."""
        return self.intern(Constant(array), ())

    def write(self, target: Tensor, value: Tensor) -> None:
        """Replaces the node of `target`'s storage by one with `value` written through its views."""
        storage, version = target._storage, version_of(target)
        if value.device is not target.device:
            value = wrap(self.run(Transfer(device=target.device), [value]))
        if views := views_in(target._path):
            with recording(False):
                # On storage of its own, it can take any reshape on the way back as a view.
                whole, packed = wrap(self.root(storage)), wrap(self.node(value))
                value = put(whole, views, packed)
        node = self.node(value)
        if (memory := self.memories.get(storage)) is not None:
            _check_writable(memory)
            if version in memory.versions:
                self._check_version_known(memory, version)
            for neighbour in memory.same_storage:  # They count their edits together.
                neighbour.storage.written_at = tick()
                if version is storage:
                    neighbour.storage.edited_at = neighbour.storage.written_at
            if node is memory.initial:  # Storing a value that is unchanged is still an edit.
                node = self.intern(Cast(node.dtype), (node,))
        self.root(storage)
        self.current[storage], self.written[storage], self.edited[version] = node, None, None

    def _check_version_known(self, memory: Memory, edited: object) -> None:
        """Refuses a write whose version counter may be that of a tensor saved for a gradient.

        No key says whether two operands with counters of their own have the same one.
        """
        others = {x for each in memory.same_storage for x in each.versions if x is not edited}
        for node in self.rules if others else ():
            for pullback in node.pullbacks or ():
                if not others.isdisjoint(map(version_of, saved_by(pullback))):
                    raise NotDeferrable("a write through .data to what a gradient rule has saved")

    def scatter(self, scatter: Scatter, table: Tensor, index: Tensor, values: Tensor) -> None:
        """Scatters `values` into `table`, as a write to the whole of it."""
        self.write(table, apply(scatter, table, index, values))

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
        """The values of a tensor that depends on no input. Any other raises `NotDeferrable`."""
        if (node := self.node(tensor)) not in self._constants:
            raise NotDeferrable(purpose)
        return self._evaluate(node)

    def _evaluate(self, constant: Node) -> np.ndarray:
        nodes = operands_first([constant])
        values: dict[Node, np.ndarray] = {}
        for node in nodes:
            operands = [values[operand] for operand in node.operands]
            values[node] = context.numpy.quietly(node.primitive.evaluate, *operands)
        return values[nodes[-1]]

    def layout(self, tensor: Tensor) -> np.ndarray:
        """An array with the shape and strides that the real tensor will have, and no memory."""
        memory = self.memories.get(tensor._storage)
        root = tensor._storage.root
        if type(root) is not Node:
            raise NotDeferrable("a tensor that is not among the call's arguments")
        layout = hollow(root.type) if memory is None else memory.layout
        for view in views_in(tensor._path):
            layout = seen_through(layout, view) if self.has_symbols else view.evaluate(layout)
        return layout

    def is_iota(self, tensor: Tensor) -> bool:
        """Whether the tensor is known to hold 0, 1, 2, ... in row-major order."""
        node = self.node(tensor)
        while isinstance(node.primitive, Reshape):
            (node,) = node.operands
        return isinstance(node.primitive, Iota)

    def note_gradient_rule(
        self, vjp: Callable[..., Pullbacks], result: Tensor, saved: Tensor, *operands: Tensor
    ) -> None:
        """Keeps the `GradientRule` of `result`'s autograd node, for building it again."""
        if DerivedFloat in map(type, getattr(vjp, "keywords", {}).values()):
            raise NotImplementedError("a gradient rule's option that is computed from a size")
        node, tensors = result._grad_fn, (saved, *operands)
        assert node is not None and node.pullbacks is not None
        read = {id(tensor) for pullback in node.pullbacks for tensor in saved_by(pullback)}
        positions = {i for i, tensor in enumerate(tensors) if id(tensor) in read}
        if not read <= set(map(id, tensors)):  # The rule computed something from them.
            positions = set(range(len(tensors)))
        edges = tuple((x._grad_fn or x) if x._requires_grad else None for x in operands)
        self.rules[node] = GradientRule(vjp, tensors, edges, frozenset(positions))

    def warn(self, message: str) -> None:
        """Keeps a warning, which is given each time that the call is deferred."""
        self.warnings.append(message)

    # Inputs.

    def input(self, type: TensorType, device: Device = CPU) -> Node:
        """A new input node."""
        self._input_count += 1
        return Node(Input(self._input_count - 1, type, device=device), (), self.source)

    def new_memory(self, slot: int, traits: Traits) -> Memory:
        """Adds an input for the outside tensor in `slot`, and returns its `Memory`."""
        storage = OperandStorage()
        storage.is_partial = traits.is_view
        template = wrap(self.input(TensorType(traits.shape, traits.dtype), traits.device))._storage
        storage.root, storage.stretch = template.root, template.stretch
        storage.written_at, storage.edited_at, storage.is_exposed = 0, 0, False
        memory = self.memories[storage] = Memory(slot, traits, storage)
        memory.same_storage.append(memory)
        return memory

    # Nodes.

    def node(self, tensor: Tensor) -> Node:
        """The node for the values that `tensor` has now."""
        storage = tensor._storage
        node = self.root(storage)
        if node is storage.root:
            return tensor._data
        for view in views_in(tensor._path):
            node = self.intern(view, (node,))
        return node

    def root(self, storage: Storage) -> Node:
        """The node for all the values of a storage now."""
        if type(storage.root) is not Node:
            raise NotDeferrable("a tensor that is not among the call's arguments")
        if (memory := self.memories.get(storage)) is not None:
            self.used[memory] = None
            if any(other.storage in self.current for other in memory.overlaps):
                raise NotDeferrable("a tensor that overlaps one that was just written")
        return self.current.get(storage, storage.root)

    def intern(self, primitive: Primitive, operands: tuple[Node, ...]) -> Node:
        """The node for this primitive and these operands, which is made only once."""
        node = self._interned.get((primitive, operands))
        if node is None:
            node = self._interned[primitive, operands] = Node(primitive, operands, self.source)
            if (
                self._constants.issuperset(operands)
                and node.device is CPU
                and not primitive.has_effect
                and not (self.has_symbols and is_symbolic(primitive))
            ):
                self._constants.add(node)
        return node


def _is_small(constant: Node) -> bool:
    return all(node.type.size <= FOLDED_UP_TO for node in operands_first([constant]))


def _check_writable(memory: Memory) -> None:
    """Raises `NotDeferrable` unless a program may store to this memory.

    A program stores whole arrays, which must be apart from all its other inputs.
    """
    if memory.overlaps:
        raise NotDeferrable("a write to a tensor that overlaps another operand")
    if not memory.traits.is_writable:
        raise NotDeferrable("a write to read-only memory")
    if memory.traits.strides and _overlaps_itself(memory.layout):
        raise NotDeferrable("a write to a tensor whose elements overlap")


def _overlaps_itself(array: np.ndarray) -> bool:
    """Whether two of its elements may be in one place, as after `expand` or `unfold`."""
    reach = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape)) if array.size else ():
        if size > 1 and step < reach:
            return True
        reach += step * (size - 1)
    return False
