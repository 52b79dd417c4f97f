"""Puts the adapter in force for one call, and leaves ordinary PyTorch tensors behind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.stretch import finish_all
from treadle.core.threads import after_fork
from treadle.pytorch import gradients, memory, patches
from treadle.pytorch.adapter import Adapter, in_force
from treadle.pytorch.dispatch import Mode
from treadle.pytorch.pending import with_real
from treadle.pytorch.report import Report


def new_adapter(report: Report) -> Adapter:
    patches.install()
    return Adapter(report, Mode)


def run_adapted(adapter: Adapter, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    patches.install_in_dynamo()
    in_force.adapter = adapter
    try:
        adapter.watch_if_useful()
        result = function(*args, **kwargs)
    finally:
        _stop()
        try:
            finish_all("the return")
        finally:
            with memory.unseen():
                gradients.settle_all()
    return with_real(result, "the return of a compiled function")


def _stop() -> None:
    if in_force.adapter is not None:
        in_force.adapter.rest()
        in_force.adapter = None


after_fork(_stop)
