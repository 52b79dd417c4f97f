"""Traces a function, and sorts the graph's inputs into arguments, state and weights."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle
from treadle.compiler.capture.exporting import trace_only
from treadle.compiler.capture.trace import extract
from treadle.compiler.graph import Graph, Input, Node, operands_first
from treadle.compiler.graph.interpreter import Interpreter
from treadle.compiler.program import packed
from treadle.core.primitives import TensorType
from treadle.core.random import get_default_generator
from treadle.core.stretch import finish_all
from treadle.core.tensor import Tensor
from treadle.core.trees import named_leaves, with_leaves
from treadle.nn import Module
from treadle.nn.utils.inspection import evaluating

NAME = "deploy.export"


@dataclass(frozen=True)
class Capture:
    """The graph's inputs are the arguments, and then `arrays`: state if stored to, else weights."""

    graph: Graph
    arrays: list[np.ndarray]
    output_names: list[str]
    array_names: list[str]  # Empty where the array has none.

    @property
    def arguments(self) -> int:
        return len(self.graph.inputs) - len(self.arrays)


class Function:
    """A function or a module, with an example of its arguments."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function, self._args = function, args
        leaves: list[tuple[str, Tensor]] = []
        for name, argument in zip(_parameter_names(function, len(args)), args):
            leaves += _leaves(argument, name)
        self.argument_names = [name for name, _ in leaves]
        self.examples = [tensor for _, tensor in leaves]
        _refuse_gpu(self.examples)
        self.types = [TensorType(tuple(x.shape), x.dtype.numpy) for x in self.examples]

    def capture(self, types: Sequence[TensorType]) -> Capture:
        """Traces a call with tensors of these `types` in place of the example's."""
        finish_all(f"{NAME}()")
        blanks = [treadle.from_numpy(np.zeros(*type_)) for type_ in types]  # They are never read.
        for blank, example in zip(blanks, self.examples):
            blank.requires_grad_(example.requires_grad)
        names = {id(tensor._data): name for name, tensor in _kept_tensors(self._function)}
        positions = {id(blank._data): position for position, blank in enumerate(blanks)}
        results: list[tuple[str, Tensor]] = []

        def call() -> list[Tensor]:
            args = with_leaves(self._args, blanks, Tensor | np.ndarray)
            results[:] = _leaves(self._function(*args), "")
            return [tensor for _, tensor in results]

        with _undisturbed(self._function):
            graph, arrays, _ = trace_only(NAME, call, with_stores=True)
        _refuse_gpu(graph.nodes)
        if not graph.outputs and not graph.stores:
            raise TypeError(f"{NAME}: the function must return tensors, or update some")

        used = {x.primitive.position: x for x in graph.nodes if isinstance(x.primitive, Input)}
        nodes = [used.get(i) or Node(Input(i, type_)) for i, type_ in enumerate(graph.inputs)]
        inputs = [Node(Input(0, type_)) for type_ in types]  # For those that are not used.
        kept = []
        for node, array in zip(nodes, arrays):
            if id(array) in positions:
                inputs[positions[id(array)]] = node
            else:
                inputs.append(node)
                kept.append(array)
        stores = {nodes[position]: value for position, value in graph.stores.items()}
        return Capture(
            extract(inputs, graph.outputs, stores, filter(_can_fail, graph.checks)),
            [packed(array) for array in kept],
            [name for name, _ in results],
            [names.get(id(array), "") for array in kept],
        )


def _can_fail(check: Node) -> bool:
    """A check of constants, such as the indices from `arange`, is made here instead."""
    if any(isinstance(node.primitive, Input) for node in operands_first([check])):
        return True
    Interpreter(Graph((), (), {}, (check,))).run([])
    return False


def _leaves(nest: object, name: str) -> list[tuple[str, Tensor]]:
    """The tensors and arrays in nested tuples, lists and dicts, each with its path."""
    leaves = named_leaves(nest, name)
    return [
        (path, treadle.as_tensor(x)) for path, x in leaves if isinstance(x, Tensor | np.ndarray)
    ]


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names = []
    with contextlib.suppress(ValueError):  # A function that is written in C may not say.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        names = [x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *map(str, range(len(names), count))]


def _variables(function: Callable[..., Any]) -> dict[str, Any]:
    """What the function names outside itself. A module stands for itself, without a name."""
    if isinstance(function, Module):
        return {"": function}
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        return {"": function.__self__}
    if not inspect.isfunction(function):
        return {}
    with contextlib.suppress(ValueError):  # A variable that is not yet assigned.
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


def _kept_tensors(function: Callable[..., Any]) -> Iterator[tuple[str, Tensor]]:
    yield "random_state", get_default_generator()._state
    for name, value in _variables(function).items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Module):
            yield from value.named_parameters(name)
            yield from value.named_buffers(name)


@contextlib.contextmanager
def _undisturbed(function: Callable[..., Any]) -> Iterator[None]:
    """Takes back what a call assigns to modules. A module itself runs as it does for inference."""
    owners = [x for x in _variables(function).values() if isinstance(x, Module)]
    attributes = [(vars(x), dict(vars(x))) for owner in owners for x in owner.modules()]
    try:
        with evaluating(function), treadle.set_grad_enabled(not isinstance(function, Module)):
            yield
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)


def _refuse_gpu(values: Sequence[Tensor | Node]) -> None:
    if any(value.device.type != "cpu" for value in values):
        raise RuntimeError(f"{NAME}: move the model and its arguments to the CPU first")
