"""Runs a recurrence on tensors, unrolled or as a loop, and gives the loop its gradient."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.compiler.capture.exporting import exports_loops, is_exporting
from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.graph import Node
from treadle.compiler.looping.loop import Block, WholeBlock
from treadle.compiler.recurrence.bodies import Bodies, Body, Operands, Step, traced, with_gaps
from treadle.compiler.recurrence.exported import Recurrence
from treadle.core.backward import gradients_by
from treadle.core.dispatch import apply, needs_grad, record
from treadle.core.execution import context
from treadle.core.functions.joining import cat, stack
from treadle.core.functions.views import slice_axis
from treadle.core.grad_mode import recording
from treadle.core.primitives import Contract, Pullbacks, Reshape, Saving, TensorType
from treadle.core.recording import recorded
from treadle.core.sizes import span
from treadle.core.threads import get_num_threads

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# A few steps run quicker unrolled into the program around them, but that program must be compiled
# for each length. So the higher limit applies only where a compiled function's length seems fixed.
MOST_UNROLLED, MOST_UNROLLED_IF_FIXED = 2, 32

_TIME = -1  # A label that no contraction of a step has.


def recur(
    step: Step,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    reverse: bool = False,
) -> list[Tensor]:
    """Applies `step` to each row of `sequences`, and returns the history of each state.

    A history has the state's value after each row, along a new first axis. If `reverse`, it starts
    from the last row. The backward pass reads the results' memory, so copy one before handing it to
    code that may change it.
    """
    if exports_loops() and not context.grad_enabled:
        return _exported(step, list(states), list(sequences), list(weights), reverse)
    is_loop = not is_exporting() and not _is_short(len(sequences[0]))
    if is_loop and all(x.numel() and not x.is_cuda for x in (*states, *sequences)):
        return _looped(step, list(states), list(sequences), list(weights), reverse)
    return _unrolled(step, list(states), list(sequences), list(weights), reverse)


def _is_short(length: int) -> bool:
    """Whether a recurrence of this many steps should be unrolled."""
    recorder = context.recorder
    if length <= MOST_UNROLLED_IF_FIXED and isinstance(recorder, Recorder) and recorder.session:
        return length <= MOST_UNROLLED or recorder.session.trie.keeps_to(length)
    return length <= MOST_UNROLLED


@recorded()
def _unrolled(
    step: Step,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    reverse: bool,
) -> list[Tensor]:
    """`recur` as ordinary calls, one step after another."""
    order, history = -1 if reverse else 1, []
    for rows in [*zip(*[sequence.unbind() for sequence in sequences])][::order]:
        states = step(states, rows, weights)
        history.append(states)
    return [stack(each) for each in zip(*history[::order])]


@recorded()
def _looped(
    step: Step,
    states: list[Tensor],
    sequences: list[Tensor],
    weights: list[Tensor | None],
    reverse: bool,
) -> list[Tensor]:
    """`recur` as one `Loop`, whose gradient is another."""
    operands, described = _operands(states, sequences, weights, _types)
    trips = sequences[0].shape[0]
    bodies = traced(step, described.shared_out(get_num_threads()), reverse)
    with recording(False):
        blocks = _blocks(_Values(dict(zip(bodies.arguments, operands)), trips), bodies.forward)
        _, written = bodies.forward.loop.rows_of_states(trips)
        result = cat([slice_axis(block, 0, written) for block in blocks[: len(states)]], -1)
    if bodies.backward is not None:
        rule = _GradientRule(step, described.is_present, bodies, len(sequences))
        record(bodies.forward.loop, rule, result, [*blocks, *operands])
    return _states_in(result, bodies.forward)


@recorded()
def _exported(
    step: Step,
    states: list[Tensor],
    sequences: list[Tensor],
    weights: list[Tensor | None],
    reverse: bool,
) -> list[Tensor]:
    """`recur` as a `Recurrence` for each state, without a gradient."""
    operands, described = _operands(states, sequences, weights, _symbolic_types)
    bodies = traced(step, described, reverse)
    values = _Values(dict(zip(bodies.arguments, operands)), sequences[0].shape[0])
    loop, inputs = bodies.forward.loop, [values[node] for node in bodies.forward.inputs]
    return [apply(each, *inputs) for each in Recurrence.of(loop.body, loop.stepped, reverse)]


def _operands(
    states: list[Tensor],
    sequences: list[Tensor],
    weights: list[Tensor | None],
    types: Callable[[Sequence[Tensor], int], tuple[TensorType, ...]],
) -> tuple[list[Tensor], Operands]:
    """The tensors that a loop takes, and all that tracing its step needs to know of them."""
    present = [x for x in weights if x is not None]
    operands, is_present = [*states, *sequences, *present], tuple([x is not None for x in weights])
    needs = tuple([context.grad_enabled and needs_grad(x) for x in operands])
    return operands, Operands(
        types(states, 0), types(sequences, 1), types(present, 0), is_present, needs
    )


def _symbolic_types(tensors: Sequence[Tensor], from_axis: int) -> tuple[TensorType, ...]:
    """The tensors' types from this axis on, with any size that varies left as it is."""
    return tuple([TensorType(tuple(x.shape[from_axis:]), x._data.dtype) for x in tensors])


def _types(tensors: Sequence[Tensor], from_axis: int) -> tuple[TensorType, ...]:
    """The tensors' types from this axis on, with fixed sizes: only the step count may vary."""
    return tuple([TensorType((*map(int, x.shape[from_axis:]),), x._data.dtype) for x in tensors])


def _blocks(values: _Values, body: Body) -> list[Tensor]:
    """Runs a loop, and gives each block of its result on memory of its own."""
    flat = apply(body.loop, *[values[node] for node in body.inputs])
    return [_block(flat, block) for block in body.loop.blocks(values.trips)]


def _block(flat: Tensor, block: Block) -> Tensor:
    return apply(Reshape(block.shape), apply(WholeBlock((block.elements,)), flat)).clone()


def _states_in(joined: Tensor, body: Body) -> list[Tensor]:
    """Splits `joined` into the states, which lie side by side along its last axis."""
    widths = [type.shape[-1] for type in body.loop.body.inputs[: body.loop.carried]]
    return list(joined.split(widths, -1))


class _Values:
    """The tensors that the nodes of a step stand for. One that varies has a row for each trip."""

    def __init__(self, known: dict[Node, Tensor], trips: int) -> None:
        self._known, self.trips = known, trips
        self.totals: dict[Node, Tensor] = {}  # Over all trips.
        self._places: dict[Node, tuple[Tensor, range]] = {}

    def __getitem__(self, node: Node) -> Tensor:
        if node in self._places:
            block, rows = self._places.pop(node)
            self._known[node] = slice_axis(block, 0, rows)
        elif node not in self._known:  # It depends on the weights alone.
            self._known[node] = apply(node.primitive, *[self[x] for x in node.operands])
        return self._known[node]

    def learn(self, body: Body, blocks: Sequence[Tensor]) -> None:
        """Notes the blocks of a loop's result as the values of its body's nodes.

        A state's input node then stands for its value on each trip, and not for the initial one.
        """
        read, written = body.loop.rows_of_states(self.trips)
        self.totals.update(zip(body.summed, blocks[len(body.outputs) :]))
        for position, (node, block) in enumerate(zip(body.outputs, blocks)):
            is_state = position < body.loop.carried
            self._places[node] = block, written if is_state else span(0, self.trips)
            if is_state:
                self._places[body.inputs[position]] = block, read


class _GradientRule:
    """The `vjp` of a forward loop's states. Its operands are that loop's blocks and `recur`'s."""

    def __init__(
        self, step: Step, is_present: tuple[bool, ...], bodies: Bodies, sequences: int
    ) -> None:
        self._is_present = is_present
        self._step, self._bodies = step, bodies
        self._first_sequence = bodies.forward.loop.carried
        self._first_weight = self._first_sequence + sequences

    def __call__(self, result: Tensor, *saved: Tensor) -> Pullbacks:
        shared = _OncePerGradient(functools.partial(self._pull, *saved))

        def pullback(position: int) -> Saving:
            return Saving(saved, lambda grad: shared(grad)(position))

        gradients = enumerate(self._bodies.gradients)
        pullbacks: list[Any] = [node and pullback(i) for i, node in gradients]
        return [None] * len(self._bodies.forward.outputs) + pullbacks

    def _pull(self, *saved: Tensor, grad: Tensor) -> Callable[[int], Tensor]:
        """Runs the backward pass, and gives a function from a position to that one's gradient."""
        bodies, trips, count = self._bodies, grad.shape[0], len(self._bodies.forward.outputs)
        history, operands, seeds = saved[:count], saved[count:], _states_in(grad, bodies.forward)
        if context.grad_enabled:
            return self._pull_step_by_step(operands, seeds).__getitem__
        assert bodies.backward is not None
        zeros = [grad._zeros(seed.shape[1:]) for seed in seeds]
        nodes = [*bodies.arguments, *bodies.seeds, *bodies.backward.inputs]
        values = _Values(dict(zip(nodes, [*operands, *seeds, *zeros])), trips)
        values.learn(bodies.forward, history)
        values.learn(bodies.backward, _blocks(values, bodies.backward))
        return functools.partial(self._gradient, values)

    def _gradient(self, values: _Values, position: int) -> Tensor:
        node = self._bodies.gradients[position]
        assert node is not None
        # A copy, since two weights may have one gradient, and a view would hold the whole result.
        if position < self._first_sequence:
            return values[node][-1 if self._bodies.forward.loop.reverse else 0].clone()
        if position < self._first_weight:
            return values[node]
        if node in values.totals:
            return values.totals[node].sum(0)
        one = node.primitive
        assert isinstance(one, Contract)
        every = Contract((_TIME, *one.left), (_TIME, *one.right), one.result)
        return apply(every, *[values[x] for x in node.operands])

    def _pull_step_by_step(
        self, operands: Sequence[Tensor], seeds: list[Tensor]
    ) -> dict[int, Tensor]:
        """The gradients for `create_graph`, by repeating the forward pass as ordinary calls."""
        # Aliases keep the operands' gradients apart, where one was computed from another.
        aliases = [x.view(x.shape) for x in operands]
        first, second = self._first_sequence, self._first_weight
        groups = (
            aliases[:first],
            aliases[first:second],
            with_gaps(aliases[second:], self._is_present),
        )
        states = _unrolled(self._step, *groups, self._bodies.forward.loop.reverse)
        inputs = {i: x for i, x in enumerate(aliases) if needs_grad(x)}
        return dict(zip(inputs, gradients_by([*inputs.values()], states, seeds, keep=True)))


class _OncePerGradient:
    """Caches `pull` for each gradient, so that a node's pullbacks share one backward loop.

    An entry is dropped when its gradient is freed.
    """

    def __init__(self, pull: Callable[..., Callable[[int], Tensor]]) -> None:
        self._pull = pull
        self._results: dict[int, tuple[object, Callable[[int], Tensor]]] = {}

    def __call__(self, grad: Tensor) -> Callable[[int], Tensor]:
        key, results = id(grad), self._results
        if key not in results:
            results[key] = weakref.ref(grad, lambda _: results.pop(key)), self._pull(grad=grad)
        return results[key][1]
