"""The batching rule of a user's `autograd.Function`: both of its passes see single examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.autograd.function import Function, FunctionCtx, run_forward
from treadle.core.state import is_tensor
from treadle.func.batched import Level, hide_axes, spread, unwrapped
from treadle.func.composites import Within, physical_gradient


def apply_function(function: type[Function], args: Sequence[Any], within: Within) -> Any:
    """Applies an `autograd.Function` to batched arguments."""
    physicals, own = _parts(args)
    levels = sorted(set().union(*own))
    output = _Mapped.apply(function, levels, own, within, *physicals)
    results = [hide_axes(x, levels) if is_tensor(x) else x for x in _as_tuple(output)]
    return tuple(results) if isinstance(output, tuple) else results[0]


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _parts(values: Sequence[Any]) -> tuple[list[Any], list[tuple[Level, ...]]]:
    """The physical tensors within `values`, and the levels of each."""
    parts = [unwrapped(x) for x in values]
    return [physical for physical, _ in parts], [levels for _, levels in parts]


class _Mapped(Function):
    """A `Function` of physical tensors, whose two passes call the user's on batched ones."""

    @staticmethod
    def forward(
        ctx: Any, function: Any, levels: Any, own: Any, within: Within, *physicals: Any
    ) -> Any:
        inner = FunctionCtx(ctx.needs_input_grad[len(ctx.needs_input_grad) - len(physicals) :])
        args = list(map(hide_axes, physicals, own))
        output = run_forward(function, inner, args)
        if inner._dirty:
            raise NotImplementedError("vmap: an autograd.Function cannot use mark_dirty here")
        batched = {id(x): spread(x, levels) for x in _as_tuple(output) if is_tensor(x)}
        saved, ctx.saved_levels = _parts([batched.get(id(x), x) for x in inner.saved_tensors])
        constant, _ = _parts([batched.get(id(x), x) for x in inner._non_differentiable])
        results, _ = _parts([batched.get(id(x), x) for x in _as_tuple(output)])
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(inner._materializes_grads)
        inner.saved_tensors = inner._non_differentiable = ()
        ctx.function, ctx.inner, ctx.levels, ctx.within = function, inner, levels, within
        ctx.operands = [(x.shape if is_tensor(x) else None, each) for x, each in zip(args, own)]
        return tuple(results) if isinstance(output, tuple) else results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, None, None, *ctx.within(_pull, ctx, grads)


def _pull(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    ctx.inner.saved_tensors = tuple(map(hide_axes, ctx.saved_tensors, ctx.saved_levels))
    examples = [None if grad is None else hide_axes(grad, ctx.levels) for grad in grads]
    try:
        pulled = _as_tuple(ctx.function.backward(ctx.inner, *examples))
    finally:
        ctx.inner.saved_tensors = ()
    return [
        physical_gradient(grad, shape, own, ctx.levels)
        if is_tensor(grad) and shape is not None
        else grad
        for grad, (shape, own) in zip(pulled, ctx.operands)
    ] + list(pulled[len(ctx.operands) :])
