"""Traces a function for an exporter, and tells its arguments from its state and its weights."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle
from treadle.compiler.capture.exporting import Argument, argument, trace_only
from treadle.compiler.capture.trace import extract
from treadle.compiler.graph import Graph, Input, Node, operands_first
from treadle.compiler.graph.interpreter import Interpreter
from treadle.compiler.guards.changes import watching
from treadle.compiler.program import packed
from treadle.core.primitives import Cast, TensorType
from treadle.core.random import get_default_generator
from treadle.core.sizes import is_symbolic
from treadle.core.stretch import finish_all
from treadle.core.tensor import Tensor
from treadle.core.trees import named_leaves, with_leaves
from treadle.nn import Module
from treadle.nn.utils.inspection import evaluating


@dataclass(frozen=True)
class Capture:
    """The graph's inputs are the arguments, and then `arrays`: state if stored to, else weights."""

    graph: Graph
    arrays: list[np.ndarray]
    output_names: list[str]
    array_names: list[str]  # Empty where the array has none.

    @property
    def arguments(self) -> int:
        """How many of the inputs are arguments."""
        return len(self.graph.inputs) - len(self.arrays)

    @property
    def has_state(self) -> bool:
        """Whether the function updates a tensor that it keeps."""
        return any(position >= self.arguments for position in self.graph.stores)


@dataclass
class Function:
    """A function or a module, with an example of its arguments. `exporter` is named in errors.

    If it `may_train`, it may update tensors, and a function runs with gradients on. Otherwise any
    update is refused, and a recurrent layer stays a loop.
    """

    exporter: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    may_train: bool

    def __post_init__(self) -> None:
        named = [*zip(_parameter_names(self.function, len(self.args)), self.args)]
        leaves = [
            x for name, nest in (*named, *self.kwargs.items()) for x in tensors_in(nest, name)
        ]
        self.argument_names = [name for name, _ in leaves]
        self.examples = [tensor for _, tensor in leaves]
        self._refuse_gpu(self.examples)
        self.types = [TensorType(tuple(x.shape), x.dtype.numpy) for x in self.examples]

    def capture(self, types: Sequence[TensorType]) -> Capture:
        """Traces a call with tensors of these `types`, which may have symbolic sizes."""
        finish_all(f"{self.exporter}()")
        names = {id(tensor._data): name for name, tensor in _kept_tensors(self.function)}
        anchor, results = treadle.zeros(1), list[tuple[str, Tensor]]()
        changes: list[list[str]] = []  # Of each call.

        def call() -> list[Tensor]:
            given = [argument(anchor, Argument(i, type_)) for i, type_ in enumerate(types)]
            for tensor, example in zip(given, self.examples):
                tensor.requires_grad_(self.may_train and example.requires_grad)
            args, kwargs = with_leaves((self.args, self.kwargs), given, Tensor | np.ndarray)
            # A first call may fill caches, so it is the second that must change nothing.
            with contextlib.ExitStack() as stack:
                changes.append(stack.enter_context(watching(self.function)) if changes else [])
                results[:] = tensors_in(self.function(*args, **kwargs))
            return [*given, *(tensor for _, tensor in results)]

        has_gradients = self.may_train and not isinstance(self.function, Module)
        with (
            _attributes_restored(self._modules()),
            evaluating(self.function),
            treadle.set_grad_enabled(has_gradients),
        ):
            graph, arrays, written = trace_only(self.exporter, call, self.may_train)
        self._refuse_gpu(graph.nodes)
        if changes[-1]:
            raise RuntimeError(
                f"{self.exporter}: each call changes {changes[-1][0]}, and an export keeps no "
                "Python state; do that outside, or update a tensor in place instead"
            )
        if written and not self.may_train:
            raise RuntimeError(
                f"{self.exporter}: the model draws random numbers or updates a tensor that it "
                "keeps, and an exported one has no state; call eval(), or pass the values as "
                "arguments"
            )

        used = {x.primitive.position: x for x in graph.nodes if isinstance(x.primitive, Input)}
        nodes = [used.get(i) or Node(Input(i, type_)) for i, type_ in enumerate(graph.inputs)]
        kept = {node: array for node, array in zip(nodes, arrays) if array is not anchor._data}
        found = {x.primitive.position: x for x in graph.nodes if isinstance(x.primitive, Argument)}
        arguments = [found[position] for position in range(len(types))]
        stores = {nodes[position]: value for position, value in graph.stores.items()}
        for before, after in zip(arguments, graph.outputs) if self.may_train else ():
            if not (isinstance(after.primitive, Cast) and after.operands == (before,)):
                stores[before] = after
        outputs, checks = graph.outputs[len(types) :], filter(_can_fail, graph.checks)
        return Capture(
            extract([*arguments, *kept], outputs, stores, checks),
            [packed(array) for array in kept.values()],
            [name for name, _ in results],
            [names.get(id(array), "") for array in kept.values()],
        )

    def _modules(self) -> list[Module]:
        owners = [x for x in _variables(self.function).values() if isinstance(x, Module)]
        return [module for owner in owners for module in owner.modules()]

    def _refuse_gpu(self, values: Sequence[Tensor | Node]) -> None:
        if any(value.device.type != "cpu" for value in values):
            raise RuntimeError(
                f"{self.exporter}: move the model and its arguments to the CPU first"
            )


def tensors_in(nest: object, name: str = "") -> list[tuple[str, Tensor]]:
    """The tensors and arrays in nested tuples, lists and dicts, each with its path."""
    leaves = named_leaves(nest, name)
    return [
        (path, treadle.as_tensor(x)) for path, x in leaves if isinstance(x, Tensor | np.ndarray)
    ]


def _can_fail(check: Node) -> bool:
    """A check of constants, such as the indices from `arange`, is made here instead."""
    primitives = [node.primitive for node in operands_first([check])]
    if any(isinstance(x, Input) for x in primitives) or is_symbolic(primitives):
        return True
    Interpreter(Graph((), (), {}, (check,))).run([])
    return False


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
def _attributes_restored(modules: Sequence[Module]) -> Iterator[None]:
    """Takes back what a call assigns to these modules."""
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    try:
        yield
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
