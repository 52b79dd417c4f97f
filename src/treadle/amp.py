"""Mixed precision, for programs that can switch it off. Switched on, it raises.

As in PyTorch, asking for it on a GPU that is not there only warns.
"""

from __future__ import annotations

import warnings
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import treadle

if TYPE_CHECKING:
    from treadle.optim import Optimizer

__all__ = ["GradScaler", "autocast"]

Outputs = TypeVar("Outputs")


def _check_off(name: str, device_type: str, enabled: bool) -> None:
    if not enabled:
        return
    if device_type != "cuda" or treadle.cuda.is_available():
        raise NotImplementedError(f"{name}: treadle has no half precision; pass enabled=False")
    warnings.warn(f"{name}: there is no GPU, so it is disabled", stacklevel=3)


class autocast(ContextDecorator):
    def __init__(
        self,
        device_type: str,
        dtype: object = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        _check_off("autocast", device_type, enabled and dtype is not treadle.float32)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class GradScaler:
    """What PyTorch's does when it is disabled."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        _check_off("GradScaler", device, enabled)

    def scale(self, outputs: Outputs) -> Outputs:
        return outputs

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def unscale_(self, optimizer: Optimizer) -> None:
        pass

    def update(self, new_scale: float | None = None) -> None:
        pass

    def get_scale(self) -> float:
        return 1.0

    def is_enabled(self) -> bool:
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
