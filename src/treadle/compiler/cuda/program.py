"""A graph compiled for the GPU. A call sends a header, launches one CUDA graph, and does not wait.

So a failed check cannot raise at once. It sets a word that holds back every later store, of any
program, and the next read raises its error and clears the word. `Image` describes the header.
"""

from __future__ import annotations

import ctypes
import itertools
import marshal
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.compiler import cache
from treadle.compiler.cpu.program import Program as CpuProgram
from treadle.compiler.cuda.driver import Gpu, Module
from treadle.compiler.cuda.hardware import THREADS
from treadle.compiler.cuda.image import WORD, Image
from treadle.compiler.graph import PASSED, Graph, HostCall
from treadle.compiler.pipeline import CudaPipeline
from treadle.core import devices
from treadle.core.devices import CPU, CUDA
from treadle.core.memory import address

_NOTHING = np.empty(0)


class Runtime:
    """The GPU and the state that its programs share: the workspace, and the failure flag.

    Programs run one after another, so one workspace holds the intermediates of them all.
    """

    def __init__(self, index: int | None) -> None:
        self.gpu = Gpu(index)
        self.index = self.gpu.index
        self.lock = threading.RLock()
        self.failed = self.gpu.allocate(WORD)
        self._failed_copy = ctypes.c_int64.from_address(self.gpu.pinned(WORD))
        self.unchecked: dict[Program, None] = {}  # Those whose checks nobody has looked at yet.
        self.send(self.failed.address, np.zeros(1, np.int64))
        self._workspace, self._workspace_bytes = self.failed, 0  # Any address will do for none.

    def workspace(self, nbytes: int) -> int:
        """The address of the workspace, which is first enlarged to `nbytes` if it is smaller."""
        if nbytes > self._workspace_bytes:
            self.drop_workspace()
            self._workspace, self._workspace_bytes = self.gpu.allocate(nbytes), nbytes
        return self._workspace.address

    def drop_workspace(self) -> None:
        self._workspace, self._workspace_bytes = self.failed, 0

    def send(self, start: int, array: np.ndarray) -> None:
        """Queues a copy of `array` to the device address `start`."""
        if array.size:
            self.gpu.send(start, address(array), array.nbytes)

    def receive(self, start: int, array: np.ndarray) -> np.ndarray:
        """Fills `array` from the device address `start`, after waiting for queued work."""
        if array.size:
            self.gpu.fetch(address(array), start, array.nbytes)
        self.gpu.synchronize()
        return array

    def wait(self, start: int = 0, array: np.ndarray = _NOTHING) -> np.ndarray:
        """`receive`, but it raises the error of a check that has failed since the last time."""
        with self.lock:
            if self.unchecked:  # It comes with the values, so that there is only one wait.
                self.gpu.fetch(ctypes.addressof(self._failed_copy), self.failed.address, WORD)
            self.receive(start, array)
            if self.unchecked and self._failed_copy.value:
                errors = [program.take_failure() for program in self.unchecked]
                self.send(self.failed.address, np.zeros(1, np.int64))
                self.unchecked.clear()
                error = next(filter(None, errors))
                error.add_note(f"no tensor on {CUDA} has been changed in place since then")
                raise error
            self.unchecked.clear()
        return array


def runtime() -> Runtime:
    """The process's runtime, which starts on first use."""
    backend = devices.gpu()
    assert isinstance(backend, Runtime)
    return backend


class Program:
    """A graph as GPU kernels. It follows the protocol `compiler.program.Program`.

    Inputs and outputs on the CPU have host addresses. What the graph leaves on the CPU, such as the
    state of a random generator, a second program computes there.
    """

    def __init__(self, graph: Graph) -> None:
        self._runtime = shared = runtime()
        on_cpu = graph.ending_on(CPU)
        has_work = on_cpu.stores or any(node.type.size for node in on_cpu.outputs)
        self._on_cpu = CpuProgram(on_cpu) if has_work else None
        pipeline = CudaPipeline(graph, shared.gpu.processors)
        self._graph = pipeline.graph
        self._image = image = _load_image(pipeline)

        self._header = np.frombuffer(bytearray(image.sent_bytes) + image.fixtures, np.uint8)
        self._host_header, self._device_header = (
            address(self._header),
            shared.gpu.allocate(self._header.size),
        )
        # The header starts with addresses: inputs, outputs, the workspace and the failure flag.
        self._workspace_slot = len(graph.inputs) + len(graph.outputs)
        self.addresses: Any = (ctypes.c_int64 * (self._workspace_slot + 2)).from_address(
            self._host_header
        )
        self.addresses[-1] = shared.failed.address
        shared.send(self._device_header.address, self._header)

        # In order: a launch for each run of consecutive kernels, and the host calls between them.
        self._segments: list[Callable[[], None]] = []
        if image.steps:
            self._module = Module(shared.gpu, image.ptx, self._device_header.address, THREADS)
        for is_kernel, steps in itertools.groupby(enumerate(image.steps), _is_kernel):
            if is_kernel:
                kernels = [(f"phase_{n}", blocks) for n, blocks in steps if isinstance(blocks, int)]
                self._segments.append(self._module.launcher(kernels))
            else:
                self._segments += [self._on_host(x) for _, x in steps if not isinstance(x, int)]

    def run(self) -> None:
        """Sends the header and queues the kernels. It does not wait for them."""
        shared, image, addresses = self._runtime, self._image, self.addresses
        if devices.if_unrepeatable != "allow" and not image.repeats:
            _report_nondeterminism()
        with shared.lock:
            addresses[self._workspace_slot] = shared.workspace(image.workspace_bytes)
            for position, offset, size in image.uploads:
                ctypes.memmove(self._host_header + offset, addresses[position], size)
            shared.gpu.send(self._device_header.address, self._host_header, image.sent_bytes)
            if self._graph.checks:
                shared.unchecked[self] = None
            for segment in self._segments:
                segment()
        if self._on_cpu is not None:
            ctypes.memmove(self._on_cpu.addresses, addresses, self._workspace_slot * WORD)
            self._on_cpu.run()

    def take_failure(self) -> Exception | None:
        """The error of a check of this program that has failed, if any. It is given only once.

        The header ends with a *witness* for each check: `PASSED`, or the number that the error's
        message quotes, such as the index that was out of range.
        """
        witnesses = np.empty(len(self._graph.checks), np.int64)
        start = self._device_header.address + self._header.size - witnesses.nbytes
        self._runtime.receive(start, witnesses)
        self._runtime.send(start, np.full_like(witnesses, PASSED))
        return self._graph.failure(witnesses.tolist()) if (witnesses != PASSED).any() else None

    def _on_host(self, call: HostCall) -> Callable[[], None]:
        """A function that waits for the GPU, and evaluates a primitive such as a sort in NumPy."""
        number, (*operands, (offset, shape, dtype)) = call
        evaluate, shared = self._graph.nodes[number].primitive.evaluate, self._runtime
        nbytes = self._image.workspace_bytes

        def run() -> None:
            start = shared.workspace(nbytes)
            arrays = [shared.receive(start + at, np.empty(*type_)) for at, *type_ in operands]  # type: ignore[call-overload]
            result = np.empty(shape, dtype)
            np.copyto(result, evaluate(*arrays))
            shared.send(start + offset, result)

        return run


def _load_image(pipeline: CudaPipeline) -> Image:
    """The compiled graph, from the cache if it is there."""
    key = f"{CUDA} {pipeline.processors} ".encode() + pipeline.graph.fingerprint()
    entry = cache.cached(key, lambda: marshal.dumps(tuple(pipeline.link().image())))
    return Image(*marshal.loads(entry))


def _report_nondeterminism() -> None:
    message = (
        f"use_deterministic_algorithms is on, but this adds floats atomically on {CUDA}, "
        "so its last digits can differ from run to run"
    )
    if devices.if_unrepeatable == "raise":
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def _is_kernel(step: tuple[int, int | HostCall]) -> bool:
    return isinstance(step[1], int)
