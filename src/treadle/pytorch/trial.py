"""Decides whether a new model's forward and backward passes are quicker in treadle or in PyTorch.

Recording a small call costs nearly as much as PyTorch's forward and backward pass of it, and each
flush in the middle of a step costs as much as treadle gains on dozens. So a small model is better
left to PyTorch, with only its update compiled. This goes by counts and never by the clock, so a
seeded run repeats.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle.core.execution import context
from treadle.core.tensor import Tensor
from treadle.pytorch.mirrors import Mirror
from treadle.pytorch.standing import Standing

PASSES = 12  # Fewer than it takes to be compiled.
FIRST_PASSES = 3  # They show each network of a step. A model that is far too small goes then.

# In microseconds, from small dense networks on one Zen 5 core. Only their ratios matter.
GAIN_PER_CALL = 1.5
GAIN_PER_ELEMENT = 5e-4  # Of a result.
GAIN_PER_PRODUCT = 4e-5  # Of the forward pass.
COST_PER_FLUSH = 70.0  # Beyond the one of each backward pass.
COST_PER_NEW_SHAPE = 40.0  # For a call whose result has a shape that no earlier pass had.
LEAST_GAIN = 60.0  # For each backward pass. With less, compiling seldom pays for itself.

SMALL = "a small model, on which PyTorch's own calls are as quick"
READ = "a small model whose results are read in the middle of its steps"
RESIZED = "a small model whose sizes keep changing"


class Trial:
    """The first backward passes after a new parameter has appeared."""

    def __init__(self) -> None:
        self._gain = 0.0
        self._costs = {READ: 0.0, RESIZED: 0.0}
        self._passes = 0
        self._first_pass_of: dict[tuple[int, ...], int] = {}  # By shape.
        self._stretch: object = None
        self._standings: set[Standing] = set()

    def note_call(self, operands: list[Any], result: Any) -> None:
        self._note_stretch()
        self._gain += GAIN_PER_CALL
        if isinstance(result, Tensor):
            self._gain += GAIN_PER_ELEMENT * result._data.size
            first_pass = self._first_pass_of.setdefault(result._data.shape, self._passes)
            if first_pass == self._passes >= FIRST_PASSES:
                self._costs[RESIZED] += COST_PER_NEW_SHAPE
        listed = (x for each in operands for x in (each if type(each) is list else (each,)))
        weights = [x._data for x in listed if type(x) is Mirror and x.standing and x.ndim > 1]
        if weights and isinstance(first := operands[0], Tensor):
            rows = first._data.size / weights[0].shape[1]
            self._gain += GAIN_PER_PRODUCT * rows * sum(weight.size for weight in weights)

    def note_backward(self, reached: Iterable[Mirror]) -> None:
        self._note_stretch()
        self._costs[READ] -= COST_PER_FLUSH
        self._passes += 1
        self._standings.update(mirror.standing for mirror in reached if mirror.standing)

    def _note_stretch(self) -> None:
        if context.recorder is not None and context.recorder.stretch is not self._stretch:
            self._stretch = context.recorder.stretch
            self._costs[READ] += COST_PER_FLUSH

    @property
    def is_over(self) -> bool:
        is_hopeless = self._passes == FIRST_PASSES and self._gain < LEAST_GAIN * self._passes / 2
        return is_hopeless or self._passes >= PASSES

    def conclude(self) -> bool:
        """Returns whether treadle keeps the models that it has seen."""
        spare = self._gain - LEAST_GAIN * self._passes
        if spare >= sum(self._costs.values()):
            return True
        for standing in self._standings:
            standing.refusal = SMALL if spare < 0 else max(self._costs, key=self._costs.__getitem__)
        return False
