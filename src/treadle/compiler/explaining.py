"""`explain` and `profile`: they run a function's Python, and then put its tensors back."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.compiler.arguments import Arguments
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Obstacle
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.capture.trie import Trie
from treadle.compiler.graph import Graph
from treadle.compiler.graph.simplify import Rule
from treadle.compiler.guards.proof import Proof
from treadle.compiler.guards.replay import Writer
from treadle.compiler.program import packed
from treadle.compiler.report import Report
from treadle.core.devices import CPU, DeviceArray, gpu
from treadle.core.execution import NumpyExecutor, context
from treadle.core.primitives import Cast
from treadle.core.source import user_line
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

SHOWN_FLUSHES = 5


class Program(NamedTuple):
    """One of the graphs of a call, with the user's names for its inputs and outputs."""

    graph: Graph
    names: list[str]
    arrays: list[Any]  # Its inputs.
    ending: Obstacle
    fired: Counter[str]  # How often each rule was applied before the pipeline.


class Rehearsal(Proof):
    """A call that keeps all that it overwrites, so that it can be taken back."""

    holds_a_loop = False

    def __init__(self, recorder: Recorder, rewrites: Sequence[Rule]) -> None:
        super().__init__(
            recorder, Trie(None, rewrites=rewrites), lambda plan: None, is_thorough=True
        )
        self.programs: list[Program] = []
        self.backups: list[tuple[Any, Any]] = []
        self.journal.is_kept = True
        self._ending = Obstacle("", "")

    def before_flush(self, cause: str) -> None:
        self._ending = Obstacle(cause, user_line())

    def before_running(self, stretch: Stretch, plan: Plan) -> None:
        self.add_program(stretch, plan, self._ending)
        for slot in plan.written:
            self.back_up(stretch.arrays[slot])

    def back_up(self, array: Any) -> None:
        is_on_gpu = type(array) is DeviceArray
        self.backups.append(
            (array, gpu().run(Cast(array.dtype), [array]) if is_on_gpu else array.copy())
        )

    def add_program(self, stretch: Stretch, plan: Plan, ending: Obstacle) -> None:
        if plan.is_empty:
            return
        labels = {key: _short(x.found.origin.label) for key, x in self.outside.items()}
        names = {slot: labels.get(id(tensor())) for slot, tensor in enumerate(stretch.references)}
        for key, tensor in self.journal.assigned.items():
            grad: Any = tensor._grad
            is_made = is_tensor(grad) and grad._stretch is stretch and grad._slot in plan.values
            if key in labels and is_made:
                names[plan.values[grad._slot].slot] = f"{labels[key]}.grad"
        floats = [
            _short(self.hyperparameters[i].origin.label)
            if i in self.hyperparameters
            else f"float{i}"
            for i in plan.float_positions
        ]
        inputs = [names.get(slot) or f"input{slot}" for slot in plan.memories]
        made = [names.get(x.slot) or f"result{i}" for i, x in enumerate(plan.new)]
        arrays = [packed(stretch.arrays[slot]) for slot in plan.memories]
        arrays += [np.array(stretch.floats[i]) for i in plan.float_positions]
        arrays += [np.zeros(*type_) for type_ in plan.graph.inputs[len(arrays) :]]
        labelled = [*inputs, *floats, "done", *made]
        self.programs.append(Program(plan.graph, labelled, arrays, ending, plan.fired))


class _BackingUp(NumpyExecutor):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def _before_writing(self, target: Tensor, *sources: Tensor) -> None:
        super()._before_writing(target, *sources)
        self._rehearsal.back_up(target._data)


def rehearse(
    function: Callable[..., Any], args: Any, kwargs: Any, rewrites: Sequence[Rule] = ()
) -> Rehearsal:
    """Calls the function under a `Rehearsal`, and then restores all that it overwrote."""
    outer = context.recorder, context.executor
    if outer[0] is not None:
        outer[0].stretch.end("explain()")
    recorder = Recorder()
    rehearsal = Rehearsal(recorder, rewrites)
    recorder.enter_session(rehearsal)
    context.recorder, context.executor = recorder, _BackingUp(rehearsal)
    try:
        result = rehearsal.run(function, Arguments(args, kwargs), args, kwargs)
        stretch, plan = rehearsal.last_stretch()
        if rehearsal.obstacle is None:
            rehearsal.attempt(Writer(rehearsal, plan).describe, stretch, result)
        if stretch is not None and plan is not None:
            rehearsal.add_program(stretch, plan, Obstacle("the return", ""))
        del result
    finally:
        context.recorder, context.executor = outer
        recorder.abandon()
        for array, values in reversed(rehearsal.backups):
            array[...] = values
    return rehearsal


class Explanation:
    """Prints as a summary, and then the graph and schedule of each program that a call runs.

    `skips_python` is whether later calls can; if not, `obstacle` has the cause and the line.
    `guards` names what such a call checks, and `rewrites` counts how often each rule fired.
    `graph`, `dot()`, `llvm_ir()` and `assembly()` are of the last program.
    """

    def __init__(self, name: str, rehearsal: Rehearsal) -> None:
        self._name, self._programs = name, rehearsal.programs
        self.obstacle = rehearsal.obstacle
        self.skips_python = self.obstacle is None
        labels = (guard.origin.label.partition("'s ")[0] for guard in rehearsal.table.guards[1:])
        self.guards = list(dict.fromkeys(filter(None, labels))) if self.skips_python else []
        self.programs = [_report(program) for program in self._programs]
        self.rewrites: Counter[str] = sum((x.rewrites for x in self.programs), Counter())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self.programs:
            raise AttributeError(f"{name}: the call runs no program")
        return getattr(self.programs[-1], name)

    def summary(self) -> str:
        if self.obstacle is None:
            lines = [
                f"{self._name}: later calls check {len(self.guards)} values, and skip the Python."
            ]
        else:
            lines = [f"{self._name}: the Python runs on every call, because of {self.obstacle}."]
        count = len(self.programs)
        lines.append(f"It runs {count} program{'s' * (count != 1)}{':' if count else '.'}")
        for program, stages in zip(self._programs[:SHOWN_FLUSHES], self.programs):
            lines.append(f"  up to {program.ending}: {stages.summary()}")
        if count > SHOWN_FLUSHES:
            lines.append(f"  and {count - SHOWN_FLUSHES} more")
        return "\n".join(lines)

    def __str__(self) -> str:
        guards = [f"Guards: {', '.join(self.guards)}"] if self.guards else []
        return "\n\n".join([self.summary(), *map(str, self.programs), *guards])

    __repr__ = __str__


def explain(
    function: Callable[..., Any], args: Any, kwargs: Any, rewrites: Sequence[Rule] = ()
) -> Explanation:
    """The explanation of a call, whose tensors are left as they were."""
    name = getattr(function, "__name__", type(function).__name__)
    return Explanation(name, rehearse(function, args, kwargs, rewrites))


def profile(
    function: Callable[..., Any], args: Any, kwargs: Any, rewrites: Sequence[Rule] = ()
) -> Any:
    """The profile of the largest program that the call runs."""
    from treadle.compiler.cpu.profile import Profile

    programs = rehearse(function, args, kwargs, rewrites).programs
    if not programs:
        raise RuntimeError("profile: the call computes nothing")
    graph, names, arrays, *_ = max(programs, key=lambda program: len(program.graph.nodes))
    if graph.device is not CPU:
        raise NotImplementedError("profile: this runs on the GPU; time it with Nsight Systems")
    return Profile(graph, arrays, names=names)


def _report(program: Program) -> Report:
    """Its back end is imported only now, since LLVM and the GPU's bindings are slow to load."""
    report: Report
    if program.graph.device is CPU:
        from treadle.compiler.cpu.report import CpuReport

        report = CpuReport(program.graph)
    else:
        from treadle.compiler.cuda.program import runtime
        from treadle.compiler.cuda.report import CudaReport

        report = CudaReport(program.graph, runtime().gpu.processors)
    report.printer.names = program.names
    report.rewrites.update(program.fired)
    return report


def _short(label: str) -> str:
    """Shortens a label, as from `optimizer.state[w]['exp_avg']` to `w.exp_avg`."""
    label = re.sub(r"^.*\.state\[(.*)\]\['(\w+)'\]$", r"\1.\2", label)
    return re.sub(r"^.*\.param_groups\[0\]\['(\w+)'\]$", r"\1", label).replace(" ", "")
