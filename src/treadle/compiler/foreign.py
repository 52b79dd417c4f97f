"""How `compile` passes on a function of another library's tensors, without importing that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Adapted(Protocol):
    """Runs a function's Python, and gives its tensor calls to the recorder as eager code."""

    @property
    def report(self) -> object:
        """What became of the calls so far."""

    def __call__(self, args: Any, kwargs: Any) -> Any: ...


def _never(function: Callable[..., Any], args: Any, kwargs: Any) -> Adapted | None:
    return None


# Gives None unless this call works on real PyTorch objects. It is set from above.
adapt: Callable[[Callable[..., Any], Any, Any], Adapted | None] = _never
