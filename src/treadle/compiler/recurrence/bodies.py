"""Traces one step of a recurrence, and its gradient, into the bodies of two loops.

The forward loop keeps each value that the gradient reads. What is the same for every step is
computed before a loop, and a weight's gradient is one contraction after it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.tracer import Tracer
from treadle.compiler.graph import Node, operands_first
from treadle.compiler.recurrence.loop import MAX_BODIES, Loop
from treadle.core.backward import gradients_by
from treadle.core.execution import context
from treadle.core.primitives import Cast, Contract, Permute, Primitive, TensorType, View
from treadle.core.recording import Opaque
from treadle.core.state import wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Step(Opaque):
    """One step of a recurrence.

    It is traced once for each set of types, so it may only compute from its arguments, without
    checks or random draws. The states have one floating dtype, and keep their shapes.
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
    """A loop, with the traced nodes that its body's inputs and outputs are."""

    loop: Loop
    inputs: list[Node]
    outputs: list[Node]


class Bodies(NamedTuple):
    """The loops of a recurrence. All nodes are those of one step."""

    arguments: list[Node]  # The states, the rows and the weights.
    forward: Body
    backward: Body | None
    seeds: list[Node]  # The gradient that reaches each new state from outside the loop.
    gradients: list[Node | None]  # One for each argument.


class _StepTracer(Tracer):
    """It knows which nodes change from step to step."""

    def __init__(self) -> None:
        super().__init__()
        self.varying: set[Node] = set()

    def new_tensor(self, type: TensorType, varies: bool = True) -> Tensor:
        node = self.input(type)
        if varies:
            self.varying.add(node)
        return wrap(node)

    def intern(self, primitive: Primitive, operands: tuple[Node, ...]) -> Node:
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
        self, states: list[Node], known: Iterable[Node], outputs: list[Node], reverse: bool
    ) -> Body:
        """The loop that gives `outputs`, from the `states` and those of `known` that it needs."""
        available = {*states, *known}
        leaves = _frontier(outputs, lambda node: node in available or node not in self.varying)
        rows = [node for node in leaves if node in self.varying and node not in states]
        weights = [x for x in leaves if x not in self.varying and x not in self._constants]
        inputs = [*states, *rows, *weights]
        loop = Loop(extract(inputs, outputs, {}, ()), len(states), len(rows), reverse)
        return Body(loop, inputs, outputs)


@functools.lru_cache(MAX_BODIES)
def traced(
    step: Step,
    types: tuple[tuple[TensorType, ...], ...],
    is_present: tuple[bool, ...],
    reverse: bool,
    with_gradients: bool,
) -> Bodies:
    """`types` are those of the states, of a row of each sequence, and of the weights present."""
    tracer = _StepTracer()
    outer = context.executor, context.recorder, context.grad_enabled, context.detects_anomalies
    try:
        context.executor, context.recorder = tracer, None
        context.grad_enabled, context.detects_anomalies = with_gradients, False
        return _trace(tracer, step, types, is_present, reverse)
    finally:
        context.executor, context.recorder, context.grad_enabled, context.detects_anomalies = outer


def _trace(
    tracer: _StepTracer,
    step: Step,
    types: Sequence[Sequence[TensorType]],
    is_present: tuple[bool, ...],
    reverse: bool,
) -> Bodies:
    def nodes(tensors: Iterable[Tensor]) -> list[Node]:
        return [_uncopied(tracer.node(tensor)) for tensor in tensors]

    states, rows = ([tracer.new_tensor(x) for x in group] for group in types[:2])
    weights = [tracer.new_tensor(x, varies=False) for x in types[2]]
    tensors = [*states, *rows, *weights]
    for tensor in tensors:
        tensor._requires_grad = tensor.is_floating_point()
    arguments = nodes(tensors)
    stepped = step(states, rows, with_gaps(weights, is_present))
    results = nodes(stepped)
    assert [x.type for x in results] == [*types[0]] and not tracer.checks
    if not context.grad_enabled:
        forward = tracer.body(nodes(states), nodes(rows), results, reverse)
        return Bodies(arguments, forward, None, [], [])

    context.grad_enabled = False
    carried, seeds = ([tracer.new_tensor(x) for x in types[0]] for _ in range(2))
    differentiable = [x for x in tensors if x._requires_grad]
    totals = [later + outside for later, outside in zip(carried, seeds)]
    found = nodes(gradients_by(differentiable, stepped, totals, keep=False))
    gradients = [*map(dict(zip(nodes(differentiable), found)).get, arguments)]

    wanted = found[len(states) : -len(weights) or None]
    for gradient in found[len(found) - len(weights) :]:
        wanted += gradient.operands if is_product(gradient) else [gradient]
    # A loop's result has one dtype, and a view is free to make again.
    storable = {
        node
        for node in tracer.varying.intersection(operands_first(results))
        if node.dtype == results[0].dtype and not isinstance(node.primitive, View)
    }
    at_hand = {*arguments, *results, *nodes(seeds)}
    read = _frontier([*found[: len(states)], *wanted], (storable | at_hand).__contains__)
    saved = [node for node in read if node in storable and node not in at_hand]
    known = {*at_hand, *saved}
    outputs = [*found[: len(states)], *dict.fromkeys(x for x in wanted if x not in known)]
    forward = tracer.body(nodes(states), nodes(rows), [*results, *saved], reverse)
    backward = tracer.body(nodes(carried), known, outputs, not reverse)
    return Bodies(arguments, forward, backward, nodes(seeds), gradients)


def is_product(gradient: Node) -> bool:
    """Whether the sum of a weight's `gradient` over all steps can be one contraction."""
    return isinstance(gradient.primitive, Contract)


def _uncopied(node: Node) -> Node:
    while isinstance(node.primitive, Cast) and node.operands[0].type == node.type:
        (node,) = node.operands
    return node


def _frontier(roots: Sequence[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """The leaves that are met first on the ways back from `roots`, oldest first."""
    seen, pending = set(roots), list(roots)
    while pending:
        if not is_leaf(node := pending.pop()):
            pending += set(node.operands) - seen
            seen.update(node.operands)
    return sorted(filter(is_leaf, seen), key=lambda node: node.serial)
