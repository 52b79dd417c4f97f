"""One model in several processes, each of which sees a part of every batch."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle import Tensor
from treadle.core.backward import when_done
from treadle.core.devices import DeviceLike, resolve
from treadle.distributed.collectives import broadcast_all, start_alike
from treadle.distributed.gradients import average_gradients
from treadle.nn.modules.module import Module


class DistributedDataParallel(Module):
    """Starts every rank from rank 0's weights, and averages gradients when `backward` ends.

    With `broadcast_buffers`, buffers take rank 0's values at the same moment. Unused parameters are
    always allowed for, so the last three options change nothing.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        *,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        for device in (*(device_ids or ()), output_device):
            resolve("DistributedDataParallel", device)
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not self._trained:
            raise RuntimeError("DistributedDataParallel: no parameter of the module requires grad")
        start_alike([*module.parameters(), *module.buffers()])
        for parameter in self._trained:
            # A wrapper that has been dropped must not go on averaging.
            weakref.finalize(self, parameter.register_hook(_Hook(self)).remove)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only add to this rank's gradients."""
        previous, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = previous

    def _synchronize(self) -> None:
        average_gradients(self._trained)
        if self.broadcast_buffers:
            broadcast_all(self.module.buffers())


class _Hook:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __call__(self, grad: Tensor) -> None:
        if (wrapper := self._wrapper()) is not None and wrapper.require_backward_grad_sync:
            when_done(wrapper._synchronize)
