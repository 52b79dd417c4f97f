"""Gives each call on a pending tensor to treadle, or leaves it to PyTorch.

Importing this completes `Pending`. Its methods skip PyTorch's own dispatch, which takes as long as
a small operation; functions such as `torch.cat` come through `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from treadle.pytorch import calls, gradients, memory
from treadle.pytorch.adapter import Adapter, in_force
from treadle.pytorch.calls import COUNTERPARTS, Counterpart, name_of
from treadle.pytorch.memory import Declined, unseen
from treadle.pytorch.normalization import batch_norm
from treadle.pytorch.operands import any_live, begins_a_model, record
from treadle.pytorch.pending import Pending, call_on_real

Handler = Callable[..., Any]  # It takes the arguments of one PyTorch function.

_Tensor = torch.Tensor
_redispatch: Handler = torch.overrides.redispatch_function
_BACKWARD = frozenset([_Tensor.backward, torch.autograd.backward])
# `real - pending` would ask for the first three before `real`'s own, and they expect a number. With
# the last, PyTorch would take a pending number for a sequence.
_NOT_AS_METHODS = frozenset({"__rpow__", "__rsub__", "__rtruediv__", "__getitem__"})
_KNOWN_KINDS = frozenset({Pending, _Tensor, torch.nn.Parameter, type(None)})
_PROPERTIES = ("device", "dtype", "ndim", "shape")


def _computing(func: Any, counterpart: Counterpart) -> Handler:
    name = name_of(func)

    def handle(*args: Any, **kwargs: Any) -> Any:
        adapter = in_force.adapter
        if adapter is None:
            return call_on_real(func, args, kwargs, name)
        try:
            if (
                any_live(args)
                or (kwargs and any_live(kwargs.values()))
                or (counterpart.may_begin and begins_a_model(args))
            ):
                return record(adapter, counterpart, args, kwargs)
        except Declined as refusal:
            adapter.note(name, refusal)
        return call_on_real(func, args, kwargs, name)

    def handle_by_first(*args: Any, **kwargs: Any) -> Any:
        if not args or any_live(args[:1]):
            return handle(*args, **kwargs)
        return call_on_real(func, (args[0], *map(_blank, args[1:])), kwargs, name)

    return handle_by_first if counterpart.of_first else handle


def _blank(argument: Any) -> Any:
    """A tensor of the same type as a pending one."""
    if type(argument) is not Pending or argument._value is None:
        return argument
    with unseen():
        return memory.blank_like(argument._value)


def _making(func: Any) -> Handler:
    def handle(*args: Any, **kwargs: Any) -> Any:
        return call_on_real(func, (*map(_blank, args[:1]), *args[1:]), kwargs, name_of(func))

    return handle


def _composite(func: Any) -> Handler:
    def handle(*args: Any, **kwargs: Any) -> Any:
        if in_force.adapter is None or not any_live(args):
            return call_on_real(func, args, kwargs, name_of(func))
        return _redispatch(func, (Pending,), args, kwargs)

    return handle


def _describing(func: Any) -> Handler:
    def handle(tensor: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) is not Pending or tensor._value is None:
            return call_on_real(func, args if tensor is None else (tensor, *args), kwargs, None)
        with unseen():
            return func(tensor, *args, **kwargs)

    return handle


def _asking(func: Any, ask: Handler) -> Handler:
    def handle(*args: Any, **kwargs: Any) -> Any:
        if kwargs or args[0]._value is None:
            return call_on_real(func, args, kwargs, name_of(func))
        return ask(args[0]._value)

    return handle


def _reading(func: Any) -> Handler:
    name = name_of(func)

    def read(argument: Any) -> Any:
        if type(argument) is not Pending:
            return argument
        return argument._real if argument._value is None else memory.read(argument._value, name)

    def handle(*args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or (func in calls.DRAWING and torch.is_grad_enabled()):
            return call_on_real(func, args, kwargs, name)
        return func(*map(read, args), **{key: read(value) for key, value in kwargs.items()})

    return handle


def _item(tensor: Any) -> Any:
    value = tensor._value
    return value.item() if value is not None and value._data.size == 1 else _read_item(tensor)


_read_item = _reading(_Tensor.item)


def _whole(func: Any, function: Handler) -> Handler:
    """For a function of the adapter that takes PyTorch's arguments as they are."""
    name = name_of(func)

    def handle(*args: Any, **kwargs: Any) -> Any:
        if (adapter := in_force.adapter) is not None:
            try:
                return adapter.attempt(function, *args, **kwargs)
            except Declined as refusal:
                adapter.note(name, refusal)
        return call_on_real(func, args, kwargs, name)

    return handle


def _broadcast(*tensors: Any) -> tuple[Any, ...]:
    if not all(isinstance(tensor, _Tensor) for tensor in tensors):
        raise Declined
    shapes = [tensor.shape for tensor in tensors]
    if len(set(shapes)) == 1:
        return tensors
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise Declined from None
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)


def _topk(input: Any, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    """PyTorch chooses, since the libraries break ties differently."""
    if not any_live((input,)) or not input.ndim or "out" in kwargs:
        raise Declined
    indices = memory.read(input._value, "topk()").topk(k, dim, *args, **kwargs).indices
    return torch.return_types.topk((input.gather(dim, indices), indices))


def _format(tensor: Pending, spec: str) -> str:
    if tensor._value is None or tensor._value.ndim:
        raise Declined
    return format(tensor._value, spec)


_WHOLE: dict[object, Handler] = {
    _Tensor.__format__: _format,
    _Tensor.backward: gradients.backward,
    torch.autograd.grad: gradients.grad,
    torch.topk: _topk,
    _Tensor.topk: _topk,
    torch.broadcast_tensors: _broadcast,
    torch.nn.functional.batch_norm: batch_norm,
}
HANDLERS: dict[object, Handler] = {
    **{func: _computing(func, counterpart) for func, counterpart in COUNTERPARTS.items()},
    **{func: _describing(func) for func in calls.DESCRIBING},
    **{func: _asking(func, ask) for func, ask in calls.ASKING.items()},
    **{func: _reading(func) for func in calls.READING | calls.DRAWING},
    **{func: _making(func) for func in calls.MAKING},
    **{func: _composite(func) for func in calls.COMPOSITE},
    _Tensor.item: _item,
    **{func: _whole(func, function) for func, function in _WHOLE.items()},
}


def _call(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if (handle := HANDLERS.get(func)) is not None:
        return handle(*args, **kwargs) if kwargs else handle(*args)
    if (adapter := in_force.adapter) is not None and func is not _Tensor.numpy and any_live(args):
        adapter.note(name_of(func), Declined("treadle does not run it"))
    return call_on_real(func, args, kwargs or {}, name_of(func))


def functional_handler(original: Callable[..., Any]) -> Callable[..., Any]:
    """In place of `handle_torch_function`, whose search for an override is most of a small call."""

    def handle(func: Any, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            in_force.adapter is not None
            and Pending in (kinds := set(map(type, operands)))
            and kinds <= _KNOWN_KINDS
            and (handler := HANDLERS.get(func)) is not None
            and not torch._C._len_torch_function_stack()
        ):
            return handler(*args, **kwargs)
        return original(func, operands, *args, **kwargs)

    return handle


def _complete_pending() -> None:
    Pending.__torch_function__ = classmethod(_call)  # type: ignore[assignment, method-assign]
    for name in dir(_Tensor):
        method = getattr(_Tensor, name)
        if callable(method) and method in HANDLERS and name not in _NOT_AS_METHODS:
            setattr(Pending, name, HANDLERS[method])
    for name in _PROPERTIES:
        setattr(Pending, name, property(HANDLERS[getattr(_Tensor, name).__get__]))


_complete_pending()


class Mode(TorchFunctionMode):
    """Finds a call that begins a model, among those that take no pending tensor."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        adapter, counterpart = self._adapter, COUNTERPARTS.get(func)
        if in_force.adapter is not adapter or torch._C._len_torch_function_stack():
            pass  # It was copied to another thread, or there is another mode beneath it.
        elif Pending in types:
            return _call(None, func, types, args, kwargs)
        elif counterpart is None:
            if func in _BACKWARD:
                adapter.note_backward(None)
        elif counterpart.may_begin and begins_a_model(args):
            try:
                result = record(adapter, counterpart, args, kwargs)
                adapter.mode_began_a_model |= type(result) is Pending
                return result
            except Declined as refusal:
                adapter.note(name_of(func), refusal)
        return func(*args, **kwargs) if kwargs else func(*args)
