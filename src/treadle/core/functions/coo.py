"""Sparse tensors in coordinate (COO) format: a list of positions, and a value for each.

One is a pair of ordinary tensors, and its operations are gathers and scatters on those. So they
differentiate and compile like any composite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.core import dtypes
from treadle.core.devices import Device, DeviceLike
from treadle.core.dtypes import bfloat16, float32
from treadle.core.execution import context
from treadle.core.functions.arguments import Dims, Size, describe, sizes, wrap_axes, wrap_axis
from treadle.core.functions.checks import checked_index
from treadle.core.functions.creation import arange, as_tensor
from treadle.core.functions.joining import cat, stack
from treadle.core.functions.promotion import NUMBER_TYPES
from treadle.core.precision import without_autocast
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def _on_values(method: str) -> Callable[..., SparseTensor]:
    def forward(self: SparseTensor, *args: Any, **kwargs: Any) -> SparseTensor:
        values = getattr(self._entries, method)(*args, **kwargs)
        return self if values is self._entries else self._with(values)

    forward.__name__, forward.__doc__ = method, f"`Tensor.{method}`, on the stored values."
    return forward


class SparseTensor:
    """A tensor stored as a list of positions and a value for each; other elements are zero.

    `sparse_coo_tensor` and `Tensor.to_sparse` make one. Values at one position add up.
    """

    is_sparse = True

    def __init__(
        self, positions: Tensor, entries: Tensor, shape: Sequence[int], is_coalesced: bool = False
    ) -> None:
        self._positions, self._entries = positions, entries
        self._is_coalesced = is_coalesced
        self.shape = Size(shape)

    def _with(self, entries: Tensor) -> SparseTensor:
        positions = self._positions.to(entries.device)
        return SparseTensor(positions, entries, self.shape, self._is_coalesced)

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the values."""
        return self._entries.dtype

    @property
    def device(self) -> Device:
        """Where the values are."""
        return self._entries.device

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to the values."""
        return self._entries.requires_grad

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[wrap_axis("size", dim, self.ndim)]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"SparseTensor(size={tuple(self.shape)}, nnz={self._nnz()}, dtype={self.dtype})"

    # What is stored.

    def _nnz(self) -> int:
        return len(self._entries)

    def _indices(self) -> Tensor:
        return self._positions

    def _values(self) -> Tensor:
        return self._entries.detach()

    def is_coalesced(self) -> bool:
        """Whether the positions are known to be distinct and in row-major order."""
        return self._is_coalesced

    def indices(self) -> Tensor:
        """The positions of a coalesced tensor, one in each column."""
        self._check_coalesced("indices")
        return self._positions

    def values(self) -> Tensor:
        """The values of a coalesced tensor."""
        self._check_coalesced("values")
        return self._entries

    def _check_coalesced(self, name: str) -> None:
        if not self._is_coalesced:
            raise RuntimeError(f"{name}: the tensor is uncoalesced; call coalesce() first")

    def _offsets(self) -> Tensor:
        """Where each value would lie in a contiguous dense tensor."""
        offsets = self._positions.new_zeros(self._nnz())
        for along, size in zip(self._positions, self.shape):
            offsets = offsets * size + along
        return offsets

    def coalesce(self) -> SparseTensor:
        """The same tensor with its positions sorted, and each stored once."""
        if self._is_coalesced:
            return self
        offsets, slots = self._offsets().unique(return_inverse=True)
        positions = self._positions.new_zeros(self.ndim, len(offsets))
        entries = self._entries.new_zeros(len(offsets)).index_add(0, slots, self._entries)
        positions = positions.index_copy(1, slots, self._positions)
        return SparseTensor(positions, entries, self.shape, is_coalesced=True)

    # Conversion.

    def to_dense(self) -> Tensor:
        """The ordinary tensor with the same elements."""
        zeros = self._entries.new_zeros(self.shape.numel())
        return zeros.index_add_(0, self._offsets(), self._entries).view(self.shape)

    def to_sparse(self) -> SparseTensor:
        """Returns the tensor itself, which is sparse already."""
        return self

    to, cpu, cuda, detach = map(_on_values, ("to", "cpu", "cuda", "detach"))
    clone, float, double = map(_on_values, ("clone", "float", "double"))

    def transpose(self, dim0: int, dim1: int) -> SparseTensor:
        """The tensor with two axes exchanged."""
        first, second = (wrap_axis("transpose", dim, self.ndim) for dim in (dim0, dim1))
        order = [{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)]
        positions = stack([self._positions[axis] for axis in order])
        return SparseTensor(positions, self._entries, [self.shape[axis] for axis in order])

    def t(self) -> SparseTensor:
        """The transpose of a matrix."""
        if self.ndim > 2:
            raise RuntimeError(f"t: expected at most two axes, got {self!r}")
        return self.transpose(0, -1)

    T = property(t)

    # Arithmetic.

    def sum(self, dim: Dims = None) -> Any:
        """The sum over some axes, which is sparse unless they are all the axes."""
        axes = range(self.ndim) if dim is None else wrap_axes("sum", dim, self.ndim)
        if not (kept := [axis for axis in range(self.ndim) if axis not in axes]):
            return self._entries.sum()
        positions = stack([self._positions[axis] for axis in kept])
        entries = self._entries if self.dtype.is_floating_point else self._entries.long()
        return SparseTensor(positions, entries, [self.shape[axis] for axis in kept]).coalesce()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, SparseTensor):
            return self.to_dense() + other if is_tensor(other) else NotImplemented
        if other.shape != self.shape:
            raise RuntimeError(f"add: the shapes of {self!r} and {other!r} differ")
        positions = cat([self._positions, other._positions], 1)
        return SparseTensor(positions, cat([self._entries, other._entries]), self.shape)

    def __mul__(self, other: Any) -> SparseTensor:
        if is_tensor(other):
            return self._with(self._entries * other.expand(self.shape)[tuple(self._positions)])
        is_number = isinstance(other, NUMBER_TYPES)
        return self._with(self._entries * other) if is_number else NotImplemented

    def __truediv__(self, other: Any) -> SparseTensor:
        is_number = isinstance(other, NUMBER_TYPES) or (is_tensor(other) and not other.ndim)
        return self._with(self._entries / other) if is_number else NotImplemented

    def __neg__(self) -> SparseTensor:
        return self._with(-self._entries)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __matmul__(self, other: Any) -> Any:
        """The matrix product; see `sparse.mm`."""
        return mm(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return mm(other, self)

    __radd__, __rmul__ = __add__, __mul__
    mm = matmul = __matmul__


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: dtypes.DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """The sparse tensor that has `values[i]` at the position `indices[:, i]`.

    By default `size` is just large enough. The indices are always checked.

    Examples:
        >>> treadle.sparse_coo_tensor([[0, 1], [2, 0]], [5.0, 7.0]).to_dense()
        tensor([[0., 0., 5.],
                [7., 0., 0.]])
    """
    name = "sparse_coo_tensor"
    entries = as_tensor(values, dtype=dtype, device=device)
    positions = as_tensor(indices, dtype=dtypes.int64, device=entries.device)
    if requires_grad and not entries.requires_grad:
        entries = entries.detach().requires_grad_()
    if entries.ndim != 1:
        raise NotImplementedError(f"{name}: values must be a vector, got {describe(entries)}")
    if positions.ndim != 2 or not len(positions) or positions.shape[1] != len(entries):
        raise RuntimeError(
            f"{name}: the indices {describe(positions)} need a row for each axis, "
            f"and a column for each of the {len(entries)} values"
        )
    if size is None:
        size = (positions.amax(1) + 1).tolist() if len(entries) else [0] * len(positions)
    shape = sizes(name, size)
    if len(shape) != len(positions) or math.prod(shape) > dtypes.IntegerInfo(dtypes.int64).max:
        raise RuntimeError(f"{name}: the size {list(shape)} does not suit {describe(positions)}")
    for row, bound in zip(positions, shape):
        checked_index(name, row, bound, RuntimeError)
    return SparseTensor(positions, entries, shape, bool(is_coalesced) or len(entries) < 2)


def to_sparse(input: Tensor) -> SparseTensor:
    """The elements that are not zero, as a sparse tensor."""
    if not input.ndim:
        raise NotImplementedError("to_sparse: expected a tensor with axes")
    positions = input.nonzero().T.contiguous()
    return SparseTensor(positions, input[tuple(positions)], input.shape, is_coalesced=True)


def to_dense(input: Tensor) -> Tensor:
    """Returns the tensor itself, which is dense already."""
    return input


def mm(mat1: Tensor | SparseTensor, mat2: Tensor | SparseTensor) -> Any:
    """The matrix product, which is sparse if both matrices are."""
    if not isinstance(mat1, SparseTensor) and not isinstance(mat2, SparseTensor):
        return mat1.mm(mat2)
    is_cast = context.autocast and mat1.device.type == "cpu"
    if is_cast and {mat1.dtype, mat2.dtype} <= {bfloat16, float32}:
        wide = (x.to(bfloat16).to(float32) for x in (mat1, mat2))
        return without_autocast(mm, *wide).to(bfloat16)
    fits = mat1.ndim and mat2.ndim and mat1.shape[-1] == mat2.shape[0]
    if not fits or mat1.dtype is not mat2.dtype or max(mat1.ndim, mat2.ndim) > 2:
        shown = " and ".join(f"{x.dtype.name}{list(x.shape)}" for x in (mat1, mat2))
        raise RuntimeError(f"mm: cannot multiply {shown}")
    if any(isinstance(x, SparseTensor) and x.ndim != 2 for x in (mat1, mat2)):
        raise RuntimeError("mm: a sparse operand must be a matrix")
    if not isinstance(mat1, SparseTensor):
        return mm(mat2.t(), mat1.t()).t().contiguous()
    if isinstance(mat2, SparseTensor):
        return _sparse_product(mat1, mat2.coalesce())
    rows, columns = mat1._positions
    weights = mat1._entries if mat2.ndim == 1 else mat1._entries[:, None]
    terms = mat2.index_select(0, columns) * weights
    return terms.new_zeros(len(mat1), *mat2.shape[1:]).index_add_(0, rows, terms)


def _sparse_product(left: SparseTensor, right: SparseTensor) -> SparseTensor:
    """Pairs each value of `left` with the run of `right`'s values in the matching row."""
    rows, inner = left._positions
    row_lengths = right._positions[0].bincount(minlength=len(right))
    row_ends, counts = row_lengths.cumsum(0), row_lengths[inner]
    first = arange(len(inner), device=left.device).repeat_interleave(counts)
    second = arange(len(first), device=left.device) + (row_ends[inner] - counts.cumsum(0))[first]
    positions = stack([rows[first], right._positions[1][second]])
    entries = left._entries[first] * right._entries[second]
    return SparseTensor(positions, entries, (len(left), right.shape[1])).coalesce()


def accepting_sparse(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A matrix product that also takes sparse operands."""

    @functools.wraps(product, updated=())
    def either(*args: Any, **kwargs: Any) -> Tensor:
        return mm(*args, **kwargs) if SparseTensor in map(type, args) else product(*args, **kwargs)

    return either
