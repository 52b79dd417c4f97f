"""A compiled graph, loaded and ready to call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from treadle.compiler.collector import collector_paused
from treadle.compiler.cpu import runtime, store
from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.pool import thread_pool
from treadle.compiler.cpu.protocol import Call
from treadle.compiler.cpu.target import Target, current
from treadle.compiler.graph import PASSED, Graph, HostCall
from treadle.compiler.pipeline import CpuPipeline
from treadle.core.memory import aligned_empty
from treadle.core.primitives import Primitive
from treadle.core.threads import get_num_threads


class Program:
    """Put the address of each input and then each output in `addresses`, and call `run`.

    If a check fails, `run` raises its error and no input has changed. There is one arena, so it
    must not run on two threads at once.
    """

    def __init__(
        self, graph: Graph, target: Target | None = None, threads: int | None = None
    ) -> None:
        target = target or current()
        with collector_paused():
            pipeline = CpuPipeline(graph, target, threads or get_num_threads())
            image = self._image(pipeline)
        self._graph = pipeline.graph
        self._libraries = {code: store.loaded(code, target) for code in image.objects}
        self._table = np.frombuffer(image.table, np.int64).copy()
        self._fixtures = [np.frombuffer(*fixture).copy() for fixture in image.fixtures]
        self.arena = aligned_empty((image.arena_bytes,), np.dtype(np.uint8))

        slots = [0] * (len(graph.inputs) + len(graph.outputs))
        slots += [array.ctypes.data for array in (*self._fixtures, self.arena)]
        slots.append(runtime.address("stamp"))
        slots += [self._libraries[code].address(symbol) for _, code, symbol in image.functions]
        self.addresses = (ctypes.c_int64 * len(slots))(*slots)

        segments = [
            self._native(each, image.workers) if isinstance(each, int) else self._on_host(each)
            for each in image.segments
        ]
        self.run = segments[0] if len(segments) == 1 else functools.partial(_in_turn, segments)

    def _image(self, pipeline: CpuPipeline) -> Image:
        def build(find: store.Finder) -> Image:
            # The first program of a process also needs the code that all of them share.
            runtime.library(meanwhile=lambda: pipeline.plan)
            return pipeline.link().image(find)

        description = f"{pipeline.threads} ".encode() + pipeline.graph.fingerprint()
        return store.image_for(description, pipeline.target, build)

    def _native(self, program: int, workers: int) -> Callable[[], object]:
        pool, call = thread_pool(), [0] * len(Call)
        call[Call.TABLE] = self._table.ctypes.data
        call[Call.PROGRAM] = program
        call[Call.SLOTS] = ctypes.addressof(self.addresses)
        call[Call.POOL] = pool.address
        call[Call.FAILED] = self._fixtures[-1].ctypes.data
        call[Call.WORKERS] = workers
        wake = functools.partial(pool.wake, workers)
        fail = functools.partial(_fail, self._graph, self._fixtures)
        memory = self._libraries, self._table, self.addresses, self.arena
        return runtime.built_in("call", call, wake, fail, memory)

    def _on_host(self, call: HostCall) -> Callable[[], None]:
        number, places = call
        fill = self._filler(self._graph.nodes[number].primitive)
        *operands, result = (
            np.ndarray(shape, dtype, self.arena, at) for at, shape, dtype in places
        )
        return functools.partial(fill, result, *operands)

    def _filler(self, primitive: Primitive) -> Callable[..., None]:
        return primitive.fill


def _in_turn(segments: Sequence[Callable[[], object]]) -> None:
    for segment in segments:
        segment()


def _fail(graph: Graph, fixtures: Sequence[np.ndarray]) -> None:
    witnesses = fixtures[-1 - len(graph.checks) : -1]
    found = [witness.item() for witness in witnesses]
    for witness in witnesses:
        witness[...] = PASSED
    raise graph.failure(found)
