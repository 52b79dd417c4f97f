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
from treadle.nn.modules.data_parallel import DataParallel
from treadle.nn.modules.module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Trains one model in several processes, by averaging gradients when `backward` ends.

    Every rank starts from rank 0's weights. With `broadcast_buffers`, buffers take rank 0's values
    after each backward pass. Unused parameters are always allowed, so the last four options change
    nothing.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        *,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
        bucket_cap_mb: float | None = None,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        for device in (*(device_ids or ()), output_device):
            resolve("DistributedDataParallel", device)
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError("DistributedDataParallel: no parameter of the module requires grad")
        start_alike([*module.parameters(), *module.buffers()])
        self._add_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._add_hooks()  # Copies of tensors have none.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which backward passes add to this rank's gradients, with no averaging."""
        previous, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = previous

    def _add_hooks(self) -> None:
        for parameter in self.parameters():
            if parameter.is_floating_point():
                is_trained = parameter.requires_grad  # One that is frozen now may be thawed later.
                handle = parameter.requires_grad_().register_hook(_Hook(self))
                parameter.requires_grad_(is_trained)
                weakref.finalize(self, handle.remove)  # A dropped wrapper must not go on averaging.

    def _synchronize(self) -> None:
        average_gradients([parameter for parameter in self.parameters() if parameter.requires_grad])
        if self.broadcast_buffers:
            broadcast_all(self.module.buffers())


class _Hook:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __call__(self, grad: Tensor) -> None:
        if (wrapper := self._wrapper()) is not None and wrapper.require_backward_grad_sync:
            when_done(wrapper._synchronize)
