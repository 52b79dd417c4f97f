"""Loading data, and logging to TensorBoard."""

import importlib
from typing import TYPE_CHECKING

from treadle.utils import data

__all__ = ["data"]

if TYPE_CHECKING:  # A checker that saw `__getattr__` would accept every misspelt name.
    from treadle.utils import tensorboard as tensorboard
else:

    def __getattr__(name: str) -> object:
        if name == "tensorboard":  # It needs an extra.
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
