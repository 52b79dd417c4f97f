"""Dropout whose masks PyTorch draws, so that its seed and its generator keep their meaning.

A forward pass that is made twice from one state, once in each library, then gets the same masks.
"""

from __future__ import annotations

from typing import Any

import torch

from treadle.core.recording import recorded
from treadle.core.state import wrap
from treadle.core.tensor import Tensor
from treadle.nn.functional import scaled_dot_product_attention
from treadle.nn.functional.attention import attention_weights
from treadle.pytorch.memory import Declined, blank_like, unseen
from treadle.pytorch.strides import in_order_of

_weights = recorded()(attention_weights)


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
        kept = blank_like(input, shape).bernoulli_(1 - p).numpy()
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
        result = scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        is_fused = query._path and _is_fused(query, key, value, attn_mask)
        return in_order_of(query, result) if is_fused else result
    if enable_gqa or not query.dtype == key.dtype == value.dtype:
        raise Declined("its arguments")
    return (
        dropout(_weights(query, key, attn_mask, is_causal, scale).contiguous(), dropout_p) @ value
    )


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether PyTorch would use its fused kernel, whose result lies in memory as the query does."""
    return (
        torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
        and all(x.ndim == 4 and x.shape[:2] == query.shape[:2] for x in (query, key, value))
        and all(x.stride(-1) == 1 for x in (query, key, value))
    )
