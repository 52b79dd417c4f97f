"""Recurrent layers. Each kind is one step function, which its cell and its layer share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import treadle
from treadle import Tensor
from treadle.compiler.recurrence import Step, multiplies_in_loop, recur
from treadle.core.devices import DeviceLike
from treadle.core.dtypes import DType
from treadle.core.recording import members, recorded
from treadle.nn import functional as F
from treadle.nn.functional.checks import check_probability, check_same_dtype, mismatch
from treadle.nn.modules.layer import Layer
from treadle.nn.modules.linear import fill_uniformly
from treadle.nn.parameter import blank
from treadle.nn.utils.rnn import PackedSequence, Packing

# The hidden vector, and for an LSTM the cell vector after it.
State = Sequence[Tensor]

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Cell(Step):
    """`update` gives the next state, from the affine maps of the input and of the hidden vector."""

    def __init__(self, update: Callable[[Tensor, Tensor, State], State]) -> None:
        self.update = update

    def __call__(self, state: State, rows: Sequence[Tensor], weights: Sequence[Any]) -> State:
        """`rows` are the input and, for packed sequences, which of them are running.

        The weights are those of `_WEIGHT_NAMES`. Without the first, the input is its product.
        """
        x, *masks = rows
        weight_ih, weight_hh, bias_ih, bias_hh, projection = weights
        if weight_ih is not None:
            from_input = F.linear(x, weight_ih, bias_ih)
        else:
            from_input = x if bias_ih is None else x + bias_ih
        hidden, *rest = self.update(from_input, F.linear(state[0], weight_hh, bias_hh), state)
        stepped = [hidden if projection is None else F.linear(hidden, projection), *rest]
        for is_running in masks:
            stepped = [new.where(is_running, old) for new, old in zip(stepped, state)]
        return stepped


def _gru_update(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset_i, update_i, candidate_i), (reset_h, update_h, candidate_h) = (
        x.chunk(3, -1) for x in (from_input, from_hidden)
    )
    candidate = (candidate_i + (reset_i + reset_h).sigmoid() * candidate_h).tanh()
    return [candidate + (update_i + update_h).sigmoid() * (state[0] - candidate)]


def _lstm_update(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


_TANH = _Cell(lambda from_input, from_hidden, _: [(from_input + from_hidden).tanh()])
_RELU = _Cell(lambda from_input, from_hidden, _: [(from_input + from_hidden).relu()])
_GRU_CELL, _LSTM_CELL = _Cell(_gru_update), _Cell(_lstm_update)


@recorded()
def _step(cell: _Cell, x: Tensor, state: State, weights: Sequence[Tensor | None]) -> State:
    return cell(state, [x], weights)


class _Recurrent(Layer):
    gates: ClassVar[int]
    states: ClassVar[int] = 1

    input_size: int
    hidden_size: int
    bias: bool
    proj_size = 0

    def _cell(self) -> _Cell:
        raise NotImplementedError

    def _state_sizes(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size][: self.states]

    def _add_weights(
        self, suffix: str, inputs: int, device: DeviceLike | None, dtype: DType | None
    ) -> None:
        width = self.gates * self.hidden_size
        shapes = {
            "weight_ih": (width, inputs),
            "weight_hh": (width, self._state_sizes()[0]),
            "bias_ih": (width,) if self.bias else None,
            "bias_hh": (width,) if self.bias else None,
            "weight_hr": (self.proj_size, self.hidden_size) if self.proj_size else None,
        }
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, blank(shape, device, dtype) if shape else None)

    def reset_parameters(self) -> None:
        """Draws every weight and bias uniformly within `1 / sqrt(hidden_size)` of zero."""
        fill_uniformly(self.hidden_size, *self.parameters(recurse=False))

    def _weights(self, suffix: str) -> list[Any]:
        return members(self, tuple([name + suffix for name in _WEIGHT_NAMES]))

    def _check_input(self, input: Tensor, unbatched_axes: int) -> None:
        name = type(self).__name__
        if input.ndim not in (unbatched_axes, unbatched_axes + 1):
            rule = f"expected {unbatched_axes} axes, or {unbatched_axes + 1} with a batch"
            raise ValueError(mismatch(name, rule, input=input))
        if input.shape[-1] != self.input_size:
            raise RuntimeError(mismatch(name, f"expected {self.input_size} features", input=input))

    def _initial_state(self, input: Tensor, given: Any, leading: tuple[int, ...]) -> State:
        name = type(self).__name__
        shapes = [(*leading, size) for size in self._state_sizes()]
        if given is None:
            return [input.new_zeros(shape) for shape in shapes]
        state = [given] if isinstance(given, Tensor) else given
        if len(state) != self.states:
            raise RuntimeError(f"{name}: expected {self.states} state tensors, got {len(state)}")
        for part, shape in zip(state, shapes):
            if not treadle.is_autocast_enabled("cpu"):
                check_same_dtype(name, input=input, state=part)
            if part.shape != shape:
                rule = f"expected a state of shape {list(shape)}"
                raise RuntimeError(mismatch(name, rule, input=input, state=part))
        return state

    def _returned(self, state: State) -> Any:
        return state[0] if self.states == 1 else tuple(state)


class _Elman(_Recurrent):
    gates = 1

    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        self.nonlinearity = nonlinearity

    def _cell(self) -> _Cell:
        return _TANH if self.nonlinearity == "tanh" else _RELU


class _GRU(_Recurrent):
    gates = 3

    def _cell(self) -> _Cell:
        return _GRU_CELL


class _LSTM(_Recurrent):
    gates, states = 4, 2

    def _cell(self) -> _Cell:
        return _LSTM_CELL


class RNNCellBase(_Recurrent):
    """The base class of cells, which take one time step of a recurrent layer."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Returns the next state, from `input` of `([batch,] input_size)` and the state `hx`.

        A state is `([batch,] hidden_size)`, or for an LSTM a pair `(h, c)` of those. None is zeros.
        """
        self._check_input(input, unbatched_axes=1)
        state = self._initial_state(input, hx, input.shape[:-1])
        return self._returned(_step(self._cell(), input, list(state), self._weights("")))


class RNNBase(_Recurrent):
    """The base class of `RNN`, `GRU` and `LSTM`: `num_layers` layers over a whole sequence.

    `batch_first` swaps the first two axes of the input and the output, but not of the state.
    `dropout` acts between layers. `bidirectional` also runs each layer backwards, with weights of
    its own, and joins the two outputs. Layer 0 has the parameters `weight_ih_l0`, `weight_hh_l0`,
    `bias_ih_l0` and `bias_hh_l0`, and the backward direction adds `_reverse` to each name.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        check_probability(name, dropout)
        if hidden_size < 1 or num_layers < 1:
            raise ValueError(f"{name}: hidden_size and num_layers must be positive")
        if proj_size and not (self.states == 2 and 0 < proj_size < hidden_size):
            raise ValueError(f"{name}: proj_size is for an LSTM, and must be below hidden_size")
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        outputs = len(self._directions()) * self._state_sizes()[0]
        for layer, direction in itertools.product(range(num_layers), self._directions()):
            inputs = outputs if layer else input_size
            self._add_weights(f"_l{layer}{direction}", inputs, device, dtype)
        self.reset_parameters()

    def _directions(self) -> list[str]:
        return ["", "_reverse"] if self.bidirectional else [""]

    def flatten_parameters(self) -> None:
        """Does nothing. PyTorch scripts call it to lay the weights out for cuDNN."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """Returns the last layer's output at every step, and every layer's final state.

        - `input` is `(steps, [batch,] input_size)`, or a `PackedSequence`.
        - The output is `(steps, [batch,] directions * hidden_size)`, or packed if the input is.
        - The initial state `hx` and the final state are `(num_layers * directions, [batch,]
          hidden_size)`, or for an LSTM a pair `(h, c)` of those. None is zeros.
        """
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        self._check_input(input, unbatched_axes=2)
        is_transposed = self.batch_first and input.ndim == 3
        steps = input.transpose(0, 1) if is_transposed else input
        if not len(steps):
            raise RuntimeError(mismatch(type(self).__name__, "expected a time step", input=input))
        outputs, end = self._run(steps, self._stacked_state(input, hx, steps.shape[1:-1]))
        outputs = outputs.transpose(0, 1) if is_transposed else outputs
        return outputs.clone(), self._returned(end)

    def _forward_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        self._check_input(input.data, unbatched_axes=1)
        packing = Packing.of(input)
        start = self._stacked_state(input.data, hx, packing.rows.shape[1:])
        outputs, end = self._run(packing.pad(input.data), start, packing.running(trailing_axes=1))
        return input._replace(data=packing.pack(outputs)), self._returned(end)

    def _stacked_state(self, input: Tensor, given: Any, batch: tuple[int, ...]) -> State:
        passes = self.num_layers * len(self._directions())
        return self._initial_state(input, given, (passes, *batch))

    def _run(self, steps: Tensor, start: State, *masks: Tensor) -> tuple[Tensor, State]:
        """Time is the first axis. A mask, if there is one, says where each sequence is running."""
        starts = zip(*(part.unbind(0) for part in start))
        ends = []
        for layer in range(self.num_layers):
            if layer:
                steps = F.dropout(steps, self.dropout, self.training)
            passes = []
            for direction in self._directions():
                x, (weight_ih, *others) = steps, self._weights(f"_l{layer}{direction}")
                if not multiplies_in_loop(weight_ih, math.prod(steps.shape[1:-1])):
                    x, weight_ih = F.linear(steps, weight_ih), None
                weights, is_reversed = [weight_ih, *others], bool(direction)
                states = recur(self._cell(), next(starts), [x, *masks], weights, is_reversed)
                if self.gates == _GRU.gates:  # Under autocast, its state keeps its type.
                    states = [states[0].to(start[0].dtype)]
                passes.append(states[0])
                ends.append([part[0 if direction else -1] for part in states])
            steps = treadle.cat(passes, -1) if self.bidirectional else passes[0]
        return steps, [treadle.stack(parts) for parts in zip(*ends)]


class RNNCell(_Elman, RNNCellBase):
    """One step of an `RNN`: `cell(x, h)` gives the next `h`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_GRU, RNNCellBase):
    """One step of a `GRU`: `cell(x, h)` gives the next `h`."""


class LSTMCell(_LSTM, RNNCellBase):
    """One step of an `LSTM`: `cell(x, (h, c))` gives the next `(h, c)`."""


class RNN(_Elman, RNNBase):
    """The plain recurrent layer. `RNNBase` explains the arguments and shapes.

        h = tanh(linear(x, weight_ih, bias_ih) + linear(h, weight_hh, bias_hh))

    `nonlinearity="relu"` replaces the `tanh`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The remaining arguments are `RNNBase`'s, from `bias` on."""
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(_GRU, RNNBase):
    """A layer of gated recurrent units. `RNNBase` explains the arguments and shapes.

    ```
    r_x, z_x, n_x = linear(x, weight_ih, bias_ih).chunk(3, -1)
    r_h, z_h, n_h = linear(h, weight_hh, bias_hh).chunk(3, -1)
    reset, update = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
    h = update * h + (1 - update) * tanh(n_x + reset * n_h)
    ```
    """


class LSTM(_LSTM, RNNBase):
    """A long short-term memory layer. `RNNBase` explains the arguments and shapes.

        gates = linear(x, weight_ih, bias_ih) + linear(h, weight_hh, bias_hh)
        i, f, g, o = gates.chunk(4, -1)  # Input, forget, candidate and output.
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    With `proj_size`, a further matrix maps `h` to that many features.

    Examples:
        >>> lstm = nn.LSTM(input_size=4, hidden_size=8, batch_first=True)
        >>> output, (h, c) = lstm(treadle.zeros(3, 10, 4))
        >>> output.shape, h.shape
        (treadle.Size([3, 10, 8]), treadle.Size([1, 3, 8]))
    """
