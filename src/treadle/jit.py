"""The names of `torch.jit` that leave a program's results as they are.

treadle has no TorchScript. Scripted code runs as the Python that it is, and `compile` speeds it up.
"""

from __future__ import annotations

from typing import TypeVar

Scripted = TypeVar("Scripted")


def script(obj: Scripted) -> Scripted:
    """Returns the function, module or class as it is. Use `treadle.compile` for speed."""
    return obj


export = unused = script


def is_scripting() -> bool:
    """False: nothing is ever turned into TorchScript."""
    return False


is_tracing = is_scripting
