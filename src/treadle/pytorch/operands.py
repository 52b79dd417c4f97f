"""Makes a PyTorch call as treadle's: converts its arguments, and then its results."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from treadle.core import dtypes
from treadle.core.devices import CPU
from treadle.core.execution import context
from treadle.core.functions.arguments import MemoryFormat
from treadle.core.state import Storage
from treadle.core.tensor import Tensor
from treadle.pytorch import mirrors
from treadle.pytorch.adapter import Adapter
from treadle.pytorch.calls import Counterpart
from treadle.pytorch.memory import DTYPES, Declined, unseen
from treadle.pytorch.pending import Pending, own_value, pending
from treadle.pytorch.strides import any_permuted, in_pytorchs_order

PLAIN: set[type] = {int, float, bool, str, type(None), type(Ellipsis)}  # They need no converting.
_CONSTANTS: dict[object, object] = {
    **{theirs: dtypes.BY_NUMPY[ours] for ours, theirs in DTYPES.items()},
    torch.device("cpu"): CPU,
    **dict(zip((torch.contiguous_format, torch.preserve_format), MemoryFormat)),
}
_CONSTANT_KINDS = frozenset(map(type, _CONSTANTS))
_Tensor, _Parameter, _is_grad_enabled = torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled
_ABSENT = object()


def record(adapter: Adapter, counterpart: Counterpart, args: Any, kwargs: Any) -> Any:
    """The call's pending result. If it raises `Declined`, nothing has changed."""
    adapter.check_settings()
    if (counterpart.writes or (kwargs and kwargs.get("inplace"))) and not (
        args and own_value(args[0]) is not None
    ):
        raise Declined("a write to memory that PyTorch holds")
    values = []
    for argument in args:
        kind = type(argument)
        if kind is Pending and (value := argument._value) is not None:
            values.append(value)
        else:
            values.append(argument if kind in PLAIN else convert(argument))
    keywords = kwargs and _convert_keywords(kwargs, counterpart.defaults)
    previous, context.grad_enabled = context.grad_enabled, _is_grad_enabled()
    try:
        function = counterpart.function
        value = function(*values, **keywords) if keywords else function(*values)
        if (
            counterpart.order_from is not None
            and (
                counterpart.permutes
                or any_permuted(values)
                or (keywords and any_permuted(keywords.values()))
            )
            and not _is_view_of_first(value, values or [*keywords.values()])
        ):
            value = in_pytorchs_order(value, counterpart.order_from, args, kwargs or {})
    except Exception as error:
        if type(error) is Declined or was_deferred(error):
            raise
        raise Declined("its arguments") from error  # PyTorch takes them, or says why not.
    finally:
        context.grad_enabled = previous
    if type(value) is Tensor:
        is_first = values and value is values[0] and type(value._storage) is Storage
        result = args[0] if is_first else pending(value)
    else:
        result = results_of(value)
        if counterpart.named_tuple is not None:
            result = counterpart.named_tuple(result)
    adapter.report.recorded += 1
    if adapter.trial is not None:
        adapter.trial.note_call(values, value)
    return result


def _is_view_of_first(result: Any, operands: list[Any]) -> bool:
    first = next((x for x in operands if isinstance(x, Tensor)), None)
    return isinstance(result, Tensor) and first is not None and result._storage is first._storage


def was_deferred(error: Exception) -> bool:
    """Whether it is the error of an earlier call, which the recorder notes on it."""
    return hasattr(error, "__notes__")


def _convert_keywords(kwargs: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if kwargs.get("out") is not None:
        raise Declined("a write to memory that PyTorch holds")
    return {
        name: convert(value)
        for name, value in kwargs.items()
        if value is not defaults.get(name, _ABSENT) and name != "_stacklevel"
    }


def convert(argument: Any) -> Any:
    """An argument as treadle takes it."""
    kind = type(argument)
    if kind is _Parameter:
        with unseen():
            return mirrors.mirror_of_parameter(argument)
    if kind is _Tensor:
        with unseen():
            is_tracked = argument.requires_grad and _is_grad_enabled()
            return mirrors.mirror_of(argument) if is_tracked else mirrors.copy_of(argument)
    if kind is Pending:
        return convert(argument._real) if argument._value is None else argument._value
    if kind in PLAIN:
        return argument
    if kind is tuple or kind is list:
        return kind(map(convert, argument))
    if kind is torch.Size:
        return tuple(argument)
    if kind is slice:
        return slice(convert(argument.start), convert(argument.stop), convert(argument.step))
    if kind in _CONSTANT_KINDS and argument in _CONSTANTS:
        return _CONSTANTS[argument]
    if isinstance(argument, np.floating | np.integer):
        return argument.item()
    shown = argument if kind in _CONSTANT_KINDS else f"of type {kind.__name__}"
    raise Declined(f"an argument {shown}")


def results_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return pending(value)
    if value is None or type(value) is bool:
        return value
    if not isinstance(value, tuple | list):
        raise Declined("its operands")
    return tuple(map(results_of, value))


def any_live(arguments: Any) -> bool:
    """Whether one of them is yet to be computed, or is part of treadle's autograd graph."""
    for argument in arguments:
        kind = type(argument)
        if kind is Pending:
            value = argument._value
            if value is not None and (value._stretch.is_open or value.requires_grad):
                return True
        elif (kind is list or kind is tuple) and any_live(argument):
            return True
    return False


def begins_a_model(arguments: Any) -> bool:
    """Whether a call takes a leaf that is to get a gradient, and no result of PyTorch's graph.

    A view of a leaf counts as one. After any other result, the model is better left to PyTorch.
    """
    if not _is_grad_enabled():
        return False
    found, arguments = False, list(arguments)
    with unseen():
        for argument in arguments:
            kind = type(argument)
            if kind is Pending:
                argument = argument._real
                kind = type(argument)
            if kind is _Parameter or kind is _Tensor:
                if argument.requires_grad:
                    if not (argument.is_leaf or _is_leaf(argument._base)):
                        return False
                    found = True
            elif kind is list or kind is tuple:
                arguments += argument
    return found


def _is_leaf(base: torch.Tensor | None) -> bool:
    return base is not None and base.is_leaf
