"""Loading data, and logging to TensorBoard."""

import importlib
from typing import Any

from treadle.utils import data

__all__ = ["data"]


def __getattr__(name: str) -> Any:
    if name == "tensorboard":  # It needs an extra.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
