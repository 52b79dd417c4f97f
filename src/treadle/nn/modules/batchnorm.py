"""Normalisations by channel, which can keep running statistics for evaluation."""

from __future__ import annotations

from typing import ClassVar

import treadle
from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.checks import mismatch
from treadle.nn.modules.normalization import Rescaling


class _Tracking(Rescaling):
    """A normalisation by channel that can keep a running mean and variance."""

    ranks: ClassVar[tuple[int, ...]]  # How many axes an input may have.

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, shape, kind in (
            ("running_mean", (num_features,), dtype),
            ("running_var", (num_features,), dtype),
            ("num_batches_tracked", (), treadle.int64),
        ):
            buffer = treadle.zeros(shape, device=device, dtype=kind)
            self.register_buffer(name, buffer if track_running_stats else None)
        super().__init__((num_features,), affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        """Sets the running mean and the count of batches to 0, and the running variance to 1."""
        for name, buffer in self.named_buffers(recurse=False):
            if name in ("running_mean", "running_var", "num_batches_tracked"):
                init.constant_(buffer, int(name == "running_var"))

    def reset_parameters(self) -> None:
        """Resets the running statistics, and sets the scale to 1 and the shift to 0."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_rank(self, input: Tensor) -> None:
        if input.ndim not in self.ranks:
            rule = f"expected {' or '.join(map(str, self.ranks))} axes"
            raise ValueError(mismatch(type(self).__name__, rule, input=input))


class _BatchNorm(_Tracking):
    """With a `momentum` of None, the running statistics are the plain mean over all batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: float | Tensor = 0 if self.momentum is None else self.momentum
        if self.momentum is None and batches is not None:
            momentum = 1 / (batches + 1).to(input.dtype)
        is_frozen = self.training and not self.track_running_stats
        running = (None, None) if is_frozen else (self.running_mean, self.running_var)
        by_batch = self.training or self.running_mean is None
        output = F.batch_norm(input, *running, self.weight, self.bias, by_batch, momentum, self.eps)
        if batches is not None:
            batches.add_(1)
        return output


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        is_batched = input.ndim == self.ranks[-1]
        output = F.instance_norm(
            input if is_batched else input.unsqueeze(0),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            0 if self.momentum is None else self.momentum,
            self.eps,
        )
        return output if is_batched else output.squeeze(0)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `(batch, channels)` or `(batch, channels, length)` over the batch.

        output = (x - mean) / sqrt(variance + eps) * weight + bias

    In training mode it uses the batch's mean and variance, and moves the running statistics the
    fraction `momentum` of the way towards them. With a `momentum` of None they are the plain mean
    over all batches. In evaluation mode it uses the running statistics, unless
    `track_running_stats` is false. `affine=False` leaves out `weight` and `bias`.

    Examples:
        >>> norm = nn.BatchNorm1d(1)
        >>> norm(treadle.tensor([[2.0], [6.0]])).detach()
        tensor([[-1.0000],
                [ 1.0000]])
        >>> norm.running_mean
        tensor([0.4000])
    """

    ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for inputs of shape `(batch, channels, height, width)`."""

    ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for inputs of shape `(batch, channels, depth, height, width)`."""

    ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `([batch,] channels, length)` by itself.

    The arguments are those of `BatchNorm1d`, but by default there is no learned scale or shift, and
    there are no running statistics.
    """

    ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`InstanceNorm1d` for inputs of shape `([batch,] channels, height, width)`."""

    ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`InstanceNorm1d` for inputs of shape `([batch,] channels, depth, height, width)`."""

    ranks = (4, 5)
