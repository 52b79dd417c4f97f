"""Calls of PyTorch's plainest layers, which are where most models begin.

Each goes straight to the function that its `forward` would call, if nothing has been added to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as modules

from treadle.pytorch.adapter import in_force
from treadle.pytorch.calls import COUNTERPARTS, name_of
from treadle.pytorch.memory import Declined
from treadle.pytorch.operands import any_live, begins_a_model, record
from treadle.pytorch.pending import call_on_real

# Each takes a layer's attributes and its parameters, and gives the arguments after the input.
Arguments = Callable[[dict[str, Any], dict[str, Any]], tuple[Any, ...] | None]


def _linear(layer: dict[str, Any], parameters: dict[str, Any]) -> tuple[Any, ...]:
    return parameters["weight"], parameters["bias"]


def _convolution(layer: dict[str, Any], parameters: dict[str, Any]) -> tuple[Any, ...] | None:
    if layer["padding_mode"] != "zeros":
        return None
    window = layer["stride"], layer["padding"], layer["dilation"], layer["groups"]
    return parameters["weight"], parameters["bias"], *window


def _embedding(layer: dict[str, Any], parameters: dict[str, Any]) -> tuple[Any, ...] | None:
    if layer["max_norm"] is not None or layer["scale_grad_by_freq"] or layer["sparse"]:
        return None
    return parameters["weight"], layer["padding_idx"]


_LAYERS: list[tuple[type[nn.Module], Any, Arguments]] = [
    (nn.Linear, F.linear, _linear),
    (nn.Conv1d, F.conv1d, _convolution),
    (nn.Conv2d, F.conv2d, _convolution),
    (nn.Embedding, F.embedding, _embedding),
]


def _caller(kind: Any, func: Any, arguments_of: Arguments) -> Callable[..., Any]:
    counterpart, name, forward = COUNTERPARTS[func], name_of(func), kind.forward
    functional, function_name = vars(F), func.__name__

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter = in_force.adapter
        if adapter is not None and type(layer) is kind and len(args) == 1 and not kwargs:
            attributes = layer.__dict__
            if (
                kind.forward is forward
                and functional[function_name] is func
                and _is_plain(attributes)
            ):
                try:
                    others = arguments_of(attributes, attributes["_parameters"])
                except KeyError:  # Pruning, for one, makes a weight an ordinary attribute.
                    others = None
                if others is not None:
                    operands = (*args, *others)
                    if not any_live(args):
                        adapter.watch_if_useful()
                        if not begins_a_model(operands):
                            return func(*operands)
                    try:
                        return record(adapter, counterpart, operands, None)
                    except Declined as refusal:
                        adapter.note(name, refusal)
                        return call_on_real(func, operands, {}, name)
        return super(kind, layer).__call__(*args, **kwargs)

    return call


def _is_plain(layer: dict[str, Any]) -> bool:
    """Whether calling it only calls the `forward` of its class."""
    return not (
        layer["_forward_hooks"]
        or layer["_forward_pre_hooks"]
        or layer["_backward_hooks"]
        or layer["_backward_pre_hooks"]
        or "forward" in layer
        or "_compiled_call_impl" in layer
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or nn.Module.__call__ is not _MODULE_CALL
        or torch._C._is_tracing()
    )


_MODULE_CALL = nn.Module._wrapped_call_impl


def install() -> None:
    for kind, func, arguments_of in _LAYERS:
        if kind.forward.__module__ == kind.__module__ and "__call__" not in vars(kind):
            kind.__call__ = _caller(kind, func, arguments_of)  # type: ignore[method-assign]
