"""Lets a backward pass go through a stretch that has already run, without recomputing it.

A deferred result has no autograd graph: that exists only in the trace. If the result still needs
one when the stretch ends, the stretch is *sealed*. The tensors that its pullbacks read become
outputs, and one node stands for all of it. Going through that node is a single recorded call, so
it is compiled like any other. A pass that needs more detail first unfolds the node into the
ordinary graph that running on NumPy would have left.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from treadle.compiler.capture.floats import Formula, RuntimeFloat
from treadle.compiler.capture.layouts import hollow
from treadle.compiler.capture.placeholders import Placeholder
from treadle.compiler.capture.trace import Boundary, Trace
from treadle.core.backward import Arrival, in_recorded_order, pull_to
from treadle.core.dispatch import needs_grad, set_grad_fn
from treadle.core.execution import context
from treadle.core.identity import Follower
from treadle.core.joint import Joint, Outlet
from treadle.core.primitives import Constant, Pullbacks, TensorType
from treadle.core.recording import Entry, Opaque, recorded
from treadle.core.sizes import Symbol, resolved, substitute, symbols_in
from treadle.core.state import Backward, tick, wrap
from treadle.core.stretch import NEVER
from treadle.core.versions import has_own_version, share_version, version_of

if TYPE_CHECKING:
    from treadle.core.state import Hooks
    from treadle.core.tensor import Tensor

Part = TypeVar("Part")

_EDITED = -1  # As the number of a saved value: it was overwritten after it was saved.


class _Operand(NamedTuple):
    """A tensor that a gradient rule takes."""

    blank: Placeholder
    value: int | np.ndarray | None  # The number of a saved value, a constant, or None if unread.
    edge: int | None  # The number of a node, or `~number` of an edge of the whole.


class _Node(NamedTuple):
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
        self, trace: Trace, roots: Sequence[Backward], held: Collection[int], saved: list[Tensor]
    ) -> None:
        """It adds the traced tensors that it needs the values of to `saved`.

        Of the results that require grad, users' code has only those in the `held` slots.
        """
        nodes = [node for node in in_recorded_order(roots) if type(node) is not Boundary]
        numbers = {id(node): number for number, node in enumerate(nodes)}
        positions = {id(edge): i for i, edge in reversed(list(enumerate(trace.edges)))}
        reached = {id(edge): edge for node in nodes for edge in node.edges}
        self.edges = sorted(positions[key] for key in reached if key not in numbers)
        self.edge_blanks = [_blank(trace.edges[position]) for position in self.edges]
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
        values: dict[object, int] = {}
        by_version = defaultdict(list)
        for position, each in enumerate(trace.tensors):
            by_version[version_of(each)].append(position)

        def save(tensor: Tensor, node: Backward) -> int | np.ndarray:
            if version_of(tensor).edited_at > node.recorded_at:
                return _EDITED
            constant = trace.tracer.node(tensor).primitive
            if isinstance(constant, Constant) and tensor._storage not in trace.storage_slots:
                return constant.array
            slot = trace.slot_of(tensor)
            is_inner = tensor._grad_fn is not None and type(tensor._grad_fn) is not Boundary
            if is_inner and slot not in held:
                slot = None
            key = (tensor._storage, tensor._path) if slot is None else slot
            if key not in values:
                values[key] = len(saved)
                saved.append(wrap(tensor._data, tensor._storage, tensor._path))
                if id(tensor) in numbers:
                    self.leaf_values[values[key]] = ~numbers[id(tensor)]
                    return values[key]
                if has_own_version(tensor):
                    self.kin[values[key]] = by_version[version_of(tensor)]
                if slot is not None:
                    self.held_values[values[key]] = slot
            return values[key]

        for node in nodes:
            rule = trace.tracer.rules[node]
            read = () if node.pullbacks is None else rule.saved
            operands = [
                _Operand(_blank(x), save(x, node) if i in read else None, numbers.get(id(edge)))
                for i, (x, edge) in enumerate(zip(rule.tensors, (None, *rule.edges)))
            ]
            floats = {}
            for name, option in getattr(rule.vjp, "keywords", {}).items():
                if isinstance(option, RuntimeFloat):
                    floats[name] = len(self.formulas)
                    self.formulas.append(option.over_stretch())
            self.nodes.append(_Node(node.operation, rule.vjp, operands, floats))
        self.symbols: list[Symbol] = []
        if trace.tracer.has_symbols:
            self.nodes, self.edge_blanks = resolved([self.nodes, self.edge_blanks])  # type: ignore[assignment]
            self.symbols = symbols_in([self.nodes, self.edge_blanks])

    def at(self, sizes: Sequence[int], part: Part) -> Part:
        """A part of it, with these values for its symbols."""
        return substitute(part, dict(zip(self.symbols, sizes))) if sizes else part

    def values_needed(self, released: frozenset[int]) -> set[Any]:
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
        """Ordinary nodes on these values and edges. `on_node` may replace each one."""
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


def _blank(like: Any) -> Placeholder:
    data = like if isinstance(like, Backward) else like._data
    return Placeholder(hollow(TensorType(data.shape, data.dtype)), getattr(data, "device", None))  # type: ignore[arg-type]


def _tensor(operand: _Operand, values: Sequence[Any], is_released: bool) -> Tensor:
    if is_released or operand.value is None:
        return wrap(operand.blank)
    if isinstance(operand.value, np.ndarray):
        return wrap(context.executor.constant(operand.value))
    if operand.value != _EDITED:
        return values[operand.value].detach()
    edited = wrap(operand.blank)
    edited._storage.edited_at = NEVER
    return edited


def _as_node(edge: Any, tensor: Tensor) -> Backward:
    """A `grad_fn` that leads to `edge`, for a second derivative through a saved tensor."""
    return edge if isinstance(edge, Backward) else Backward(None, tensor._data, [edge], [_same])


def _same(grad: Tensor) -> Tensor:
    return grad


@recorded(may_lead=True, is_long=True, takes_sizes=True)
def _pull(
    template: Template,
    released: frozenset[int],
    seeds: Sequence[Tensor | None],
    values: Sequence[Tensor | None],
    floats: Sequence[float],
    sizes: Sequence[int],
    keep: bool,
) -> tuple[list[Any], frozenset[int]]:
    """The gradient at each edge, from those at the outlets, and the nodes that are now released."""
    # Only a leaf has a device, and only a leaf takes a sparse gradient as it is.
    blanks = template.at(sizes, template.edge_blanks)
    edges = [wrap(x) if x.device else Backward(None, x, [], ()) for x in blanks]
    nodes = template.build(released, values, floats, sizes, edges)
    pairs = zip(template.outlets, seeds)
    starts = [Arrival(nodes[number], seed, False) for number, seed in pairs if seed is not None]
    grads = pull_to(edges, starts, keep)
    return grads, frozenset(i for i, node in enumerate(nodes) if node.pullbacks is None)


class StretchBackward(Joint):
    """The one autograd node of a sealed stretch."""

    __slots__ = (
        "floats",
        "followers",
        "hooked",
        "outlets",
        "released",
        "sizes",
        "template",
        "values",
    )

    gives_private_gradients = True
    hides_nodes = True

    def __init__(
        self,
        template: Template,
        sizes: Sequence[int],
        values: list[Any],
        floats: Sequence[float],
        edges: Sequence[Any],
        references: Any,
    ) -> None:
        """`floats`, `edges` and `references` are the whole stretch's. None is a dropped leaf."""
        self.template, self.values, self.released = template, values, template.released
        self.floats, self.sizes = [formula(floats) for formula in template.formulas], sizes
        self.edges = [
            wrap(template.at(sizes, blank)) if edges[position] is None else edges[position]
            for position, blank in zip(template.edges, template.edge_blanks)
        ]
        for number, edge in template.leaf_values.items():  # It may get other `.data` meanwhile.
            if (leaf := edges[template.edges[edge]]) is not None:
                values[number] = leaf
        for number, slots in template.kin.items():
            for slot in slots:
                if (tensor := references[slot]()) is not None:
                    share_version(values[number], tensor)
        self.followers = [
            Follower.of(tensor, values[number])
            for number, slot in template.held_values.items()
            if (tensor := references[slot]()) is not None
        ]
        self.operation, self.pullbacks, self.hooks, self.origin = None, (), None, None
        self.recorded_at = tick()
        self.hooked: dict[int, Hooks] = {}  # By position. They outlive an outlet that is dropped.
        self.outlets: list[Callable[[], Outlet | None]] = [_nothing] * len(template.outlets)

    def outlet(self, position: int) -> Outlet:
        """The `grad_fn` of the result at this position."""
        node = self.template.nodes[self.template.outlets[position]]
        outlet = Outlet(self, position, self.template.at(self.sizes, node.tensors[0].blank))
        outlet.operation = node.operation
        self.outlets[position] = weakref.ref(outlet)
        return outlet

    def note_hooks(self, position: int, hooks: Hooks) -> None:
        self.hooked[position] = hooks

    def prepare(self, is_detailed: bool) -> None:
        if self.hooked:
            is_detailed |= any(map(self.hooked.get, self.template.interior))
        if is_detailed or context.detects_anomalies or self._is_edited():
            self._unfold()

    def pull(self, grads: dict[int, Tensor], keep: bool) -> list[Tensor | None]:
        if self._is_edited():  # A hook did that, during this very pass.
            for value in self.values:
                if value is not None:
                    self.check_unchanged(value)
        seeds = list(map(grads.get, range(len(self.outlets))))
        pulled, self.released = _pull(
            self.template, self.released, seeds, self.values, self.floats, self.sizes, keep
        )
        needed = self.template.values_needed(self.released)
        self.values = [value if i in needed else None for i, value in enumerate(self.values)]
        return pulled

    def release(self) -> None:
        """Pulling has released just the part that it went through."""

    def _is_edited(self) -> bool:
        at = self.recorded_at
        return any(x is not None and version_of(x).edited_at > at for x in self.values)

    def _unfold(self) -> None:
        outlets = dict(zip(self.template.outlets, (outlet() for outlet in self.outlets)))
        hooks = {self.template.outlets[position]: x for position, x in self.hooked.items()}
        count = len(self.template.nodes)

        def take_place(number: int, node: Backward) -> Backward:
            if (outlet := outlets.get(number)) is not None:
                outlet.joint, outlet.edges, outlet.pullbacks = None, node.edges, node.pullbacks
                node = outlet
            node.hooks = hooks.get(number, node.hooks)
            # They all come after the older nodes, and before the next tick of the clock.
            node.recorded_at = self.recorded_at + (number + 1) / (count + 1)
            return node

        self.template.build(
            self.released, self.values, self.floats, self.sizes, self.edges, take_place
        )


def _nothing() -> None:
    return None


class Sealing(NamedTuple):
    """What becomes of the autograd graphs of some results, by slot."""

    template: Template | None
    outlets: dict[int, int]
    spent: dict[int, Backward]  # For those that a backward pass has used up.
    sizes: tuple[int, ...] = ()  # The values of the template's symbols.

    def at(self, symbols: Mapping[Symbol, int]) -> Sealing:
        """For one run of a stretch whose sizes vary."""
        if not symbols:
            return self
        spent = {slot: _spent_like(node, symbols) for slot, node in self.spent.items()}
        own = self.template.symbols if self.template else ()
        return self._replace(spent=spent, sizes=tuple([symbols[symbol] for symbol in own]))


def plan_sealing(trace: Trace, slots: Sequence[int], saved: list[Tensor]) -> Sealing:
    """Seals the results in these slots. It adds the tensors whose values they need to `saved`."""
    nodes: dict[int, Backward] = {}
    for slot in slots:
        tensor = trace.tensors[slot]
        if needs_grad(tensor) and tensor._grad_fn and type(tensor._grad_fn) is not Boundary:
            nodes[slot] = tensor._grad_fn
    live = set(nodes.values())
    # A spent node that an unspent one leads to can still be asked for its gradient.
    kept = set(in_recorded_order(node for node in live if not _is_spent(node, live)))
    spent = {slot: _spent_like(node) for slot, node in nodes.items() if node not in kept}
    roots = list(dict.fromkeys(node for slot, node in nodes.items() if slot not in spent))
    outlets = {slot: roots.index(node) for slot, node in nodes.items() if slot not in spent}
    return Sealing(Template(trace, roots, set(slots), saved) if roots else None, outlets, spent)


def _is_spent(root: Backward, live: set[Backward]) -> bool:
    """Whether every way back from `root` meets a released node before anything that matters."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        for edge in () if node.pullbacks is None else node.edges:
            if not isinstance(edge, Backward) or type(edge) is Boundary or edge in live:
                return False
            if edge not in seen:
                seen.add(edge)
                pending.append(edge)
    return True


def _spent_like(node: Backward, symbols: Mapping[Symbol, int] | None = None) -> Backward:
    """A node that raises as this one would, and holds nothing."""
    like = TensorType(substitute(node.shape, symbols) if symbols else node.shape, node.dtype)
    spent = Backward(node.operation, like, [Backward(node.operation, like, [], ())], ())
    spent.pullbacks = None
    return spent


def grad_fns(
    sealing: Sealing,
    values: list[Any],
    floats: Sequence[float],
    edges: Sequence[Any],
    references: Any,
) -> dict[int, Backward]:
    """The real `grad_fn` for each slot."""
    if sealing.template is None:
        return sealing.spent
    joint = StretchBackward(sealing.template, sealing.sizes, values, floats, edges, references)
    outlets = [joint.outlet(position) for position in range(len(joint.outlets))]
    return sealing.spent | {slot: outlets[i] for slot, i in sealing.outlets.items()}


class _SealingBox(Opaque):
    """Carries a `Sealing` through a call's result, where a tuple would be taken apart."""

    def __init__(self, sealing: Sealing) -> None:
        self.sealing = sealing


def _seal(trace: Trace, slots: frozenset[int]) -> tuple[_SealingBox, list[Tensor]]:
    saved: list[Tensor] = []
    sealing = plan_sealing(trace, sorted(slots), saved)
    for slot in sorted(slots):
        trace.give_boundary(trace.tensors[slot])
    return _SealingBox(sealing), saved


def _attach(trace: Trace, tensor: Tensor) -> None:
    trace.give_boundary(tensor)


# Sealing in the middle of a stretch, and giving one of its tensors a real node.
SEAL, ATTACH = Entry(_seal, edits_trace=True), Entry(_attach, edits_trace=True)
