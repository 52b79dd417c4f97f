"""Attention: each query takes a mean of the values, weighted by how well their keys match it."""

from __future__ import annotations

import math

import treadle
from treadle import Tensor
from treadle.core.dispatch import custom_gradient
from treadle.core.functions.arguments import check_floating
from treadle.core.functions.conversion import round_to_bfloat16
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.precision import without_autocast
from treadle.core.recording import recorded
from treadle.nn.functional.checks import check_same_dtype, mismatch
from treadle.nn.functional.noise import dropout

_NAME = "scaled_dot_product_attention"


@recorded(draws=True)
def scaled_dot_product_attention(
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
    """Gives each query a mean of the values, weighted by how well their keys match it.

        softmax(query @ key.mT * scale + mask) @ value

    `query` is `(..., queries, e)`, `key` is `(..., keys, e)` and `value` is
    `(..., keys, features)`. The result is `(..., queries, features)`, and `scale` is `1 / sqrt(e)`
    by default.

    A boolean mask is true where attention is allowed; any other is added to the scores. `is_causal`
    lets each query see only the keys up to its own position. With `enable_gqa`, consecutive heads
    of the query share a head of the key and of the value.

    Examples:
        >>> x = treadle.randn(2, 4, 10, 16)  # Batch, heads, positions and features.
        >>> F.scaled_dot_product_attention(x, x, x, is_causal=True).shape
        treadle.Size([2, 4, 10, 16])
    """
    operands = {"query": query, "key": key, "value": value}
    check_same_dtype(_NAME, **operands)
    check_floating(_NAME, query)
    if (
        min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2)
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        rule = "expected shapes (..., queries, e), (..., keys, e) and (..., keys, features)"
        raise RuntimeError(mismatch(_NAME, rule, **operands))
    if enable_gqa:
        heads = query.shape[-3]
        if heads % key.shape[-3] or heads % value.shape[-3]:
            rule = "the heads of the key and of the value must divide the query's"
            raise RuntimeError(mismatch(_NAME, rule, **operands))
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    try:
        broadcast_shape(_NAME, [x.shape[:-2] for x in (query, key, value)])
    except RuntimeError:
        raise RuntimeError(mismatch(_NAME, "the batch axes must broadcast", **operands)) from None
    weights = attention_weights(query, key, attn_mask, is_causal, scale)
    if value.dtype is not treadle.bfloat16:
        return dropout(weights, dropout_p) @ value
    return (round_to_bfloat16(dropout(weights, dropout_p)) @ value.float()).bfloat16()


@custom_gradient(lambda result, x: [round_to_bfloat16])
def _round_gradient(x: Tensor) -> Tensor:
    return x.clone()


def _products(query: Tensor, key: Tensor) -> Tensor:
    """Those of bfloat16 are float32, as a softmax needs. Their gradient is multiplied rounded."""
    if query.dtype is not treadle.bfloat16:
        return query @ key.mT
    return _round_gradient(without_autocast(treadle.matmul, query.float(), key.float().mT))


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """`(..., queries, keys)`. A row sums to one, or to zero if the mask allows it no key.

    From bfloat16 operands it is float32.
    """
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    scores = _products(query, key) * scale
    if is_causal:
        queries, keys = scores.shape[-2:]
        position = treadle.arange(queries, device=query.device).unsqueeze(1)
        past = treadle.arange(keys, device=query.device) <= position
        if mask is not None:
            raise RuntimeError(f"{_NAME}: give attn_mask or is_causal, not both")
        return scores.where(past, -math.inf).softmax(-1)
    if mask is None:
        return scores.softmax(-1)

    if broadcast_shape(_NAME, [scores.shape, mask.shape]) != scores.shape:
        rule = "the mask must broadcast to the scores"
        raise RuntimeError(mismatch(_NAME, rule, scores=scores, attn_mask=mask))
    if mask.dtype is treadle.bool:
        allowed, scores = mask, scores.where(mask, -math.inf)
    elif mask.dtype in (treadle.float32, query.dtype):
        allowed, scores = mask != -math.inf, scores + mask
    else:
        rule = "the mask must be boolean or of the query's dtype"
        raise RuntimeError(mismatch(_NAME, rule, query=query, attn_mask=mask))
    attends = allowed.any(-1, keepdim=True)
    return scores.where(attends, 0).softmax(-1).where(attends, 0)
