"""Dropout whose masks PyTorch draws, so that its seed and its generator keep their meaning.

A forward pass that is made twice from one state, once in each library, then gets the same masks.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from treadle.core.recording import recorded
from treadle.core.state import wrap
from treadle.core.tensor import Tensor
from treadle.nn.functional import scaled_dot_product_attention
from treadle.nn.functional.attention import attention_weights
from treadle.pytorch.memory import Declined, blank_like, unseen

QUICKER_FROM = 1024  # Elements, for which two calls of PyTorch's beat its `bernoulli_`.

_weights = recorded()(attention_weights)


def _bernoulli(blank: torch.Tensor, p: float) -> torch.Tensor:
    """`blank.bernoulli_(p)`, which takes nearly three times as long as drawing its numbers."""
    if blank.numel() < QUICKER_FROM or not _bernoulli_compares_doubles():
        return blank.bernoulli_(p)
    return torch.lt(torch.empty_like(blank, dtype=torch.float64).uniform_(), p, out=blank)


@functools.cache
def _bernoulli_compares_doubles() -> bool:
    """Some builds of PyTorch draw it with MKL instead."""
    first, second = torch.Generator("cpu"), torch.Generator("cpu")
    drawn = torch.empty(QUICKER_FROM, device="cpu").bernoulli_(0.3, generator=first)
    doubles = torch.rand(QUICKER_FROM, dtype=torch.float64, device="cpu", generator=second)
    return drawn.bool().equal(doubles < 0.3) and first.get_state().equal(second.get_state())


def dropout_in_pytorch(input: torch.Tensor, p: float) -> torch.Tensor:
    """PyTorch's own dropout of an ordinary tensor, while training, with quicker draws."""
    if not (0 < p < 1 and input.is_cpu and input.dtype is torch.float32) or input.is_nested:
        raise Declined
    if input.layout is not torch.strided or input.numel() < QUICKER_FROM:
        raise Declined
    return input * _bernoulli(torch.empty_like(input), 1 - p).div_(1 - p)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    """`shape` is the mask's, if it is not the input's."""
    if not 0 <= p < 1 or not input.is_floating_point() or not input.numel():
        raise Declined("its arguments")
    if not training or p == 0:
        return input
    with unseen():
        kept = _bernoulli(blank_like(input, shape), 1 - p).numpy()
    return _drop(input, wrap(kept), 1 / (1 - p), inplace)


def dropout2d(input: Tensor, **options: Any) -> Tensor:
    if input.ndim != 4:
        raise Declined("its arguments")
    return dropout(input, shape=(*input.shape[:2], 1, 1), **options)


@recorded()
def _drop(input: Tensor, kept: Tensor, scale: float, inplace: bool) -> Tensor:
    noise = kept * scale
    return input.mul_(noise) if inplace else input * noise


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not dropout_p:
        return scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if enable_gqa or not query.dtype == key.dtype == value.dtype:
        raise Declined("its arguments")
    return (
        dropout(_weights(query, key, attn_mask, is_causal, scale).contiguous(), dropout_p) @ value
    )


def like_dropout(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A tensor in the order of dropout's result. Nothing is drawn."""
    return input.clone()


def like_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Likewise for attention, which with dropout ends in a matrix product."""
    if kwargs.get("dropout_p") or any(args[4:5]):
        return torch.empty(0)
    return torch._C._nn.scaled_dot_product_attention(*args, **kwargs)
