"""What a trainer compiles: one update of the weights, and one batch of validation.

Nothing here has a Python side effect, and each number that changes between steps is a tensor.
So a compiled step can skip its Python.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import treadle
from treadle import Tensor, nn
from treadle.core.functions.checks import require
from treadle.distributed.gradients import average_gradients
from treadle.optim import Optimizer
from treadle.utils.data.rows import Rows

Measure: TypeAlias = Callable[[Any, Any], Tensor]  # From the model and a batch to one number.

DRAWS_IN_BATCH = 2**32  # How far apart the ranks' places in the random stream are.


class RankShare(NamedTuple):
    """A rank's part in a step of several processes."""

    rows: Tensor
    signal: Tensor  # The number of one that asks the run to end, or 0.
    serial: Tensor  # An integer that is different for every batch of every rank.


@dataclass(eq=False)
class Step:
    model: nn.Module
    optimizer: Optimizer
    loss_fn: Measure
    metrics: Mapping[str, Measure]
    max_grad_norm: float | None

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
            self.optimizer.zero_grad()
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

        parameters = [x for group in self.optimizer.param_groups for x in group["params"]]
        if rank is not None:
            trained = [parameter for parameter in parameters if parameter.requires_grad]
            weight: Any = rank.rows.to(loss)
            extras = [loss * weight, rank.rows, rank.signal]
            total, rows, signals = average_gradients(trained, weight, extras)
            _check_finite(loss := total / rows)  # After the all-reduce, so that all ranks agree.
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self.optimizer.step()
        return loss if rank is None else treadle.stack([loss, rows, signals])

    def validate(self, batch: Any) -> Tensor:
        """The loss, then the metrics. Gradients stay on, since a loss may hold derivatives."""
        measures = [("loss_fn", self.loss_fn), *self.metrics.items()]
        return treadle.stack([self._measure(*named, batch).detach().double() for named in measures])

    def _backward(self, batch: Any, share: Tensor | None) -> Tensor:
        loss = self._measure("loss_fn", self.loss_fn, batch)
        if share is not None:
            loss = loss * share.to(loss)
        loss.backward()
        return loss.detach()

    def _measure(self, name: str, measure: Measure, batch: Any) -> Tensor:
        value = measure(self.model, batch.gather() if isinstance(batch, Rows) else batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"Trainer: {name} must return a tensor of one element, got {got}")
        return value.reshape(())


def _check_finite(loss: Tensor) -> None:
    """Inside the step, so that the one that fails leaves the weights as they were."""
    require(loss.isfinite(), FloatingPointError, "the loss is not finite")
