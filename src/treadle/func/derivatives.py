"""Gradients, and products of a Jacobian with a vector from either side.

A pullback is linear in its gradient, and its transpose takes tangents forward. So the forward rule
of every primitive and composite is the derivative of its pullback, and is as stable as that is.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.autograd.function import Function, is_transposing
from treadle.core.dispatch import needs_grad
from treadle.core.execution import context
from treadle.core.functions.arguments import describe
from treadle.core.identity import _detach_in_stretch
from treadle.core.primitives import Primitive
from treadle.core.recording import Entry, unrecorded
from treadle.core.state import is_tensor
from treadle.core.tensor import Tensor
from treadle.core.trees import broadcast_prefix, leaves_of, with_leaves
from treadle.func.batched import unwrapped
from treadle.func.interception import Interceptor
from treadle.func.rules import refuse_effect
from treadle.func.tape import Tape, detached_unless

Argnums = int | tuple[int, ...]


class Linearized(NamedTuple):
    """A function's results at a point, and a linear map between lists of leaves."""

    output: Any
    aux: Any
    linear: Callable[[list[Tensor]], list[Tensor]]


def grad(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that computes the gradient of `func`, whose result is one number.

    The gradient is with respect to the arguments at the positions `argnums`, and is nested as they
    are. With `has_aux`, `func` returns `(value, extra)` and the new function `(gradient, extra)`.

    Examples:
        >>> treadle.func.grad(lambda x: x.square().sum())(treadle.tensor([1.0, 2.0]))
        tensor([2., 4.])
    """
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, value = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the new function returns the gradient and then the result of `func`."""

    @functools.wraps(func, updated=())
    def gradient_and_value(*args: Any, **kwargs: Any) -> Any:
        function, primals = by_arguments("grad", func, argnums, args, kwargs)
        tape, output, aux = _run("grad", function, primals, has_aux)
        if not is_tensor(output) or output.ndim:
            got = describe(output) if is_tensor(output) else f"a {type(output).__name__}"
            raise RuntimeError(
                f"grad: the function must return a tensor without axes, got {got}; "
                "use vjp or jacrev, or has_aux=True for further results"
            )
        needs_graph = tape.needs_graph(output)
        seed = unwrapped(output)[0].new_ones(())
        grads = with_leaves(primals, tape.pull([seed], needs_graph, keep=False))
        value = detached_unless(output, needs_graph)
        return grads, (value, aux) if has_aux else value

    return gradient_and_value


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `func(*primals)`, and a function from its gradients to those of `primals`.

    With `has_aux`, `func` returns `(result, extra)`. `extra` is not differentiated, and is returned
    third.
    """
    output, aux, pull = reverse("vjp", lambda given: func(*given), primals, has_aux)

    def pullback(cotangents: Any) -> Any:
        return with_leaves(primals, pull(_like("vjp", "cotangents", cotangents, output)))

    return (output, pullback, aux) if has_aux else (output, pullback)


def jvp(
    func: Callable[..., Any],
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Returns `func(*primals)`, and its derivative in the direction of `tangents`.

    If `strict`, a result that does not depend on `primals` is an error. With `has_aux`, `func`
    returns `(result, extra)`. `extra` is not differentiated, and is returned third.

    Examples:
        >>> x = treadle.tensor(3.0)
        >>> treadle.func.jvp(treadle.square, (x,), (treadle.tensor(1.0),))
        (tensor(9.), tensor(6.))
    """
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError("jvp: primals and tangents must be tuples, as in jvp(f, (x,), (t,))")
    differentiable("jvp", primals)
    directions = _like("jvp", "tangents", tangents, primals)
    output, aux, push = forward("jvp", lambda given: func(*given), primals, has_aux, strict)
    derivative = with_leaves(output, push(directions))
    return (output, derivative, aux) if has_aux else (output, derivative)


def reverse(name: str, function: Callable[[Any], Any], primals: Any, has_aux: bool) -> Linearized:
    """Linearises `function` for reverse mode: the map takes gradients from results to `primals`."""
    tape, output, aux = _run(name, function, primals, has_aux)
    needs_graph = tape.needs_graph(output)
    pull = functools.partial(tape.pull, needs_graph=needs_graph, keep=True)
    return Linearized(detached_unless(output, needs_graph), aux, pull)


def forward(
    name: str, function: Callable[[Any], Any], primals: Any, has_aux: bool, strict: bool = False
) -> Linearized:
    """Linearises `function` for forward mode: the map takes tangents from `primals` to results."""

    def inspected(given: Any) -> Any:
        variables = {id(unwrapped(x)[0]) for x in leaves_of(given)}
        with Interceptor(inspectors=[functools.partial(_refuse_lost_tangents, name, variables)]):
            return function(given)

    tape, output, aux = _run(name, inspected, primals, has_aux)
    if strict and not all(map(needs_grad, tape.outputs)):
        raise RuntimeError(f"{name}: a result does not depend on the inputs; pass strict=False")
    needs_graph = tape.needs_graph(output)
    floats = [x.new_zeros(x.shape) for x in tape.outputs if x.is_floating_point()]

    def in_place_of_floats(tensors: list[Tensor]) -> list[Tensor]:
        given = iter(tensors)
        return [
            next(given) if x.is_floating_point() else x.new_zeros(x.shape) for x in tape.outputs
        ]

    def pull(cotangents: list[Tensor]) -> tuple[list[Tensor], None]:
        token = is_transposing.set(True)
        try:
            return tape.pull(in_place_of_floats(cotangents), needs_graph=True, keep=True), None
        finally:
            is_transposing.reset(token)

    transposed = Tape(pull, floats)

    def push(tangents: list[Tensor]) -> list[Tensor]:
        return in_place_of_floats(transposed.pull(tangents, needs_graph, keep=True))

    return Linearized(detached_unless(output, needs_graph), aux, push)


def _refuse_lost_tangents(name: str, variables: set[int], entry: Entry, leaves: list[Any]) -> None:
    """Raises if a call on a tensor that has a tangent would be left out of the autograd graph.

    Tangents follow that graph, so they would silently be lost.
    """
    physicals = [unwrapped(x)[0] for x in leaves if is_tensor(x) and needs_grad(x)]
    if not any(id(x) in variables or x._grad_fn is not None for x in physicals):
        return
    for primitive in [x for x in leaves if isinstance(x, Primitive)]:
        refuse_effect(name, primitive)
    if not context.grad_enabled:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if _FUNCTION_APPLY not in callers and entry.function is not unrecorded(_detach_in_stretch):
            raise NotImplementedError(
                f"{name}: tangents cannot pass through no_grad(), or a gradient taken without "
                "create_graph=True; detach() the tensors that are meant to be constant"
            )


_FUNCTION_APPLY = vars(Function)["apply"].__func__.__code__  # It supplies the gradient itself.


def _run(
    name: str, function: Callable[[Any], Any], primals: Any, has_aux: bool
) -> tuple[Tape, Any, Any]:
    """Runs `function` on a tape. Returns the tape, the results to differentiate, and any extras."""

    def call(variables: list[Tensor]) -> tuple[list[Tensor], Any]:
        result = function(with_leaves(primals, variables))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(f"{name}: with has_aux=True, the function must return a pair")
        output, aux = result if has_aux else (result, None)
        return _tensors(name, "results", output), (output, aux)

    tape = Tape(call, differentiable(name, primals))
    output, aux = tape.extra
    return tape, output, detached_unless(aux, tape.needs_graph(aux))


def differentiable(name: str, primals: Any) -> list[Tensor]:
    """The leaves of `primals`, which must be tensors of floats."""
    inputs = _tensors(name, "inputs", primals)
    for x in inputs:
        if not x.is_floating_point():
            raise RuntimeError(f"{name}: can only differentiate by floats, got {describe(x)}")
    return inputs


def by_arguments(
    name: str,
    func: Callable[..., Any],
    argnums: Argnums,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Callable[[Any], Any], Any]:
    """Fixes the arguments that are not in `argnums`. Returns that function, and the chosen ones.

    It takes them as one value, which is a tuple if `argnums` is.
    """
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(type(i) is int and -len(args) <= i < len(args) for i in numbers):
        raise RuntimeError(
            f"{name}: argnums must be positions among the {len(args)} arguments, got {argnums!r}"
        )
    places = [i % len(args) for i in numbers]
    if len(set(places)) < len(places):
        raise RuntimeError(f"{name}: argnums names an argument twice in {argnums}")

    def function(chosen: Any) -> Any:
        given = dict(zip(places, chosen if isinstance(argnums, tuple) else (chosen,)))
        return func(*[given.get(i, x) for i, x in enumerate(args)], **kwargs)

    return function, tuple(args[i] for i in places) if isinstance(argnums, tuple) else args[argnums]


def _tensors(name: str, what: str, tree: Any) -> list[Tensor]:
    leaves = leaves_of(tree)
    for x in leaves or [tree]:
        if not is_tensor(x):
            raise RuntimeError(f"{name}: the {what} must be tensors, got a {type(x).__name__}")
    return leaves


def _like(name: str, what: str, given: Any, tree: Any) -> list[Tensor]:
    """The leaves of `given`, which must have the structure and shapes of `tree`."""
    count, leaves = len(_tensors(name, what, given)), broadcast_prefix(given, tree)
    if leaves is None or len(leaves) != count:
        raise RuntimeError(f"{name}: the {what} are not nested as the tensors that they are for")
    for x, other in zip(leaves, leaves_of(tree)):
        if x.shape != other.shape:
            raise RuntimeError(f"{name}: the {what} have {describe(x)} for {describe(other)}")
    return leaves
