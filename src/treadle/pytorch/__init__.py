"""Speeds up programs that stay on real PyTorch. Importing this imports PyTorch.

A model begins in one of the `layers`, or in a call that the `adapter`'s mode sees. A function that
treadle has among its `calls` is made as treadle's, on `mirrors` of PyTorch's tensors, so the usual
recorder defers and compiles it. The program gets a `pending` tensor, whose calls go the same way.
Any other call runs in PyTorch, after a `handover` of the autograd graph if it needs that.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from treadle.pytorch.reach import reaches_pytorch
from treadle.pytorch.report import Report

__all__ = ["Adapted", "Report"]

# The adapter relies on parts of PyTorch that are not public. Other releases run without it.
TESTED_RELEASES = ("2.13",)

_turn = threading.Lock()  # One thread at a time has the adapter.


class Adapted:
    """A function of PyTorch code whose repeated work is compiled. `report` adds up its calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.report = Report()
        self._adapter: Any = None

    def __call__(self, args: Any, kwargs: Any) -> Any:
        """Calls the function with this tuple of arguments and this dict of keywords."""
        if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
            cause = f"treadle was not tested with PyTorch {torch.__version__}"
            self.report.left["every call", cause] += 1
        elif _turn.acquire(blocking=False):
            try:
                from treadle.pytorch import running

                self._adapter = self._adapter or running.new_adapter(self.report)
                return running.run_adapted(self._adapter, self.function, args, kwargs)
            finally:
                _turn.release()
        return self.function(*args, **kwargs)


def adapt(function: Callable[..., Any], args: Any, kwargs: Any) -> Adapted | None:
    """What `compile` runs in place of a function, if this call works on PyTorch's objects."""
    return Adapted(function) if reaches_pytorch(function, args, kwargs) else None
