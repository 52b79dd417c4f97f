"""Switches that programs set for PyTorch's vendor libraries. treadle uses none of those."""

from treadle.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
