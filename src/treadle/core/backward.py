"""The backward loop: visits recorded operations from last to first, and adds up gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.core import anomaly, devices
from treadle.core.autocasting import autocasting
from treadle.core.dispatch import apply, needs_grad, set_grad_fn
from treadle.core.execution import context
from treadle.core.identity import assign_grad, get_grad
from treadle.core.joint import Joint, Outlet
from treadle.core.primitives import Cast, Saving
from treadle.core.recording import Entry
from treadle.core.sparse import Gradient, SparseRows, add_gradients
from treadle.core.state import UNSEALED, Backward, is_tensor
from treadle.core.trees import Leaf

if TYPE_CHECKING:
    from treadle.core.stretch import StretchState
    from treadle.core.tensor import Tensor

# Where a gradient collects: at the operation that made a tensor, or at a leaf itself.
Edge: TypeAlias = "Backward | Tensor"

_callbacks: ContextVar[list[Callable[[], None]]] = ContextVar("callbacks")  # See `when_done`.


@dataclass(eq=False, slots=True)
class Arrival:
    """The gradient at an edge. It is `private` if nothing else can hold its memory."""

    edge: Edge
    grad: Gradient
    private: bool


def backward(
    tensor: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Adds the gradient of this tensor to the `.grad` of each leaf that it depends on.

    A tensor of several elements needs `gradient`, which weighs them. The autograd graph is then
    freed, unless `retain_graph` is set. With `create_graph`, the gradients can be differentiated in
    turn. `inputs` limits which tensors get a gradient.

    Examples:
        >>> x = treadle.tensor([1.0, 2.0], requires_grad=True)
        >>> x.square().sum().backward()
        >>> x.grad
        tensor([2., 4.])
    """
    backward_from([tensor], [gradient], retain_graph, create_graph, inputs)


def backward_from(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Tensor | Iterable[Tensor] | None,
) -> None:
    previous, context.grad_enabled = context.grad_enabled, bool(create_graph)
    callbacks: list[Callable[[], None]] = []
    token = _callbacks.set(callbacks)
    try:
        keep = bool(create_graph if retain_graph is None else retain_graph)
        if inputs is None:
            _fill_leaves(outputs, gradients, keep)
        else:
            _fill_chosen(outputs, gradients, [inputs] if is_tensor(inputs) else list(inputs), keep)
    finally:
        _callbacks.reset(token)
        context.grad_enabled = previous
    for callback in callbacks:
        callback()


def _fill_leaves(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], keep: bool) -> None:
    """The part of the graph that the open stretch made is one recorded call; the rest follows."""
    recorder = context.recorder
    if recorder is None or (edges := recorder.graph_edges(outputs)) is None:
        starts = _seeded(outputs, gradients)
    else:
        grads = recorder.call(PULL_TO_EDGES, (outputs, gradients, keep, edges), None)
        if not edges.stretch.is_deferred and any(edge is None for edge in edges):
            # Its trace gives the dropped leaf a gradient too, so later slots would not agree.
            edges.stretch.end("a backward pass to a leaf that was dropped")
        if _assign_directly(edges, grads, recorder.journal):
            return
        pairs = zip(edges, grads)
        starts = [Arrival(x, grad, True) for x, grad in pairs if x is not None and grad is not None]
    for arrival in propagate(starts, None, keep).values():
        edge = arrival.edge
        if not isinstance(edge, Backward) and edge._requires_grad:  # It may be frozen by now.
            accumulate(edge, arrival.grad, arrival.private)


def _assign_directly(edges: list[Any], grads: list[Any], journal: Any) -> bool:
    """The usual end of a pass: it reaches only leaves, and they have no hook."""
    leaves = []
    for edge, grad in zip(edges, grads):
        if grad is not None and edge is not None:
            if isinstance(edge, Backward) or edge._hooks:
                return False
            if edge._grad is None:
                leaves.append(edge)
    if journal is not None:
        for leaf in leaves:
            journal.note_read(leaf)
        journal.note_assignments(leaves)
    for edge, grad in zip(edges, grads):
        if grad is not None and edge is not None and edge._requires_grad:
            if edge._grad is None:
                edge._grad = grad
            else:
                accumulate(edge, grad, private=True)
    return True


def _fill_chosen(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], inputs: list[Tensor], keep: bool
) -> None:
    if not inputs:
        raise RuntimeError("backward: `inputs` cannot be empty")
    inputs = list({id(tensor): tensor for tensor in inputs}.values())
    for tensor, grad in zip(inputs, gradients_by(inputs, outputs, gradients, keep)):
        if grad is not None and not tensor.retains_grad:
            accumulate(tensor, grad)


def gradients_by(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    keep: bool,
) -> list[Any]:
    """The gradient of `outputs` by each of `inputs`, or None where they do not depend on one."""
    recorder = context.recorder
    edges = None if recorder is None else recorder.graph_edges(outputs)
    if recorder is not None and edges is not None and _lie_within(inputs, edges):
        return recorder.call(_GRADIENTS_BY, (inputs, outputs, gradients, keep, edges), None)
    starts = _seeded(outputs, gradients)
    targets = [edge_of(tensor) for tensor in inputs]
    found = propagate(starts, targets, keep)
    return [presentable(found[id(x)].grad) if id(x) in found else None for x in targets]


def _gradients_within(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    keep: bool,
    edges: Edges,
) -> list[Any]:
    """`edges` only ties the call to the stretch that they are of."""
    return gradients_by(inputs, outputs, gradients, keep)


_GRADIENTS_BY = Entry(_gradients_within)


def _lie_within(inputs: Sequence[Tensor], edges: Sequence[Any]) -> bool:
    """Whether a pass to `inputs` runs no hook, and needs nothing behind a stretch's `edges`."""
    targets = set()
    for tensor in inputs:
        if not is_tensor(tensor) or not needs_grad(tensor):
            return False
        node = tensor._grad_fn
        if tensor._hooks if node is None else node is not UNSEALED and node.hooks:
            return False
        targets.add(id(tensor if node is None else node))
    nodes = [edge for edge in edges if isinstance(edge, Backward)]
    if len(set(nodes)) < len(nodes):
        return False
    return not any(
        id(edge) in targets or (isinstance(node, Joint) and node.hides_nodes)
        for node in in_recorded_order(nodes)
        for edge in node.edges
    )


class Edges(list[Any], Leaf):
    """The leaves and older nodes at which the graph of a stretch ends. None is a dropped leaf."""

    __slots__ = ("stretch",)

    stretch: StretchState


def pull_to_edges(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], keep: bool, edges: Edges
) -> list[Any]:
    """The gradient at each of `edges`, on memory of its own. Their hooks are not run."""
    return pull_to(edges, _seeded(outputs, gradients), keep)


PULL_TO_EDGES = Entry(pull_to_edges)


def pull_to(edges: Sequence[Any], starts: Iterable[Arrival], keep: bool) -> list[Any]:
    """Takes gradients as far as `edges`, and gives what arrives at each."""
    sweep = _Sweep(starts)
    sweep.run(None, keep, ends=set(map(id, edges)))
    arrivals = [sweep.pending.pop(id(edge), None) for edge in edges]
    return [arrival and _owned(arrival.grad, arrival.private) for arrival in arrivals]


def when_done(callback: Callable[[], None]) -> None:
    """For a hook: calls back once, after the running `backward` has filled each `.grad`."""
    callbacks = _callbacks.get(None)
    if callbacks is not None and callback not in callbacks:
        callbacks.append(callback)


def accumulate(tensor: Tensor, grad: Gradient, private: bool = False) -> None:
    """Adds to `tensor.grad`, which gets memory of its own, since users edit it in place."""
    previous = get_grad(tensor)
    if previous is None:
        assign_grad(tensor, _owned(grad, private))
    elif is_tensor(previous) and is_tensor(grad) and not context.grad_enabled:
        previous.add_(grad)
    else:
        assign_grad(tensor, add_gradients(previous, grad))


def _owned(grad: Gradient, private: bool) -> Gradient:
    if is_tensor(grad) and not (private and context.executor.layout(grad).flags.c_contiguous):
        return apply(Cast(grad._data.dtype), grad)
    return grad


def presentable(grad: Any) -> Any:
    """A gradient for the user's code, which may call `view` on it as it can on PyTorch's."""
    return grad.contiguous() if is_tensor(grad) else grad


def edge_of(tensor: Tensor) -> Edge:
    if not is_tensor(tensor):
        raise TypeError(f"can only differentiate tensors, not {type(tensor).__name__}")
    if not needs_grad(tensor):
        raise RuntimeError("the tensor does not require grad and does not have a grad_fn")
    return grad_fn_of(tensor) or tensor


def grad_fn_of(tensor: Tensor) -> Backward | None:
    """The autograd node that made a tensor. For a deferred result, that has to be built."""
    if not needs_grad(tensor):
        return None
    if tensor._stretch.is_open and tensor._grad_fn is not None:
        recorder = context.recorder
        if recorder is not None and recorder.stretch is tensor._stretch:
            recorder.seal()
        elif tensor._grad_fn is UNSEALED:
            tensor._stretch.end("grad_fn")
    return tensor._grad_fn


def _seeded(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Arrival]:
    if (recorder := context.recorder) is not None:
        recorder.seal()
    return [
        Arrival(edge_of(output), _checked_seed(output, gradient), private=False)
        for output, gradient in zip(outputs, gradients)
    ]


def propagate(
    starts: Iterable[Arrival], targets: Sequence[Edge] | None, keep: bool
) -> dict[int, Arrival]:
    """The gradient at each of `targets` (by default, each leaf) that it reaches, by `id`."""
    sweep = _Sweep(starts)
    wanted = None if targets is None else {id(target) for target in targets}
    found = sweep.run(wanted, keep)
    for key, arrival in sweep.pending.items():
        if wanted is None or key in wanted:
            found[key] = _run_hooks(arrival)
    return found


class _Sweep:
    """The gradients that are on their way, during one backward pass."""

    def __init__(self, starts: Iterable[Arrival]) -> None:
        self.pending: dict[int, Arrival] = {}
        self.gathered: dict[Backward, dict[int, Tensor]] = {}  # A `Joint`'s, by result.
        self.waiting: dict[Hashable, list[tuple[Any, Any]]] = {}  # Like `Joint`s, and gradients.
        self.returned_nan: list[tuple[Backward, Tensor]] = []
        for start in starts:
            self.send(start.edge, start.grad, start.private)

    @autocasting(False)  # A gradient is computed in the types that its forward pass chose.
    def run(
        self, wanted: set[int] | None, keep: bool, ends: Collection[int] = ()
    ) -> dict[int, Arrival]:
        """Visits the nodes, as far as those in `ends`. Returns what passes the `wanted` ones."""
        roots = [arrival.edge for arrival in self.pending.values()]
        nodes = in_recorded_order(roots, ends, wanted is not None or context.grad_enabled)
        useful = None if wanted is None else _leading_to(wanted, nodes)
        recorder, found = context.recorder, {}
        for node in reversed(nodes):
            key = id(node)
            if wanted is None and node in self.gathered and self.postpone(node):
                continue
            if self.waiting and (node.hooks or type(node) is not Outlet):
                self.pull_waiting(keep)  # Users' code may run next.
            if (arrival := self.pending.pop(key, None)) is not None:
                arrival = _run_hooks(arrival) if node.hooks else arrival
                if wanted is not None and key in wanted:
                    found[key] = arrival
                grad: Any = arrival.grad
            elif node in self.gathered:
                grad = self.gathered.pop(node)
            else:
                continue
            followed: Sequence[int] = range(len(node.edges))
            if useful is not None:
                followed = [i for i, edge in enumerate(node.edges) if id(edge) in useful]
            if recorder is not None:
                recorder.note_backward_through(node)
            if followed:
                self.pull(node, grad, followed, keep)
                if not keep:
                    node.release()
        self.pull_waiting(keep)
        anomaly.report(self.returned_nan)
        return found

    def postpone(self, node: Any) -> bool:
        """Lets a `Joint` wait for others like it, such as those of an episode's other steps."""
        if (likeness := node.likeness(self.gathered[node])) is not None:
            self.waiting.setdefault(likeness, []).append((node, self.gathered.pop(node)))
        return likeness is not None

    def pull_waiting(self, keep: bool) -> None:
        waiting, self.waiting = self.waiting, {}
        for group in waiting.values():
            first = group[0][0]
            if (totals := first.pull_together(group, keep)) is None:
                for node, grads in group:
                    self.pull(node, grads, range(len(node.edges)), keep)
            for i, total in enumerate(totals or ()):
                if total is not None:
                    self.pass_on(first, i, total, private=True)

    def send(self, edge: Edge, grad: Gradient, private: bool) -> None:
        conformed = _conform(grad, edge)
        if (earlier := self.pending.get(id(edge))) is None:
            self.pending[id(edge)] = Arrival(edge, conformed, private or _is_apart(conformed, grad))
        else:
            earlier.grad, earlier.private = add_gradients(earlier.grad, conformed), True

    def pull(self, node: Backward, grad: Any, followed: Sequence[int], keep: bool) -> None:
        """Takes the gradient at `node` through it, to the edges that are `followed`."""
        if node.pullbacks is None:
            raise RuntimeError(
                "trying to backward through the graph a second time, after its saved tensors "
                "were freed; pass retain_graph=True to the first call"
            )
        if isinstance(node, Outlet) and node.joint is not None:
            results = self.gathered.setdefault(node.joint, {})
            earlier = results.get(node.position)
            results[node.position] = grad if earlier is None else earlier + grad
        elif isinstance(node, Joint):
            grads = node.pull(grad, keep, self.take_total)
            for i in followed:
                if (pulled := grads[i]) is not None:
                    self.pass_on(node, i, pulled, node.gives_private_gradients)
        else:
            for i in followed:
                pullback: Any = node.pullbacks[i]
                if type(pullback) is Saving:
                    _check_saved(node, pullback.saved)
                    pullback = pullback.pullback
                pulled = pullback(grad)
                # A pullback is linear, so its result is a view of its argument or else is new.
                self.pass_on(node, i, pulled, _is_apart(pulled, grad))

    def take_total(self, edge: Edge) -> Tensor | None:
        """Removes the dense gradient that has arrived at an edge so far, and returns it."""
        arrival = self.pending.get(id(edge))
        if arrival is None or not is_tensor(arrival.grad):
            return None
        del self.pending[id(edge)]
        return arrival.grad

    def pass_on(self, node: Backward, i: int, grad: Gradient, private: bool) -> None:
        if context.detects_anomalies:
            values = grad.rows if isinstance(grad, SparseRows) else grad
            self.returned_nan.append((node, anomaly.has_nan(values)))
        self.send(node.edges[i], grad, private)


def _is_apart(first: Any, second: Any) -> bool:
    """Whether both gradients are dense, and on different memory."""
    is_dense = type(first) is not SparseRows and type(second) is not SparseRows
    return is_dense and first._storage is not second._storage


def _checked_seed(output: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        if output.numel() != 1:
            raise RuntimeError(
                "grad can be implicitly created only for scalar outputs; "
                f"pass a gradient of shape {list(output.shape)}"
            )
        return output.new_ones(output.shape)
    if not is_tensor(gradient):
        raise TypeError(f"a gradient must be a tensor, not {type(gradient).__name__}")
    if gradient.shape != output.shape:
        raise RuntimeError(
            f"mismatch in shape: the gradient has {list(gradient.shape)} "
            f"but the output has {list(output.shape)}"
        )
    return gradient


def in_recorded_order(
    roots: Iterable[Edge], ends: Collection[int] = (), is_detailed: bool | None = None
) -> list[Backward]:
    """The nodes behind `roots`, as far as `ends`. A backward pass says whether it `is_detailed`."""
    stack = [root for root in roots if isinstance(root, Backward) and id(root) not in ends]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if is_detailed is not None and isinstance(node, Outlet) and node.joint is not None:
            node.joint.prepare(is_detailed)
        for edge in node.edges:
            if isinstance(edge, Backward) and edge not in seen and id(edge) not in ends:
                seen.add(edge)
                stack.append(edge)
    return sorted(seen, key=attrgetter("recorded_at"))


def _leading_to(wanted: set[int], nodes: list[Backward]) -> set[int]:
    useful = set(wanted)
    for node in nodes:
        if any(id(edge) in useful for edge in node.edges):
            useful.add(id(node))
    return useful


def _conform(grad: Gradient, edge: Edge) -> Gradient:
    """Undoes the broadcasting and the cast that an operand went through."""
    if isinstance(grad, SparseRows):
        return grad.to_dense() if isinstance(edge, Backward) else grad
    expected = edge if isinstance(edge, Backward) else edge._data
    shape = grad._data.shape  # Comparing the lengths first spares a size that varies a guard.
    if len(shape) != len(expected.shape) or shape != expected.shape:
        grad = grad.sum_to_size(expected.shape)
    if grad._data.dtype != expected.dtype:
        grad = apply(Cast(expected.dtype), grad)
    if devices.backend is not None and not isinstance(edge, Backward):
        grad = grad.to(edge.device)  # A single number on the CPU can be an operand on the GPU.
    return grad


def _run_hooks(arrival: Arrival) -> Arrival:
    edge = arrival.edge
    hooks = edge.hooks if isinstance(edge, Backward) else edge._hooks
    if not hooks:
        return arrival
    grad = presentable(arrival.grad)
    for _, hook in sorted(hooks.items()):
        replacement = hook(grad)
        if replacement is not None:
            if replacement.shape != grad.shape:
                raise RuntimeError(
                    f"a hook changed the shape of a gradient from {list(grad.shape)} "
                    f"to {list(replacement.shape)}"
                )
            grad = _conform(replacement, edge)
    return Arrival(edge, grad, private=False)


def _check_saved(node: Backward, tensors: Sequence[Tensor]) -> None:
    """Refuses saved tensors that were edited, and links a saved result to its node."""
    for saved in tensors:
        node.check_unchanged(saved)
        if saved._is_saved_result and context.grad_enabled and saved._grad_fn is None:
            set_grad_fn(saved, node)
