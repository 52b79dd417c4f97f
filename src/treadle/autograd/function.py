"""Operations with a gradient rule of the user's own.

`forward` and `backward` run like any other Python, so the calls inside them are recorded, and fused
as a built-in's would be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import treadle
from treadle.core.backward import presentable
from treadle.core.dispatch import adopt_grad_fn, needs_grad
from treadle.core.execution import context
from treadle.core.grad_mode import no_grad
from treadle.core.identity import before_altering
from treadle.core.joint import Joint
from treadle.core.tensor import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

# Whether forward mode is running the backward pass that it will differentiate.
is_transposing = ContextVar("is_transposing", default=False)


class FunctionCtx:
    """The `ctx` in which `forward` leaves things for `backward`.

    It takes any other attribute too.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materializes_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors as `saved_tensors`. The backward pass raises if one has been edited."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward: expected tensors, got {type(tensor).__name__}; "
                    "keep other values as attributes of ctx"
                )
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares the inputs that `forward` changed in place. It must also return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declares results of `forward` that have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Sets whether `backward` gets zeros, or else None, for a result that was not used."""
        self._materializes_grads = value


class Function:
    """An operation with a gradient rule of your own.

    Subclass it with static `forward` and `backward` methods, and call `apply`.

    Examples:
        >>> class RoundThrough(treadle.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         return x.round()
        ...
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         return grad
        >>> x = treadle.tensor([0.4, 1.7], requires_grad=True)
        >>> RoundThrough.apply(x).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the results, as `forward(ctx, *args)`. No gradient is recorded inside it.

        Keep tensors for `backward` with `ctx.save_for_backward`. If the subclass defines
        `setup_context`, this takes no `ctx`.
        """
        raise NotImplementedError("a subclass of autograd.Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Fills `ctx` from the arguments and results of a `forward` that does not take it."""
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Takes a gradient for each result, and returns one, or None, for each argument."""
        raise NotImplementedError("a subclass of autograd.Function must define backward")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Calls `forward`, and puts `backward` in the autograd graph. Arguments are positional."""
        needed = [context.grad_enabled and isinstance(x, Tensor) and needs_grad(x) for x in args]
        if any(needed) and any(isinstance(x, Tensor) and x._is_batched for x in args):
            interceptor: Any = context.recorder
            return interceptor.apply_function(cls, args)
        ctx = FunctionCtx(tuple(needed))
        output = run_forward(cls, ctx, args)
        if not any(needed):
            return output
        if isinstance(output, tuple):
            return tuple(_record(cls, ctx, args, output))
        return _record(cls, ctx, args, (output,))[0]


def run_forward(function: type[Function], ctx: FunctionCtx, args: Sequence[Any]) -> Any:
    """Runs `forward` without recording gradients, and fills `ctx`."""
    with no_grad():
        if function.setup_context is Function.setup_context:
            return function.forward(ctx, *args)
        output = function.forward(*args)
        function.setup_context(ctx, tuple(args), output)
        return output


def _record(
    function: type[Function], ctx: FunctionCtx, args: Sequence[Any], outputs: Sequence[Any]
) -> list[Any]:
    """The outputs, each with a `grad_fn` if it can have one."""
    floats = {
        position: output
        for position, output in enumerate(outputs)
        if isinstance(output, Tensor)
        and output.dtype.is_floating_point
        and not _among(output, ctx._non_differentiable)
    }
    results = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
    if not floats:
        return results
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    rule = _Rule(function, ctx, args, outputs, floats)
    joint = Joint(function, operands, list(floats.values()), rule)
    for position, output in floats.items():
        if _among(output, ctx._dirty):
            if output._base is not None or (output._requires_grad and output._grad_fn is None):
                raise RuntimeError("mark_dirty: cannot change a view, or a leaf that requires grad")
            before_altering(output, "mark_dirty()")
            adopt_grad_fn(output, joint.attach(position, output))
            results[position] = output
        elif any(output._storage is operand._storage for operand in operands):
            # A write to an alias of an input would change that input without autograd's knowledge.
            results[position] = joint.attach(position, output.detach().clone())
        else:
            results[position] = joint.attach(position, output)
    return results


def _among(tensor: object, tensors: Sequence[object]) -> bool:
    return any(tensor is other for other in tensors)


class _Rule:
    """A user's `backward` as a joint pullback. Of the call's tensors it holds only those saved."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        outputs: Sequence[Any],
        floats: dict[int, Tensor],
    ) -> None:
        self.function = function
        self.ctx = ctx
        self.arg_shapes = [arg.shape if isinstance(arg, Tensor) else None for arg in args]
        self.zeros = [_zeros_like(output) for output in outputs]
        self.saved = ctx.saved_tensors
        made = {id(x): position for position, x in floats.items() if not _among(x, args)}
        self.saved_positions = [made.get(id(tensor)) for tensor in self.saved]

    def __call__(self, joint: Joint, arrived: dict[int, Tensor]) -> list[Tensor | None]:
        for tensor in self.saved:
            if tensor is not None:
                joint.check_unchanged(tensor)
        grads = [
            zeros() if i not in arrived and self.ctx._materializes_grads else arrived.get(i)
            for i, zeros in enumerate(self.zeros)
        ]
        # Saved results get their `grad_fn` only for this call: kept, it would be a cycle.
        self.ctx.saved_tensors = tuple(
            tensor if position is None else joint.attach(position, tensor)
            for tensor, position in zip(self.saved, self.saved_positions)
        )
        try:
            returned = self.function.backward(self.ctx, *map(presentable, grads))
        finally:
            self.ctx.saved_tensors = self.saved
        pulled = self.checked(
            joint.name(), returned if isinstance(returned, tuple) else (returned,)
        )
        if is_transposing.get() and any(grad.requires_grad for grad in arrived.values()):
            given = (pulled[i] for i in joint.differentiated)
            if any(grad is not None and not grad.requires_grad for grad in given):
                raise NotImplementedError(
                    f"forward mode differentiates {joint.name()}, so its results must be made "
                    "from its arguments by tensor operations; return None for a zero gradient"
                )
        return pulled

    def checked(self, name: str, grads: tuple[Any, ...]) -> list[Tensor | None]:
        """The gradients of the arguments that are tensors."""
        count = len(self.arg_shapes)
        if len(grads) < count or any(extra is not None for extra in grads[count:]):
            raise RuntimeError(f"{name} returned {len(grads)} gradients for {count} arguments")
        for position, (grad, shape) in enumerate(zip(grads, self.arg_shapes)):
            if grad is None:
                continue
            if shape is None:
                raise RuntimeError(f"{name} returned a gradient for non-tensor argument {position}")
            if not isinstance(grad, Tensor):
                raise TypeError(f"{name} returned a {type(grad).__name__} as gradient {position}")
            if self.ctx.needs_input_grad[position] and not _expands_to(shape, grad.shape):
                raise RuntimeError(
                    f"{name} returned a gradient of shape {list(grad.shape)} "
                    f"for argument {position}, of shape {list(shape)}"
                )
        return [grad for grad, shape in zip(grads, self.arg_shapes) if shape is not None]


def _zeros_like(output: object) -> Callable[[], Tensor | None]:
    """Makes zeros of the output's type on demand, without keeping the output alive."""
    if not isinstance(output, Tensor):
        return lambda: None
    return functools.partial(treadle.zeros, output.shape, dtype=output.dtype, device=output.device)


def _expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that is not tensor code, so that differentiating it raises.

    Without the mark, its second derivative would silently be zero.
    """

    class OnceDifferentiable(Function):
        @staticmethod
        def forward(_: Any, ctx: FunctionCtx, count: int, *tensors: Any) -> Any:
            return backward(ctx, *tensors[:count])

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            raise RuntimeError(
                "trying to differentiate twice a function that was marked with @once_differentiable"
            )

    @functools.wraps(backward)
    def guarded(ctx: FunctionCtx, *grads: Any) -> Any:
        return OnceDifferentiable.apply(ctx, len(grads), *grads, *ctx.saved_tensors)

    return guarded
