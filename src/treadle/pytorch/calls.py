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
from treadle.core.tensor import Tensor
from treadle.pytorch import noise, recurrent
from treadle.pytorch.memory import Declined

# Each is taken as `torch.name`, `Tensor.name` and `Tensor.name_`, where both libraries have that.
_COMPUTING = """
    abs absolute acos add addcdiv addcmul addmm all amax amin any argmax argmin asin atan atan2
    atanh baddbmm bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat cdist ceil clamp clamp_max
    clamp_min clip clone concat concatenate cos cosh cumprod cumsum diag diag_embed div divide dot
    einsum eq erf exp exp2 expm1 flip floor gather ge greater greater_equal gt hstack index_add
    index_select isfinite isinf isnan le lerp less less_equal log log10 log1p log2 log_softmax
    logaddexp logical_and logical_not logical_or logical_xor logit logsumexp lt masked_fill matmul
    max maximum mean min minimum mm mul multiply mv nan_to_num ne neg negative norm not_equal outer
    pow prod reciprocal relu repeat repeat_interleave roll round rsqrt scatter scatter_add sigmoid
    sign sin sinh softmax sqrt square stack std std_mean sub subtract sum take_along_dim tan tanh
    tensordot tile trace tril triu true_divide trunc var var_mean vstack where xlogy
"""
_VIEWING = """
    broadcast_to chunk contiguous diagonal expand flatten moveaxis movedim narrow permute ravel
    reshape select split squeeze swapaxes t transpose unbind unflatten unfold unsqueeze view
"""
_METHODS = """
    __abs__ __add__ __and__ __eq__ __ge__ __getitem__ __gt__ __invert__ __le__ __lt__ __matmul__
    __mul__ __ne__ __neg__ __or__ __pow__ __radd__ __rmul__ __rpow__ __rsub__ __rtruediv__ __sub__
    __truediv__ __xor__
"""
_WRITING_METHODS = "__iadd__ __imul__ __isub__ __itruediv__ __setitem__ copy_ fill_ zero_"
# These take only the type of any other tensor, and may return their first operand's memory.
_OF_FIRST = """
    bool cpu detach double expand_as float full_like int long new_full new_ones new_zeros ones_like
    reshape_as to type_as view_as zeros_like
"""
_FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
    avg_pool2d binary_cross_entropy binary_cross_entropy_with_logits celu conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d cosine_similarity cross_entropy elu gaussian_nll_loss gelu glu
    group_norm hardsigmoid hardswish hardtanh huber_loss interpolate kl_div l1_loss layer_norm
    leaky_relu linear log_softmax logsigmoid margin_ranking_loss max_pool1d max_pool2d mish mse_loss
    nll_loss normalize pad pairwise_distance prelu relu relu6 rms_norm selu silu smooth_l1_loss
    softmax softplus softsign triplet_margin_loss
"""
# These may give a permuted result for contiguous operands.
_PERMUTING = frozenset({"einsum"})
_WITH_INDICES = frozenset({"max", "min"})


@dataclass(slots=True)
class Counterpart:
    """treadle's function for one of PyTorch's."""

    function: Callable[..., Any]
    writes: bool = False  # It changes its first operand.
    may_begin: bool = False  # It gives new memory, so it may take only tensors of PyTorch's.
    of_first: bool = False  # Only its first operand's values matter.
    # A function of PyTorch's whose results lie in memory as this call's should; see `strides`.
    order_from: Callable[..., Any] | None = None
    permutes: bool = False  # That must be asked even if all operands are contiguous.
    defaults: dict[str, Any] = field(default_factory=dict)  # PyTorch passes these on by name.
    named_tuple: Any = None  # PyTorch's type for several results.


COUNTERPARTS: dict[object, Counterpart] = {}


def _add(theirs: Any, ours: Callable[..., Any], **traits: Any) -> None:
    if inspect.isfunction(theirs):
        parameters = inspect.signature(theirs, follow_wrapped=False).parameters.values()
        traits["defaults"] = {x.name: x.default for x in parameters if x.default is not x.empty}
    COUNTERPARTS[theirs] = Counterpart(ours, **{"order_from": theirs, **traits})


def _add_by_name(names: str, owners: list[tuple[Any, Any]], **traits: Any) -> None:
    for name in names.split():
        for theirs, ours in owners:
            if callable(getattr(theirs, name, None)) and name in dir(ours):
                kind = getattr(torch.return_types, name, None) if name in _WITH_INDICES else None
                own = {"named_tuple": kind, "permutes": name in _PERMUTING}
                _add(getattr(theirs, name), getattr(ours, name), **own, **traits)


def _embedding(input: Tensor, weight: Tensor, padding_idx: Any = None, **options: Any) -> Tensor:
    if options.keys() - {"norm_type"}:  # That only matters with `max_norm`.
        raise Declined("max_norm, scale_grad_by_freq or sparse")
    return treadle.nn.functional.embedding(input, weight, padding_idx)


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
    _add_by_name(_VIEWING, both, order_from=None)
    _add_by_name(_METHODS, methods, may_begin=True)
    _add_by_name(" ".join([*in_place, _WRITING_METHODS]), both, writes=True, order_from=None)
    _add_by_name(_OF_FIRST, both, of_first=True)
    _add_by_name(_FUNCTIONAL, functional, may_begin=True)
    for theirs, ours in recurrent.FUNCTIONS.items():
        _add(theirs, ours, may_begin=True, order_from=None)
    _add(torch.nn.functional.dropout, noise.dropout, order_from=noise.like_dropout)
    _add(torch.nn.functional.dropout2d, noise.dropout2d, order_from=noise.like_dropout)
    _add(torch.nn.functional.embedding, _embedding, may_begin=True)
    _add(
        torch.nn.functional.scaled_dot_product_attention,
        noise.attention,
        order_from=noise.like_attention,
    )
    _add(torch._is_all_true, _is_all_true, order_from=None)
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


# These do too, while gradients are off.
DRAWING = frozenset([torch.bernoulli, torch.Tensor.bernoulli, torch.normal, torch.poisson])

# These make a tensor in PyTorch, of the same type as their first operand.
MAKING = frozenset(
    [
        *(getattr(torch, f"{name}_like") for name in ("empty", "rand", "randint", "randn")),
        *(getattr(torch.Tensor, name) for name in ("new", "new_empty", "new_tensor")),
    ]
)

# These are written in Python, and the calls that they make are taken one by one.
COMPOSITE = frozenset(
    getattr(torch.nn.functional, name)
    for name in ("gumbel_softmax", "multi_head_attention_forward")
)


def name_of(func: Any) -> str:
    """`linear()`, or `.grad_fn` for an attribute."""
    name = getattr(func, "__name__", type(func).__name__)
    return f".{func.__self__.__name__}" if name in ("__get__", "__set__") else f"{name}()"
