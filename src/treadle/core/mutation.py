"""In-place updates. A write through a view updates its base's values and autograd graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from treadle.core.dispatch import adopt_grad_fn, apply, base_of, needs_grad, views_between
from treadle.core.execution import NotDeferrable, context
from treadle.core.layout import overlap_in_part, repeats_elements
from treadle.core.primitives import Cast, Combine, Expand, Iota, Scatter, View, Window
from treadle.core.recording import recorded, unrecorded
from treadle.core.state import is_tensor, note_edit

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Parameters = ParamSpec("Parameters")


def put(base: Tensor, path: Sequence[View], value: Tensor) -> Tensor:
    """What `base` becomes when `value` is written through the chain of views `path`."""
    if any(isinstance(view, Expand | Window) for view in path[:-1]):
        return _put_by_position(base, path, value)
    parents = [base]
    for view in path[:-1]:
        parents.append(apply(view, parents[-1]))
    for view, parent in zip(reversed(path), reversed(parents)):
        value = view.put(parent, value)
    return value


def _put_by_position(base: Tensor, path: Sequence[View], value: Tensor) -> Tensor:
    """Undoing a view that repeats elements would let the copies that were not written win."""
    positions = apply(Iota(base.numel(), device=base.device)).view(base.shape)
    for view in path:
        positions = apply(view, positions)
    return apply(Scatter(Combine.SET), base.reshape(-1), positions, value).view(base.shape)


@recorded(writes=True, only_moves=True)
def write(target: Tensor, value: Tensor) -> Tensor:
    """Overwrites `target` with `value`, which must broadcast to its shape."""
    if target._path:
        _refuse_self_overlap(target)
    if value._data.dtype != target._data.dtype:
        value = apply(Cast(target._data.dtype), value)
    if value._data.shape != target._data.shape:
        value = apply(Expand(target._data.shape), value)
    if context.grad_enabled and (needs_grad(target) or needs_grad(value)):
        if target._storage.stretch.is_deferred:
            target._storage.stretch.end("a write that runs at once")
        _rebase_grad_fn(target, value)
    context.executor.write(target, value)
    note_edit(target)
    return target


def scatter_into(scatter: Scatter, table: Tensor, index: Tensor, values: Tensor) -> None:
    """Scatters in place. Without gradients, it costs only the rows that it touches."""
    _scatter_into(table, scatter, index, values)


@recorded(writes=True, only_moves=True)
def _scatter_into(table: Tensor, scatter: Scatter, index: Tensor, values: Tensor) -> None:
    if context.grad_enabled and (needs_grad(table) or needs_grad(values)):
        write(table, apply(scatter, table, index, values))
        return
    _refuse_self_overlap(table)
    context.executor.scatter(scatter, table, index, values)
    note_edit(table)


def in_place_docstring(function: Callable[..., Any]) -> str:
    """The docstring of a function's in-place form, which repeats the function's first line."""
    summary = (function.__doc__ or "").partition("\n")[0]
    return f"`{function.__name__}` in place: it changes the tensor, and returns it.\n\n{summary}"


def in_place(
    function: Callable[Concatenate[Tensor, Parameters], Tensor],
    short: Callable[..., Any] | None = None,
) -> Callable[Concatenate[Tensor, Parameters], Tensor]:
    """The in-place form of a function: `add_` from `add`."""
    name, function = f"{function.__name__}_", unrecorded(function)

    @functools.wraps(function, updated=())
    def update(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        operands = [x for x in (target, *args, *kwargs.values()) if is_tensor(x)]
        for x in operands:
            if x._storage is target._storage and x is not target and overlap_in_part(x, target):
                raise RuntimeError(
                    f"{name}: some elements of an operand and of the written-to tensor refer to a "
                    "single memory location; clone() the operand first"
                )
        source = target
        if context.grad_enabled and any(map(needs_grad, operands)):
            # The gradient may need the value that is about to be overwritten.
            source = apply(Cast(target._data.dtype), target)
            args = tuple(source if x is target else x for x in args)
        value = function(source, *args, **kwargs)
        if value._data.shape != target._data.shape:
            raise RuntimeError(
                f"{name}: the result's shape {list(value.shape)} does not match "
                f"the tensor's {list(target.shape)}"
            )
        if value._data.dtype != target._data.dtype and value.dtype.category > target.dtype.category:
            raise RuntimeError(f"{name}: cannot store a {value.dtype} result in {target.dtype}")
        return write(target, value)

    update.__name__, update.__doc__ = name, in_place_docstring(function)
    return recorded(writes=True, short=short)(update)


def _rebase_grad_fn(target: Tensor, value: Tensor) -> None:
    """Makes the write a part of the autograd graph, as an update of the target's base."""
    if target._storage.is_partial:
        raise NotDeferrable("a write that needs gradients, through a view that was made earlier")
    base = base_of(target)
    if base._requires_grad and base._grad_fn is None:
        raise RuntimeError(
            "a leaf tensor that requires grad, or a view of one, cannot be changed in place; "
            "do it under treadle.no_grad()"
        )
    if target._stretch.is_open and base._stretch is not target._stretch:
        # Coming later, the base would pass for older than the calls that its gradient goes through.
        target._stretch.end("a write that needs gradients, through a view that was made earlier")
    updated = put(base, views_between(base, target), value)
    if not needs_grad(updated):  # What was overwritten whole still gets a gradient, of zero.
        updated = updated.where(base.new_ones(()).bool(), base)
    adopt_grad_fn(base, apply(Cast(base._data.dtype), updated))


def _refuse_self_overlap(target: Tensor) -> None:
    if repeats_elements(target):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location; "
            "clone() it first"
        )
