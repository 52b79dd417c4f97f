"""Losses that are negative log-likelihoods or divergences."""

from __future__ import annotations

import functools
import math

from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.execution import context
from treadle.core.functions.arguments import check_floating
from treadle.core.functions.checks import require
from treadle.core.functions.creation import iota
from treadle.core.functions.indexing import pick_along
from treadle.core.functions.promotion import broadcast_shape, convert
from treadle.core.primitives import Pullbacks, Saving
from treadle.core.recording import recorded, with_routines
from treadle.nn.functional.activations import log1p_exp
from treadle.nn.functional.checks import as_index, check_same_dtype, mismatch
from treadle.nn.functional.quantized import clamp_pass_through
from treadle.nn.functional.regression import chosen_reduction, reduce_losses

# PyTorch's bounds, which keep binary cross-entropy and its gradient finite at 0 and 1.
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


class _Classes:
    """The class axis of a loss's input: the second, or the only one."""

    def __init__(self, name: str, input: Tensor, weight: Tensor | None) -> None:
        check_same_dtype(name, input=input, weight=weight)
        check_floating(name, input)
        if input.ndim == 0:
            raise ValueError(mismatch(name, "expected an axis of classes", input=input))
        self.name, self.input = name, input
        self.axis = min(1, input.ndim - 1)
        self.count = input._data.shape[self.axis]
        if weight is not None and weight.shape != (self.count,):
            rule = "expected a weight for each class"
            raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
        self.weight = None if weight is None else self._along_axis(weight)

    def _along_axis(self, vector: Tensor) -> Tensor:
        trailing_axes = self.input.ndim - self.axis - 1
        return vector.reshape(self.count, *[1] * trailing_axes) if trailing_axes else vector

    def weigh(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight

    def match(self, target: Tensor, ignore_index: int) -> None:
        """Checks and keeps each row's class, and a mask of the rows that count."""
        name, shape = self.name, self.input._data.shape
        target = as_index(name, "target", target)
        if len(shape) == 1 and target.shape == (1,):
            target = target.squeeze(0)
        if target.shape != shape[: self.axis] + shape[self.axis + 1 :]:
            other_batch = len(shape) > 1 and target.shape[:1] != shape[:1]
            rule = "expected a class for each row of the batch"
            raise (ValueError if other_batch else RuntimeError)(
                mismatch(name, rule, input=self.input, target=target)
            )
        self.counted = _counted_rows(name, target, ignore_index, self.count)
        self.target = target.unsqueeze(self.axis)

    @functools.cached_property
    def chosen(self) -> Tensor:
        """A mask of each row's class, shaped like the input."""
        classes = convert(iota(self.count, self.target.device), self.target.dtype)
        return self._along_axis(classes) == self.target

    def picked(self) -> Tensor:
        """The input's entry for each row's class. Only compiled code gets the mask for free."""
        if context.executor is not context.numpy:
            return _pick(self.input, self.chosen, self.axis)
        return pick_along(self.input, self.axis, self.target.clone()).squeeze(self.axis)

    def reduce(self, losses: Tensor, reduction: str, unweighted: Tensor | None = None) -> Tensor:
        """Weighs each row's loss by its class, and reduces over the rows that count."""
        counted = self.counted
        if self.weight is None:
            shares = counted.to(losses.dtype)
        else:
            shares = _pick(self.weight, self.chosen, self.axis).where(counted, 0)
            losses = losses * shares
        if unweighted is not None:
            losses = losses + unweighted
        return reduce_losses(self.name, losses.where(counted, 0), reduction, shares)


@with_routines
def _counted_rows(name: str, target: Tensor, ignore_index: int, classes: int) -> Tensor:
    """A mask of the rows that are not ignored. Each of those must name a class."""
    counted = target != ignore_index
    message = f"{name}: target {{}} is out of bounds for {{size}} classes"
    require(~counted | ((target >= 0) & (target < classes)), IndexError, message, target, classes)
    return counted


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
    """The negative log-likelihood of each row's class: `-input[row, target[row]]`.

    `input` holds log-probabilities. The shapes and options are those of `cross_entropy`.
    """
    classes = _Classes("nll_loss", input, weight)
    classes.match(target, ignore_index)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return classes.reduce(-classes.picked(), reduction)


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
    """The usual loss of a classifier: the mean of `-log_softmax(input)[row, target[row]]`.

    - `input` holds unnormalised scores, of shape `(batch, classes, ...)` or `(classes,)`.
    - `target` holds class indices, and has that shape without the axis of classes. Or it holds
      probabilities, and has the same shape.
    - `weight` scales the loss of each class. With indices, the mean then divides by the sum of the
      rows' weights.
    - Rows whose target is `ignore_index` do not count.
    - `label_smoothing` spreads that fraction of each target evenly over all classes.
    - `reduction` is `"mean"`, `"sum"` or `"none"`.

    Examples:
        >>> scores = treadle.tensor([[2.0, 0.0], [0.0, 0.0]])
        >>> F.cross_entropy(scores, treadle.tensor([0, 1]), reduction="none")
        tensor([0.1269, 0.6931])
    """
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

    classes.match(target, ignore_index)
    losses = _log_loss(input, classes.chosen, axis=axis)
    if label_smoothing == 0:
        return classes.reduce(losses, reduction)
    uniform = -label_smoothing * classes.weigh(input.log_softmax(axis)).mean(axis)
    return classes.reduce((1 - label_smoothing) * losses, reduction, uniform)


def _below_maximum(logits: Tensor, axis: int) -> Tensor:
    return logits - logits.detach().amax(axis, keepdim=True)


def _log_loss_vjp(result: Tensor, logits: Tensor, chosen: Tensor, *, axis: int) -> Pullbacks:
    return [Saving([logits, chosen], lambda g: _softmax_less_target(g, logits, chosen, axis)), None]


@with_routines
def _softmax_less_target(grad: Tensor, logits: Tensor, chosen: Tensor, axis: int) -> Tensor:
    # The same expressions as in the forward pass, so that compiled code shares them.
    odds = _below_maximum(logits, axis).exp()
    grad = grad.unsqueeze(axis)
    return odds * (grad / odds.sum(axis, keepdim=True)) - grad.where(chosen, 0)


@custom_gradient(_log_loss_vjp)
def _log_loss(logits: Tensor, chosen: Tensor, *, axis: int) -> Tensor:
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
    """`-(target * log(input) + (1 - target) * log(1 - input))`, averaged by default.

    Both hold probabilities, in one shape, and `weight` scales each element's loss. Logarithms stop
    at -100, so the loss is always finite.
    """
    name = "binary_cross_entropy"
    check_same_dtype(name, input=input, target=target)
    _check_binary(name, input, target, weight)
    for role, values in (("input", input), ("target", target)):
        message = f"{name}: all elements of {role} should be between 0 and 1"
        require((values >= 0) & (values <= 1), RuntimeError, message)
    losses = _binary_log_loss(input, target)
    losses = losses if weight is None else losses * weight
    return reduce_losses(name, losses, chosen_reduction(size_average, reduce, reduction))


def _binary_log_loss_vjp(result: Tensor, p: Tensor, target: Tensor) -> Pullbacks:
    return [
        Saving(
            [p, target], lambda grad: grad * (p - target) / (p * (1 - p)).clamp(min=_LEAST_VARIANCE)
        ),
        Saving([p], lambda grad: grad * -p.logit()),
    ]


@custom_gradient(_binary_log_loss_vjp)
def _binary_log_loss(p: Tensor, target: Tensor) -> Tensor:
    log_no, log_yes = (-p).log1p().clamp(min=_LEAST_LOG), p.log().clamp(min=_LEAST_LOG)
    return (target - 1) * log_no - target * log_yes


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
    """`binary_cross_entropy(sigmoid(input), target)`, computed without overflow.

    `pos_weight` scales the term of the positive class, to make up for its being rare.

    Examples:
        >>> F.binary_cross_entropy_with_logits(treadle.zeros(2), treadle.tensor([0.0, 1.0]))
        tensor(0.6931)
    """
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
    """`target * (log(target) - input)`: the terms of the Kullback-Leibler divergence.

    `input` holds log-probabilities, and so does `target` with `log_target`. `reduction="batchmean"`
    gives the mean divergence of a row. `"mean"` divides by the number of classes too, and warns.
    """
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
    """`(log(var) + (input - target) ** 2 / var) / 2`, averaged by default.

    It is the negative log-likelihood of `target` under a normal distribution with mean `input`, and
    `full` adds the constant `log(2 * pi) / 2`. `var` is taken to be at least `eps`. It may lack the
    input's last axis, or have one axis of size 1.
    """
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
