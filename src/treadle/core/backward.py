"""The backward loop: visits recorded operations from last to first, and adds up gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from treadle.core import anomaly, devices
from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import context
from treadle.core.grad_mode import recording
from treadle.core.joint import Joint, Outlet
from treadle.core.primitives import Cast, Pullback
from treadle.core.sparse import Gradient, SparseRows, add_gradients
from treadle.core.state import Backward, is_tensor, saved_by

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# Where a gradient collects: at the operation that made a tensor, or at a leaf itself.
Edge: TypeAlias = "Backward | Tensor"

_callbacks: ContextVar[list[Callable[[], None]]] = ContextVar("callbacks")  # See `when_done`.


class Arrival(NamedTuple):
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
    """Adds the gradient of `tensor` to the `.grad` of each of `inputs`: by default, every leaf."""
    backward_from([tensor], [gradient], retain_graph, create_graph, inputs)


def backward_from(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Tensor | Iterable[Tensor] | None,
) -> None:
    owners = targets = None
    if inputs is not None:
        chosen = [inputs] if is_tensor(inputs) else list(inputs)
        if not chosen:
            raise RuntimeError("backward: `inputs` cannot be empty")
        targets = [edge_of(tensor) for tensor in chosen]
        owners = {id(edge): tensor for edge, tensor in zip(targets, chosen)}
    with recording(create_graph):
        keep = create_graph if retain_graph is None else retain_graph
        callbacks: list[Callable[[], None]] = []
        token = _callbacks.set(callbacks)
        try:
            arrivals = propagate(outputs, gradients, targets, keep)
        finally:
            _callbacks.reset(token)
        for key, (edge, grad, private) in arrivals.items():
            if not isinstance(edge, Backward):
                if edge._requires_grad:  # It may have been frozen since the forward pass.
                    accumulate(edge, grad, private)
            elif owners is not None and not owners[key].retains_grad:
                accumulate(owners[key], grad)
    for callback in callbacks:
        callback()


def when_done(callback: Callable[[], None]) -> None:
    """For a hook: calls back once, after the running `backward` has filled each `.grad`."""
    callbacks = _callbacks.get(None)
    if callbacks is not None and callback not in callbacks:
        callbacks.append(callback)


def accumulate(tensor: Tensor, grad: Gradient, private: bool = False) -> None:
    """Adds to `tensor.grad`, which gets memory of its own, since users edit it in place."""
    executor = context.executor
    previous = executor.get_grad(tensor)
    total: Any = grad  # `.grad` is declared a tensor, as it is for all but sparse tables.
    if previous is None:
        if is_tensor(grad) and not (private and executor.layout(grad).flags.c_contiguous):
            total = apply(Cast(grad._data.dtype), grad)
    elif is_tensor(previous) and is_tensor(grad) and not context.grad_enabled:
        previous.add_(grad)
        return
    else:
        total = add_gradients(previous, grad)
    executor.set_grad(tensor, total)


def presentable(grad: Any) -> Any:
    """A gradient for the user's code, which may call `view` on it as it can on PyTorch's."""
    return grad.contiguous() if is_tensor(grad) else grad


def edge_of(tensor: Tensor) -> Edge:
    if not is_tensor(tensor):
        raise TypeError(f"can only differentiate tensors, not {type(tensor).__name__}")
    if not needs_grad(tensor):
        raise RuntimeError("the tensor does not require grad and does not have a grad_fn")
    return tensor._grad_fn or tensor


def propagate(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    targets: Sequence[Edge] | None,
    retain_graph: bool,
) -> dict[int, Arrival]:
    """The gradient at each of `targets` (by default, each leaf) that it reaches, by `id`."""
    sweep = _Sweep()
    for output, gradient in zip(outputs, gradients):
        sweep.send(edge_of(output), _checked_seed(output, gradient), private=False)
    nodes = _in_recorded_order(arrival.edge for arrival in sweep.pending.values())
    wanted = {id(target) for target in targets or ()}
    useful = None if targets is None else _leading_to(wanted, nodes)

    found = {}
    for node in reversed(nodes):
        key = id(node)
        if key in sweep.pending:
            arrival = _run_hooks(sweep.pending.pop(key))
            if key in wanted:
                found[key] = arrival
            grad: Any = arrival.grad
        elif node in sweep.gathered:
            grad = sweep.gathered.pop(node)
        else:
            continue
        followed = [i for i, edge in enumerate(node.edges) if useful is None or id(edge) in useful]
        if followed:
            sweep.pull(node, grad, followed)
            if not retain_graph:
                node.release()

    anomaly.report(sweep.returned_nan)
    for key, arrival in sweep.pending.items():
        if targets is None or key in wanted:
            found[key] = _run_hooks(arrival)
    return found


class _Sweep:
    """The gradients that are on their way, during one backward pass."""

    def __init__(self) -> None:
        self.pending: dict[int, Arrival] = {}
        self.gathered: dict[Backward, dict[int, Tensor]] = {}  # A `Joint`'s, by result.
        self.returned_nan: list[tuple[Backward, Tensor]] = []

    def send(self, edge: Edge, grad: Gradient, private: bool) -> None:
        conformed = _conform(grad, edge)
        earlier = self.pending.get(id(edge))
        total = conformed if earlier is None else add_gradients(earlier.grad, conformed)
        self.pending[id(edge)] = Arrival(edge, total, private or _is_apart(total, grad))

    def pull(self, node: Backward, grad: Any, followed: list[int]) -> None:
        """Takes the gradient at `node` through it, to the edges that are `followed`."""
        if node.pullbacks is None:
            raise RuntimeError(
                "trying to backward through the graph a second time, after its saved tensors "
                "were freed; pass retain_graph=True to the first call"
            )
        if isinstance(node, Outlet):
            results = self.gathered.setdefault(node.joint, {})
            earlier = results.get(node.position)
            results[node.position] = grad if earlier is None else earlier + grad
        elif isinstance(node, Joint):
            grads = node.pull(grad)
            for i in followed:
                if (pulled := grads[i]) is not None:
                    self.pass_on(node, i, pulled, node.gives_private_gradients)
        else:
            for i in followed:
                pullback = node.pullbacks[i]
                assert pullback is not None
                _check_saved(node, pullback)
                pulled = pullback(grad)
                # A pullback is linear, so its result is a view of its argument or else is new.
                self.pass_on(node, i, pulled, private=_is_apart(pulled, grad))

    def pass_on(self, node: Backward, i: int, grad: Gradient, private: bool) -> None:
        if context.detects_anomalies:
            values = grad.rows if isinstance(grad, SparseRows) else grad
            self.returned_nan.append((node, anomaly.has_nan(values)))
        self.send(node.edges[i], grad, private)


def _is_apart(first: Gradient, second: Gradient) -> bool:
    return is_tensor(first) and is_tensor(second) and first._storage is not second._storage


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


def _in_recorded_order(roots: Iterable[Edge]) -> list[Backward]:
    stack = [root for root in roots if isinstance(root, Backward)]
    seen = set(stack)
    while stack:
        for edge in stack.pop().edges:
            if isinstance(edge, Backward) and edge not in seen:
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
    if grad._data.shape != expected.shape:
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


def _check_saved(node: Backward, pullback: Pullback) -> None:
    """Refuses a pullback whose tensors were edited, and links a saved result to its history."""
    for saved in saved_by(pullback):
        node.check_unchanged(saved)
        if saved._is_saved_result and context.grad_enabled and saved._grad_fn is None:
            saved._grad_fn, saved._requires_grad = node, True
