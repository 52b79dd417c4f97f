"""Sparse matrices, under the names of `torch.sparse`."""

from treadle.core.functions.coo import SparseTensor, mm, sparse_coo_tensor

__all__ = ["FloatTensor", "SparseTensor", "mm", "sum"]

FloatTensor = sparse_coo_tensor  # The older name, which many graph nets still use.
sum = SparseTensor.sum
