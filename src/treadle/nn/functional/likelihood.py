"""Losses that are negative log-likelihoods or divergences."""

from __future__ import annotations

import math

import treadle
from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.execution import context
from treadle.core.functions.arguments import check_floating
from treadle.core.functions.checks import require
from treadle.core.functions.promotion import broadcast_shape, convert
from treadle.core.primitives import Pullbacks
from treadle.core.recording import recorded
from treadle.nn.functional.activations import log1p_exp
from treadle.nn.functional.checks import as_index, check_same_dtype, mismatch
from treadle.nn.functional.quantized import clamp_pass_through
from treadle.nn.functional.regression import chosen_reduction, reduce_losses


class _Classes:
    """The class axis of a loss's input: the second, or the only one."""

    def __init__(self, name: str, input: Tensor, weight: Tensor | None) -> None:
        check_same_dtype(name, input=input, weight=weight)
        check_floating(name, input)
        if input.ndim == 0:
            raise ValueError(mismatch(name, "expected an axis of classes", input=input))
        self.name, self.input = name, input
        self.axis = min(1, input.ndim - 1)
        self.count = input.shape[self.axis]
        if weight is not None and weight.shape != (self.count,):
            rule = "expected a weight for each class"
            raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
        self.weight = None if weight is None else self._along_axis(weight)

    def _along_axis(self, vector: Tensor) -> Tensor:
        return vector.reshape(self.count, *[1] * (self.input.ndim - self.axis - 1))

    def weigh(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight

    def match(self, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """A mask of each row's class, shaped like the input, and a mask of the rows that count."""
        name, shape = self.name, tuple(self.input.shape)
        target = as_index(name, "target", target)
        if len(shape) == 1 and target.shape == (1,):
            target = target.squeeze(0)
        if target.shape != shape[: self.axis] + shape[self.axis + 1 :]:
            other_batch = len(shape) > 1 and target.shape[:1] != shape[:1]
            rule = "expected a class for each row of the batch"
            raise (ValueError if other_batch else RuntimeError)(
                mismatch(name, rule, input=self.input, target=target)
            )
        counted = target != ignore_index
        message = f"{name}: target {{}} is out of bounds for {{size}} classes"
        is_valid = ~counted | ((target >= 0) & (target < self.count))
        require(is_valid, IndexError, message, target, self.count)
        classes = self._along_axis(
            treadle.arange(self.count, dtype=target.dtype, device=target.device)
        )
        return classes == target.unsqueeze(self.axis), counted

    def reduce(
        self,
        losses: Tensor,
        chosen: Tensor,
        counted: Tensor,
        reduction: str,
        unweighted: Tensor | None = None,
    ) -> Tensor:
        """Weighs each row's loss by its class, and reduces over the rows that count."""
        if self.weight is None:
            shares = counted.to(losses.dtype)
        else:
            shares = _pick(self.weight, chosen, self.axis).where(counted, 0)
            losses = losses * shares
        if unweighted is not None:
            losses = losses + unweighted
        return reduce_losses(self.name, losses.where(counted, 0), reduction, shares)


def _pick(values: Tensor, chosen: Tensor, axis: int) -> Tensor:
    # Unlike a gather, this fuses with its neighbours, and its gradient is elementwise.
    return values.where(chosen, 0).sum(axis)


@recorded()
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives to each `target` class."""
    classes = _Classes("nll_loss", input, weight)
    chosen, counted = classes.match(target, ignore_index)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return classes.reduce(-_pick(input, chosen, classes.axis), chosen, counted, reduction)


@recorded()
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits against classes, or against probabilities of the same shape."""
    name = "cross_entropy"
    classes = _Classes(name, input, weight)
    axis = classes.axis
    reduction = chosen_reduction(size_average, reduce, reduction)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{name}: label_smoothing must be in [0, 1], got {label_smoothing}")

    if target.shape == input.shape and target.dtype.is_floating_point:
        if ignore_index >= 0:
            raise RuntimeError(f"{name}: ignore_index needs classes, not probabilities")
        if label_smoothing > 0:
            target = target * (1 - label_smoothing) + label_smoothing / classes.count
        losses = -classes.weigh(input.log_softmax(axis) * target).sum(axis)
        return reduce_losses(name, losses, reduction)

    chosen, counted = classes.match(target, ignore_index)
    losses = _surprise(input, chosen, axis=axis)
    if label_smoothing == 0:
        return classes.reduce(losses, chosen, counted, reduction)
    uniform = -label_smoothing * classes.weigh(input.log_softmax(axis)).mean(axis)
    return classes.reduce((1 - label_smoothing) * losses, chosen, counted, reduction, uniform)


def _below_maximum(logits: Tensor, axis: int) -> Tensor:
    return logits - logits.detach().amax(axis, keepdim=True)


def _surprise_vjp(result: Tensor, logits: Tensor, chosen: Tensor, *, axis: int) -> Pullbacks:
    def softmax_less_target(grad: Tensor) -> Tensor:
        # The same expressions as in the forward pass, so that compiled code shares them.
        odds = _below_maximum(logits, axis).exp()
        grad = grad.unsqueeze(axis)
        return odds * (grad / odds.sum(axis, keepdim=True)) - grad.where(chosen, 0)

    return [softmax_less_target, None]


@custom_gradient(_surprise_vjp)
def _surprise(logits: Tensor, chosen: Tensor, *, axis: int) -> Tensor:
    """Minus the log-softmax of the chosen class."""
    shifted = _below_maximum(logits, axis)
    log_total = shifted.exp().sum(axis, keepdim=True).log()
    return log_total.squeeze(axis) - _pick(shifted, chosen, axis)


def _check_binary(name: str, input: Tensor, target: Tensor, *weights: Tensor | None) -> None:
    check_floating(name, input)
    if input.shape != target.shape:
        raise ValueError(mismatch(name, "expected equal shapes", input=input, target=target))
    for weight in weights:
        if weight is not None and broadcast_shape(name, [input.shape, weight.shape]) != input.shape:
            rule = "weights must broadcast to the input's shape"
            raise RuntimeError(mismatch(name, rule, input=input, weight=weight))


@recorded()
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of probabilities. Logarithms stop at -100, so it is always finite."""
    name = "binary_cross_entropy"
    check_same_dtype(name, input=input, target=target)
    _check_binary(name, input, target, weight)
    for role, values in (("input", input), ("target", target)):
        message = f"{name}: all elements of {role} should be between 0 and 1"
        require((values >= 0) & (values <= 1), RuntimeError, message)
    losses = _binary_surprise(input, target)
    losses = losses if weight is None else losses * weight
    return reduce_losses(name, losses, chosen_reduction(size_average, reduce, reduction))


def _binary_surprise_vjp(result: Tensor, p: Tensor, target: Tensor) -> Pullbacks:
    return [
        lambda grad: grad * (p - target) / (p * (1 - p)).clamp(min=1e-12),
        lambda grad: grad * -p.logit(),
    ]


@custom_gradient(_binary_surprise_vjp)
def _binary_surprise(p: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)


@recorded()
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    name = "binary_cross_entropy_with_logits"
    _check_binary(name, input, target, weight, pos_weight)
    if not target.dtype.is_floating_point:
        raise RuntimeError(mismatch(name, "expected probabilities", input=input, target=target))
    if pos_weight is None:
        losses = log1p_exp(input) - input * target
    else:
        losses = (1 - target) * log1p_exp(input) + pos_weight * target * log1p_exp(-input)
    losses = (losses if weight is None else losses * weight).to(target.dtype)
    return reduce_losses(name, losses, chosen_reduction(size_average, reduce, reduction))


@recorded()
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The divergence of `target` from the distribution whose log-probabilities are `input`."""
    broadcast_shape("kl_div", [input.shape, target.shape])
    reduction = chosen_reduction(size_average, reduce, reduction)
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = target.xlogy(target) - target * input
    if reduction == "batchmean":
        return losses.sum() / (input.shape[0] if input.ndim else 1)
    if reduction == "mean":
        message = "kl_div: 'mean' also divides by the number of classes; 'batchmean' does not"
        context.executor.warn(message)
    return reduce_losses("kl_div", losses, reduction)


@recorded()
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`input` is the mean. `var` may lack its last axis, or have one axis of size one."""
    name = "gaussian_nll_loss"
    broadcast_shape(name, [input.shape, target.shape])
    if not isinstance(var, Tensor):
        var = convert(var, input.dtype).expand(input.shape)
    if input.ndim and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    differing = [size for size, wanted in zip(var.shape, input.shape) if size != wanted]
    if var.ndim != input.ndim or differing not in ([], [1]):
        raise ValueError(mismatch(name, "var is of incorrect size", input=input, var=var))
    require(~(var < 0), ValueError, f"{name}: var has negative entries")
    var = clamp_pass_through(var, eps)
    losses = 0.5 * (var.log() + (input - target).square() / var)
    return reduce_losses(name, losses + 0.5 * math.log(math.tau) if full else losses, reduction)
