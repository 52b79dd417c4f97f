"""The backward loop: visits recorded operations from last to first, and adds up gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, TypeAlias

from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import context
from treadle.core.grad_mode import recording
from treadle.core.primitives import Cast, Pullback
from treadle.core.state import Backward, is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# Where a gradient collects: at the operation that made a tensor, or at a leaf itself.
Edge: TypeAlias = "Backward | Tensor"


def backward(
    tensor: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Adds the gradient of `tensor` to the `.grad` of every leaf that it depends on."""
    with recording(create_graph):
        keep = create_graph if retain_graph is None else retain_graph
        for leaf, grad in propagate([tensor], [gradient], None, keep).values():
            assert is_tensor(leaf)
            accumulate(leaf, grad)


def accumulate(tensor: Tensor, grad: Tensor) -> None:
    previous = context.executor.get_grad(tensor)
    if previous is None:
        context.executor.set_grad(tensor, grad.clone())
    elif context.grad_enabled:
        context.executor.set_grad(tensor, previous + grad)
    else:
        previous.add_(grad)


def edge_of(tensor: Tensor) -> Edge:
    if not needs_grad(tensor):
        raise RuntimeError("the tensor does not require grad and does not have a grad_fn")
    return tensor._grad_fn or tensor


def propagate(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    targets: Sequence[Edge] | None,
    retain_graph: bool,
) -> dict[int, tuple[Edge, Tensor]]:
    """The gradient at each of `targets` (by default, each leaf) that it reaches, by `id`."""
    pending: dict[int, tuple[Edge, Tensor]] = {}

    def send(edge: Edge, grad: Tensor) -> None:
        grad = _conform(grad, edge)
        earlier = pending.get(id(edge))
        pending[id(edge)] = edge, grad if earlier is None else earlier[1] + grad

    for output, gradient in zip(outputs, gradients):
        send(edge_of(output), _checked_seed(output, gradient))
    nodes = _in_recorded_order(edge for edge, _ in pending.values())
    wanted = {id(target) for target in targets or ()}
    useful = None if targets is None else _leading_to(wanted, nodes)

    found = {}
    for node in reversed(nodes):
        if id(node) not in pending:
            continue
        grad = _run_hooks(node, pending.pop(id(node))[1])
        if id(node) in wanted:
            found[id(node)] = node, grad
        followed = [i for i, edge in enumerate(node.edges) if useful is None or id(edge) in useful]
        if not followed:
            continue
        if node.pullbacks is None:
            raise RuntimeError(
                "trying to backward through the graph a second time, after its saved tensors "
                "were freed; pass retain_graph=True to the first call"
            )
        for i in followed:
            pullback = node.pullbacks[i]
            assert pullback is not None
            _check_saved(node, pullback)
            send(node.edges[i], pullback(grad))
        if not retain_graph:
            node.pullbacks = None

    for key, (leaf, grad) in pending.items():
        if targets is None or key in wanted:
            found[key] = leaf, _run_hooks(leaf, grad)
    return found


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


def _conform(grad: Tensor, edge: Edge) -> Tensor:
    """Undoes the broadcasting and the cast that an operand went through."""
    expected = edge if isinstance(edge, Backward) else edge._data
    if grad._data.shape != expected.shape:
        grad = grad.sum_to_size(expected.shape)
    if grad._data.dtype != expected.dtype:
        grad = apply(Cast(expected.dtype), grad)
    return grad


def _run_hooks(edge: Edge, grad: Tensor) -> Tensor:
    hooks = edge.hooks if isinstance(edge, Backward) else edge._hooks
    for hook in list(hooks.values()) if hooks else ():
        replacement = hook(grad)
        if replacement is not None:
            grad = replacement
    return grad


def _check_saved(node: Backward, pullback: Pullback) -> None:
    """Refuses a pullback whose tensors were edited, and links a saved result to its history."""
    for cell in pullback.__closure__ or ():
        saved = cell.cell_contents
        if not is_tensor(saved):
            continue
        if saved._storage.written_at > node.recorded_at:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: the {saved.dtype}{list(saved.shape)} saved by {node.name()}"
            )
        if saved._is_saved_result and context.grad_enabled and saved._grad_fn is None:
            saved._grad_fn, saved._requires_grad = node, True
