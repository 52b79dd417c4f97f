"""What all distributions share: their shapes, and checks of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import treadle
from treadle.core.functions.arguments import Size
from treadle.core.functions.checks import require
from treadle.core.functions.promotion import broadcast_shape
from treadle.core.tensor import Tensor


class Distribution:
    """The base class of probability distributions.

    A sample has the shape `sample_shape + batch_shape + event_shape`. Draws are independent along
    the batch axes, and the event axes have one joint probability. Parameters and values are checked
    unless `validate_args` is false.
    """

    has_rsample = False  # Whether gradients can flow through samples.
    _validate_args = True
    _shown: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape = Size(batch_shape)
        self.event_shape = Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Sets whether distributions made without `validate_args` check their arguments."""
        Distribution._validate_args = value

    @property
    def mean(self) -> Tensor:
        """The expected value, of shape `batch_shape + event_shape`."""
        raise NotImplementedError

    @property
    def mode(self) -> Tensor:
        """The most probable value, or NaN where no value stands out."""
        raise NotImplementedError

    @property
    def variance(self) -> Tensor:
        """The variance of each element of a sample."""
        raise NotImplementedError

    @property
    def stddev(self) -> Tensor:
        """The square root of `variance`."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws values of shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with treadle.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws as `sample` does, but gradients flow from the values to the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no differentiable sample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability, or the density, of each event in `value`."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """The expected value of `-log_prob`, in nats, of shape `batch_shape`."""
        raise NotImplementedError

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        shapes = (f"{name}: {list(getattr(self, name).shape)}" for name in self._shown)
        return f"{type(self).__name__}({', '.join(shapes)})"

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _check(self, holds: Callable[[], Tensor], rule: str) -> None:
        if self._validate_args:
            require(holds(), ValueError, f"{type(self).__name__}: {rule}")

    def _check_value(self, value: Tensor, holds: Callable[[], Tensor], support: str) -> None:
        check_value(type(self).__name__, value, self._extended_shape())
        self._check(holds, f"the value must be {support}")


def check_value(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    """Raises unless `value` is a tensor that broadcasts against a sample of this shape."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name}: the value must be a tensor, not {type(value).__name__}")
    try:
        broadcast_shape(name, [value.shape, shape])
    except RuntimeError as error:
        raise ValueError(*error.args) from None
