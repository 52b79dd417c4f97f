"""Functions that see, and may replace, a tensor's gradient as the backward pass reaches it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from treadle.core.backward import accumulate, grad_fn_of
from treadle.core.dispatch import needs_grad
from treadle.core.execution import context
from treadle.core.joint import Outlet
from treadle.core.state import RETAINING_HOOK, UNSEALED, tick
from treadle.core.stretch import finish_uses

if TYPE_CHECKING:
    from treadle.core.state import Hooks
    from treadle.core.tensor import Tensor


class RemovableHandle:
    """Adds `hook` to `hooks`, after those already there, until `remove` or the end of a block."""

    def __init__(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> None:
        self.hooks = hooks
        self.id = tick()
        hooks[self.id] = hook

    def remove(self) -> None:
        """Removes the hook. A second call does nothing."""
        self.hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Calls `hook` with each gradient of `tensor`. A result other than None replaces it."""
    return RemovableHandle(_hooks_of(tensor, "register_hook"), hook)


def retain_grad(tensor: Tensor) -> None:
    """Makes backward passes fill the `.grad` of a tensor that is not a leaf."""
    if tensor._base is not None:  # Its hook must follow a write to its base, which a trace hides.
        finish_uses(tensor, "retain_grad() on a view")
    hooks = _hooks_of(tensor, "retain_grad")
    if tensor._grad_fn is None:
        return
    reference = weakref.ref(tensor)  # The tensor holds its node, and that holds this hook.

    def retain(grad: Tensor) -> None:
        if (owner := reference()) is not None:
            accumulate(owner, grad)

    hooks[RETAINING_HOOK] = retain


def stop_retaining(tensor: Tensor) -> bool:
    """Undoes `retain_grad`, and returns whether it had been called."""
    node = tensor._grad_fn
    if node is None or node is UNSEALED or node.hooks is None:
        return False
    return node.hooks.pop(RETAINING_HOOK, None) is not None


def retains_grad(tensor: Tensor) -> bool:
    """Whether `retain_grad` has been called on this tensor, which is not a leaf."""
    node = tensor._grad_fn if needs_grad(tensor) else None
    if node is UNSEALED:
        return False
    return node is not None and RETAINING_HOOK in (node.hooks or ())


def _hooks_of(tensor: Tensor, call: str) -> Hooks:
    if not needs_grad(tensor):
        raise RuntimeError(f"{call}: the tensor does not require grad")
    node = grad_fn_of(tensor)
    if (recorder := context.recorder) is not None and recorder.journal is not None:
        recorder.journal.note_hook(tensor)
    if node is not None:
        if node.hooks is None:
            node.hooks = {}
            if isinstance(node, Outlet) and node.joint is not None:
                node.joint.note_hooks(node.position, node.hooks)
        return node.hooks
    if tensor._hooks is None:
        tensor._hooks = {}
    return tensor._hooks
