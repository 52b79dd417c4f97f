"""PyTorch-style tensors and autodiff that compile a whole training step to one native call."""

from treadle.core.tensor import Tensor

__all__ = ["Tensor"]
