"""The autograd graph of a stretch without its tensors, which all runs of the stretch share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from treadle.compiler.capture.episodes import Summation
from treadle.compiler.capture.floats import Formula, RuntimeFloat
from treadle.compiler.capture.layouts import hollow
from treadle.compiler.capture.placeholders import Placeholder
from treadle.compiler.capture.trace import Boundary, Trace
from treadle.compiler.graph import Node
from treadle.core.backward import Arrival, in_recorded_order, pull_to
from treadle.core.devices import CPU
from treadle.core.dispatch import apply, set_grad_fn
from treadle.core.execution import context
from treadle.core.primitives import Concatenate, Constant, Pullbacks, Reshape, TensorType
from treadle.core.recording import Opaque, recorded
from treadle.core.sizes import Symbol, is_symbolic, resolved, substitute, symbols_in
from treadle.core.state import Backward, Storage, wrap
from treadle.core.stretch import NEVER
from treadle.core.versions import has_own_version, version_of

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Part = TypeVar("Part")

_EDITED = -1  # As the number of a saved value: it was overwritten after it was saved.

# Saved values up to this size that nothing else holds are joined into one tensor for each dtype.
# Making a tensor for each, and passing it on, would take longer than all their arithmetic.
LARGEST_JOINED = 512


class _Operand(NamedTuple):
    """A tensor that a gradient rule takes."""

    blank: Placeholder  # Its shape, dtype and device.
    value: int | np.ndarray | None  # The number of a saved value, a constant, or None if unread.
    edge: int | None  # The number of a node, or `~number` of an edge of the whole.
    start: int | None = None  # Where it lies in its value, if that joins several.
    views: tuple[Any, ...] = ()  # Those that lead to it from its value.


class _Node(NamedTuple):
    """An autograd node without its tensors: enough to call its gradient rule again."""

    operation: object
    vjp: Callable[..., Pullbacks]
    tensors: list[_Operand]  # The result, then the operands.
    floats: dict[str, int]  # The rule's options that vary, by their numbers in the template.


class Template(Opaque):
    """The autograd graph of a stretch, without its tensors.

    `outlets` are the nodes that results lead to, and `edges` where it ends, as positions among the
    stretch's own edges. Where sizes vary, each run gives the values of its `symbols`.
    """

    def __init__(
        self,
        trace: Trace,
        roots: Sequence[Backward],
        held: Collection[int],
        reachable: Collection[Storage],
        saved: list[Tensor],
    ) -> None:
        """Describes the graph behind `roots`, and appends the tensors that it reads to `saved`.

        Of the results that require grad, users' code has only those in the `held` slots. It
        can change only the `reachable` storages.
        """
        nodes = [node for node in in_recorded_order(roots) if type(node) is not Boundary]
        numbers = {id(node): number for number, node in enumerate(nodes)}
        positions = {id(edge): i for i, edge in reversed(list(enumerate(trace.edges)))}
        reached = {id(edge): edge for node in nodes for edge in node.edges}
        self.edges = sorted(positions[key] for key in reached if key not in numbers)
        self.edge_blanks = [_blank(trace.edges[position]) for position in self.edges]
        self.ends_in_leaves = not any(isinstance(trace.edges[i], Backward) for i in self.edges)
        numbers |= {id(trace.edges[position]): ~i for i, position in enumerate(self.edges)}
        self.outlets = [numbers[id(root)] for root in roots]
        self.interior = [i for i, root in enumerate(roots) if id(root) in reached]
        self.released = frozenset(i for i, node in enumerate(nodes) if node.pullbacks is None)
        self.nodes: list[_Node] = []
        self._needed: dict[frozenset[int], set[Any]] = {}
        self.formulas: list[Formula] = []  # Of the stretch's floats.
        self.leaf_values: dict[int, int] = {}  # The values that are leaves, with their edges.
        self.held_values: dict[int, int] = {}  # Others that users' code may have, with their slots.
        self.kin: dict[int, list[int]] = {}  # The slots that share a value's `VersionCounter`.
        self.summations: dict[Hashable, Summation | None] = {}
        values: dict[object, int] = {}
        joined: dict[np.dtype[Any], dict[Node, int]] = {}  # Where each node starts.
        by_version = defaultdict(list)
        for position, each in enumerate(trace.tensors):
            by_version[version_of(each)].append(position)

        def describe(tensor: Tensor, node: Backward, is_read: bool, edge: int | None) -> _Operand:
            if not is_read:
                return _Operand(_blank(tensor), None, edge)
            value = trace.tracer.node(tensor)
            is_private = tensor._storage not in reachable and not version_of(tensor).edited_at
            if not (is_private and id(tensor) not in numbers and _is_joinable(value)):
                number, views = save(tensor, node)
                return _Operand(_blank(tensor), number, edge, views=views)
            if value.dtype not in joined:
                values[value.dtype], joined[value.dtype] = len(saved), {}
                saved.append(tensor)  # It keeps the place.
            starts = joined[value.dtype]
            if value not in starts:
                last = next(reversed(starts), None)
                starts[value] = 0 if last is None else starts[last] + last.type.size
            return _Operand(_blank(tensor), values[value.dtype], edge, starts[value])

        def save(tensor: Tensor, node: Backward) -> tuple[int | np.ndarray, tuple[Any, ...]]:
            if version_of(tensor).edited_at > node.recorded_at:
                return _EDITED, ()
            constant = trace.tracer.node(tensor).primitive
            if isinstance(constant, Constant) and tensor._storage not in trace.storage_slots:
                return constant.array, ()
            slot = trace.slot_of(tensor)
            is_inner = tensor._grad_fn is not None and type(tensor._grad_fn) is not Boundary
            if is_inner and slot not in held:
                slot = None
            views: tuple[Any, ...] = ()
            if slot is None and not has_own_version(tensor):  # Each run then makes no view.
                views, tensor = tensor._path, wrap(tensor._storage.root, tensor._storage)
            key = (tensor._storage, tensor._path) if slot is None else slot
            if key not in values:
                values[key] = len(saved)
                saved.append(wrap(tensor._data, tensor._storage, tensor._path))
                if id(tensor) in numbers:
                    self.leaf_values[values[key]] = ~numbers[id(tensor)]
                    return values[key], views
                if has_own_version(tensor):
                    self.kin[values[key]] = by_version[version_of(tensor)]
                if slot is not None:
                    self.held_values[values[key]] = slot
            return values[key], views

        for node in nodes:
            rule = trace.tracer.rules[node]
            read = () if node.pullbacks is None else rule.saved
            operands = [
                describe(x, node, i in read, numbers.get(id(edge)))
                for i, (x, edge) in enumerate(zip(rule.tensors, (None, *rule.edges)))
            ]
            floats = {}
            for name, option in getattr(rule.vjp, "keywords", {}).items():
                if isinstance(option, RuntimeFloat):
                    floats[name] = len(self.formulas)
                    self.formulas.append(option.over_stretch())
            self.nodes.append(_Node(node.operation, rule.vjp, operands, floats))
        for dtype, starts in joined.items():
            parts = [trace.tracer.intern(Reshape((x.type.size,)), (x,)) for x in starts]
            saved[values[dtype]] = wrap(trace.tracer.intern(Concatenate(0), tuple(parts)))
        self.symbols: list[Symbol] = []
        if trace.tracer.has_symbols:
            self.nodes, self.edge_blanks = resolved([self.nodes, self.edge_blanks])  # type: ignore[assignment]
            self.symbols = symbols_in([self.nodes, self.edge_blanks])

    def at(self, sizes: Sequence[int], part: Part) -> Part:
        """`part`, which is any piece of the template, with these values for its symbols."""
        return substitute(part, dict(zip(self.symbols, sizes))) if sizes else part

    def values_needed(self, released: frozenset[int]) -> set[Any]:
        """The numbers of the saved values that are read by nodes not yet `released`."""
        if released not in self._needed:
            kept = (node for i, node in enumerate(self.nodes) if i not in released)
            values = (x.value for node in kept for x in node.tensors)
            self._needed[released] = {value for value in values if type(value) is int}
        return self._needed[released]

    def build(
        self,
        released: frozenset[int],
        values: Sequence[Any],
        floats: Sequence[Any],
        sizes: Sequence[int],
        edges: Sequence[Any],
        on_node: Callable[[int, Backward], Backward] = lambda number, node: node,
    ) -> list[Backward]:
        """Builds ordinary autograd nodes on these values and edges. `on_node` may replace each."""
        nodes: list[Backward] = []

        def edge_of(operand: _Operand) -> Any:
            assert operand.edge is not None
            return nodes[operand.edge] if operand.edge >= 0 else edges[~operand.edge]

        for number, (operation, vjp, described, options) in enumerate(self.at(sizes, self.nodes)):
            is_released = number in released
            result, *operands = (_tensor(x, values, is_released) for x in described)
            result._is_saved_result = True
            for tensor, operand in zip(operands, described[1:]):
                if operand.edge is not None and operand.value is not None and not is_released:
                    set_grad_fn(tensor, _as_node(edge_of(operand), tensor))
            varying = {name: floats[i] for name, i in options.items()}
            rules = [None] * len(operands) if is_released else vjp(result, *operands, **varying)
            kept = [
                (edge_of(operand), rule)
                for operand, rule in zip(described[1:], rules)
                if operand.edge is not None and (is_released or rule is not None)
            ]
            node = Backward(operation, result._data, [x for x, _ in kept], [x for _, x in kept])
            if is_released:
                node.pullbacks = None
            nodes.append(on_node(number, node))
        return nodes


def _is_joinable(value: Node) -> bool:
    if value.device is not CPU or isinstance(value.primitive, Constant) or is_symbolic(value.shape):
        return False
    return value.type.size <= LARGEST_JOINED


def _blank(like: Any) -> Placeholder:
    """A placeholder with the shape and dtype of a tensor or an autograd node."""
    data = like if isinstance(like, Backward) else like._data
    return Placeholder(hollow(TensorType(data.shape, data.dtype)), getattr(data, "device", None))  # type: ignore[arg-type]


def _tensor(operand: _Operand, values: Sequence[Any], is_released: bool) -> Tensor:
    if is_released or operand.value is None:
        return wrap(operand.blank)
    if isinstance(operand.value, np.ndarray):
        return wrap(context.executor.constant(operand.value))
    if operand.start is not None:
        part = values[operand.value].detach().narrow(0, operand.start, operand.blank.size)
        return part.view(operand.blank.shape).detach()
    if operand.value != _EDITED:
        tensor = values[operand.value].detach()
        for view in operand.views:
            tensor = apply(view, tensor).detach()
        return tensor
    edited = wrap(operand.blank)
    edited._storage.edited_at = NEVER
    return edited


def _as_node(edge: Any, tensor: Tensor) -> Backward:
    """A `grad_fn` that leads to `edge`, for a second derivative through a saved tensor."""
    return edge if isinstance(edge, Backward) else Backward(None, tensor._data, [edge], [_same])


def _same(grad: Tensor) -> Tensor:
    return grad


@recorded(may_lead=True, is_long=True, takes_sizes=True)
def pull_through(
    template: Template,
    released: frozenset[int],
    seeds: Sequence[Tensor | None],
    values: Sequence[Tensor | None],
    floats: Sequence[float],
    sizes: Sequence[int],
    keep: bool,
    totals: Sequence[Tensor | None] = (),
) -> tuple[list[Any], frozenset[int]]:
    """The gradient at each edge, from those at the outlets, and the nodes that are now released.

    `totals` had arrived at the edges before. Adding them here saves a recorded call for each.
    """
    # Only a leaf has a device, and only a leaf takes a sparse gradient as it is.
    blanks = template.at(sizes, template.edge_blanks)
    edges = [wrap(x) if x.device else Backward(None, x, [], ()) for x in blanks]
    nodes = template.build(released, values, floats, sizes, edges)
    pairs = zip(template.outlets, seeds)
    starts = [Arrival(nodes[number], seed, False) for number, seed in pairs if seed is not None]
    starts += [Arrival(x, total, False) for x, total in zip(edges, totals) if total is not None]
    grads = pull_to(edges, starts, keep)
    return grads, frozenset(i for i, node in enumerate(nodes) if node.pullbacks is None)
