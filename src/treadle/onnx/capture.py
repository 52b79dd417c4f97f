"""Tracing a model's forward pass into a graph, and telling its arguments from its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle
from treadle.compiler.graph import Graph, Node
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.compiler.tracing.native import Programs, address
from treadle.compiler.tracing.trace import trace
from treadle.core.primitives import TensorType
from treadle.core.tensor import Tensor


@dataclass(frozen=True)
class Capture:
    """A graph without stores. Each of its inputs is an argument, by number, or a fixed array."""

    graph: Graph
    sources: list[int | np.ndarray]


def tensors_in(nest: object) -> list[Tensor]:
    """The tensors and arrays in nested tuples, lists and dicts, in order."""
    found: list[Tensor] = []
    _replacing(nest, lambda leaf: found.append(treadle.as_tensor(leaf)))
    return found


def _replacing(nest: Any, replace: Callable[[Any], object]) -> Any:
    if isinstance(nest, Tensor | np.ndarray):
        return replace(nest)
    if isinstance(nest, Mapping):
        return {key: _replacing(item, replace) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = [_replacing(item, replace) for item in nest]
        return items if isinstance(nest, list) else tuple.__new__(type(nest), items)
    return nest


def capture(
    model: Callable[..., Any], args: Any, kwargs: Any, types: Sequence[TensorType]
) -> Capture:
    """Traces the call, with tensors of these `types` in place of those in the arguments."""
    _refuse_gpu(tensors_in((args, kwargs)))
    blanks = [np.empty(*type_) for type_ in types]  # Never read, so they take no real memory.
    waiting = map(treadle.from_numpy, blanks)
    args, kwargs = _replacing((args, kwargs), lambda _: next(waiting))
    with treadle.no_grad():
        call = trace(_results, (model, args, kwargs), {}, {}, Programs(0)).call
    _refuse_gpu(call.graph.nodes)
    if any(memory.is_written and memory.owner is None for memory in call.memories):
        raise RuntimeError(
            "onnx.export: the model draws random numbers or updates a tensor that it keeps, and "
            "an exported one has no state; call eval(), or pass the values as arguments"
        )
    *outputs, counter = call.graph.outputs
    if not (count := counter.type.size):
        raise TypeError("onnx.export: the model must return tensors, or tuples or dicts of them")
    numbers = {address(blank): number for number, blank in enumerate(blanks)}
    return Capture(
        simplify(
            Graph(call.graph.inputs, tuple(outputs[-count:]), {}, call.graph.checks), SHRINKING
        ),
        [numbers.get(address(array), array) for array in call.arrays()],
    )


def _refuse_gpu(values: Sequence[Tensor | Node]) -> None:
    if any(value.device.type != "cpu" for value in values):
        raise RuntimeError("onnx.export: move the model and its arguments to the CPU first")


def _results(model: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
    """Copies of the results, so that each is an output, and a last tensor as long as their list.

    That tells them from earlier outputs, which are what the model assigned to its attributes.
    """
    results = [result.clone() for result in tensors_in(model(*args, **kwargs))]
    return [*results, treadle.zeros(len(results))]
