"""The state of the adapter in one thread, and when its mode watches PyTorch's calls.

Most models begin with one of the `layers`, and all else follows from their pending results. So the
program's other calls need not be seen, and run at PyTorch's own speed. A `TorchFunctionMode` finds
the models that begin elsewhere, such as with `x @ weight`. It slows every call by a microsecond,
so it is on only for a few steps after a new parameter appears, and for as long as it finds some.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from treadle.core import dtypes
from treadle.core.execution import context
from treadle.pytorch.memory import Declined, unseen
from treadle.pytorch.mirrors import Mirror
from treadle.pytorch.report import Report
from treadle.pytorch.standing import Standing
from treadle.pytorch.trial import Trial

Result = TypeVar("Result")

PATIENCE = 3  # Backward passes for which the mode stays on without being of use.

_C = torch._C
_WORLD: Any = torch.distributed.is_available() and torch.distributed.distributed_c10d._world
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks


class Adapter:
    """`mode` makes the `TorchFunctionMode` that watches for it."""

    def __init__(self, report: Report, mode: Callable[[Adapter], TorchFunctionMode]) -> None:
        self.report, self._mode = report, mode(self)
        self.is_watching = False
        self.patience = 0
        self.trial: Trial | None = None
        self.mode_began_a_model = False  # Since the last backward pass.
        self._generation = Standing.generation

    def note(self, name: str, refusal: Declined) -> None:
        """Adds a call that was left to PyTorch to the report, if there is a reason to give."""
        if refusal.args:
            self.report.left[name, refusal.args[0]] += 1

    def attempt(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls a function of the adapter, in PyTorch's grad mode. It may raise `Declined`."""
        self.check_settings()
        previous, context.grad_enabled = context.grad_enabled, _C.is_grad_enabled()
        try:
            with unseen():
                result = function(*args, **kwargs)
        finally:
            context.grad_enabled = previous
        self.report.recorded += 1
        return result

    def check_settings(self) -> None:
        """Declines while anything is on that changes what a PyTorch call does, or watches it."""
        if (
            _C._is_any_autocast_enabled()
            or context.autocast
            or _C._are_functorch_transforms_active()
            or _C._len_torch_dispatch_stack()
            or _C._len_torch_function_stack() > self.is_watching
            or _C._is_tracing()
            or _C.is_anomaly_enabled()
            or _saved_tensor_hooks(True) is not None
            or forward_ad._current_level >= 0
        ):
            raise Declined("autocast, a transform, a tracer, or another of PyTorch's modes")
        if (
            _C.get_default_dtype() is not torch.float32
            or dtypes.get_default_dtype() is not dtypes.float32
        ):
            raise Declined("a default dtype other than float32")
        if _WORLD and _WORLD._default_pg is not None:
            raise Declined("torch.distributed")

    def note_backward(self, reached: list[Mirror] | None) -> None:
        """`reached` are the leaves that got a gradient, or None if the pass is PyTorch's."""
        is_useful = reached is not None and self.mode_began_a_model
        self.patience = PATIENCE if is_useful else self.patience - 1
        self.mode_began_a_model = False
        if self.trial is not None and reached is not None:
            self.trial.note_backward(reached)
            if self.trial.is_over:
                self.patience = self.patience if self.trial.conclude() else 0
                self.trial = None

    def start_afresh(self) -> None:
        self._generation, self.patience = Standing.generation, PATIENCE
        self.mode_began_a_model, self.trial = False, Trial()

    def watch_if_useful(self) -> None:
        if self._generation != Standing.generation:
            self.start_afresh()
        if self.patience <= 0 or not _C.is_grad_enabled():
            if self.is_watching:
                self.rest()
        elif not (self.is_watching or _C._len_torch_function_stack()):
            # Above another mode, it would be popped in that one's place.
            _C._push_on_torch_function_stack(self._mode)
            self.is_watching = True

    def rest(self) -> None:
        """Takes the mode off the stack, unless it is in the middle of a call."""
        if self.is_watching:
            modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
            for mode in reversed(modes):
                if mode is self._mode:
                    self.is_watching = False
                else:
                    _C._push_on_torch_function_stack(mode)


class _InForce(threading.local):
    adapter: Adapter | None = None


in_force = _InForce()
