"""The layers, a family to a file. `treadle.nn` exports them."""

from typing import Any

import treadle


def __getattr__(name: str) -> Any:
    """PyTorch has each layer here too."""
    if name[0].isupper() and hasattr(treadle.nn, name):
        return getattr(treadle.nn, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
