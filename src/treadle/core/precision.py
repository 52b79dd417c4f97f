"""How each public function treats bfloat16, and what `autocast` makes of its operands.

A function that computes anything inexact *widens*: it works in float32, and rounds its result once,
as PyTorch's kernels do. The rest only move or compare values. Under `autocast`, a function's
operands are first cast as PyTorch's table for the CPU says. `recorded` applies both, by name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from treadle.core.dtypes import DType
from treadle.core.execution import context
from treadle.core.kinds import LOADED, is_bfloat16, is_float
from treadle.core.state import is_tensor
from treadle.core.trees import leaves_of, map_tensors

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_FLOAT32 = np.dtype(np.float32)


def lowered(x: Tensor) -> Tensor:
    """`x` in bfloat16, if it is a float32 that autocast may change."""
    return x if x.is_cuda else _narrowed(x)


def _narrowed(x: Tensor) -> Tensor:
    return x.bfloat16() if x._data.dtype == _FLOAT32 else x


def _rounded(x: Tensor) -> Tensor:
    """`lowered` and widened again, so that a float32 weight gets its gradient unrounded."""
    return x._round_to_bfloat16() if x._data.dtype == _FLOAT32 else _raised(x)


def _raised(x: Tensor) -> Tensor:
    return x.float() if is_bfloat16(x._data.dtype) else x


class Rule(NamedTuple):
    autocast: Callable[[Tensor], Tensor] | None = None  # What becomes of each operand.
    widens: bool = True
    follows_input: bool = False  # Its first operand alone decides the type of its result.
    casts_if: Callable[..., bool] = lambda *args, **kwargs: True


def _gives_no_indices(*args: Any, **kwargs: Any) -> bool:
    return not (kwargs.get("return_indices") or any(args[6:]))


def _are_mixed(*args: Any, **kwargs: Any) -> bool:
    return any(is_tensor(x) and x._data.dtype == _FLOAT32 for x in leaves_of((args, kwargs)))


def _extends_edges(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return mode == "replicate" or (mode == "reflect" and len(pad) <= 4)


WIDENS, LOWERS, RAISES = Rule(), Rule(_rounded), Rule(_raised)
NORMALISES = Rule(follows_input=True)
IGNORES_AUTOCAST = Rule(widens=False)

# By module, the rule for each function that is named, and under "*" for all the others.
# fmt: off
RULES: dict[str, dict[str, Rule | None]] = {
    "core.functions.arithmetic": {
        "*": WIDENS, "neg positive abs sign floor ceil trunc": None,
    },
    "core.functions.transcendental": {"*": WIDENS},
    "core.functions.reductions": {
        "*": WIDENS, "prod cdist": RAISES, "amax amin all any count_nonzero": None,
    },
    "core.functions.scans": {"cumsum cumprod": WIDENS},
    "core.functions.sampling": {"multinomial": WIDENS},
    "core.functions.indexing": {"index_copy": Rule(_raised, widens=False, casts_if=_are_mixed)},
    "core.functions.ordering": {"quantile": RAISES},
    "core.functions.matrices": {"trace": RAISES},
    "core.functions.contractions": {
        "matmul mm bmm addmm baddbmm tensordot": LOWERS, "cross": WIDENS,
        "addmm_ baddbmm_": IGNORES_AUTOCAST,
    },
    "core.functions.solving": {"*": RAISES},
    "core.functions.factorizations": {"*": RAISES},
    "linalg": {"*": RAISES},
    "compiler.recurrence.function": {"*": LOWERS},
    "nn.functional.activations": {"*": WIDENS, "prelu": LOWERS, "relu relu6 hardtanh": None},
    "nn.functional.attention": {"*": Rule(lowered, widens=False)},
    "nn.functional.convolution": {"*": LOWERS},
    "nn.functional.dense": {"*": WIDENS, "linear": LOWERS},
    "nn.functional.likelihood": {"*": RAISES, "gaussian_nll_loss": WIDENS},
    "nn.functional.noise": {"*": WIDENS},
    "nn.functional.normalization": {"*": NORMALISES},
    "nn.functional.padding": {"pad": Rule(_raised, widens=False, casts_if=_extends_edges)},
    "nn.functional.pooling": {
        "avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d": WIDENS,
        "avg_pool3d adaptive_avg_pool3d": RAISES,
        "max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d": WIDENS,
        "max_pool3d": Rule(_raised, casts_if=_gives_no_indices),
        "adaptive_max_pool3d": RAISES,
    },
    "nn.functional.quantized": {
        "screlu sqrrelu": WIDENS, "bucket_linear": LOWERS, "abs_power_error": RAISES,
    },
    "nn.functional.ranking": {"*": RAISES},
    "nn.functional.regression": {"*": RAISES},
    "nn.functional.resampling": {"*": WIDENS},
    "nn.functional.tables": {"sparse_linear": LOWERS},
}
# fmt: on


def rule_of(function: Callable[..., Any]) -> Rule | None:
    """A method goes by the name of its class. An in-place form has only a rule that names it."""
    rules = RULES.get(function.__module__.removeprefix("treadle."), {})
    is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
    name = function.__name__ if is_in_place else function.__qualname__.partition(".")[0]
    default = None if is_in_place else rules.get("*")
    return next((rule for names, rule in rules.items() if name in names.split()), default)


def with_precision(function: Function) -> Function:
    """`function` under its rule. A function that is not recorded needs this as a mark."""
    if (rule := rule_of(function)) is None:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if context.autocast:
            if rule.autocast and rule.casts_if(*args, **kwargs) and _is_on_cpu((args, kwargs)):
                if rule.autocast is _rounded:
                    return without_autocast(_call_widened, function, args, kwargs, _rounded)
                args, kwargs = map_tensors(_once_each(rule.autocast, {}), (args, kwargs))
            return without_autocast(call, *args, **kwargs)
        if rule.widens and LOADED and _gives_bfloat16(rule, (args, kwargs)):
            return _call_widened(function, args, kwargs, _raised)
        return function(*args, **kwargs)

    return cast(Function, call)


def without_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with this thread's autocast off."""
    previous = context.autocast
    try:
        context.autocast = False
        return function(*args, **kwargs)
    finally:
        context.autocast = previous


def _gives_bfloat16(rule: Rule, arguments: Any) -> bool:
    """As in promotion, the floats that have axes decide, if there are any."""
    floats = [x._data for x in leaves_of(arguments) if is_tensor(x) and is_float(x._data.dtype)]
    deciding = floats[:1] if rule.follows_input else [x for x in floats if x.shape] or floats
    return bool(deciding) and all(is_bfloat16(x.dtype) for x in deciding)


def _is_on_cpu(arguments: Any) -> bool:
    return not any(is_tensor(x) and x.is_cuda for x in leaves_of(arguments))


def _call_widened(
    function: Callable[..., Any], args: Any, kwargs: Any, widen: Callable[[Tensor], Tensor]
) -> Any:
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    args, kwargs = map_tensors(_once_each(widen, pairs), (args, kwargs))
    copies = [(x, wide, wide._storage.written_at) for x, wide in pairs.values() if wide is not x]
    result = function(*args, **kwargs)
    for x, wide, written_at in copies:
        if wide._storage.written_at != written_at:  # Running statistics, say.
            x.copy_(wide)
    if any(isinstance(x, DType) or x is float for x in (*args, *kwargs.values())):
        return result  # The call names the dtype that it wants.
    originals = {id(wide): x for x, wide, _ in copies}
    return map_tensors(lambda x: originals[id(x)] if id(x) in originals else _narrowed(x), result)


def _once_each(
    convert: Callable[[Tensor], Tensor], pairs: dict[int, tuple[Tensor, Tensor]]
) -> Callable[[Tensor], Tensor]:
    """An operand that is given twice stays one object. `pairs` gets each, with what it became."""

    def converted(x: Tensor) -> Tensor:
        if id(x) not in pairs:
            pairs[id(x)] = x, convert(x)
        return pairs[id(x)][1]

    return converted
