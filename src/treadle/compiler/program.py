"""What a back end makes of a graph, and the cache through which equal graphs share that."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from treadle.compiler.collector import collector_paused
from treadle.compiler.graph import Graph, Node
from treadle.compiler.graph.interpreter import Interpreter
from treadle.core.devices import CPU, Array, Device, DeviceArray, gpu, layout_of
from treadle.core.memory import ALIGNED_FROM, aligned_empty
from treadle.core.primitives import Cast, TensorType
from treadle.core.threads import after_fork, get_num_threads

MAX_EXECUTABLES = 256


class Program(Protocol):
    """A graph as machine code. The CPU and the GPU back end each have a class of this shape.

    Put the address of each input and then of each output in `addresses`, and call `run`. If a
    check fails, no input changes. A program must not run on two threads at once.
    """

    @property
    def addresses(self) -> Any: ...

    @property
    def run(self) -> Callable[[], object]: ...


class Executable:
    """A graph that can be run natively or in NumPy. Each way is prepared on first use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lock = threading.Lock()  # Held to set the program's addresses and run it.
        _ALL.add(self)

    @functools.cached_property
    def program(self) -> Program:
        # LLVM and the GPU's bindings load only when they are needed.
        with collector_paused():
            if self.graph.device is CPU:
                from treadle.compiler.cpu.program import Program as CpuProgram

                return CpuProgram(self.graph)
            from treadle.compiler.cuda.program import Program as CudaProgram

            return CudaProgram(self.graph)

    @functools.cached_property
    def interpret(self) -> Callable[[Sequence[Any]], None]:
        """Takes the inputs and then the outputs, like `run`, and computes in NumPy."""
        return Interpreter(self.graph).run

    @functools.cached_property
    def run(self) -> Callable[[Sequence[Any]], None]:
        """Takes the inputs and then the outputs, as C-contiguous arrays, and runs the program."""
        return functools.partial(self.on_addresses(0), ())

    def on_addresses(self, first: int) -> Callable[[Sequence[int], Sequence[Any]], None]:
        """Like `run`, but it takes the addresses of the `first` inputs, and then the arrays."""
        from treadle.compiler.cpu.runtime import built_in

        addresses, start, lock = self.program.addresses, self.program.run, self.lock
        count = len(self.graph.inputs) + len(self.graph.outputs) - first
        places = [ctypes.addressof(addresses) + 8 * (first + position) for position in range(count)]
        point, is_on_cpu = built_in("point", [count, *places], addresses), self.graph.device is CPU
        pack = struct.Struct(f"{first}q").pack_into

        def run(given: Sequence[int], arrays: Sequence[Any]) -> None:
            assert len(arrays) == count
            with lock:
                if first:
                    pack(addresses, 0, *given)
                point(*(arrays if is_on_cpu else map(layout_of, arrays)))
                start()

        return run


_ALL: WeakSet[Executable] = WeakSet()
_by_structure: dict[object, Executable] = {}  # The most recently used comes last.


def executable_for(graph: Graph) -> Executable:
    """The executable of this graph, or of an equal one: a new model of one shape builds nothing."""
    key = get_num_threads(), _structure(graph)
    executable = _by_structure.pop(key) if key in _by_structure else Executable(graph)
    _by_structure[key] = executable
    if len(_by_structure) > MAX_EXECUTABLES:
        del _by_structure[next(iter(_by_structure))]
    return executable


def _structure(graph: Graph) -> object:
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def numbered(nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple([numbers[node] for node in nodes])

    steps = tuple((node.primitive, numbered(node.operands)) for node in graph.nodes)
    ends = map(numbered, (graph.outputs, graph.stores.values(), graph.checks))
    return graph.inputs, steps, tuple(graph.stores), *ends


def _release_locks() -> None:
    """A forked child has none of the threads that were in the middle of a call."""
    for executable in _ALL:
        if executable.lock.locked():
            executable.lock.release()


after_fork(_release_locks)


def allocator(type: TensorType, device: Device) -> Callable[..., Array]:
    """A function of shape and dtype that makes arrays of this type."""
    if device is not CPU:
        return gpu().empty
    return np.empty if type.size < ALIGNED_FROM else aligned_empty


def packed(array: Any) -> Any:
    """The array as a program takes it: itself, or else a C-contiguous copy."""
    if type(array) is DeviceArray:
        return array if array.layout.flags.c_contiguous else gpu().run(Cast(array.dtype), [array])
    return array if array.flags.c_contiguous else np.array(array, order="C")
