"""Decides whether a new model's forward and backward passes are quicker in treadle or in PyTorch.

Each flush in the middle of a step costs as much as treadle gains on dozens of small calls. So a
small model whose losses are read one by one is better left to PyTorch, with only its update
compiled. This goes by counts and never by the clock, so a seeded run repeats.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle.core.execution import context
from treadle.core.tensor import Tensor
from treadle.pytorch.mirrors import Mirror
from treadle.pytorch.standing import Standing

PASSES = 16  # Fewer than it takes to be compiled.

# In microseconds, from small dense networks on one Zen 5 core. Only their ratios matter.
GAIN_PER_CALL = 1.5
GAIN_PER_ELEMENT = 5e-4  # Of a result.
GAIN_PER_PRODUCT = 4e-5  # Of the forward pass.
COST_PER_FLUSH = 70.0  # Beyond the one of each backward pass.

REFUSAL = "a small model whose results are read in the middle of its steps"


class Trial:
    """The first backward passes after a new parameter has appeared."""

    def __init__(self) -> None:
        self._gain = 0.0
        self._passes = 0
        self._stretch: object = None
        self._standings: set[Standing] = set()

    def note_call(self, operands: list[Any], result: Any) -> None:
        self._note_stretch()
        self._gain += GAIN_PER_CALL
        if isinstance(result, Tensor):
            self._gain += GAIN_PER_ELEMENT * result._data.size
        listed = (x for each in operands for x in (each if type(each) is list else (each,)))
        weights = [x._data for x in listed if type(x) is Mirror and x.standing and x.ndim > 1]
        if weights and isinstance(first := operands[0], Tensor):
            rows = first._data.size / weights[0].shape[1]
            self._gain += GAIN_PER_PRODUCT * rows * sum(weight.size for weight in weights)

    def note_backward(self, reached: Iterable[Mirror]) -> None:
        self._note_stretch()
        self._gain += COST_PER_FLUSH
        self._passes += 1
        self._standings.update(mirror.standing for mirror in reached if mirror.standing)

    def _note_stretch(self) -> None:
        if context.recorder is not None and context.recorder.stretch is not self._stretch:
            self._stretch = context.recorder.stretch
            self._gain -= COST_PER_FLUSH

    @property
    def is_over(self) -> bool:
        return self._passes >= PASSES

    def conclude(self) -> bool:
        """Returns whether treadle keeps the models that it has seen."""
        for standing in self._standings if self._gain < 0 else ():
            standing.refusal = REFUSAL
        return self._gain >= 0
