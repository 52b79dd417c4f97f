"""`backward`, `autograd.grad` and `clip_grad_norm_`, with the gradients in PyTorch's `.grad`.

Each raises `Declined` before it has changed anything, if PyTorch must make the call.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import treadle.autograd
from treadle.compiler.capture.recovery import Failure
from treadle.core.state import Storage
from treadle.core.tensor import Tensor
from treadle.nn.utils.clip_grad import _clip_norm
from treadle.pytorch import in_place, memory, mirrors
from treadle.pytorch.adapter import in_force
from treadle.pytorch.memory import Declined
from treadle.pytorch.mirrors import Mirror
from treadle.pytorch.operands import convert, results_of
from treadle.pytorch.pending import Pending, own_value, pending, real_of, with_real

MOST_NODES_SEARCHED = 256

_FOREIGN_GRAPH = "an autograd graph that is PyTorch's"
# What `autograd.backward` ends in. Its own checks of the gradients would import SymPy.
_run_engine: Any = torch.autograd.graph._engine_run_backward
_set_grad = vars(torch._C.TensorBase)["grad"].__set__
# The tensors that have been given a pending `.grad`, by their `id`.
_unsettled: dict[int, weakref.ref[torch.Tensor]] = {}


def backward(
    output: Any,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    if type(output) is not Pending or output._value is None or not output._value.requires_grad:
        raise Declined(_FOREIGN_GRAPH)
    if create_graph or inputs is not None:
        raise Declined("create_graph or inputs")
    seed = None if gradient is None else _without_grad(gradient)
    mirrors.follow_all()
    try:
        output._value.backward(seed, retain_graph)
        arrivals = list(mirrors.arrivals.values())
    finally:
        mirrors.arrivals.clear()
    if (adapter := in_force.adapter) is not None:
        adapter.note_backward([mirror for mirror, _ in arrivals])
    _deliver(arrivals, bool(retain_graph))


def _without_grad(argument: Any) -> Any:
    with torch.no_grad():
        return convert(argument)


def _deliver(arrivals: list[tuple[Mirror, Tensor]], retain_graph: bool) -> None:
    """Adds to each `.grad`. PyTorch's engine does it where there is a hook or more graph."""
    targets, grads = [], []
    for mirror, grad in arrivals:
        if mirror.standing is not None:
            mirror.standing.note_gradient(is_cold=not grad._stretch.is_deferred)
        if (real := mirror.target()) is None or not real.requires_grad:
            continue
        if real.is_leaf and not (real._backward_hooks or real._post_accumulate_grad_hooks):
            previous = real.grad
            if previous is None:
                if real.is_contiguous() and real.grad_dtype is real.dtype:
                    _set_grad(real, pending(grad))
                    if (number := id(real)) not in _unsettled:
                        _unsettled[number] = weakref.ref(real, partial(_unsettled.pop, number))
                    continue
            elif (total := own_value(previous)) is not None and not total.requires_grad:
                total.add_(grad)
                continue
        targets.append(real)
        grads.append(grad)
    if targets:
        settle_all()
        lent = [memory.lend(grad, "a gradient for PyTorch's engine") for grad in grads]
        with memory.seen():  # Hooks are the user's code.
            _run_engine(
                tuple(targets),
                tuple(lent),
                retain_graph,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )


def drop(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        _set_grad(parameter, None)


def settle_all() -> None:
    """Leaves no pending tensor as a `.grad`. PyTorch's engine would add to one through Python."""
    if _unsettled:
        with memory.unseen():
            for reference in list(_unsettled.values()):
                if (real := reference()) is not None:
                    _settle(real)
        _unsettled.clear()


def _settle(real: torch.Tensor) -> None:
    """Makes `.grad` an ordinary tensor, or None if an error came before it was computed."""
    if real.is_leaf and type(grad := real.grad) is Pending:
        if grad._value is not None and type(grad._value._stretch) is Failure:
            _set_grad(real, None)
        elif (grad.shape, grad.dtype, grad.device) == (real.shape, real.dtype, real.device):
            _set_grad(real, real_of(grad, None))  # Otherwise `.data` was set, and this would raise.


def grad(outputs: tuple[Any, ...], inputs: tuple[Any, ...], **options: Any) -> Any:
    if any(type(x) is not Pending or x._value is None for x in outputs):
        raise Declined(_FOREIGN_GRAPH)
    if options.get("is_grads_batched") or options.get("materialize_grads"):
        raise Declined("is_grads_batched or materialize_grads")
    inputs = tuple(x._real if type(x) is Pending and x._value is None else x for x in inputs)
    reals = [x for x in inputs if type(x) is not Pending]
    if not all(isinstance(x, torch.Tensor) and x.requires_grad for x in reals):
        raise Declined("its arguments")
    if any(x._backward_hooks or x.retains_grad for x in reals):
        raise Declined("a hook")
    if _pytorchs_graph_may_lead_to(inputs):
        raise Declined(_FOREIGN_GRAPH)
    with torch.enable_grad():
        arguments = convert((outputs, inputs))
        converted = {name: convert(x) for name, x in options.items()}
    mirrors.follow_all(counts=False)
    found = treadle.autograd.grad(*arguments, **converted)
    # A gradient may be its seed, and so on a copy of PyTorch's tensor.
    return results_of([x if x is None or type(x._storage) is Storage else x.clone() for x in found])


def _pytorchs_graph_may_lead_to(inputs: Sequence[Any]) -> bool:
    """Whether a part of some input's gradient may go through a mirror of another tensor."""
    linked = [mirror for mirror in mirrors.others.values() if mirror.node is not None]
    reals = [x for x in inputs if type(x) is not Pending]
    if not (linked and reals):
        return False
    wanted = [(torch.autograd.graph.get_gradient_edge(x).node, x) for x in reals]
    stack, seen = [], {}
    for mirror in linked:
        if any(node is mirror.node and x is not mirror.real() for node, x in wanted):
            return True
        stack += [node for node, _ in mirror.node.next_functions]
    while stack:
        if (node := stack.pop()) is None or id(node) in seen:
            continue
        seen[id(node)] = node
        if len(seen) > MOST_NODES_SEARCHED or any(node is each for each, _ in wanted):
            return True
        stack += [each for each, _ in node.next_functions]
    return False


def clip_grad_norm_(parameters: list[Any], max_norm: Any, order: Any) -> torch.Tensor:
    if not (isinstance(max_norm, int | float) and isinstance(order, int | float)):
        raise Declined("its arguments")
    reals = with_real(parameters, None) if Pending in map(type, parameters) else parameters
    grads = [grad for x in reals if (grad := x.grad) is not None]
    if len({grad.dtype for grad in grads}) != 1:
        raise Declined("gradients of several types, or none")
    values = [value for grad in grads if (value := own_value(grad)) is not None]
    if len(values) == len(grads):
        return pending(_clip_norm(values, float(max_norm), float(order), False))
    grads, norm = with_real(grads, None), torch.empty((), dtype=grads[0].dtype, device="cpu")
    in_place.run(_clip_in_place, float(order), [norm, *grads], [], [float(max_norm)])
    torch.autograd.graph.increment_version(grads)
    return norm


def _clip_in_place(order: float, tensors: list[Tensor], _: Any, floats: Sequence[float]) -> None:
    norm, *grads = tensors
    norm.copy_(_clip_norm(grads, floats[0], order, False))
