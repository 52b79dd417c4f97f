"""Calls of PyTorch's plainest layers, which are where most models begin.

Each goes straight to the function that its `forward` would call, if nothing has been added to it.
A run of them in a `Sequential` is recorded as one call, with no pending tensors in between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as modules

from treadle.core.recording import Opaque, recorded
from treadle.core.tensor import Tensor
from treadle.pytorch.adapter import Adapter, in_force
from treadle.pytorch.calls import COUNTERPARTS, Counterpart, name_of
from treadle.pytorch.memory import Declined
from treadle.pytorch.noise import dropout_in_pytorch
from treadle.pytorch.operands import PLAIN, any_live, begins_a_model, record
from treadle.pytorch.pending import call_on_real
from treadle.pytorch.standing import standings
from treadle.pytorch.strides import any_permuted

Attributes = dict[str, Any]
Arguments = tuple[Any, ...]


class Layer(Opaque):
    """Its `forward` calls `func` on its input and its `arguments`, unless those are None."""

    def __init__(
        self, kind: Any, func: Any, arguments: Callable[[Attributes], Arguments | None]
    ) -> None:
        self.forward, self.func, self.arguments = kind.forward, func, arguments
        self.counterpart, self.name = COUNTERPARTS[func], func.__name__
        self.shown = name_of(func)
        self.call = _caller(kind)
        self.namespace = vars(F if getattr(F, self.name, None) is func else torch)


Call = tuple[Layer, Arguments]


def _linear(layer: Attributes) -> Arguments:
    parameters = layer["_parameters"]
    return parameters["weight"], parameters["bias"]


def _convolution(layer: Attributes) -> Arguments | None:
    window = layer["stride"], layer["padding"], layer["dilation"], layer["groups"]
    return (*_linear(layer), *window) if layer["padding_mode"] == "zeros" else None


def _embedding(layer: Attributes) -> Arguments | None:
    if layer["max_norm"] is not None or layer["scale_grad_by_freq"] or layer["sparse"]:
        return None
    return layer["_parameters"]["weight"], layer["padding_idx"]


_LAYERS: dict[type, Layer] = {}
_MODULE_CALL = nn.Module._wrapped_call_impl
_SEQUENTIAL_FORWARD = nn.Sequential.forward
_DROPOUT = nn.Dropout.forward, F.dropout


def _is_plain(attributes: Attributes) -> bool:
    """Whether calling a module only calls the `forward` of its class."""
    return not (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or "_compiled_call_impl" in attributes
    )


def _are_modules_watched() -> bool:
    return bool(
        modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or nn.Module.__call__ is not _MODULE_CALL
        or torch._C._is_tracing()
    )


def _call_made_by(module: Any) -> Call | None:
    kind = type(module)
    if (layer := _LAYERS.get(kind)) is None or kind.forward is not layer.forward:
        return None
    attributes = module.__dict__
    if kind.__call__ is not layer.call or layer.namespace[layer.name] is not layer.func:
        return None
    try:
        arguments = layer.arguments(attributes) if _is_plain(attributes) else None
    except KeyError:  # Pruning, for one, makes a weight an ordinary attribute.
        return None
    return None if arguments is None else (layer, arguments)


def _caller(kind: Any) -> Callable[..., Any]:
    """The `__call__` for a class of layer, or for `Sequential`."""

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter = in_force.adapter
        if adapter is not None and len(args) == 1 and not (kwargs or _are_modules_watched()):
            if type(module) is not nn.Sequential:
                if (made := _call_made_by(module)) is not None:
                    return _make(adapter, args[0], [made])
            elif kind.forward is _SEQUENTIAL_FORWARD and _is_plain(module.__dict__):
                return _run_sequence(adapter, args[0], module._modules.values())
        return super(kind, module).__call__(*args, **kwargs)

    return call


def _call_dropout(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `__call__` of `Dropout`. Its draws are much of the time of a model left to PyTorch."""
    adapter, attributes = in_force.adapter, module.__dict__
    if (
        adapter is not None
        and len(args) == 1
        and type(args[0]) is torch.Tensor
        and type(module) is nn.Dropout
        and attributes["training"] is True
        and type(attributes["p"]) is float
        and not (kwargs or attributes["inplace"] or _are_modules_watched())
        and (nn.Dropout.forward, F.dropout) == _DROPOUT
        and _is_plain(attributes)
    ):
        try:
            adapter.check_settings()
            return dropout_in_pytorch(args[0], attributes["p"])
        except Declined:
            pass
    return super(nn.Dropout, module).__call__(*args, **kwargs)


def _run_sequence(adapter: Adapter, input: Any, sequence: Iterable[Any]) -> Any:
    calls = []
    for module in sequence:
        if (call := _call_made_by(module)) is not None:
            calls.append(call)
            continue
        if calls:
            input, calls = _make(adapter, input, calls), []
        input = module(input)
    return _make(adapter, input, calls) if calls else input


def _make(adapter: Adapter, input: Any, calls: list[Call]) -> Any:
    """Makes these calls in turn."""
    if not any_live((input,)):
        adapter.watch_if_useful()
        if not torch.is_grad_enabled():
            return _in_pytorch(input, calls)
        for position, (layer, arguments) in enumerate(calls):
            standing = standings.get(id(arguments[0])) if arguments else None
            if standing is not None and standing.refusal:
                adapter.report.left[layer.shown, standing.refusal] += 1
                return _in_pytorch(input, calls[position:])
            if begins_a_model((input, *arguments)):
                break
            input = layer.func(input, *arguments)
        else:
            return input
        calls = calls[position:]
    if len(calls) > 1:
        try:
            return record(adapter, _IN_TURN, _flattened(input, calls), None)
        except Declined:
            for call in calls:
                input = _make(adapter, input, [call])
            return input
    layer, arguments = calls[0]
    try:
        return record(adapter, layer.counterpart, (input, *arguments), None)
    except Declined as refusal:
        adapter.note(layer.shown, refusal)
    return call_on_real(layer.func, (input, *arguments), {}, layer.shown)


def _in_pytorch(input: Any, calls: list[Call]) -> Any:
    for layer, arguments in calls:
        input = layer.func(input, *arguments)
    return input


def _flattened(input: Any, calls: list[Call]) -> list[Any]:
    operands = [input]
    for layer, arguments in calls:
        operands += layer, *arguments
    return operands


@recorded()
def _in_turn(input: Tensor, *program: Any) -> Tensor:
    """`program` has each layer, followed by its arguments."""
    starts = [position for position, each in enumerate(program) if type(each) is Layer]
    for start, end in zip(starts, [*starts[1:], None]):
        input = program[start].counterpart.function(input, *program[start + 1 : end])
    return input


def _in_turn_if_in_order(*operands: Any) -> Tensor:
    if any_permuted(operands):
        raise Declined  # Each layer's result must then be put in order.
    return _in_turn(*operands)


_IN_TURN = Counterpart(_in_turn_if_in_order)
PLAIN.add(Layer)


def install() -> None:
    """It leaves alone a class that another library has changed."""
    known: list[tuple[Any, Any, Any]] = [
        (nn.Linear, F.linear, _linear),
        (nn.Conv1d, F.conv1d, _convolution),
        (nn.Conv2d, F.conv2d, _convolution),
        (nn.Embedding, F.embedding, _embedding),
        (nn.ReLU, F.relu, lambda layer: None if layer["inplace"] else ()),
        (nn.Tanh, torch.tanh, lambda layer: ()),
        (nn.Sigmoid, torch.sigmoid, lambda layer: ()),
    ]
    for kind, func, arguments in known:
        if _is_unchanged(kind) and func in COUNTERPARTS:
            _LAYERS[kind] = Layer(kind, func, arguments)
            kind.__call__ = _LAYERS[kind].call
    if _is_unchanged(nn.Dropout) and getattr(F.dropout, "__globals__", None) is vars(F):
        nn.Dropout.__call__ = _call_dropout  # type: ignore[method-assign]
    if _is_unchanged(nn.Sequential):
        nn.Sequential.__call__ = _caller(nn.Sequential)  # type: ignore[method-assign]


def _is_unchanged(kind: Any) -> bool:
    namespace = getattr(kind.forward, "__globals__", {})
    return namespace.get("__name__") == kind.__module__ and "__call__" not in vars(kind)
