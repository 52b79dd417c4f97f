"""The PyTorch functions that treadle runs, and what it must know of the others."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import treadle
import treadle.nn.functional
from treadle.core.dispatch import needs_grad
from treadle.core.functions.checks import require
from treadle.core.recording import recorded
from treadle.core.state import wrap
from treadle.core.tensor import Tensor
from treadle.pytorch.memory import DTYPES, Declined, unseen

# Each is taken as `torch.name`, `Tensor.name` and `Tensor.name_`, where both libraries have that.
_COMPUTING = """
    abs acos add addcdiv addcmul addmm all amax amin any argmax argmin asin atan atan2 atanh baddbmm
    bitwise_and bitwise_not bitwise_or bmm cat ceil clamp clamp_max clamp_min clip clone concat
    concatenate cos cosh cumsum div dot einsum eq erf exp expm1 floor gather ge gt hstack index_add
    index_select isfinite isinf isnan le lerp log log10 log1p log2 log_softmax logical_and
    logical_not logical_or logsumexp lt masked_fill matmul max maximum mean min minimum mm mul
    multiply mv ne neg norm outer pow reciprocal relu repeat rsqrt scatter_add sigmoid sign sin sinh
    softmax sqrt square stack std sub sum tan tanh tril triu true_divide var vstack where
"""
_VIEWING = """
    chunk contiguous expand flatten movedim narrow permute reshape select split squeeze t transpose
    unbind unflatten unsqueeze view
"""
_METHODS = """
    __abs__ __add__ __and__ __eq__ __ge__ __getitem__ __gt__ __invert__ __le__ __lt__ __mul__ __ne__
    __neg__ __or__ __pow__ __radd__ __rmul__ __rpow__ __rsub__ __rtruediv__ __sub__ __truediv__
    __matmul__
"""
_WRITING_METHODS = "__iadd__ __imul__ __isub__ __itruediv__ __setitem__ copy_ fill_ zero_"
# These take only the type of any other tensor, and may return their first operand's memory.
_OF_FIRST = """
    bool cpu detach double expand_as float int long new_ones new_zeros ones_like reshape_as to
    type_as view_as zeros_like
"""
_FUNCTIONAL = """
    adaptive_avg_pool2d avg_pool1d avg_pool2d binary_cross_entropy binary_cross_entropy_with_logits
    cosine_similarity cross_entropy elu gelu hardtanh huber_loss kl_div l1_loss leaky_relu
    log_softmax logsigmoid max_pool1d max_pool2d mish mse_loss nll_loss normalize pad relu relu6
    selu silu smooth_l1_loss softmax softplus
    conv1d conv2d group_norm layer_norm linear
"""


@dataclass(slots=True)
class Counterpart:
    """treadle's function for one of PyTorch's."""

    function: Callable[..., Any]
    writes: bool = False  # It changes its first operand.
    may_begin: bool = False  # It gives new memory, so it may take only tensors of PyTorch's.
    of_first: bool = False  # Only its first operand's values matter.
    defaults: dict[str, Any] = field(default_factory=dict)  # PyTorch passes these on by name.
    named_tuple: Any = None  # PyTorch's type for several results.


COUNTERPARTS: dict[object, Counterpart] = {}


def _add(theirs: Any, ours: Callable[..., Any], **traits: Any) -> None:
    if inspect.isfunction(theirs):
        parameters = inspect.signature(theirs, follow_wrapped=False).parameters.values()
        traits["defaults"] = {x.name: x.default for x in parameters if x.default is not x.empty}
    COUNTERPARTS[theirs] = Counterpart(ours, **traits)


def _add_by_name(names: str, owners: list[tuple[Any, Any]], **traits: Any) -> None:
    for name in names.split():
        for theirs, ours in owners:
            if callable(getattr(theirs, name, None)) and name in dir(ours):
                kind = getattr(torch.return_types, name, None) if name in ("max", "min") else None
                _add(getattr(theirs, name), getattr(ours, name), named_tuple=kind, **traits)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """The mask is drawn by PyTorch, so its seed and its generator's state keep their meaning."""
    if not 0 <= p < 1 or not input.is_floating_point():
        raise Declined("its arguments")
    if not training or p == 0:
        return input
    with unseen():
        dtype = DTYPES[input._data.dtype]
        if input.is_contiguous():
            blank = torch.empty(input.shape, dtype=dtype)
        else:  # PyTorch draws in the order of memory.
            blank = torch.empty_like(torch.empty_strided(input.shape, input.stride(), dtype=dtype))
        kept = blank.bernoulli_(1 - p).numpy()
    return _drop(input, wrap(kept), 1 / (1 - p), inplace)


@recorded()
def _drop(input: Tensor, kept: Tensor, scale: float, inplace: bool) -> Tensor:
    noise = kept * scale
    return input.mul_(noise) if inplace else input * noise


def _embedding(input: Tensor, weight: Tensor, padding_idx: Any = None, **options: Any) -> Tensor:
    if options.keys() - {"norm_type"}:  # That only matters with `max_norm`.
        raise Declined("max_norm, scale_grad_by_freq or sparse")
    return treadle.nn.functional.embedding(input, weight, padding_idx)


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    if options.get("dropout_p") or any(rest[1:2]):
        raise Declined("its dropout")
    return treadle.nn.functional.scaled_dot_product_attention(query, key, value, *rest, **options)


def _is_all_true(valid: Tensor) -> bool:
    """`torch.distributions` validates with this. As a recorded check, it needs no flush."""
    require(valid, ValueError, "a distribution was given a parameter or a value outside its range")
    return True


@recorded()
def _remainder(input: Tensor, other: Any) -> Tensor:
    if not input.is_floating_point():
        raise Declined("integers")  # Only PyTorch raises for a divisor of zero.
    return input % other


def _getter(name: str) -> Any:
    return getattr(torch.Tensor, name).__get__


def _fill() -> None:
    methods = [(torch.Tensor, Tensor), (torch._C.TensorBase, Tensor)]
    both, functional = [(torch, treadle), *methods], [(torch.nn.functional, treadle.nn.functional)]
    in_place = {f"{name}_" for name in _COMPUTING.split()}
    _add_by_name(_COMPUTING, both, may_begin=True)
    _add_by_name(_VIEWING, both)
    _add_by_name(_METHODS, methods, may_begin=True)
    _add_by_name(" ".join([*in_place, _WRITING_METHODS]), both, writes=True)
    _add_by_name(_OF_FIRST, both, of_first=True)
    _add_by_name(_FUNCTIONAL, functional, may_begin=True)
    _add(torch.nn.functional.dropout, _dropout)
    _add(torch.nn.functional.embedding, _embedding, may_begin=True)
    _add(torch.nn.functional.scaled_dot_product_attention, _attention)
    _add(torch._is_all_true, _is_all_true)
    _add(torch.Tensor.remainder, _remainder)
    _add(_getter("T"), lambda tensor: tensor.T)
    _add(_getter("mT"), lambda tensor: tensor.mT)
    _add(_getter("data"), lambda tensor: tensor.data, of_first=True)


_fill()

# What a pending tensor can tell without its values: by itself, and from treadle's tensor.
DESCRIBING = frozenset(
    [
        *map(
            _getter,
            [
                "shape",
                "dtype",
                "device",
                "ndim",
                "layout",
                "is_cuda",
                "is_cpu",
                "is_meta",
                "is_nested",
            ],
        ),
        *map(_getter, ["is_sparse", "is_quantized", "is_mps", "is_xpu", "is_mkldnn", "itemsize"]),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size")),
        *(getattr(x, name) for x in (torch, torch.Tensor) for name in ("is_complex", "numel")),
        torch.is_floating_point,
        torch.Tensor.is_floating_point,
        torch.Tensor.__len__,
    ]
)
ASKING: dict[object, Callable[..., Any]] = {
    _getter("requires_grad"): needs_grad,
    _getter("is_leaf"): lambda tensor: tensor.is_leaf,
    torch.Tensor.is_contiguous: Tensor.is_contiguous,
}

# These only look at their operands' values, and their results have no gradient.
READING = frozenset(
    [
        *(getattr(torch.Tensor, f"__{name}__") for name in ("bool", "float", "int", "index")),
        torch.Tensor.item,
        torch.Tensor.tolist,
        *(
            getattr(owner, name)
            for owner in (torch, torch.Tensor)
            for name in ("allclose", "argsort", "equal", "isclose", "multinomial", "nonzero")
        ),
    ]
)


def name_of(func: Any) -> str:
    """`linear()`, or `.grad_fn` for an attribute."""
    name = getattr(func, "__name__", type(func).__name__)
    return f".{func.__self__.__name__}" if name in ("__get__", "__set__") else f"{name}()"
