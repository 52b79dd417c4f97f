"""The helper threads: Python threads that wait for jobs in native code, without the GIL."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from queue import SimpleQueue

import numpy as np

from treadle.compiler.cpu import runtime
from treadle.compiler.cpu.protocol import Pool
from treadle.core.memory import aligned_empty
from treadle.core.threads import MAX_THREADS, after_fork, openmp


class ThreadPool:
    """The helper threads, which start on first use, and the words that they share."""

    def __init__(self) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._serve = serve(runtime.address("serve"))
        self._words = aligned_empty((Pool.SIZE,), np.dtype(np.int64))
        self.address = self._words.ctypes.data
        self.asleep = self._words[Pool.ASLEEP :].view(np.uint8)[:MAX_THREADS].data
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._words[:] = 0
        self._words[Pool.YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value
        self._words[Pool.OPENMP] = ctypes.addressof(openmp)
        self.asleep[:] = b"\1" * MAX_THREADS
        self._alarms: dict[int, SimpleQueue[None]] = {}

    def wake(self, workers: int) -> None:
        """Wakes, or starts, the helpers that a program of so many workers needs."""
        for worker in range(1, workers):
            if self.asleep[worker]:
                self.asleep[worker] = 0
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
    return runtime.immortal(ThreadPool())
