"""`DataParallel`, for programs that wrap their model in it whatever the hardware."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.core.devices import DeviceLike
from treadle.nn.modules.module import Module


class DataParallel(Module):
    """A wrapper that just calls `module`, as PyTorch's does when there is one device.

    As there, its `state_dict` keys start with `module.`.
    """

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
