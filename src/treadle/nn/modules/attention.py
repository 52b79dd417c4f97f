"""Attention in several heads, with learned projections before and after."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import treadle
from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.core.recording import recorded
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.attention import attention_weights
from treadle.nn.functional.checks import mismatch
from treadle.nn.functional.padding import with_margins
from treadle.nn.modules.linear import Linear
from treadle.nn.modules.module import Module
from treadle.nn.parameter import blank

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """Attention in `num_heads` heads, with learned projections of its inputs and its output.

    Each head takes `embed_dim // num_heads` of the projected features, and computes:

        softmax(q @ k.mT / sqrt(features) + mask) @ v

    Inputs are `(length, batch, features)`, or with `batch_first` `(batch, length, features)`, or
    have no batch axis. Keys have `kdim` features and values `vdim`, by default `embed_dim`.
    `dropout` acts on the attention weights. `add_bias_kv` appends a learned key and value to each
    sequence, and `add_zero_attn` a key and value of zeros.

    Examples:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
        >>> x = treadle.randn(3, 5, 8)
        >>> output, weights = attention(x, x, x)
        >>> output.shape, weights.shape
        (treadle.Size([3, 5, 8]), treadle.Size([3, 5, 5]))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1:
            raise ValueError(f"{_NAME}: embed_dim and num_heads must be positive")
        if embed_dim % num_heads:
            raise AssertionError(
                f"{_NAME}: {embed_dim} features must divide into {num_heads} heads"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        new = functools.partial(blank, device=device, dtype=dtype)
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = new((3 * embed_dim, embed_dim)) if is_packed else None
        self.q_proj_weight = None if is_packed else new((embed_dim, embed_dim))
        self.k_proj_weight = None if is_packed else new((embed_dim, self.kdim))
        self.v_proj_weight = None if is_packed else new((embed_dim, self.vdim))
        self.in_proj_bias = new((3 * embed_dim,)) if bias else None
        self.bias_k = new((1, 1, embed_dim)) if add_bias_kv else None
        self.bias_v = new((1, 1, embed_dim)) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for fill, tensors in (
            (init.xavier_uniform_, (self.in_proj_weight, *separate)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
        ):
            for tensor in tensors:
                if tensor is not None:
                    fill(tensor)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, shaped like `query`, and the attention weights or None.

        The weights are `(batch, queries, keys)`, or `(batch, heads, queries, keys)` if they are not
        averaged. `key_padding_mask` is `(batch, keys)`, and `attn_mask` is `(queries, keys)` or
        `(batch * heads, queries, keys)`. A boolean mask is true where attention is *not* allowed,
        and a float mask is added to the scores. `is_causal` only describes `attn_mask`, which must
        still be given.
        """
        if is_causal and attn_mask is None:
            raise RuntimeError(f"{_NAME}: is_causal needs the causal attn_mask too")
        is_time_first = query.ndim == 3 and not self.batch_first
        self._check(query, key, value, is_time_first)
        separate = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights, values = _weights_and_values(
            [query, key, value],
            _Layer(
                self.in_proj_weight,
                separate,
                self.in_proj_bias,
                self.bias_k,
                self.bias_v,
                self.add_zero_attn,
                self.num_heads,
                is_time_first,
            ),
            attn_mask,
            key_padding_mask,
        )
        weights = F.dropout(weights, self.dropout, self.training)
        output = self.out_proj(_mixed(weights, values, is_time_first))
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor, is_time_first: bool) -> None:
        widths = [self.embed_dim, self.kdim, self.vdim]
        batch_axis = int(is_time_first)
        if (
            query.ndim not in (2, 3)
            or key.ndim != query.ndim
            or key.shape[:-1] != value.shape[:-1]
            or [x.shape[-1] for x in (query, key, value)] != widths
            or (query.ndim == 3 and query.shape[batch_axis] != key.shape[batch_axis])
        ):
            rule = f"expected one batch, a value for each key, and {widths} features"
            raise RuntimeError(mismatch(_NAME, rule, query=query, key=key, value=value))


class _Layer(NamedTuple):
    """The parameters and settings that come before a layer's dropout."""

    packed_weight: Tensor | None
    separate_weights: list[Any]
    bias: Tensor | None
    learned_key: Tensor | None
    learned_value: Tensor | None
    adds_zero: bool
    heads: int
    is_time_first: bool


# A text is generated with a call of the model for each token, so these are one entry each.


@recorded()
def _weights_and_values(
    inputs: list[Tensor], layer: _Layer, attn_mask: Tensor | None, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each head, `(queries, keys)` and `(keys, features)`."""
    q, k, v = _project(inputs, layer)
    if layer.is_time_first:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    mask, given_keys = _mask(q, k, layer.heads, attn_mask, padding), k.shape[-2]
    k = _with_extra_keys(k, layer.learned_key, layer.adds_zero)
    v = _with_extra_keys(v, layer.learned_value, layer.adds_zero)
    if mask is not None:
        mask = with_margins(mask, [(0, k.shape[-2] - given_keys)])
    heads = layer.heads, q.shape[-1] // layer.heads
    q, k, v = (x.unflatten(-1, heads).transpose(-3, -2) for x in (q, k, v))
    return attention_weights(q, k, mask, is_causal=False).to(v.dtype), v


@recorded()
def _mixed(weights: Tensor, values: Tensor, is_time_first: bool) -> Tensor:
    mixed = (weights @ values).transpose(-3, -2)
    return (mixed.transpose(0, 1) if is_time_first else mixed).flatten(-2)


def _project(inputs: list[Tensor], layer: _Layer) -> Sequence[Tensor]:
    (query, key, value), packed, bias = inputs, layer.packed_weight, layer.bias
    if packed is not None and query is key is value:
        return F.linear(query, packed, bias).chunk(3, -1)
    weights = layer.separate_weights if packed is None else packed.chunk(3)
    return list(map(F.linear, inputs, weights, [None] * 3 if bias is None else bias.chunk(3)))


def _with_extra_keys(x: Tensor, learned: Tensor | None, adds_zero: bool) -> Tensor:
    if learned is not None:
        x = treadle.cat([x, learned.flatten().expand(*x.shape[:-2], 1, -1)], -2)
    return with_margins(x, [(0, int(adds_zero)), (0, 0)])


def _mask(
    q: Tensor, k: Tensor, heads: int, attn_mask: Tensor | None, padding: Tensor | None
) -> Tensor | None:
    """What both masks add to the scores, which are `(batch, heads, queries, keys)`."""
    *batch, queries, _ = q.shape
    keys = k.shape[-2]
    terms = []
    if attn_mask is not None:
        shapes = [(queries, keys), (math.prod(batch) * heads, queries, keys)]
        term = _additive("attn_mask", attn_mask, shapes, q.dtype)
        terms.append(term if term.ndim == 2 else term.unflatten(0, (*batch, heads)))
    if padding is not None:
        term = _additive("key_padding_mask", padding, [(*batch, keys)], q.dtype)
        terms.append(term.reshape(*batch, 1, 1, keys))
    return functools.reduce(treadle.add, terms) if terms else None


def _additive(role: str, mask: Tensor, shapes: list[tuple[int, ...]], dtype: DType) -> Tensor:
    if mask.shape not in shapes:
        rule = f"{role} must have shape {' or '.join(str(list(shape)) for shape in shapes)}"
        raise RuntimeError(mismatch(_NAME, rule, **{role: mask}))
    if mask.dtype is treadle.bool:
        return treadle.zeros((), dtype=dtype).where(~mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise AssertionError(mismatch(_NAME, "expected booleans or floats", **{role: mask}))
    return mask.to(dtype)
