"""Puts the adapter in force for one call, and leaves ordinary PyTorch tensors behind."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

from treadle.core.stretch import finish_all
from treadle.core.threads import after_fork, openmp
from treadle.pytorch import gradients, patches
from treadle.pytorch.adapter import Adapter, in_force
from treadle.pytorch.dispatch import Mode
from treadle.pytorch.pending import with_real
from treadle.pytorch.report import Report


def _find_openmp() -> list[Any]:
    """The functions that lend PyTorch's threads, or zeros where that has not been tested."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return [0, 0]
    library = ctypes.CDLL(torch._C.__file__)  # A search in it goes on to the libraries it needs.
    try:
        functions = library.GOMP_parallel_start, library.GOMP_parallel_end
    except AttributeError:
        return [0, 0]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


_OPENMP = _find_openmp()


def new_adapter(report: Report) -> Adapter:
    patches.install()
    return Adapter(report, Mode)


def run_adapted(adapter: Adapter, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    patches.install_in_dynamo()
    in_force.adapter, openmp[:] = adapter, _OPENMP
    try:
        adapter.watch_if_useful()
        result = function(*args, **kwargs)
    finally:
        _stop()
        try:
            finish_all("the return")
        finally:
            gradients.settle_all()
    return with_real(result, "the return of a compiled function")


def _stop() -> None:
    openmp[:] = [0, 0]
    if in_force.adapter is not None:
        in_force.adapter.rest()
        in_force.adapter = None


after_fork(_stop)
