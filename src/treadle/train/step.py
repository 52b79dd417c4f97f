"""What a trainer compiles: one update of the weights, and one batch of validation.

Nothing here has a Python side effect, and each number that changes between steps is a tensor.
So a compiled step can skip its Python.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import treadle
from treadle import Tensor, nn
from treadle.core.functions.checks import require
from treadle.core.optimizers import parameters_of
from treadle.distributed.gradients import average_gradients
from treadle.optim import Optimizer
from treadle.train.metrics import WholeSetMetric
from treadle.utils.data.rows import Rows

Measure: TypeAlias = Callable[[Any, Any], Tensor]  # From the model and a batch to one number.
Forward: TypeAlias = Callable[[Any, Any], Any]  # From the model and a batch to its outputs.

DRAWS_IN_BATCH = 2**32  # How far apart the ranks' places in the random stream are.


class RankShare(NamedTuple):
    """A rank's part in a step of several processes."""

    rows: Tensor
    signal: Tensor  # The number of one that asks the run to end, or 0.
    serial: Tensor  # An integer that is different for every batch of every rank.


@dataclass(eq=False)
class Step:
    model: nn.Module
    optimizers: list[Optimizer]
    loss_fn: Measure
    metrics: dict[str, Measure | WholeSetMetric]
    max_grad_norm: float | None
    is_mixed: bool = False  # Whether the model and the loss run under autocast.

    def train(
        self,
        batch: Any,
        share: Tensor | None = None,
        earlier: Tensor | None = None,
        is_last: bool = True,
        rank: RankShare | None = None,
    ) -> Tensor:
        """Adds a batch's `share` of the gradient, and after the last of them updates the weights.

        It returns the loss so far, given that of the `earlier` batches; in a team, after the last,
        also all the ranks' rows and the sum of their signals.
        """
        if earlier is None:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        if rank is None:
            loss = self._backward(batch, share)
        else:
            # Each rank gets its own dropout masks, and their generators stay alike for shuffling.
            common = treadle.get_rng_state()
            treadle.set_rng_state(common + rank.serial * treadle.tensor([0, DRAWS_IN_BATCH]))
            try:
                loss = self._backward(batch, share)
            finally:
                treadle.set_rng_state(common)
        if earlier is not None:
            loss = loss + earlier
        if rank is None:
            _check_finite(loss)
        if not is_last:
            return loss

        if rank is not None:
            trained = [parameter for parameter in self.optimised() if parameter.requires_grad]
            weight: Any = rank.rows.to(loss)
            extras = [loss * weight, rank.rows, rank.signal]
            total, rows, signals = average_gradients(trained, weight, extras)
            _check_finite(loss := total / rows)  # After the all-reduce, so that all ranks agree.
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.optimised(), self.max_grad_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss if rank is None else treadle.stack([loss, rows, signals])

    def validate(self, batch: Any) -> tuple[Tensor, list[list[Tensor]]]:
        """The loss and the metrics that are means, stacked; and the columns of each other metric.

        Gradients stay on, since a loss may hold derivatives.
        """
        means, columns = [self.loss(batch).detach().double()], []
        for name, metric in self.metrics.items():
            if isinstance(metric, WholeSetMetric):
                columns.append(_as_columns(name, self.predict(metric.columns, batch)))
            else:
                means.append(self._measure(name, metric, batch).detach().double())
        return treadle.stack(means), columns

    def loss(self, batch: Any) -> Tensor:
        return self._measure("loss_fn", self.loss_fn, batch)

    def predict(self, forward: Forward, batch: Any) -> Any:
        batch = batch.gather() if isinstance(batch, Rows) else batch
        if not self.is_mixed:
            return forward(self.model, batch)
        with treadle.autocast("cpu"):
            return forward(self.model, batch)

    def optimised(self) -> list[Tensor]:
        """The optimizers' parameters."""
        return [x for optimizer in self.optimizers for x in parameters_of(optimizer)]

    def _backward(self, batch: Any, share: Tensor | None) -> Tensor:
        loss = self.loss(batch)
        if share is not None:
            loss = loss * share.to(loss)
        loss.backward()
        return loss.detach()

    def _measure(self, name: str, measure: Measure, batch: Any) -> Tensor:
        value = self.predict(measure, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"Trainer: {name} must return a tensor of one element, got {got}")
        return _widened(value.reshape(()))


def _as_columns(name: str, value: Any) -> list[Tensor]:
    columns = []
    for column in value if isinstance(value, tuple | list) else [value]:
        if not isinstance(column, Tensor):
            raise TypeError(f"Trainer: the columns of {name} must be tensors, got {column!r}")
        columns.append(_widened(column.detach()))
    return columns


def _widened(x: Tensor) -> Tensor:
    """Sums of losses, and NumPy's scores, need more digits than bfloat16 has."""
    return x.float() if x.dtype is treadle.bfloat16 else x


def _check_finite(loss: Tensor) -> None:
    """Inside the step, so that the one that fails leaves the weights as they were."""
    require(loss.isfinite(), FloatingPointError, "the loss is not finite")
