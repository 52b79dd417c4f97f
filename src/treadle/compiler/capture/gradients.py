"""Lets a backward pass go through a stretch that has already run, without recomputing it.

A deferred result has no autograd graph: that exists only in the trace. If the result still needs
one when the stretch ends, the stretch is *sealed*. The tensors that its pullbacks read become
outputs, and one node stands for all of it. Going through that node is a single recorded call, so
it is compiled like any other. A pass that needs more detail first unfolds the node into the
ordinary graph that running on NumPy would have left.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.compiler.capture.episodes import FEWEST_SUMMED, Summation
from treadle.compiler.capture.templates import Template, pull_through
from treadle.compiler.capture.trace import Boundary, Trace
from treadle.core.backward import in_recorded_order
from treadle.core.dispatch import needs_grad
from treadle.core.execution import NotDeferrable, context
from treadle.core.identity import Follower
from treadle.core.joint import Joint, Outlet, TakeTotal
from treadle.core.primitives import TensorType
from treadle.core.recording import Entry, Opaque, unrecorded
from treadle.core.sizes import Symbol, substitute
from treadle.core.state import Backward, tick, wrap
from treadle.core.versions import share_version, version_of

if TYPE_CHECKING:
    from treadle.core.state import Hooks
    from treadle.core.tensor import Tensor

MAX_SUMMATIONS = 16  # For one template.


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
        """Makes the node for one run of the stretch, which saved these `values`.

        `floats`, `edges` and `references` are the whole stretch's. An edge is None if it was a leaf
        that has since been freed.
        """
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
        """Keeps the hooks of the result at this position."""
        self.hooked[position] = hooks

    def prepare(self, is_detailed: bool) -> None:
        """Unfolds the node into an ordinary graph, if the coming pass needs its inner nodes."""
        if self.hooked:
            is_detailed |= any(map(self.hooked.get, self.template.interior))
        if is_detailed or context.detects_anomalies or self._is_edited():
            self._unfold()

    def pull(self, grads: dict[int, Tensor], keep: bool, take: TakeTotal) -> list[Tensor | None]:
        """The total so far at each edge, from one recorded call of `pull_through`."""
        if self._is_edited():  # A hook did that, during this very pass.
            for value in self.values:
                if value is not None:
                    self.check_unchanged(value)
        seeds = list(map(grads.get, range(len(self.outlets))))
        run, totals = (self.values, self.floats, self.sizes), list(map(take, self.edges))
        pulled, self.released = pull_through(
            self.template, self.released, seeds, *run, keep, totals
        )
        self._drop_released_values()
        return pulled

    def _drop_released_values(self) -> None:
        needed = self.template.values_needed(self.released)
        self.values = [value if i in needed else None for i, value in enumerate(self.values)]

    def likeness(self, grads: dict[int, Tensor]) -> Hashable | None:
        """A key that is equal for nodes which `pull_together` can take as a group, or None."""
        recorder = context.recorder
        if recorder is None or recorder.records_all or not self.template.ends_in_leaves:
            return None
        return self.template, self.released, self.sizes, *self.floats, *map(id, self.edges), *grads

    def pull_together(
        self, group: list[tuple[Any, dict[int, Tensor]]], keep: bool
    ) -> list[Tensor | None] | None:
        """The summed gradients of like nodes, by one `Summation`. None if each must go alone."""
        if len(group) < FEWEST_SUMMED or any(node._is_edited() for node, _ in group):
            return None
        count = len(self.outlets)
        lists = [[*map(grads.get, range(count)), *node.values] for node, grads in group]
        types = [
            [None if x is None else (x._data.shape, x._data.dtype) for x in xs] for xs in lists
        ]
        if types.count(types[0]) < len(types):  # A leaf has been given other `.data`.
            return None
        template, released, floats, sizes = self.template, self.released, self.floats, self.sizes
        known, key = (
            template.summations,
            (released, *map(float.hex, floats), sizes, *types[0], keep),
        )

        def pull(operands: Any) -> Any:
            seeds, values = operands[:count], operands[count:]
            return unrecorded(pull_through)(template, released, seeds, values, floats, sizes, keep)

        if key not in known and len(known) < MAX_SUMMATIONS:
            known[key] = None
            if all(x is None or x.is_cpu for x in lists[0]):
                with contextlib.suppress(NotDeferrable):
                    known[key] = Summation(pull, lists[0])
        if (summation := known.get(key)) is None:
            return None
        totals = summation(lists)
        for node, _ in group:
            node.released = summation.extra
            node._drop_released_values()
        return totals

    def release(self) -> None:
        """Does nothing, since `pull` has already released the part that it went through."""

    def _is_edited(self) -> bool:
        at = self.recorded_at
        for x in self.values:  # This runs for each value several times, so it makes few calls.
            if x is not None and (version_of(x) if x._path else x._storage).edited_at > at:
                return True
        return False

    def _unfold(self) -> None:
        """Builds the ordinary autograd nodes, and turns each outlet into the one it stood for."""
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
    """How the results of a stretch get their `grad_fn`s.

    `outlets` maps a result's slot to its position among the template's outlets.
    """

    template: Template | None
    outlets: dict[int, int]
    spent: dict[int, Backward]  # For those that a backward pass has used up.
    sizes: tuple[int, ...] = ()  # The values of the template's symbols.

    def at(self, symbols: Mapping[Symbol, int]) -> Sealing:
        """The sealing for one run, with these values for the varying sizes."""
        if not symbols:
            return self
        spent = {slot: _spent_like(node, symbols) for slot, node in self.spent.items()}
        own = self.template.symbols if self.template else ()
        return self._replace(spent=spent, sizes=tuple([symbols[symbol] for symbol in own]))


def plan_sealing(
    trace: Trace, slots: Sequence[int], saved: list[Tensor], are_all: bool = True
) -> Sealing:
    """Works out how to seal the results in these slots.

    It appends to `saved` the tensors whose values their pullbacks need. `are_all` says that users'
    code holds no other result of the stretch.
    """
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
    if not roots:
        return Sealing(None, outlets, spent)
    held = {trace.tensors[slot]._storage for slot in slots} if are_all else trace.storage_slots
    template = Template(trace, roots, set(slots), {*held, *trace.tracer.memories}, saved)
    return Sealing(template, outlets, spent)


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
    sealing = plan_sealing(trace, sorted(slots), saved, are_all=False)
    for slot in sorted(slots):
        trace.give_boundary(trace.tensors[slot])
    return _SealingBox(sealing), saved


def _attach(trace: Trace, tensor: Tensor) -> None:
    trace.give_boundary(tensor)


# Sealing in the middle of a stretch, and giving one of its tensors a real node.
SEAL, ATTACH = Entry(_seal, edits_trace=True), Entry(_attach, edits_trace=True)
