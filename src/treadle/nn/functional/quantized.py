"""Composites for networks that will run in integers. The last axis holds the features."""

from __future__ import annotations

import treadle
from treadle import Tensor
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.functions.arguments import check_floating
from treadle.core.functions.checks import require
from treadle.core.primitives import Gather, Pullbacks, Saving
from treadle.core.recording import recorded
from treadle.nn.functional.checks import as_index, mismatch
from treadle.nn.functional.regression import difference, reduce_losses


@recorded()
def crelu(input: Tensor) -> Tensor:
    """The clipped ReLU, `clamp(x, 0, 1)`."""
    return input.clamp(0, 1)


@recorded()
def screlu(input: Tensor) -> Tensor:
    """The squared clipped ReLU, `clamp(x, 0, 1) ** 2`."""
    return _screlu(input)


@custom_gradient(
    lambda _, x: [Saving([x], lambda grad: (grad * (x + x)).where((x >= 0) & (x <= 1), 0))]
)
def _screlu(x: Tensor) -> Tensor:
    return crelu(x).square()


@recorded()
def sqrrelu(input: Tensor) -> Tensor:
    """The squared ReLU, `max(x, 0) ** 2`."""
    return input.relu().square()


@recorded()
def pairwise_mul(input: Tensor) -> Tensor:
    """The first half of the features times the second half."""
    if input.ndim == 0 or input.shape[-1] % 2:
        rule = "expected an even number of features"
        raise RuntimeError(mismatch("pairwise_mul", rule, input=input))
    half = input.shape[-1] // 2
    return input[..., :half] * input[..., half:]


@recorded()
def select_bucket(input: Tensor, bucket: Tensor, buckets: int) -> Tensor:
    """Cuts the features into `buckets` equal parts, and keeps the part that each row names.

    `input` is `(..., buckets * outputs)`, `bucket` holds integers of shape `(...)` or `(..., 1)`,
    and the result is `(..., outputs)`. A bucket out of range raises `IndexError`.

    Examples:
        >>> scores = treadle.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]])
        >>> F.select_bucket(scores, treadle.tensor([1, 0]), 2)
        tensor([[3., 4.],
                [5., 6.]])
    """
    name = "select_bucket"
    if input.ndim == 0 or buckets < 1 or input.shape[-1] % buckets:
        rule = f"the features must divide into {buckets} buckets"
        raise RuntimeError(mismatch(name, rule, input=input))
    bucket = _one_for_each_row(name, input, bucket, buckets)
    runs = input.unflatten(-1, (buckets, input.shape[-1] // buckets))
    return apply(Gather(batch_axes=bucket.ndim), runs, bucket)


@recorded()
def bucket_linear(
    input: Tensor, weight: Tensor, bucket: Tensor, bias: Tensor | None = None
) -> Tensor:
    """A linear layer for each bucket, of which each row computes only the one that it names.

    It gives what `select_bucket` would after one wide layer. `weight` is
    `(buckets, outputs, inputs)`, and `bias` is `(buckets, outputs)`.
    """
    name = "bucket_linear"
    if input.ndim == 0 or weight.ndim != 3 or weight.shape[2] != input.shape[-1]:
        rule = "expected a weight of (buckets, outputs, inputs)"
        raise RuntimeError(mismatch(name, rule, input=input, weight=weight))
    if bias is not None and bias.shape != weight.shape[:2]:
        rule = "expected a bias of (buckets, outputs)"
        raise RuntimeError(mismatch(name, rule, weight=weight, bias=bias))
    bucket = _one_for_each_row(name, input, bucket, len(weight))
    result = treadle.einsum("...i,...oi->...o", input, apply(Gather(), weight, bucket))
    return result if bias is None else result + apply(Gather(), bias, bucket)


def _one_for_each_row(name: str, input: Tensor, bucket: Tensor, buckets: int) -> Tensor:
    bucket = as_index(name, "bucket", bucket)
    rows = tuple(input.shape[:-1])
    if bucket.shape not in (rows, (*rows, 1)):
        raise RuntimeError(mismatch(name, "expected a bucket per row", input=input, bucket=bucket))
    bucket = bucket.reshape(rows)
    message = f"{name}: bucket {{}} is out of range for {buckets} buckets"
    require((bucket >= 0) & (bucket < buckets), IndexError, message, bucket)
    return bucket


@recorded()
def abs_power_error(input: Tensor, target: Tensor, power: float, reduction: str = "mean") -> Tensor:
    """The loss `abs(input - target) ** power`, for a positive `power`, averaged by default.

    Its gradient is zero where the two are equal. Like `mse_loss`, it warns if their shapes differ.
    """
    if not power > 0:
        raise ValueError(f"abs_power_error: power must be positive, got {power}")
    error = difference("abs_power_error", input, target)
    exact = error == 0  # Below a power of one, the slope there is infinite.
    losses = (error.abs().masked_fill(exact, 1) ** power).masked_fill(exact, 0)
    return reduce_losses("abs_power_error", losses, reduction)


def _pass_through(result: Tensor, x: Tensor, **options: object) -> Pullbacks:
    return [lambda grad: grad]


@recorded()
def fake_quantize(input: Tensor, scale: float, round: bool = True) -> Tensor:
    """Rounds each value to a multiple of `1 / scale`, and passes the gradient through unchanged.

    It takes the nearest, with ties away from zero, or with `round=False` the next toward zero. The
    product with `scale` is taken in float64, as it is for an exported network.

    Examples:
        >>> F.fake_quantize(treadle.tensor([0.999, -0.125]), 4)
        tensor([ 1.0000, -0.2500])
    """
    check_floating("fake_quantize", input)
    if not scale > 0:
        raise ValueError(f"fake_quantize: scale must be positive, got {scale}")
    return _fake_quantize(input, scale=scale, round=round)


@custom_gradient(_pass_through)
def _fake_quantize(x: Tensor, *, scale: float, round: bool) -> Tensor:
    # Exported networks are scaled in float64. A float32 product could round to another integer.
    scaled = x.double() * scale
    steps = scaled.trunc()
    if round:
        steps = treadle.where((scaled - steps).abs() >= 0.5, steps + scaled.sign(), steps)
    return (steps / scale).to(x.dtype)


@recorded()
def clamp_pass_through(input: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """`clamp`, but the gradient passes through unchanged, even outside the bounds."""
    return _clamp_pass_through(input, min=min, max=max)


@custom_gradient(_pass_through)
def _clamp_pass_through(x: Tensor, *, min: float | None, max: float | None) -> Tensor:
    return x.clamp(min, max)
