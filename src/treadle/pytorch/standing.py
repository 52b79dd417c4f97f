"""How each parameter has fared in treadle, and so whether its model is left to PyTorch."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import torch

if TYPE_CHECKING:
    from treadle.pytorch.mirrors import Mirror

# With larger parameters the time goes into matrix products, which PyTorch does about as well.
LARGEST_PARAMETER = 1 << 19
MOST_STRETCHES = 16  # For one backward pass. A forward pass alone is no faster than in PyTorch.
MOST_STRIKES = 3  # Steps in a row that were slower than PyTorch's.
MOST_COLD_PASSES = 60  # So many more backward passes on NumPy than deferred ones.

MANY_READS = "a model whose results are read many times for each backward pass"


class Standing:
    """How a parameter has fared. With a `refusal`, calls that take it are left to PyTorch."""

    __slots__ = (
        "cold_passes",
        "held",
        "is_large",
        "mirror",
        "real",
        "refusal",
        "stretches",
        "strikes",
    )

    generation: ClassVar[int] = 0  # It goes up with each new parameter, and with each new seed.

    def __init__(self, real: torch.Tensor) -> None:
        self.real = weakref.ref(real, functools.partial(standings.pop, id(real)))
        self.mirror: Callable[[], Mirror | None] = lambda: None
        self.held: Mirror | None = None  # While it is in use. After that only graphs hold it.
        self.is_large = real.numel() > LARGEST_PARAMETER
        self.forgive()
        Standing.generation += 1

    def forgive(self) -> None:
        self.strikes = self.cold_passes = self.stretches = 0
        self.refusal = "a large parameter" if self.is_large else ""

    def strike(self, refusal: str) -> None:
        self.strikes += 1
        self.stretches = 0
        if self.strikes >= MOST_STRIKES:
            self.refusal = refusal

    def note_gradient(self, is_cold: bool) -> None:
        """Call this when a backward pass in treadle has reached it."""
        if self.stretches > MOST_STRETCHES:
            return self.strike(MANY_READS)
        self.strikes = self.stretches = 0
        if is_cold or self.cold_passes:
            self.cold_passes += 1 if is_cold else -1
            if self.cold_passes > MOST_COLD_PASSES:
                self.refusal = "a model whose calls do not repeat"


standings: dict[int, Standing] = {}  # By the `id` of a `Parameter`.


def forgive_all() -> None:
    """Gives every model a new trial."""
    for standing in list(standings.values()):
        standing.forgive()
    Standing.generation += 1
