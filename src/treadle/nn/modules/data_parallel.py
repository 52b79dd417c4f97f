"""`DataParallel`, for programs that wrap their model in it whatever the hardware."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.core.devices import DeviceLike
from treadle.nn.modules.module import Module


class DataParallel(Module):
    """Calls `module`, as PyTorch's does with one device. Its keys start with `module.` too."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
