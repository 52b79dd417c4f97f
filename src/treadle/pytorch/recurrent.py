"""The functions that PyTorch's recurrent layers and cells call, made by treadle's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import treadle
from treadle.core.tensor import Tensor
from treadle.nn.modules import rnn
from treadle.pytorch.memory import Declined
from treadle.pytorch.noise import dropout

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _module(
    kind: Any, settings: dict[str, Any], weights: Sequence[Any], suffixes: list[str]
) -> Any:
    """A treadle module of one layer, on these weights. They are those of each direction in turn."""
    count = len(weights) // len(suffixes)
    module = object.__new__(kind)
    attributes = vars(module)
    attributes.update(settings, input_size=weights[0].shape[1], hidden_size=weights[1].shape[1])
    for direction, suffix in enumerate(suffixes):
        attributes.update(dict.fromkeys(name + suffix for name in (*_NAMES, "weight_hr")))
        own = weights[direction * count : (direction + 1) * count]
        attributes.update({name + suffix: weight for name, weight in zip(_NAMES, own)})
    return module


def _layers(
    kind: Any,
    settings: dict[str, Any],
    input: Tensor,
    start: Any,
    weights: Any,
    has_biases: Any,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """One layer at a time, since PyTorch draws the dropout between them."""
    suffixes = ["_l0", "_l0_reverse"] if bidirectional else ["_l0"]
    count = (4 if has_biases else 2) * len(suffixes)
    if type(has_biases) is not bool or len(weights) != layers * count:
        raise Declined("a packed sequence or a projection")
    settings = {**settings, "num_layers": 1, "batch_first": False, "bidirectional": bidirectional}
    steps, ends = input.transpose(0, 1) if batch_first else input, []
    for layer in range(layers):
        if layer:
            steps = dropout(steps, rate, training)
        state = [start] if isinstance(start, Tensor) else start
        if layers > 1:
            state = [part.narrow(0, layer * len(suffixes), len(suffixes)) for part in state]
        module = _module(kind, settings, weights[layer * count : (layer + 1) * count], suffixes)
        steps, end = module.forward(steps, state)
        ends.append(end if type(end) is tuple else (end,))
    last = ends[0] if layers == 1 else map(treadle.cat, zip(*ends))
    return steps.transpose(0, 1) if batch_first else steps, *last


def _cell(kind: Any, settings: dict[str, Any], input: Tensor, state: Any, *weights: Any) -> Any:
    return _module(kind, settings, weights, [""]).forward(input, state)


_TANH, _RELU = {"nonlinearity": "tanh"}, {"nonlinearity": "relu"}
FUNCTIONS: dict[object, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, rnn.LSTM, {}),
    torch.gru: functools.partial(_layers, rnn.GRU, {}),
    torch.rnn_tanh: functools.partial(_layers, rnn.RNN, _TANH),
    torch.rnn_relu: functools.partial(_layers, rnn.RNN, _RELU),
    torch.lstm_cell: functools.partial(_cell, rnn.LSTMCell, {}),
    torch.gru_cell: functools.partial(_cell, rnn.GRUCell, {}),
    torch.rnn_tanh_cell: functools.partial(_cell, rnn.RNNCell, _TANH),
    torch.rnn_relu_cell: functools.partial(_cell, rnn.RNNCell, _RELU),
}
