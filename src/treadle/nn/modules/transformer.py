"""Transformers: stacks of residual blocks that attend, and then map each position by itself."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import treadle
from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.core.recording import members
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.modules.attention import MultiheadAttention
from treadle.nn.modules.container import ModuleList
from treadle.nn.modules.dropout import Dropout
from treadle.nn.modules.linear import Linear
from treadle.nn.modules.module import Module
from treadle.nn.modules.normalization import LayerNorm

Map = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Map] = {"relu": F.relu, "gelu": F.gelu}


class _Block(Module):
    """Residual branches, numbered from 1, each with its own `norm` and `dropout`."""

    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Map = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise RuntimeError(
                f"activation must be 'relu', 'gelu' or a function, got {activation!r}"
            )
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            self.add_module(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        for number in range(1, len(self._attentions) + 2):
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            self.add_module(f"norm{number}", norm)
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.norm_first = norm_first

    def _residual(self, x: Tensor, *branches: Map) -> Tensor:
        for number, branch in enumerate(branches, 1):
            norm, dropout = members(self, (f"norm{number}", f"dropout{number}"))
            x = x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))
        return x

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Map:
    """The branch that attends to `memory`, or without one to its own input."""

    def attend(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        return attention(x, keys, keys, need_weights=False, **options)[0]

    return attend


class TransformerEncoderLayer(_Block):
    """Self-attention and then a two-layer network on each position, each in a residual branch.

        x = norm1(x + self_attn(x))
        x = norm2(x + linear2(activation(linear1(x))))

    With `norm_first`, each branch normalises its own input instead. `dropout` acts on the attention
    weights, after the activation and at the end of each branch. The input and output are
    `(length, batch, d_model)`, or with `batch_first` `(batch, length, d_model)`. The masks are
    those of `MultiheadAttention`.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32, batch_first=True)
        >>> layer(treadle.zeros(3, 10, 16)).shape
        treadle.Size([3, 10, 16])
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        to_itself = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._residual(src, to_itself, self._feed_forward)


class TransformerDecoderLayer(_Block):
    """A `TransformerEncoderLayer` that also attends to `memory`, after attending to itself.

    `memory` is usually an encoder's output. The result has the shape of `tgt`.
    """

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        to_itself = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return self._residual(tgt, to_itself, to_memory, self._feed_forward)


class _Stack(Module):
    """Copies of one layer, which start from its weights, and perhaps a last normalisation."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through_layers(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer` in a row, and then `norm` if it is given.

    Every copy starts with the same weights.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """`enable_nested_tensor` and `mask_check` are accepted, and change nothing."""
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._through_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer` in a row, and then `norm` if it is given.

    Every copy starts with the same weights, and attends to the same `memory`.
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Tensor, memory: Tensor, *args: Any, **options: Any) -> Tensor:
        """Applies the layers. The other arguments are the masks of `TransformerDecoderLayer`."""
        return self._through_layers(tgt, memory, *args, **options)


class Transformer(Module):
    """An encoder of `src`, and a decoder of `tgt` that attends to the encoder's output.

    The result has the shape of `tgt`. `TransformerEncoderLayer` explains the arguments. Embeddings
    and positional encodings are not included.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Map = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        def parts(kind: type[_Block], count: int) -> tuple[Module, int, Module]:
            sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            return kind(*sizes, batch_first, norm_first, bias, device, dtype), count, norm

        if custom_encoder is None:
            custom_encoder = TransformerEncoder(*parts(TransformerEncoderLayer, num_encoder_layers))
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(*parts(TransformerDecoderLayer, num_decoder_layers))
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DType | None = None
    ) -> Tensor:
        """The mask that hides later positions: minus infinity above the diagonal, else zero."""
        return treadle.full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
