"""PyTorch-style tensors and autodiff that compile a whole training step to one native call."""

import builtins as _builtins
import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

from treadle.amp import autocast
from treadle.backends.switches import set_float32_matmul_precision, use_deterministic_algorithms
from treadle.compiler import foreign as _foreign
from treadle.compiler.capture.flushes import Flushes
from treadle.compiler.capture.recorder import Recorder as _Recorder
from treadle.core import devices as _devices
from treadle.core import dtypes as _dtypes
from treadle.core import execution as _execution
from treadle.core import random as _random
from treadle.core.autocasting import get_autocast_dtype, is_autocast_enabled
from treadle.core.devices import Device, get_default_device, set_default_device
from treadle.core.dtypes import (
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)
from treadle.core.functions import contractions as _contractions
from treadle.core.functions import conversion as _conversion
from treadle.core.functions import coo as _coo
from treadle.core.functions.arguments import MemoryFormat, Size
from treadle.core.functions.arithmetic import (
    abs,
    add,
    addcdiv,
    addcmul,
    ceil,
    div,
    floor,
    floor_divide,
    fmod,
    frac,
    lerp,
    mul,
    neg,
    positive,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    sqrt,
    square,
    sub,
    trunc,
)
from treadle.core.functions.comparison import (
    allclose,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    clamp,
    clamp_max,
    clamp_min,
    eq,
    equal,
    ge,
    gt,
    isclose,
    isfinite,
    isinf,
    isnan,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    masked_fill,
    maximum,
    minimum,
    nan_to_num,
    ne,
    relu,
    where,
)
from treadle.core.functions.contractions import (
    addmm,
    baddbmm,
    bmm,
    cross,
    dot,
    einsum,
    mv,
    outer,
    tensordot,
)
from treadle.core.functions.conversion import clone, from_dlpack, set_default_tensor_type
from treadle.core.functions.coo import sparse_coo_tensor
from treadle.core.functions.counting import bincount, repeat_interleave, unique
from treadle.core.functions.creation import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    logspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from treadle.core.functions.indexing import (
    argwhere,
    gather,
    index_add,
    index_copy,
    index_fill,
    index_select,
    masked_select,
    nonzero,
    scatter,
    scatter_add,
    take,
    take_along_dim,
)
from treadle.core.functions.joining import (
    cartesian_prod,
    cat,
    column_stack,
    flip,
    hstack,
    roll,
    stack,
    tile,
    vstack,
)
from treadle.core.functions.matrices import (
    diag,
    diag_embed,
    trace,
    tril,
    tril_indices,
    triu,
    triu_indices,
)
from treadle.core.functions.ordering import (
    argmax,
    argmin,
    argsort,
    bucketize,
    kthvalue,
    max,
    median,
    min,
    quantile,
    searchsorted,
    sort,
    topk,
)
from treadle.core.functions.promotion import result_type
from treadle.core.functions.reductions import (
    all,
    amax,
    amin,
    any,
    cdist,
    count_nonzero,
    dist,
    log_softmax,
    logsumexp,
    mean,
    nanmean,
    nansum,
    norm,
    prod,
    softmax,
    std,
    std_mean,
    sum,
    var,
    var_mean,
)
from treadle.core.functions.sampling import (
    bernoulli,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
)
from treadle.core.functions.scans import cumprod, cumsum, diff
from treadle.core.functions.segments import scatter_reduce
from treadle.core.functions.solving import det, inverse, logdet, slogdet
from treadle.core.functions.strided import as_strided
from treadle.core.functions.subscripts import index_put
from treadle.core.functions.transcendental import (
    acos,
    asin,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    deg2rad,
    erf,
    exp,
    exp2,
    expm1,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logit,
    rad2deg,
    sigmoid,
    sin,
    sinh,
    tan,
    tanh,
    xlogy,
)
from treadle.core.functions.views import (
    atleast_1d,
    atleast_2d,
    broadcast_shapes,
    broadcast_tensors,
    broadcast_to,
    chunk,
    diagonal,
    flatten,
    meshgrid,
    movedim,
    narrow,
    permute,
    ravel,
    reshape,
    select,
    split,
    squeeze,
    t,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from treadle.core.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from treadle.core.identity import detach
from treadle.core.printing import set_printoptions
from treadle.core.random import (
    Generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from treadle.core.settings import get_hot_threshold, set_hot_threshold
from treadle.core.state import is_tensor
from treadle.core.tensor import Tensor
from treadle.core.threads import get_num_threads, set_num_threads

if _typing.TYPE_CHECKING:
    from treadle import accelerator as accelerator
    from treadle import amp as amp
    from treadle import autograd, backends, cuda, distributions, linalg, nn, optim, random
    from treadle import chess as chess
    from treadle import deploy as deploy
    from treadle import distributed as distributed
    from treadle import func as func
    from treadle import graph as graph
    from treadle import jit as jit
    from treadle import neighbors as neighbors
    from treadle import onnx as onnx
    from treadle import serialization as serialization
    from treadle import sklearn as sklearn
    from treadle import sparse as sparse
    from treadle import testing as testing
    from treadle import train as train
    from treadle import utils as utils
    from treadle.compiler.compiled import compile
    from treadle.func import vmap as vmap
    from treadle.nn.functional import cosine_similarity
    from treadle.serialization import load, save

__version__ = "0.1.0"

device, dtype, finfo, iinfo = Device, _dtypes.DType, _dtypes.FloatInfo, _dtypes.IntegerInfo
bool, short, int, long, float, double = _dtypes.bool_, int16, int32, int64, float32, float64
bfloat16, float16 = _dtypes.bfloat16, _dtypes.HalfType.float16
half, BFloat16Tensor = float16, _conversion.KINDS[bfloat16]
BoolTensor, ByteTensor = _conversion.KINDS[bool], _conversion.KINDS[uint8]
CharTensor, ShortTensor = _conversion.KINDS[int8], _conversion.KINDS[int16]
IntTensor, LongTensor = _conversion.KINDS[int32], _conversion.KINDS[int64]
FloatTensor, DoubleTensor = _conversion.KINDS[float32], _conversion.KINDS[float64]
contiguous_format, preserve_format = MemoryFormat
default_generator = _random.get_default_generator()

newaxis = None

matmul, mm = map(_coo.accepting_sparse, (_contractions.matmul, _contractions.mm))
spmm = _coo.mm

absolute, negative, subtract, multiply, divide, true_divide = abs, neg, sub, mul, div, div
arccos, arcsin, arctan, arctan2, arctanh = acos, asin, atan, atan2, atanh
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
clip, moveaxis, swapaxes, concat, concatenate = clamp, movedim, transpose, cat, cat
numel, is_floating_point, is_complex = Tensor.numel, Tensor.is_floating_point, Tensor.is_complex
relu_, sigmoid_, tanh_, clamp_ = Tensor.relu_, Tensor.sigmoid_, Tensor.tanh_, Tensor.clamp_

# fmt: off
__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "Flushes",
    "Generator",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
    "Size",
    "Tensor",
    "abs",
    "absolute",
    "acos",
    "add",
    "addcdiv",
    "addcmul",
    "addmm",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "as_strided",
    "as_tensor",
    "asin",
    "atan",
    "atan2",
    "atanh",
    "atleast_1d",
    "atleast_2d",
    "autocast",
    "autograd",
    "backends",
    "baddbmm",
    "bernoulli",
    "bfloat16",
    "bincount",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bmm",
    "bool",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "bucketize",
    "cartesian_prod",
    "cat",
    "cdist",
    "ceil",
    "chunk",
    "clamp",
    "clamp_",
    "clamp_max",
    "clamp_min",
    "clip",
    "clone",
    "column_stack",
    "compile",
    "concat",
    "concatenate",
    "contiguous_format",
    "cos",
    "cosh",
    "cosine_similarity",
    "count_nonzero",
    "cross",
    "cuda",
    "cumprod",
    "cumsum",
    "default_generator",
    "deg2rad",
    "det",
    "detach",
    "device",
    "diag",
    "diag_embed",
    "diagonal",
    "diff",
    "dist",
    "distributions",
    "div",
    "divide",
    "dot",
    "double",
    "dtype",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "float",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "fmod",
    "frac",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "ge",
    "get_autocast_dtype",
    "get_default_device",
    "get_default_dtype",
    "get_hot_threshold",
    "get_num_threads",
    "get_rng_state",
    "greater",
    "greater_equal",
    "gt",
    "half",
    "hstack",
    "iinfo",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "inf",
    "inference_mode",
    "initial_seed",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "inverse",
    "is_autocast_enabled",
    "is_complex",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "kthvalue",
    "le",
    "lerp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logdet",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logspace",
    "logsumexp",
    "long",
    "lt",
    "manual_seed",
    "masked_fill",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "mm",
    "moveaxis",
    "movedim",
    "mul",
    "multinomial",
    "multiply",
    "mv",
    "nan",
    "nan_to_num",
    "nanmean",
    "nansum",
    "narrow",
    "ne",
    "neg",
    "negative",
    "newaxis",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "permute",
    "pi",
    "positive",
    "pow",
    "preserve_format",
    "prod",
    "promote_types",
    "quantile",
    "rad2deg",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "random",
    "randperm",
    "ravel",
    "reciprocal",
    "relu",
    "relu_",
    "remainder",
    "repeat_interleave",
    "reshape",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "searchsorted",
    "seed",
    "select",
    "set_default_device",
    "set_default_dtype",
    "set_default_tensor_type",
    "set_float32_matmul_precision",
    "set_grad_enabled",
    "set_hot_threshold",
    "set_num_threads",
    "set_printoptions",
    "set_rng_state",
    "short",
    "sigmoid",
    "sigmoid_",
    "sign",
    "sin",
    "sinh",
    "slogdet",
    "softmax",
    "sort",
    "sparse_coo_tensor",
    "split",
    "spmm",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "std_mean",
    "sub",
    "subtract",
    "sum",
    "swapaxes",
    "t",
    "take",
    "take_along_dim",
    "tan",
    "tanh",
    "tanh_",
    "tensor",
    "tensordot",
    "tile",
    "topk",
    "trace",
    "transpose",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
    "true_divide",
    "trunc",
    "uint8",
    "unbind",
    "unflatten",
    "unique",
    "unsqueeze",
    "use_deterministic_algorithms",
    "var",
    "var_mean",
    "vstack",
    "where",
    "xlogy",
    "zeros",
    "zeros_like",
]
# fmt: on

# These names, and all submodules, load on first use: importing treadle does not load LLVM.
_LAZY = {
    "cosine_similarity": "treadle.nn.functional",
    "compile": "treadle.compiler.compiled",
    "load": "treadle.serialization",
    "save": "treadle.serialization",
    "vmap": "treadle.func",
}


def _load_on_first_use(name: str) -> object:
    if name in _LAZY:
        return getattr(_importlib.import_module(_LAZY[name]), name)
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not _typing.TYPE_CHECKING:  # A checker that saw it would accept every misspelt name.
    __getattr__ = _load_on_first_use


def _start_gpu(index: _builtins.int | None) -> _devices.Backend:
    try:
        from treadle.compiler.cuda.eager import EagerBackend
    except ModuleNotFoundError as error:
        raise RuntimeError("a GPU needs NVIDIA's bindings: pip install cuda-bindings") from error
    return EagerBackend(index)


def _adapt(
    function: _typing.Any, args: _typing.Any, kwargs: _typing.Any
) -> _foreign.Adapted | None:
    if "torch._C" not in _sys.modules:  # PyTorch is not in use, or `torch` is treadle's alias.
        return None
    return _importlib.import_module("treadle.pytorch").adapt(function, args, kwargs)


_devices.start_backend = _start_gpu
_foreign.adapt = _adapt
_execution.Context.new_recorder = _Recorder
_execution.context.recorder = _Recorder()
