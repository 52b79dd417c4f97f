"""Traces one step of a recurrence, and its gradient, into the bodies of two loops.

The forward loop keeps each value that the gradient reads. What is the same for every step is
computed before a loop. A weight's gradient is added up as the backward loop goes, or else is one
contraction after it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle.compiler.capture.exporting import is_exporting
from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.tracer import Tracer
from treadle.compiler.graph import Node, operands_first
from treadle.compiler.looping.loop import MAX_BODIES, Loop
from treadle.core.backward import gradients_by
from treadle.core.execution import context
from treadle.core.primitives import Add, Cast, Contract, Permute, Primitive, TensorType, View
from treadle.core.recording import Opaque
from treadle.core.state import wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# A trip passes over a weight and its gradient's total. That costs little beside the arithmetic if
# they stay in the cache, and each element serves enough rows.
MOST_BYTES_IN_LOOP = 512 << 10
FEWEST_ROWS_IN_LOOP = 8


def multiplies_in_loop(weight: Tensor | Node, rows: int) -> bool:
    """Whether to multiply by `weight` inside the loop, where a step's batch has so many `rows`.

    The alternative is one product for all steps, outside the loop.
    """
    if is_exporting():  # Its graph must be the same for every number of rows.
        return False
    size = math.prod(weight.shape) * weight.dtype.itemsize
    return rows >= FEWEST_ROWS_IN_LOOP and size <= MOST_BYTES_IN_LOOP


class Step(Opaque):
    """One step of a recurrence.

    It is traced once for each set of types, so it may only compute from its arguments, without
    checks or random draws. The states have one floating dtype, and keep their shapes. If they have
    several axes, the first is a batch, as in the rows, and its examples must not affect each other.
    """

    def __call__(
        self, states: Sequence[Tensor], rows: Sequence[Tensor], weights: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        """The next states, given a row of each sequence."""
        raise NotImplementedError


def with_gaps(weights: Iterable[Tensor], is_present: Sequence[bool]) -> list[Tensor | None]:
    """The weights as a step takes them, with None for each that a layer lacks."""
    remaining = iter(weights)
    return [next(remaining) if present else None for present in is_present]


class Body(NamedTuple):
    """A loop, with the traced nodes that its operands, outputs and totals stand for."""

    loop: Loop
    inputs: list[Node]
    outputs: list[Node]
    summed: list[Node]


class Bodies(NamedTuple):
    """The loops of a recurrence. All nodes are those of one step."""

    arguments: list[Node]  # The states, the rows and the weights.
    forward: Body
    backward: Body | None
    seeds: list[Node]  # The gradient that reaches each new state from outside the loop.
    gradients: list[Node | None]  # For each argument that has one.


class _StepTracer(Tracer):
    """A tracer that also notes which nodes change from step to step, in `varying`."""

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.varying: set[Node] = set()

    def new_tensor(self, type: TensorType, varies: bool = True) -> Tensor:
        """A tensor on a new input, which `varies` if it differs from step to step."""
        node = self.input(type)
        if varies:
            self.varying.add(node)
        return wrap(node)

    def intern(self, primitive: Primitive, operands: tuple[Node, ...]) -> Node:
        """Adds a node, and notes whether it varies. A product may get its weight transposed."""
        match primitive, operands:
            case Contract(left, (kept, summed), result), (x, weight) if (
                weight not in self.varying and kept in result and summed not in result
            ):
                # Kernels want the kept axis innermost, and would transpose on every trip.
                primitive = Contract(left, (summed, kept), result)
                operands = x, self.intern(Permute((1, 0)), (weight,))
        node = super().intern(primitive, operands)
        if not self.varying.isdisjoint(operands):
            self.varying.add(node)
        return node

    def body(
        self,
        states: list[Node],
        known: Iterable[Node],
        outputs: list[Node],
        summed: list[Node],
        reverse: bool,
    ) -> Body:
        """The loop that gives `outputs`, and the totals of `summed`, from what is `known`."""
        available = {*states, *known}
        leaves = _frontier([*outputs, *summed], lambda x: x in available or x not in self.varying)
        rows = [node for node in leaves if node in self.varying and node not in states]
        weights = [x for x in leaves if x not in self.varying and x not in self._constants]
        inputs, totals = [*states, *rows, *weights], [self.input(x.type) for x in summed]
        stores = {total: Node(Add(), (total, x)) for total, x in zip(totals, summed)}
        graph = extract([*inputs, *totals], outputs, stores, ())
        return Body(
            Loop(graph, len(states), len(rows), reverse, self.parts), inputs, outputs, summed
        )


class Operands(NamedTuple):
    """The types and flags of a recurrence's operands, which are all that its loops depend on."""

    states: tuple[TensorType, ...]
    rows: tuple[TensorType, ...]
    weights: tuple[TensorType, ...]
    is_present: tuple[bool, ...]  # For `with_gaps`.
    needs_grad: tuple[bool, ...]  # For each state, row and weight.
    parts: int = 1  # The states and the rows are one of so many parts of the batch.

    def shared_out(self, threads: int) -> Operands:
        """Splits the batch into equal parts, at most one for each thread, where that pays.

        The rows of a batch never meet, so the threads then need no barrier between steps. But each
        reads all the weights, which must fit in its cache.
        """
        batch = self.states[0].shape[0] if len(self.states[0].shape) > 1 else 1
        if sum(x.size * x.dtype.itemsize for x in self.weights) > MOST_BYTES_IN_LOOP:
            return self
        most = max(min(threads, batch // FEWEST_ROWS_IN_LOOP), 1)
        parts = max(count for count in range(1, most + 1) if batch % count == 0)
        states, rows = (
            tuple([TensorType((x.shape[0] // parts, *x.shape[1:]), x.dtype) for x in types])
            for types in (self.states, self.rows)
        )
        return self._replace(states=states, rows=rows, parts=parts)


@functools.lru_cache(MAX_BODIES)
def traced(step: Step, operands: Operands, reverse: bool) -> Bodies:
    """Traces a step into a forward loop, and a backward one if some operand needs a gradient."""
    tracer = _StepTracer(operands.parts)
    outer = context.executor, context.recorder, context.grad_enabled, context.detects_anomalies
    try:
        context.executor, context.recorder = tracer, None
        context.grad_enabled, context.detects_anomalies = any(operands.needs_grad), False
        return _trace(tracer, step, operands, reverse)
    finally:
        context.executor, context.recorder, context.grad_enabled, context.detects_anomalies = outer


def _trace(tracer: _StepTracer, step: Step, operands: Operands, reverse: bool) -> Bodies:
    def nodes(tensors: Iterable[Tensor]) -> list[Node]:
        return [_uncopied(tracer.node(tensor)) for tensor in tensors]

    states, rows = ([*map(tracer.new_tensor, types)] for types in (operands.states, operands.rows))
    weights = [tracer.new_tensor(type, varies=False) for type in operands.weights]
    tensors = [*states, *rows, *weights]
    for position, (tensor, needs_grad) in enumerate(zip(tensors, operands.needs_grad)):
        tensor._requires_grad = needs_grad or position < len(states)
    arguments = nodes(tensors)
    stepped = step(states, rows, with_gaps(weights, operands.is_present))
    results = nodes(stepped)
    assert tuple(x.type for x in results) == operands.states and not tracer.checks
    if not context.grad_enabled:
        forward = tracer.body(nodes(states), nodes(rows), results, [], reverse)
        return Bodies(arguments, forward, None, [], [])

    context.grad_enabled = False
    carried, seeds = ([*map(tracer.new_tensor, operands.states)] for _ in range(2))
    inputs = [x for x in tensors if x._requires_grad]
    totals = [later + outside for later, outside in zip(carried, seeds)]
    found = dict(zip(nodes(inputs), nodes(gradients_by(inputs, stepped, totals, keep=False))))
    of_states, kept, of_weights = (
        [found[x] for x in nodes(group) if x in found] for group in (states, rows, weights)
    )
    summed = [*dict.fromkeys(x for x in of_weights if not _is_left_for_later(x))]
    kept += [factor for x in of_weights if x not in summed for factor in x.operands]

    # A loop's result has one dtype, and a view is free to make again.
    storable = {
        node
        for node in tracer.varying.intersection(operands_first(results))
        if node.dtype == results[0].dtype and not isinstance(node.primitive, View)
    }
    known = {*arguments, *results, *nodes(seeds)}
    read = _frontier([*of_states, *kept, *summed], (storable | known).__contains__)
    saved = [node for node in read if node not in known]
    known.update(saved)
    outputs = [*of_states, *dict.fromkeys(x for x in kept if x not in known)]
    forward = tracer.body(nodes(states), nodes(rows), [*results, *saved], [], reverse)
    backward = tracer.body(nodes(carried), known, outputs, summed, not reverse)
    return Bodies(arguments, forward, backward, nodes(seeds), [*map(found.get, arguments)])


def _is_left_for_later(gradient: Node) -> bool:
    """Whether a weight's gradient is a product that is better made once, after the loop."""
    if not isinstance(product := gradient.primitive, Contract):
        return False
    sizes = zip(product.left, gradient.operands[0].shape)
    rows = math.prod(size for label, size in sizes if label not in product.result)
    return not multiplies_in_loop(gradient, rows)


def _uncopied(node: Node) -> Node:
    """The node behind any casts that only copy it."""
    while isinstance(node.primitive, Cast) and node.operands[0].type == node.type:
        (node,) = node.operands
    return node


def _frontier(roots: Sequence[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """Walks back from `roots`, stops at each node that `is_leaf`, and lists those oldest first."""
    seen, pending = set(roots), list(roots)
    while pending:
        if not is_leaf(node := pending.pop()):
            pending += set(node.operands) - seen
            seen.update(node.operands)
    return sorted(filter(is_leaf, seen), key=lambda node: node.serial)
