"""Mixed precision: `autocast` to bfloat16 on the CPU, and a `GradScaler` that passes through."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, TypeVar

import treadle
from treadle.core.autocasting import autocasting

if TYPE_CHECKING:
    from treadle.optim import Optimizer

__all__ = ["GradScaler", "autocast"]

Outputs = TypeVar("Outputs")


class autocast(autocasting):
    """Within a block or a decorated function, runs matrix products and convolutions in bfloat16.

    Each function's operands are cast as PyTorch does on the CPU: down for `linear`, `matmul`,
    convolutions and attention, and up to float32 for losses and linear algebra. Parameters and
    their gradients stay float32, and float64 is never cast. It holds for this thread only.

        with treadle.autocast("cpu"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()

    `dtype` can only be bfloat16. As in PyTorch, asking for a GPU that is not there only warns.
    `cache_enabled` changes nothing: compiled code casts each weight once anyway.
    """

    def __init__(
        self,
        device_type: str,
        dtype: object = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type not in ("cpu", "cuda"):
            raise ValueError(f"autocast: device_type must be 'cpu' or 'cuda', not {device_type!r}")
        is_on = bool(enabled) and dtype is not treadle.float32
        if is_on and device_type == "cuda":
            if treadle.cuda.is_available():
                raise NotImplementedError(
                    "autocast: treadle has no half precision on a GPU; pass enabled=False"
                )
            warnings.warn("autocast: there is no GPU, so it is disabled", stacklevel=2)
        elif is_on and dtype not in (None, treadle.bfloat16):
            raise NotImplementedError(f"autocast: treadle has no {dtype} autocast; use bfloat16")
        super().__init__(is_on if device_type == "cpu" else None)


class GradScaler:
    """Passes losses and steps through unchanged, as PyTorch's does when it is disabled.

    bfloat16 has the range of float32, so gradients need no scaling.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        pass

    def scale(self, outputs: Outputs) -> Outputs:
        """Returns the loss as it is."""
        return outputs

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Calls `optimizer.step` with the other arguments."""
        return optimizer.step(*args, **kwargs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Does nothing, since the gradients were never scaled."""

    def update(self, new_scale: float | None = None) -> None:
        """Does nothing, since the scale stays 1."""

    def get_scale(self) -> float:
        """Always 1."""
        return 1.0

    def is_enabled(self) -> bool:
        """Always False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """An empty dict, since there is no state."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignores the state, so that a checkpoint from PyTorch loads."""
