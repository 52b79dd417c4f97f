"""Tracing a model's forward pass into a graph, and telling its arguments from its weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle
from treadle.compiler.capture.exporting import trace_only
from treadle.compiler.graph import Graph, Node
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.compiler.program import packed
from treadle.core.kinds import is_bfloat16
from treadle.core.primitives import TensorType
from treadle.core.tensor import Tensor
from treadle.core.trees import leaves_of, with_leaves
from treadle.nn import Module


@dataclass(frozen=True)
class Capture:
    """A graph without stores. Each of its inputs is an argument, by number, or a fixed array."""

    graph: Graph
    sources: list[int | np.ndarray]


def tensors_in(nest: object) -> list[Tensor]:
    """The tensors and arrays in nested tuples, lists and dicts, in order."""
    return [treadle.as_tensor(x) for x in leaves_of(nest) if isinstance(x, Tensor | np.ndarray)]


def capture(
    model: Callable[..., Any], args: Any, kwargs: Any, types: Sequence[TensorType]
) -> Capture:
    """Traces the call, with tensors of these `types` in place of those in the arguments."""
    _refuse_gpu(tensors_in((args, kwargs)))
    blanks = [treadle.from_numpy(np.zeros(*type_)) for type_ in types]  # Never read, so never real.
    args, kwargs = with_leaves((args, kwargs), blanks, Tensor | np.ndarray)
    with treadle.no_grad():
        traced = trace_only("onnx.export", lambda: _results(model, args, kwargs))
    _refuse_gpu(traced.graph.nodes)
    if any(is_bfloat16(node.dtype) for node in traced.graph.nodes):
        raise NotImplementedError(
            "onnx.export: bfloat16 cannot be exported; call model.float(), and leave autocast out"
        )
    numbers = {id(blank._data): number for number, blank in enumerate(blanks)}
    if any(id(array) not in numbers for array in traced.written):
        raise RuntimeError(
            "onnx.export: the model draws random numbers or updates a tensor that it keeps, and "
            "an exported one has no state; call eval(), or pass the values as arguments"
        )
    if not traced.graph.outputs:
        raise TypeError("onnx.export: the model must return tensors, or tuples or dicts of them")
    return Capture(
        simplify(traced.graph, SHRINKING),
        [numbers.get(id(array), packed(array)) for array in traced.inputs],
    )


def _refuse_gpu(values: Sequence[Tensor | Node]) -> None:
    if any(value.device.type != "cpu" for value in values):
        raise RuntimeError("onnx.export: move the model and its arguments to the CPU first")


def _results(model: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """What the model returns. Whatever it assigns to its modules' attributes is taken back."""
    modules = model.modules() if isinstance(model, Module) else ()
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    try:
        return tensors_in(model(*args, **kwargs))
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
