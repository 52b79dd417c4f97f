"""The helper threads: Python threads that wait for jobs in native code, without the GIL."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from queue import SimpleQueue

import numpy as np

from treadle.compiler import cache
from treadle.compiler.cpu import jit
from treadle.compiler.cpu.protocol import Pool
from treadle.compiler.cpu.target import runnable_targets
from treadle.core.memory import aligned_empty
from treadle.core.threads import MAX_THREADS


class ThreadPool:
    def __init__(self) -> None:
        target = next(iter(runnable_targets().values()))

        def build() -> bytes:
            from treadle.compiler.cpu import driver  # Slow to import, and seldom needed.

            return jit.object_code(driver.source(target), target)

        self.library = jit.Library([cache.cached(f"driver {target}".encode(), build)], target)
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self.library.address("run"))
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._serve = serve(self.library.address("serve"))
        self._words = aligned_empty((Pool.SIZE,), np.dtype(np.int64))
        self.address = self._words.ctypes.data
        self._asleep = self._words[Pool.ASLEEP :].view(np.uint8)[:MAX_THREADS].data
        self._reset()
        if hasattr(os, "register_at_fork"):  # A child inherits none of the threads.
            os.register_at_fork(after_in_child=self._reset)
        # Helpers may still be spinning in this code and memory while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._words[:] = 0
        self._words[Pool.YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value
        self._asleep[:] = b"\1" * MAX_THREADS
        self._alarms: dict[int, SimpleQueue[None]] = {}

    def sleepers(self, workers: int) -> memoryview:
        """A flag for each helper of a program with so many workers, set while it sleeps."""
        return self._asleep[1:workers]

    def wake(self, workers: int) -> None:
        for worker in range(1, workers):
            if self._asleep[worker]:
                self._asleep[worker] = 0
                if worker not in self._alarms:
                    alarm = self._alarms[worker] = SimpleQueue()
                    arguments = worker, alarm
                    name = f"treadle-{worker}"
                    threading.Thread(None, self._help, name, arguments, daemon=True).start()
                self._alarms[worker].put(None)

    def _help(self, worker: int, alarm: SimpleQueue[None]) -> None:
        while True:
            alarm.get()
            self._serve(self.address, worker)


@functools.cache
def thread_pool() -> ThreadPool:
    return ThreadPool()
