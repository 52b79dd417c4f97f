"""Affine maps of the last axis, and comparisons of feature vectors."""

from __future__ import annotations

import functools

from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.primitives import Add, Contract
from treadle.core.recording import recorded
from treadle.core.sizes import broadcasts_to
from treadle.nn.functional.checks import check_same_dtype, mismatch
from treadle.nn.functional.quantized import clamp_pass_through

_ADD = Add()


@recorded()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, from `(..., inputs)` to `(..., outputs)`.

    `weight` is `(outputs, inputs)` and `bias` is `(outputs,)`.

    Examples:
        >>> F.linear(treadle.ones(1, 3), treadle.ones(2, 3), treadle.tensor([0.0, 1.0]))
        tensor([[3., 4.]])
    """
    check_same_dtype("linear", input=input, weight=weight, bias=bias)
    input_shape, weight_shape = input._data.shape, weight._data.shape
    if len(weight_shape) not in (1, 2) or input_shape[-1:] != weight_shape[-1:]:
        rule = "expected shapes (..., inputs) and (outputs, inputs)"
        raise RuntimeError(mismatch("linear", rule, input=input, weight=weight))
    output = apply(_last_axes(len(input_shape), len(weight_shape)), input, weight)
    if bias is None:
        return output
    if not broadcasts_to(bias._data.shape, output._data.shape):
        rule = "the bias must have one entry for each output"
        raise RuntimeError(mismatch("linear", rule, weight=weight, bias=bias))
    return apply(_ADD, output, bias)


@functools.cache
def _last_axes(input_axes: int, weight_axes: int) -> Contract:
    *batch, summed = range(input_axes)
    outputs = range(input_axes, input_axes + weight_axes - 1)
    return Contract((*batch, summed), (*outputs, summed), (*batch, *outputs))


@recorded()
def normalize(
    input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divides each vector along `dim` by its `p`-norm, or by `eps` if that is larger."""
    unit = input / input.norm(p, dim, keepdim=True).clamp(min=eps)
    return unit if out is None else out.copy_(unit)


@recorded()
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`dot(x1, x2) / (norm(x1) * norm(x2))`, the cosine of the angle, for vectors along `dim`.

    The inputs broadcast, and each norm is taken to be at least `eps`.
    """
    shape = broadcast_shape("cosine_similarity", [x1.shape, x2.shape])
    first, second = (
        x / clamp_pass_through(x.norm(2, dim, keepdim=True), eps)
        for x in (x1.expand(shape), x2.expand(shape))
    )
    return (first * second).sum(dim)


@recorded()
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)
