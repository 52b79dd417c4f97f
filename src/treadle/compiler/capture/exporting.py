"""Traces a call for an exporter.

An export has no later call on which to check guards, so Python may read no value that depends on an
input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Session
from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.trie import Trie
from treadle.compiler.graph import Graph, Node, operands_first
from treadle.core.devices import CPU
from treadle.core.dispatch import apply
from treadle.core.execution import NotDeferrable, NumpyExecutor, context
from treadle.core.primitives import Primitive, TensorType
from treadle.core.recording import recorded
from treadle.core.sizes import SymbolicInt
from treadle.core.source import user_line

if TYPE_CHECKING:
    from treadle.compiler.capture.tracer import Memory, Tracer
    from treadle.core.tensor import Tensor

_DOES_NOT_REPEAT = (
    "a second call does other work than the first. An export keeps no Python state, such as a "
    "counter, a scheduler, an attribute that is assigned or a gradient left by an earlier call: "
    "keep the value in a tensor and update that in place"
)


class Traced(NamedTuple):
    """A graph, the array that each of its inputs is, and those that the call wrote to."""

    graph: Graph
    inputs: list[Any]
    written: list[Any]


@dataclass(frozen=True)
class Argument(Primitive):
    """An exported function's argument. Its operand only keeps it from counting as a constant."""

    position: int
    type: TensorType

    def infer(self, anchor: TensorType) -> TensorType:
        """The declared type, whatever the operand's is."""
        return self.type


@recorded()
def argument(anchor: Tensor, which: Argument) -> Tensor:
    """A tensor without values, of a shape that may be symbolic. Only `trace_only` can make one."""
    tracer: Any = context.executor
    for size in which.type.shape:
        if isinstance(size, SymbolicInt):
            tracer.assumptions = size.assumptions
    return apply(which, anchor)


class _Refusal(BaseException):
    """Raised for code that cannot be exported.

    It is no `Exception`, or the user's `except Exception` could turn it into a branch that is then
    exported.
    """


class _Session(Session):
    """The session of an export, in which nothing may flush."""

    def before_flush(self, cause: str) -> None:
        """Refuses the export."""
        _refuse(cause)


class _Executor(NumpyExecutor):
    """An executor that lets Python read only constants, such as a mask made from `arange`."""

    def __init__(self, keeps_loops: bool) -> None:
        super().__init__()
        self.keeps_loops = keeps_loops

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
        """The values of a tensor that depends on no input. For any other, refuses the export."""
        recorder: Any = context.recorder
        if recorder is None or not recorder.stretch.has_changed(tensor):
            _refuse(purpose)
        trace = recorder.stretch.current_trace()
        try:
            return trace.tracer.read(trace.tensors[tensor._slot], purpose)
        except NotDeferrable:
            _refuse(purpose)


def is_exporting() -> bool:
    """Whether an exporter is tracing the calls that this thread makes."""
    return isinstance(context.executor, _Executor)


def exports_loops() -> bool:
    """Whether the exporter that is tracing takes a recurrence as a loop, and not step by step."""
    return isinstance(context.executor, _Executor) and context.executor.keeps_loops


def _refuse(cause: str) -> NoReturn:
    raise _Refusal(f"cannot export {cause} at {user_line()}, since it depends on tensors' values")


def trace_only(
    name: str, function: Callable[[], Sequence[Tensor]], with_stores: bool = False
) -> Traced:
    """Traces the tensors that `function` returns into a graph, and changes no tensor.

    `name` is the exporter's, for error messages. A graph `with_stores` also has the function's
    writes. Then the function is called twice, and the second call must do just what the graph would
    do to the tensors that the first one left.
    """
    outer = context.recorder, context.executor, context.detects_anomalies
    if outer[0] is not None:
        outer[0].stretch.end(f"{name}()")
    recorder = Recorder()
    session = _Session(recorder, Trie(None, is_static=True), lambda plan: None)
    session.trusts_exposed, session.checks_early = True, False
    recorder.enter_session(session)
    context.recorder, context.detects_anomalies = recorder, False
    context.executor = _Executor(keeps_loops=not with_stores)
    try:
        if with_stores:
            return _graph_of(_repeated_call(function, recorder), recorder)
        return _graph_of(_call(function, recorder)._replace(stores={}), recorder)
    except _Refusal as refusal:
        raise RuntimeError(f"{name}: {refusal}") from None
    finally:
        context.recorder, context.executor, context.detects_anomalies = outer
        recorder.abandon(computes=False)


class _Call(NamedTuple):
    """The nodes of one call's results, writes and checks. A write is keyed by its input node."""

    outputs: list[Node]
    stores: dict[Node, Node]
    checks: list[Node]


def _call(function: Callable[[], Sequence[Tensor]], recorder: Recorder) -> _Call:
    results = [result.clone() for result in function()]
    stretch = recorder.stretch
    if not stretch.is_open:
        return _Call([], {}, [])
    trace = stretch.current_trace()
    tracer = trace.tracer
    outputs = [tracer.node(trace.tensors[result._slot]) for result in results]
    stores = {
        memory.initial: tracer.current[storage]
        for storage, memory in tracer.memories.items()
        if storage in tracer.current
    }
    call = _Call(outputs, stores, list(tracer.checks))
    # An optimizer's settings are inputs, which no later call can give other values.
    floats = trace.float_inputs.items()
    settings = {node: tracer.constant(np.array(stretch.floats[i])) for node, i in floats}
    return _substituted(call, settings, tracer) if settings else call


def _substituted(call: _Call, replacements: dict[Node, Node], tracer: Tracer) -> _Call:
    """The same operations on other inputs. The tracer makes equal nodes one object."""
    new = dict(replacements)
    nodes = operands_first([*call.outputs, *call.stores.values(), *call.checks])
    for node in sorted(nodes, key=lambda node: node.serial):
        if node.operands:
            tracer.source = node.source
            new[node] = tracer.intern(node.primitive, tuple(new[x] for x in node.operands))
        else:
            new.setdefault(node, node)
    return _Call(
        [new[node] for node in call.outputs],
        {target: new[value] for target, value in call.stores.items()},
        [new[node] for node in call.checks],
    )


def _repeated_call(function: Callable[[], Sequence[Tensor]], recorder: Recorder) -> _Call:
    """Calls the function twice, and refuses the export unless the second call repeats the first.

    It returns the first call, without its stores to tensors that each call makes anew.
    """
    first, stretch = _call(function, recorder), recorder.stretch
    if not stretch.is_open:
        return first
    trace = stretch.current_trace()
    depth, older = trace.step.depth, list(trace.tracer.memories.values())
    second = _call(function, recorder)
    trace = stretch.current_trace()
    outcomes = [step.outcome for step in trace.step.path()[depth:]]
    used = {slot for outcome in outcomes if outcome is not None for slot in outcome.used}

    # A tensor that is made from a list or from NumPy comes from outside, like a parameter.
    def content(memory: Memory) -> object:
        return memory.initial.type, np.asarray(stretch.arrays[memory.slot]).tobytes()

    dropped = defaultdict(list)
    for memory in older:
        if memory.slot not in used and memory.traits.device is CPU:
            dropped[content(memory)].append(memory.initial)
    remade = {
        twins.pop(0): memory.initial
        for memory in list(trace.tracer.memories.values())[len(older) :]
        if memory.traits.device is CPU and (twins := dropped[content(memory)])
    }
    first = first._replace(stores={x: new for x, new in first.stores.items() if x not in remade})
    temporary = {*remade, *remade.values()}
    stores = {x: new for x, new in second.stores.items() if x not in temporary}
    expected = _substituted(first, first.stores | remade, trace.tracer)
    if (expected.outputs, expected.stores) != (second.outputs, stores):
        raise _Refusal(_DOES_NOT_REPEAT)
    return first


def _graph_of(call: _Call, recorder: Recorder) -> Traced:
    stretch = recorder.stretch
    if not call.outputs and not call.stores:
        return Traced(Graph((), (), {}, ()), [], [])
    tracer = stretch.current_trace().tracer
    arrays = {memory.initial: stretch.arrays[memory.slot] for memory in tracer.memories.values()}
    written = [arrays[x.initial] for x in tracer.memories.values() if x.storage in tracer.current]
    ends = [*call.checks, *call.outputs, *call.stores.values(), *call.stores]
    inputs = [node for node in operands_first(ends) if node in arrays]
    return Traced(extract(inputs, *call), [arrays[x] for x in inputs], written)
