"""Runs a function straight on PyTorch's memory, and finishes it before the program goes on.

An optimizer's step is one call on dozens of tensors, and making each an operand of the recorder
would take longer than the arithmetic. So once such a call has repeated it gets a program of its
own, which needs only the tensors' addresses. Until then it runs on NumPy.

The functions here call PyTorch, so they must run under `unseen`.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.compiler.capture.floats import Call, Condition, RuntimeFloat
from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.tracer import Tracer
from treadle.compiler.collector import collector_paused
from treadle.compiler.costs import ELEMENTS_PER_NODE
from treadle.compiler.program import executable_for
from treadle.core import settings
from treadle.core.execution import context, executed_by
from treadle.core.primitives import TensorType
from treadle.core.state import wrap
from treadle.core.tensor import Tensor
from treadle.pytorch import memory

# It takes the `layout`, treadle's tensors for PyTorch's and for the arrays, and the floats.
Function = Callable[[Any, list[Tensor], list[Tensor], Sequence[Any]], None]

MOST_PROGRAMS = 64  # For one function and layout.
MOST_KEYS = 1024  # Past this many kinds of call, the counting starts afresh.

_FLOAT = TensorType((), np.dtype(np.float64))
# It compares class, device, dtype, shape, strides and dispatch keys with those of examples.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_address, _type = torch.Tensor.data_ptr, operator.attrgetter("shape", "dtype")


class _Program:
    """A function, compiled for tensors and arrays like these."""

    def __init__(
        self,
        function: Function,
        layout: Hashable,
        tensors: list[Any],
        arrays: list[np.ndarray],
        floats: list[float],
    ) -> None:
        types = [TensorType(*_type(value._data)) for value in memory.borrow(tensors)]
        self._array_types = list(map(_type, arrays))
        self._guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._sizes = tuple(tensor.nbytes for tensor in tensors)
        self._floats, self._block = floats, np.array(floats, np.float64)
        self._float_arrays = [self._block[i, ...] for i in range(len(floats))]

        tracer, call = Tracer(), Call(floats, 0, [])
        types += [*(TensorType(*x) for x in self._array_types), *[_FLOAT] * len(floats)]
        inputs = list(map(tracer.input, types))
        values, count = list(map(wrap, inputs)), len(tensors) + len(arrays)
        numbers = [
            RuntimeFloat(value, operator.itemgetter(i), frozenset({i}), call)
            for i, value in enumerate(values[count:])
        ]
        executed_by(
            tracer, function, layout, values[: len(tensors)], values[len(tensors) : count], numbers
        )
        stores = {
            node: tracer.current[value._storage]
            for node, value in zip(inputs, values)
            if value._storage in tracer.current
        }
        self._conditions = _distinct(call.conditions)
        graph = extract(inputs, [], stores, tracer.checks)
        self._run = executable_for(graph).on_addresses(len(tensors))

    def try_to_run(self, tensors: list[Any], arrays: list[np.ndarray], floats: list[float]) -> bool:
        """Runs it, if it suits these operands."""
        if not self._guards.check(*tensors) or list(map(_type, arrays)) != self._array_types:
            return False
        if floats != self._floats:
            if not all(condition.holds(floats) for condition in self._conditions):
                return False
            self._block[:], self._floats = floats, floats
        addresses = tuple(map(_address, tensors))
        memory.check_apart(addresses, self._sizes)
        self._run(addresses, arrays + self._float_arrays)
        return True


def _distinct(conditions: list[Condition]) -> list[Condition]:
    """An update asks of the same floats, for each parameter, whether they are zero."""
    keys = ((x.positions, x.outcome) if x.asks_only_if_zero else x for x in conditions)
    return list(dict(zip(keys, conditions)).values())


_programs: dict[Hashable, deque[_Program]] = defaultdict(lambda: deque(maxlen=MOST_PROGRAMS))
_heat: Counter[Hashable] = Counter()
_version: object = None


def run(
    function: Function,
    layout: Hashable,
    tensors: list[Any],
    arrays: list[np.ndarray],
    floats: list[float],
) -> None:
    """Calls a function that may write to PyTorch's `tensors`, and only reads the `arrays`.

    Those are C-contiguous and treadle's own. `layout` is whatever else the function depends on.
    If this raises `Declined`, nothing has changed.
    """
    global _version
    if _version is not settings.counts_version[0] or len(_heat) > MOST_KEYS:
        _version = settings.counts_version[0]
        _programs.clear()
        _heat.clear()
    programs = _programs[function, layout, len(tensors)]
    for program in programs:
        if program.try_to_run(tensors, arrays, floats):
            return
    values = memory.borrow(tensors)
    key = function, layout, *(_type(value._data) for value in values)
    if _heat[key] < settings.hot_threshold:
        mean_size = sum(value._data.size for value in values) / len(values)
        _heat[key] += 1 + mean_size // ELEMENTS_PER_NODE  # type: ignore[assignment]
        executed_by(context.numpy, function, layout, values, list(map(wrap, arrays)), floats)
        return
    _heat[key] = 0  # Other floats, say, must earn their own program.
    with collector_paused():
        programs.appendleft(_Program(function, layout, tensors, arrays, floats))
    if not programs[0].try_to_run(tensors, arrays, floats):
        raise memory.Declined("its settings")  # No comparison holds of a NaN.
