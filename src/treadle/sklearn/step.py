"""What an estimator compiles: the gradients on one batch, and one update of the weights.

All that differs between two fits of one architecture is a tensor in the arguments. So the fits of a
search share one program, and none but the first is traced. For that reason the updates are plain
functions, and not optimizers. They follow scikit-learn's formulas, which differ from PyTorch's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import treadle
from treadle import Tensor
from treadle.nn import functional as F

# Smaller values count as zero. The weights and moments of a dead unit would otherwise decay into
# denormal numbers, on which processors are slow.
SMALLEST_VALUE, SMALLEST_MOMENT = 1e-17, 1e-34


class Plan(NamedTuple):
    """The structure of a step."""

    activation: str
    output: str  # scikit-learn's `out_activation_`, which also decides the loss.
    solver: str
    is_nesterov: bool


class Entries(NamedTuple):
    """The stored elements of a sparse batch. Those that only fill it up have the value 0."""

    rows: Tensor
    columns: Tensor
    values: Tensor


class Batch(NamedTuple):
    """The numbers of some rows, and their features unless they are rows of `Data.features`.

    With a `cursor`, `rows` has those of every batch, and a step takes the next. A call whose
    arguments are the same as the last one's is the quickest.
    """

    rows: Tensor
    features: Tensor | Entries | None = None
    cursor: Tensor | None = None


class Data(NamedTuple):
    """The training rows. The last is blank and has no weight: it fills up a short batch."""

    features: Tensor | None
    targets: Tensor
    weights: Tensor


class State(NamedTuple):
    """What a step updates, and its settings."""

    parameters: list[Tensor]
    averages: list[Tensor]  # Adam's first moments, or the velocities.
    squares: list[Tensor]
    steps: Tensor
    total_loss: Tensor  # Over the epoch's rows.
    settings: Tensor  # The learning rate, alpha, beta_1 or the momentum, beta_2 and epsilon.


def gradients(
    plan: Plan, module: Any, data: Data, parameters: list[Tensor], alpha: Tensor, batch: Batch
) -> tuple[Tensor, list[Tensor]]:
    """The penalised loss, and its gradients. Without a `module`, `parameters` are the layers."""
    features: Any = batch.features
    if features is None:
        assert data.features is not None
        features = data.features[batch.rows]
    targets, weights = data.targets[batch.rows], data.weights[batch.rows]
    if module is None:
        outputs = _layers(plan.activation, parameters, features, len(targets))
    else:
        outputs = module(features).reshape(targets.shape)
    total = weights.sum()
    scale = 1 / total.where(total != 0, 1)
    loss = (_row_losses(plan.output, outputs, targets) * weights).sum() * scale
    found = treadle.autograd.grad(loss, parameters, allow_unused=True)
    with treadle.no_grad():
        # scikit-learn reports the mean squared error over the outputs, but descends their sum.
        loss = loss / targets.shape[1] if plan.output == "identity" else loss.detach()
        decay, grads = alpha.to(scale) * scale, []
        for parameter, grad in zip(parameters, found):
            grad = treadle.zeros_like(parameter) if grad is None else grad
            if parameter.ndim > 1:
                loss = loss + decay * parameter.square().sum() / 2
                grad = grad + decay * parameter
            grads.append(grad)
    return loss, grads


def step(plan: Plan, module: Any, data: Data, state: State, batch: Batch) -> None:
    rate, alpha, beta_1, beta_2, epsilon = state.settings.unbind()
    if (cursor := batch.cursor) is not None:
        batch = Batch(batch.rows.index_select(0, cursor)[0], batch.features)
        cursor.add_(1)
    loss, grads = gradients(plan, module, data, state.parameters, alpha, batch)
    with treadle.no_grad():
        state.total_loss.add_(loss.double() * (batch.rows != len(data.weights) - 1).sum())
        state.steps.add_(1)
        if plan.solver == "adam":
            rate = rate * (1 - beta_2**state.steps).sqrt() / (1 - beta_1**state.steps)
        rate, epsilon, gain_1, gain_2 = [
            x.to(loss) for x in (rate, epsilon, 1 - beta_1, 1 - beta_2)
        ]
        beta_1, beta_2 = beta_1.to(loss), beta_2.to(loss)
        for i, parameter in enumerate(state.parameters):
            grad, average = _flushed(grads[i], SMALLEST_VALUE), state.averages[i]
            if plan.solver == "adam":
                square = state.squares[i]
                average.copy_(_flushed(beta_1 * average + gain_1 * grad, SMALLEST_MOMENT))
                square.copy_(_flushed(beta_2 * square + gain_2 * grad.square(), SMALLEST_MOMENT))
                change = -rate * average / (square.sqrt() + epsilon)
            else:
                average.copy_(_flushed(beta_1 * average - rate * grad, SMALLEST_MOMENT))
                change = beta_1 * average - rate * grad if plan.is_nesterov else average
            parameter.copy_(_flushed(parameter + change, SMALLEST_VALUE))


def _layers(activation: str, parameters: list[Tensor], features: Any, rows: int) -> Tensor:
    """`parameters` has each layer's matrix, as inputs by outputs, and then its bias."""
    first = parameters[0]
    if isinstance(features, Entries):
        products = first[features.columns] * features.values[:, None]
        x = first.new_zeros(rows, first.shape[1]).index_add(0, features.rows, products)
    else:
        x = features @ first
    x = x + parameters[1]
    for i in range(2, len(parameters), 2):
        x = _activated(activation, x) @ parameters[i] + parameters[i + 1]
    return x


def _activated(activation: str, x: Tensor) -> Tensor:
    if activation == "relu":
        return x.relu()
    if activation == "tanh":
        return x.tanh()
    return x.sigmoid() if activation == "logistic" else x


def _row_losses(output: str, x: Tensor, targets: Tensor) -> Tensor:
    if output == "softmax":
        losses = -targets * x.log_softmax(1)
    elif output == "logistic":
        losses = F.binary_cross_entropy_with_logits(x, targets, reduction="none")
    elif output == "exp":  # Half the Poisson deviance.
        losses = x.exp() - targets * (x + 1 - targets.where(targets > 0, 1).log())
    else:
        losses = (x - targets).square() / 2
    return losses.sum(1)


def _flushed(x: Tensor, smallest: float) -> Tensor:
    return x.masked_fill(x.abs() < smallest, 0)
