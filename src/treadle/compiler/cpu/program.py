"""A compiled graph, loaded and ready to call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from treadle.compiler import cache
from treadle.compiler.cpu import jit
from treadle.compiler.cpu.image import Image
from treadle.compiler.cpu.pool import thread_pool
from treadle.compiler.cpu.protocol import Call
from treadle.compiler.cpu.target import Target, current
from treadle.compiler.graph import PASSED, Graph, HostCall
from treadle.compiler.simplify import simplify
from treadle.core.memory import aligned_empty
from treadle.core.primitives import Primitive
from treadle.core.threads import get_num_threads


class Program:
    """Put the address of each input and then each output in `addresses`, and call `run`.

    It has one arena, so it must not run on two threads at once.
    """

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        self._graph = graph = simplify(graph)
        self._target = target = target or current()
        image = self._image()
        self._pool = pool = thread_pool()
        self._library = jit.Library(image.objects, target)
        self._table = np.frombuffer(image.table, np.int64).copy()
        self._fixtures = [np.frombuffer(*fixture).copy() for fixture in image.fixtures]
        self.arena = aligned_empty((image.arena_bytes,), np.dtype(np.uint8))

        slots = [0] * (len(graph.inputs) + len(graph.outputs))
        slots += [array.ctypes.data for array in (*self._fixtures, self.arena)]
        slots.append(pool.library.address("stamp"))
        slots += [self._library.address(f"kernel_{number}") for number in range(image.kernels)]
        self.addresses = (ctypes.c_int64 * len(slots))(*slots)

        self._workers = image.workers
        self._sleepers = pool.sleepers(image.workers)
        self._segments = [
            self._native(segment) if isinstance(segment, int) else self._on_host(segment)
            for segment in image.segments
        ]

    def run(self) -> None:
        """If a check fails, this raises its error and no input has changed."""
        for segment in self._segments:
            if self._sleepers and any(self._sleepers):
                self._pool.wake(self._workers)
            if segment():
                raise self._failure()

    def _image(self) -> Image:
        graph, target, threads = self._graph, self._target, get_num_threads()

        def build() -> bytes:
            # Most of the compiler is not even imported when the cache has the image.
            from treadle.compiler.cpu.linker import build_image

            return build_image(graph, target, threads).to_bytes()

        key = f"{target} {threads} ".encode() + graph.fingerprint()
        return Image.from_bytes(cache.cached(key, build))

    def _native(self, program: int) -> Callable[[], int]:
        call = (ctypes.c_int64 * len(Call))()
        call[Call.TABLE] = self._table.ctypes.data
        call[Call.PROGRAM] = program
        call[Call.SLOTS] = ctypes.addressof(self.addresses)
        call[Call.POOL] = self._pool.address
        call[Call.FAILED] = self._fixtures[-1].ctypes.data
        return functools.partial(self._pool.run, ctypes.byref(call))

    def _on_host(self, call: HostCall) -> Callable[[], None]:
        number, places = call
        fill = self._filler(self._graph.nodes[number].primitive)
        *operands, result = (
            np.ndarray(shape, dtype, self.arena, at) for at, shape, dtype in places
        )
        return functools.partial(fill, result, *operands)

    def _filler(self, primitive: Primitive) -> Callable[..., None]:
        return primitive.fill

    def _failure(self) -> Exception:
        *witnesses, failed = self._fixtures[-1 - len(self._graph.checks) :]
        error = self._graph.failure([witness.item() for witness in witnesses])
        for witness in witnesses:
            witness[...] = PASSED
        failed[...] = 0
        return error
