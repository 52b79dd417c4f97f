"""How a pullback declares the tensors that it needs from the forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Saving:
    """A pullback that reads the tensors `saved`, like PyTorch's `save_for_backward`.

    Autograd refuses to run it if one of them has been edited in place, and compiled code keeps them
    for a later backward pass. A plain function is a pullback that reads only its gradient.
    """

    __slots__ = ("pullback", "saved")

    def __init__(self, saved: Sequence[Tensor], pullback: Callable[[Any], Any]) -> None:
        # `Any`, because some are written where `Tensor`'s methods are still being defined.
        self.saved, self.pullback = saved, pullback

    def __call__(self, grad: Tensor) -> Tensor:
        return self.pullback(grad)
