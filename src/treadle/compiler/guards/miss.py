"""Why a replay did not apply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.compiler.guards.table import Guard


class Miss(NamedTuple):
    """What a replay returns, having changed nothing, if it does not apply."""

    cause: str
    progress: int = 0  # How many guards had passed.


FAILED, BUSY = Miss("a check failed"), Miss("another thread was using a tensor")
EXPIRED = Miss("its loop was due to be unrolled")


class Misses:
    """The miss for each guard, by its number."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards

    def __getitem__(self, number: int) -> Miss:
        return Miss(f"{self._guards[number].origin.label} changed", number)
