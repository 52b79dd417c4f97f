"""Traces a call for an exporter. That has no later call to check, so nothing may be read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Session
from treadle.compiler.capture.trace import extract
from treadle.compiler.capture.trie import Trie
from treadle.compiler.graph import Graph, operands_first
from treadle.core.execution import NotDeferrable, NumpyExecutor, context
from treadle.core.source import user_line

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


class Traced(NamedTuple):
    """A graph without stores, the array that each of its inputs is, and those the call wrote to."""

    graph: Graph
    inputs: list[Any]
    written: list[Any]


class _Refusal(BaseException):
    """No `except Exception` of the user's may turn it into a branch that is then exported."""


class _Session(Session):
    def before_flush(self, cause: str) -> None:
        _refuse(cause)


class _Executor(NumpyExecutor):
    """It lets Python read only what is computed from constants, such as a mask from `arange`."""

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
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


def _refuse(cause: str) -> NoReturn:
    raise _Refusal(f"cannot export {cause} at {user_line()}, since it depends on tensors' values")


def trace_only(name: str, function: Callable[[], Sequence[Tensor]]) -> Traced:
    """The graph of the tensors that `function` returns, for `name`. No tensor changes."""
    outer = context.recorder, context.executor, context.detects_anomalies
    if outer[0] is not None:
        outer[0].stretch.end(f"{name}()")
    recorder = Recorder()
    session = _Session(recorder, Trie(None), lambda plan: None)
    session.trusts_exposed, session.checks_early = True, False
    recorder.enter_session(session)
    context.recorder, context.executor, context.detects_anomalies = recorder, _Executor(), False
    try:
        return _graph_of([result.clone() for result in function()], recorder)
    except _Refusal as refusal:
        raise RuntimeError(f"{name}: {refusal}") from None
    finally:
        context.recorder, context.executor, context.detects_anomalies = outer
        recorder.abandon(computes=False)


def _graph_of(results: list[Tensor], recorder: Recorder) -> Traced:
    stretch = recorder.stretch
    if not results:
        return Traced(Graph((), (), {}, ()), [], [])
    trace = stretch.current_trace()
    tracer = trace.tracer
    outputs = [tracer.node(trace.tensors[result._slot]) for result in results]
    arrays = {memory.initial: stretch.arrays[memory.slot] for memory in tracer.memories.values()}
    written = [arrays[x.initial] for x in tracer.memories.values() if x.storage in tracer.current]
    inputs = [node for node in operands_first([*tracer.checks, *outputs]) if node in arrays]
    return Traced(extract(inputs, outputs, {}, tracer.checks), [arrays[x] for x in inputs], written)
