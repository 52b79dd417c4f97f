"""Changes to what a tensor is, and not to its values: its history, its gradient, its memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.core.dispatch import needs_grad
from treadle.core.execution import context
from treadle.core.functions.arguments import check_tensors, describe
from treadle.core.grad_mode import recording
from treadle.core.sparse import SparseRows
from treadle.core.state import note_alteration, wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def detach(input: Tensor) -> Tensor:
    """The same memory, without history."""
    return wrap(input._data, input._storage, input._path)


def detach_(input: Tensor) -> Tensor:
    input._grad_fn, input._requires_grad, input._base = None, False, None
    note_alteration()
    return input


def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    if needs_grad(input) and input._grad_fn is not None:
        if not requires_grad:
            raise RuntimeError("requires_grad can only be switched off on a leaf; use detach()")
        return input
    if requires_grad and input._data.dtype.kind != "f":
        raise RuntimeError(f"only floating-point tensors can require grad, not {describe(input)}")
    if requires_grad and input._base is not None:
        input._base = None  # A leaf's history no longer follows from its base's.
    input._requires_grad = bool(requires_grad)
    note_alteration()
    return input


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    if grad is not None and not isinstance(grad, SparseRows):
        check_tensors("grad", grad)
        if (grad._data.shape, grad._data.dtype) != (tensor._data.shape, tensor._data.dtype):
            raise RuntimeError(f"grad: {describe(grad)} does not match {describe(tensor)}")
        if grad.device is not tensor.device:
            raise RuntimeError(f"grad: it is on {grad.device}, and its tensor on {tensor.device}")
    context.executor.set_grad(tensor, grad)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Moves `tensor` to the memory of `data`, and keeps its history."""
    check_tensors("data", data)
    if data._storage is tensor._storage and data._path == tensor._path:
        return  # `x.data += y` ends by assigning `x.data` to itself.
    if needs_grad(tensor) and data._data.dtype.kind != "f":
        raise RuntimeError(f"data: a tensor that requires grad cannot hold {describe(data)}")
    _move(tensor, data)
    tensor._base = None


def in_place_view(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`unsqueeze_` from `unsqueeze`: the tensor becomes a view of its old self."""

    def become(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        has_history = needs_grad(input)
        if has_history and input._grad_fn is None and context.grad_enabled:
            raise RuntimeError(f"{view.__name__}_: cannot change a leaf that requires grad")
        old = detach(input)
        old._grad_fn, old._requires_grad, old._base = input._grad_fn, has_history, input._base
        with recording(context.grad_enabled or input._grad_fn is not None):
            new = view(old, *args, **kwargs)
        _move(input, new)
        if new._base is not None:
            input._grad_fn, input._base, input._viewed_at = new._grad_fn, new._base, new._viewed_at
        return input

    return become


def _move(tensor: Tensor, source: Tensor) -> None:
    tensor._data, tensor._storage, tensor._path = source._data, source._storage, source._path
    note_alteration()
