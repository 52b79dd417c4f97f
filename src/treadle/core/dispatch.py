"""The one door: every operation is a primitive that passes through `apply`.

The executor evaluates it or adds it to a graph, and its pullbacks are recorded here. Pullbacks
use the same door, so gradients can be differentiated and traced like any other code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec

from treadle.core import anomaly
from treadle.core.execution import at_once, context
from treadle.core.grad_mode import recording
from treadle.core.kinds import FLOAT_KINDS
from treadle.core.primitives import Constant, Primitive, Pullbacks, Reshape, Slice, View
from treadle.core.recording import Entry, note_effect, with_routines
from treadle.core.state import RETAINING_HOOK, Backward, tick, wrap
from treadle.core.stretch import finish_changes
from treadle.core.versions import version_of, views_in

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Parameters = ParamSpec("Parameters")


def apply(primitive: Primitive, *operands: Tensor) -> Tensor:
    """Applies a primitive to tensors: it is recorded, or else run and given a `grad_fn`."""
    if (recorder := context.recorder) is not None and type(primitive) is not Constant:
        entry = APPLY_VIEW if isinstance(primitive, View) else APPLY
        return recorder.call(entry, (primitive, *operands), None)
    data = context.executor.run(primitive, operands)
    grad_enabled = context.grad_enabled
    if isinstance(primitive, View):
        (source,) = operands
        result = wrap(data, source._storage, (*source._path, primitive))
        if grad_enabled:
            result._base = source if source._base is None else source._base
            result._viewed_at = tick()
    else:
        result = wrap(data)
    if grad_enabled and data.dtype.kind in FLOAT_KINDS:
        record(primitive, primitive.vjp, result, operands)
    return result


APPLY, APPLY_VIEW = Entry(apply), Entry(apply, only_moves=True)


def record(
    operation: object, vjp: Callable[..., Pullbacks], result: Tensor, operands: Sequence[Tensor]
) -> None:
    """Gives `result` a `grad_fn`, if any operand requires grad."""
    is_needed = False
    for operand in operands:
        is_needed |= operand._requires_grad if operand._base is None else needs_grad(operand)
    if not is_needed:
        return
    # Pullbacks get an alias of the result: the result itself would close a reference cycle.
    saved = wrap(result._data, result._storage, result._path)
    saved._is_saved_result = True
    edges: list[Backward | Tensor] = []
    pullbacks = []
    for operand, pullback in zip(operands, vjp(saved, *operands)):
        if pullback is not None and operand._requires_grad:
            edges.append(operand._grad_fn or operand)
            pullbacks.append(pullback)
    if edges:
        result._grad_fn = Backward(operation, result._data, edges, pullbacks)
        result._requires_grad = True
        context.executor.note_gradient_rule(vjp, result, saved, *operands)
        if context.detects_anomalies:
            result._grad_fn.origin = anomaly.origin_of([result], operands)


def needs_grad(tensor: Tensor) -> bool:
    """Whether gradients flow to `tensor`. This also brings a view's `_grad_fn` up to date."""
    if tensor._base is not None and tensor._storage.written_at > tensor._viewed_at:
        _follow_base(tensor)
    return tensor._requires_grad


def _follow_base(view: Tensor) -> None:
    """Derives a view's `_grad_fn` anew, after a write to its base."""
    if view._stretch.is_deferred:
        return  # The trace of its stretch does that.
    base = base_of(view)
    is_edited = version_of(view).edited_at > view._viewed_at
    if is_edited and (base._requires_grad or view._requires_grad):
        note_effect("a view of a tensor that requires grad, made outside the function")
        if view._storage.stretch.is_deferred:
            finish_changes(view, "a view of a tensor that was changed in place")
        if view._stretch.is_open and base._stretch is not view._stretch:
            # Its gradient now goes to the base, where the stretch's graph is not known to end.
            view._stretch.end("a view of a tensor that was changed in place")
        if base is not view:
            with recording(True):
                fresh = base
                for each in views_between(base, view):
                    fresh = at_once(apply, each, fresh)
            adopt_grad_fn(view, fresh)
    view._viewed_at = tick()


def views_between(base: Tensor, view: Tensor) -> list[View]:
    """The views that lead from `base` to `view`."""
    views: list[View] = []
    type_ = base._data
    for step in views_in(view._path[len(base._path) :]):
        if isinstance(step, int):
            rest = type_.shape[1:]
            added = [Slice((range(step, step + 1), *map(range, rest))), Reshape(rest)]
        else:
            added = [step]
        for each in added:
            type_ = each.infer(type_)
        views += added
    return views


def base_of(tensor: Tensor) -> Tensor:
    """The tensor whose `grad_fn` a write to this one changes. A base may have moved elsewhere."""
    base = tensor
    while base._base is not None and base._base._storage is tensor._storage:
        base = base._base
    return base


def adopt_grad_fn(tensor: Tensor, source: Tensor) -> None:
    """Makes `tensor`, which was changed in place, a result of what made `source`."""
    old, new = tensor._grad_fn, source._grad_fn
    if old and old.hooks and RETAINING_HOOK in old.hooks and new:
        new.hooks = {RETAINING_HOOK: old.hooks.pop(RETAINING_HOOK)}
    tensor._grad_fn, tensor._requires_grad = new, source._requires_grad
    tensor._signature = None


def set_grad_fn(tensor: Tensor, node: Backward) -> None:
    """Makes a tensor the result of `node`, outside any recorded call."""
    if tensor._stretch.is_open and (recorder := context.recorder) is not None:
        recorder.attach(tensor, node)
    tensor._grad_fn, tensor._requires_grad, tensor._signature = node, True, None


@dataclass(eq=False, slots=True, kw_only=True)
class CustomEntry(Entry):
    """The entry of a composite with its own gradient, which a function transform must keep."""

    forward: Callable[..., Tensor]
    vjp: Callable[..., Pullbacks]


def custom_gradient(
    vjp: Callable[..., Pullbacks],
) -> Callable[[Callable[Parameters, Tensor]], Callable[Parameters, Tensor]]:
    """Gives a composite its own gradient, where its parts' would be unstable or slow.

    The composite takes tensors by position and anything else by keyword, and returns a new tensor.
    `vjp` takes the result and then the same arguments, like a primitive's.
    """

    def decorate(forward: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
        compute = with_routines(forward)

        @functools.wraps(forward)
        def composite(*operands: Any, **options: Any) -> Tensor:
            if (recorder := context.recorder) is not None:
                return recorder.call(entry, operands, options)
            if not context.grad_enabled:
                return compute(*operands, **options)
            context.grad_enabled = False
            try:
                result = compute(*operands, **options)
            finally:
                context.grad_enabled = True
            if result._data.dtype.kind in FLOAT_KINDS:
                record(forward, functools.partial(vjp, **options), result, operands)
            return result

        entry = CustomEntry(composite, forward=forward, vjp=vjp)
        return composite

    return decorate
