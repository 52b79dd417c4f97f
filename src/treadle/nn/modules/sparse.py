"""Tables of learned vectors."""

from __future__ import annotations

from typing import Any, Self

from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.tables import padding_row
from treadle.nn.modules.layer import Layer
from treadle.nn.parameter import Parameter, blank


class _Table(Layer):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        name, shape = type(self).__name__, (num_embeddings, embedding_dim)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_row(name, padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = blank(shape, device, dtype)
            self.reset_parameters()
        elif _weight.shape == shape:
            self.weight = Parameter(_weight, requires_grad=False)
        else:
            raise AssertionError(f"{name}: expected shape {list(shape)}, got {list(_weight.shape)}")
        self.weight.requires_grad_(not _freeze)

    def reset_parameters(self) -> None:
        """Draws the table from the standard normal distribution, and zeroes the padding row."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """Makes a table that shares the memory of the matrix `embeddings`.

        It is not trained unless `freeze` is false. The options are the constructor's.
        """
        if embeddings.ndim != 2:
            raise AssertionError(
                f"from_pretrained: expected a matrix, got {list(embeddings.shape)}"
            )
        rows, width = embeddings.shape
        return cls(rows, width, _weight=embeddings, **options).requires_grad_(not freeze)


class Embedding(_Table):
    """A learned table, which maps indices of shape `(...)` to rows `(..., embedding_dim)`.

    `weight` is `(num_embeddings, embedding_dim)`. `F.embedding` explains the options.

    Examples:
        >>> table = nn.Embedding(1000, 16)
        >>> table(treadle.tensor([[4, 7, 7]])).shape
        treadle.Size([1, 3, 16])
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(_Table):
    """A learned table that gives the sum, mean or maximum of the rows in each bag of indices.

    `F.embedding_bag` explains the options and the two ways to give the bags.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            device=device,
            dtype=dtype,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
