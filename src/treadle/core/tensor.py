"""The tensor that users hold. Its methods are the public functions, bound here by name."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterator
from typing import Any, Self, overload

import numpy as np

from treadle.core import backward, copying, dtypes, hooks, identity, layout, printing, short
from treadle.core.devices import CPU, CUDA, Device, DeviceLike, device_of
from treadle.core.dispatch import apply, needs_grad
from treadle.core.functions import (
    arithmetic,
    comparison,
    contractions,
    conversion,
    coo,
    counting,
    creation,
    indexing,
    joining,
    matrices,
    ordering,
    reductions,
    sampling,
    scans,
    segments,
    solving,
    strided,
    subscripts,
    transcendental,
    updates,
    views,
)
from treadle.core.functions.arguments import Size, wrap_axis
from treadle.core.functions.promotion import convert, moved
from treadle.core.kinds import is_float
from treadle.core.mutation import in_place
from treadle.core.operators import all_forms, forward, reflected
from treadle.core.primitives import Expand, Primitive, Shape
from treadle.core.state import Backward, TensorState


class Tensor(TensorState):
    """An array of numbers of one dtype, whose operations can be differentiated and compiled.

    Make one with `treadle.tensor`, `zeros`, `randn` and the like. Most functions are methods too,
    with the tensor as their first argument. A method whose name ends in `_` changes the tensor in
    place, and returns it. Indexing works as in NumPy: slices give views, and tensors of indices or
    booleans give copies.

    Examples:
        >>> x = treadle.arange(6.0).reshape(2, 3)
        >>> x[1, 1:].mul_(10)
        tensor([40., 50.])
        >>> x.sum(dim=1)
        tensor([ 3., 93.])
    """

    __slots__ = ()

    def __new__(cls, *arguments: Any, device: DeviceLike | None = None) -> Self:
        """`Tensor(data)` or `Tensor(*sizes)`, in the default dtype."""
        made = creation.from_data_or_sizes(dtypes.get_default_dtype(), *arguments, device=device)
        alias = made.view(made.shape) if arguments and made is arguments[0] else made
        copying.set_class(alias, cls)
        return alias  # type: ignore[return-value]

    # Type and layout.

    is_sparse = False

    @property
    def device(self) -> Device:
        """Where the tensor's memory is."""
        return device_of(self._data)

    @property
    def is_cpu(self) -> builtins.bool:
        """Whether the tensor is on the CPU."""
        return self._data.device is not CUDA

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the tensor is on the GPU."""
        return self._data.device is CUDA

    @property
    def shape(self) -> Size:
        """The size of each axis."""
        return Size(self._data.shape)

    @property
    def ndim(self) -> builtins.int:
        """The number of axes."""
        return len(self._data.shape)

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        return dtypes.BY_NUMPY[self._data.dtype]

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        """The shape, or with `dim` the size of that axis."""
        return self.shape if dim is None else self._data.shape[wrap_axis("size", dim, self.ndim)]

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: builtins.int) -> builtins.int: ...
    def stride(self, dim: builtins.int | None = None) -> Shape | builtins.int:
        """How many elements apart in memory the neighbours along each axis, or along `dim`, are."""
        steps = layout.strides(self)
        return steps if dim is None else steps[wrap_axis("stride", dim, self.ndim)]

    def dim(self) -> builtins.int:
        """The number of axes."""
        return len(self._data.shape)

    def numel(self) -> builtins.int:
        """The number of elements."""
        return math.prod(self._data.shape)

    def element_size(self) -> builtins.int:
        """The number of bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> builtins.int:
        """The number of elements times the bytes in each."""
        return self.numel() * self.dtype.itemsize

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        """False: treadle has no complex numbers."""
        return False

    def data_ptr(self) -> builtins.int:
        """Where the tensor's memory starts, as an integer."""
        return conversion.address(self)

    def cpu(self) -> Tensor:
        """The tensor itself if it is on the CPU, and otherwise a copy there."""
        return moved(self, CPU)

    def pin_memory(self) -> Tensor:
        """Returns the tensor itself: every copy to the GPU goes through pinned memory anyway."""
        return self

    def cuda(self, device: DeviceLike | None = None, non_blocking: builtins.bool = False) -> Tensor:
        """The tensor itself if it is on the GPU, and otherwise a copy there."""
        return self.to("cuda" if device is None else device)

    storage_offset = layout.storage_offset
    ndimension = dim
    nelement = numel

    # Gradients.

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether operations on this tensor are recorded, so that gradients can reach it."""
        return needs_grad(self)

    @requires_grad.setter
    def requires_grad(self, requires_grad: builtins.bool) -> None:
        identity.requires_grad_(self, requires_grad)

    @property
    def grad_fn(self) -> Backward | None:
        """The node of the autograd graph that made this tensor, or None for a leaf."""
        return backward.grad_fn_of(self)

    @property
    def is_leaf(self) -> builtins.bool:
        """Whether no recorded operation made this tensor. `backward` fills `grad` on leaves."""
        return not needs_grad(self) or self._grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has computed for this tensor, or None."""
        return identity.get_grad(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        identity.set_grad(self, grad)

    @property
    def data(self) -> Tensor:
        """Like `detach()`, but `backward` does not notice an edit through it.

        Assigning to it gives the tensor another's memory.
        """
        return identity.get_data(self)

    @data.setter
    def data(self, data: Tensor) -> None:
        identity.set_data(self, data)

    backward = backward.backward
    detach = identity.detach
    detach_ = identity.detach_
    requires_grad_ = identity.requires_grad_
    register_hook = hooks.register_hook
    retain_grad = hooks.retain_grad
    retains_grad = property(hooks.retains_grad)

    # Gradient rules sit below `apply`, and reach it through their tensors.

    def _apply(self, primitive: Primitive, *others: Tensor) -> Tensor:
        return apply(primitive, self, *others)

    _round_to_bfloat16 = conversion.round_to_bfloat16

    def _zeros(self, shape: Shape) -> Tensor:
        """Zeros of this tensor's type that take no memory."""
        return apply(Expand(shape), moved(convert(0, self.dtype), self.device))

    # Python's protocols, and NumPy's.

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("len() of a tensor without axes")
        return self._data.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        positions = range(len(self))
        if needs_grad(self):
            return iter(self.unbind())  # Its gradient is cheaper than that of row after row.
        return map(self.__getitem__, positions)

    def __contains__(self, element: Any) -> builtins.bool:
        return bool(comparison.eq(self, element).any())

    def __bool__(self) -> builtins.bool:
        return bool(conversion.only_element(self, "a truth test"))

    def __int__(self) -> builtins.int:
        return int(conversion.only_element(self, "int()"))

    def __float__(self) -> builtins.float:
        return float(conversion.only_element(self, "float()"))

    def __index__(self) -> builtins.int:
        if is_float(self._data.dtype) or self.numel() != 1:
            raise TypeError("only an integer tensor of one element can be used as an index")
        return int(conversion.only_element(self, "use as an integer"))

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_wrap__(self, array: np.ndarray, *_: object) -> Tensor:
        return creation.from_numpy(array)

    __dlpack__ = conversion.to_dlpack
    __dlpack_device__ = conversion.dlpack_device
    __array_priority__ = 1000  # So that `array + tensor` comes here.
    __hash__ = object.__hash__
    __repr__ = printing.represent
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce__ = copying.pickled

    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem
    __abs__ = arithmetic.abs
    __neg__ = arithmetic.neg
    __pos__ = arithmetic.positive
    __invert__ = comparison.bitwise_not
    __add__, __radd__, __iadd__ = all_forms(arithmetic.add, np.add)
    __sub__, __rsub__, __isub__ = all_forms(arithmetic.sub, np.subtract)
    __mul__, __rmul__, __imul__ = all_forms(arithmetic.mul, np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = all_forms(arithmetic.div, np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = all_forms(arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = all_forms(arithmetic.remainder)
    __pow__, __rpow__, __ipow__ = all_forms(arithmetic.pow)
    __and__, __rand__, __iand__ = all_forms(comparison.bitwise_and, np.bitwise_and)
    __or__, __ror__, __ior__ = all_forms(comparison.bitwise_or, np.bitwise_or)
    __xor__, __rxor__, __ixor__ = all_forms(comparison.bitwise_xor, np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = all_forms(comparison.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = all_forms(comparison.bitwise_right_shift, np.right_shift)
    __matmul__, __rmatmul__ = forward(contractions.matmul), reflected(contractions.matmul)
    __eq__ = forward(comparison.eq, np.equal)  # type: ignore[assignment]
    __ne__ = forward(comparison.ne, np.not_equal)  # type: ignore[assignment]
    __lt__, __le__ = forward(comparison.lt, np.less), forward(comparison.le, np.less_equal)
    __gt__, __ge__ = forward(comparison.gt, np.greater), forward(comparison.ge, np.greater_equal)

    # The functions.

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order: for a matrix, its transpose."""
        return views.reverse_axes(self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes exchanged: the transpose of each matrix in a batch."""
        return views.transpose_matrices(self)

    squeeze_ = identity.in_place_view(views.squeeze)
    t_ = identity.in_place_view(views.t)
    transpose_ = identity.in_place_view(views.transpose)
    unsqueeze_ = identity.in_place_view(views.unsqueeze)
    where = comparison.choose

    abs = arithmetic.abs
    abs_ = in_place(arithmetic.abs)
    add = arithmetic.add
    add_ = in_place(arithmetic.add, short.update(np.add))
    addcdiv = arithmetic.addcdiv
    addcdiv_ = in_place(arithmetic.addcdiv)
    addcmul = arithmetic.addcmul
    addcmul_ = in_place(arithmetic.addcmul)
    ceil = arithmetic.ceil
    ceil_ = in_place(arithmetic.ceil)
    div = arithmetic.div
    div_ = in_place(arithmetic.div, short.update(np.divide))
    floor = arithmetic.floor
    floor_ = in_place(arithmetic.floor)
    floor_divide = arithmetic.floor_divide
    floor_divide_ = in_place(arithmetic.floor_divide)
    fmod = arithmetic.fmod
    fmod_ = in_place(arithmetic.fmod)
    frac = arithmetic.frac
    frac_ = in_place(arithmetic.frac)
    lerp = arithmetic.lerp
    lerp_ = in_place(arithmetic.lerp)
    mul = arithmetic.mul
    mul_ = in_place(arithmetic.mul, short.update(np.multiply))
    neg = arithmetic.neg
    neg_ = in_place(arithmetic.neg)
    pow = arithmetic.pow
    pow_ = in_place(arithmetic.pow)
    reciprocal = arithmetic.reciprocal
    reciprocal_ = in_place(arithmetic.reciprocal)
    remainder = arithmetic.remainder
    remainder_ = in_place(arithmetic.remainder)
    round = arithmetic.round
    round_ = in_place(arithmetic.round)
    rsqrt = arithmetic.rsqrt
    rsqrt_ = in_place(arithmetic.rsqrt)
    sign = arithmetic.sign
    sign_ = in_place(arithmetic.sign)
    sqrt = arithmetic.sqrt
    sqrt_ = in_place(arithmetic.sqrt)
    square = arithmetic.square
    square_ = in_place(arithmetic.square)
    sub = arithmetic.sub
    sub_ = in_place(arithmetic.sub, short.update(np.subtract))
    trunc = arithmetic.trunc
    trunc_ = in_place(arithmetic.trunc)

    acos = transcendental.acos
    acos_ = in_place(transcendental.acos)
    asin = transcendental.asin
    asin_ = in_place(transcendental.asin)
    atan = transcendental.atan
    atan_ = in_place(transcendental.atan)
    atan2 = transcendental.atan2
    atan2_ = in_place(transcendental.atan2)
    atanh = transcendental.atanh
    atanh_ = in_place(transcendental.atanh)
    cos = transcendental.cos
    cos_ = in_place(transcendental.cos)
    cosh = transcendental.cosh
    cosh_ = in_place(transcendental.cosh)
    deg2rad = transcendental.deg2rad
    erf = transcendental.erf
    erf_ = in_place(transcendental.erf)
    exp = transcendental.exp
    exp_ = in_place(transcendental.exp)
    exp2 = transcendental.exp2
    exp2_ = in_place(transcendental.exp2)
    expm1 = transcendental.expm1
    expm1_ = in_place(transcendental.expm1)
    log = transcendental.log
    log_ = in_place(transcendental.log)
    log10 = transcendental.log10
    log10_ = in_place(transcendental.log10)
    log1p = transcendental.log1p
    log1p_ = in_place(transcendental.log1p)
    log2 = transcendental.log2
    log2_ = in_place(transcendental.log2)
    logaddexp = transcendental.logaddexp
    logit = transcendental.logit
    logit_ = in_place(transcendental.logit)
    rad2deg = transcendental.rad2deg
    sigmoid = transcendental.sigmoid
    sigmoid_ = in_place(transcendental.sigmoid)
    sin = transcendental.sin
    sin_ = in_place(transcendental.sin)
    sinh = transcendental.sinh
    sinh_ = in_place(transcendental.sinh)
    tan = transcendental.tan
    tan_ = in_place(transcendental.tan)
    tanh = transcendental.tanh
    tanh_ = in_place(transcendental.tanh)
    xlogy = transcendental.xlogy
    xlogy_ = in_place(transcendental.xlogy)

    allclose = comparison.allclose
    bitwise_and = comparison.bitwise_and
    bitwise_and_ = in_place(comparison.bitwise_and)
    bitwise_left_shift = comparison.bitwise_left_shift
    bitwise_left_shift_ = in_place(comparison.bitwise_left_shift)
    bitwise_not = comparison.bitwise_not
    bitwise_not_ = in_place(comparison.bitwise_not)
    bitwise_or = comparison.bitwise_or
    bitwise_or_ = in_place(comparison.bitwise_or)
    bitwise_right_shift = comparison.bitwise_right_shift
    bitwise_right_shift_ = in_place(comparison.bitwise_right_shift)
    bitwise_xor = comparison.bitwise_xor
    bitwise_xor_ = in_place(comparison.bitwise_xor)
    clamp = comparison.clamp
    clamp_ = in_place(comparison.clamp)
    clamp_max = comparison.clamp_max
    clamp_max_ = in_place(comparison.clamp_max)
    clamp_min = comparison.clamp_min
    clamp_min_ = in_place(comparison.clamp_min)
    eq = comparison.eq
    eq_ = in_place(comparison.eq)
    equal = comparison.equal
    ge = comparison.ge
    ge_ = in_place(comparison.ge)
    gt = comparison.gt
    gt_ = in_place(comparison.gt)
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    le = comparison.le
    le_ = in_place(comparison.le)
    logical_and = comparison.logical_and
    logical_and_ = in_place(comparison.logical_and)
    logical_not = comparison.logical_not
    logical_not_ = in_place(comparison.logical_not)
    logical_or = comparison.logical_or
    logical_or_ = in_place(comparison.logical_or)
    logical_xor = comparison.logical_xor
    logical_xor_ = in_place(comparison.logical_xor)
    lt = comparison.lt
    lt_ = in_place(comparison.lt)
    masked_fill = comparison.masked_fill
    masked_fill_ = in_place(comparison.masked_fill)
    maximum = comparison.maximum
    minimum = comparison.minimum
    nan_to_num = comparison.nan_to_num
    nan_to_num_ = in_place(comparison.nan_to_num)
    ne = comparison.ne
    ne_ = in_place(comparison.ne)
    relu = comparison.relu
    relu_ = in_place(comparison.relu)

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    count_nonzero = reductions.count_nonzero
    dist = reductions.dist
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    mean = reductions.mean
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    norm = reductions.norm
    prod = reductions.prod
    softmax = reductions.softmax
    std = reductions.std
    sum = reductions.sum
    var = reductions.var
    sum_to_size = reductions.sum_to_size

    argmax = ordering.argmax
    argmin = ordering.argmin
    argsort = ordering.argsort
    kthvalue = ordering.kthvalue
    max = ordering.max
    median = ordering.median
    min = ordering.min
    quantile = ordering.quantile
    sort = ordering.sort
    topk = ordering.topk

    cumprod = scans.cumprod
    cumprod_ = in_place(scans.cumprod)
    cumsum = scans.cumsum
    cumsum_ = in_place(scans.cumsum)
    diff = scans.diff

    addmm = contractions.addmm
    addmm_ = in_place(contractions.addmm)
    baddbmm = contractions.baddbmm
    baddbmm_ = in_place(contractions.baddbmm)
    bmm = contractions.bmm
    cross = contractions.cross
    dot = contractions.dot
    matmul = contractions.matmul
    mm = contractions.mm
    mv = contractions.mv
    outer = contractions.outer

    broadcast_to = views.broadcast_to
    chunk = views.chunk
    diagonal = views.diagonal
    flatten = views.flatten
    movedim = views.movedim
    narrow = views.narrow
    permute = views.permute
    ravel = views.ravel
    reshape = views.reshape
    select = views.select
    split = views.split_method
    squeeze = views.squeeze
    t = views.t
    transpose = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unsqueeze = views.unsqueeze
    contiguous = views.contiguous
    expand = views.expand
    expand_as = views.expand_as
    is_contiguous = views.is_contiguous
    reshape_as = views.reshape_as
    unfold = views.unfold
    view = views.view
    view_as = views.view_as

    flip = joining.flip
    roll = joining.roll
    tile = joining.tile
    repeat = joining.repeat

    diag = matrices.diag
    diag_embed = matrices.diag_embed
    trace = matrices.trace
    tril = matrices.tril
    tril_ = in_place(matrices.tril)
    triu = matrices.triu
    triu_ = in_place(matrices.triu)
    fill_diagonal_ = matrices.fill_diagonal_

    bincount = counting.bincount
    repeat_interleave = counting.repeat_interleave
    unique = counting.unique

    argwhere = indexing.argwhere
    gather = indexing.gather
    index_add = indexing.index_add
    index_copy = indexing.index_copy
    index_fill = indexing.index_fill
    index_select = indexing.index_select
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    take = indexing.take
    take_along_dim = indexing.take_along_dim
    index_add_ = indexing.index_add_
    index_copy_ = indexing.index_copy_
    index_fill_ = indexing.index_fill_
    scatter_ = indexing.scatter_
    scatter_add_ = indexing.scatter_add_

    index_put = subscripts.index_put
    index_put_ = subscripts.index_put_

    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    normal_ = sampling.normal_
    random_ = sampling.random_
    uniform_ = sampling.uniform_

    clone = conversion.clone
    item = conversion.item
    numpy = conversion.numpy
    to = conversion.to
    tolist = conversion.tolist
    type_as = conversion.type_as

    apply_ = updates.apply_
    copy_ = updates.copy_
    fill_ = updates.fill_
    map_ = updates.map_
    zero_ = updates.zero_

    new = creation.new
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros

    as_strided = strided.as_strided
    scatter_reduce = segments.scatter_reduce
    scatter_reduce_ = in_place(segments.scatter_reduce)
    det = solving.det
    inverse = solving.inverse
    logdet = solving.logdet
    slogdet = solving.slogdet
    to_dense = coo.to_dense
    to_sparse = coo.to_sparse

    # Other names for them.

    absolute, negative, subtract, multiply, divide, true_divide = abs, neg, sub, mul, div, div
    arccos, arcsin, arctan, arctan2, arctanh = acos, asin, atan, atan2, atanh
    greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
    clip, clip_, moveaxis, swapaxes, new_empty = clamp, clamp_, movedim, transpose, new_zeros

    type = conversion.type_
    bool = conversion.caster(dtypes.bool_)
    byte = conversion.caster(dtypes.uint8)
    char = conversion.caster(dtypes.int8)
    short = conversion.caster(dtypes.int16)
    int = conversion.caster(dtypes.int32)
    long = conversion.caster(dtypes.int64)
    bfloat16 = conversion.caster(dtypes.bfloat16)
    float = conversion.caster(dtypes.float32)
    double = conversion.caster(dtypes.float64)


TensorState._concrete = Tensor
