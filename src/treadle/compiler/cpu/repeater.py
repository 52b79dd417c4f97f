"""Runs a graph many times in one native call, moving its addresses on after each."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.compiler.cpu import runtime
from treadle.compiler.cpu.pool import thread_pool
from treadle.compiler.cpu.program import Program
from treadle.compiler.cpu.protocol import Call
from treadle.compiler.cpu.table import Invocation, Pointer, Run, Table
from treadle.compiler.graph import Graph

_KERNEL, _WORDS, _FIRST_CALL = 1, 2, 3  # Slots. No kernel's can be 0, which ends a list.


class Repeater:
    """Several `parts` run side by side, each on one thread, so that no trip waits at a barrier.

    A single part has all the threads. The graph must have no checks and no host calls, and a
    repeater must not run on two threads at once.
    """

    def __init__(self, graph: Graph, parts: int) -> None:
        self._programs = [Program(graph, threads=1 if parts > 1 else None) for _ in range(parts)]
        self._calls = [np.frombuffer(x.run.__self__[0], np.int64) for x in self._programs]  # type: ignore[attr-defined]
        slots = [0, runtime.address("trips"), 0, *(call.ctypes.data for call in self._calls)]
        self._slots = (ctypes.c_int64 * len(slots))(*slots)

        table, jobs = Table(), []
        for part in range(parts):
            pointers = [Pointer(slot, 0, 0, 0) for slot in (_FIRST_CALL + part, _WORDS)]
            jobs.append(table.job([Run(1, 0, 1, table.calls([Invocation(_KERNEL, pointers)]))]))
        call = self._calls[0].tolist()
        call[Call.PROGRAM] = table.program([jobs])
        self._table = np.array(table.words, np.int64)
        call[Call.TABLE], call[Call.SLOTS] = self._table.ctypes.data, ctypes.addressof(self._slots)
        call[Call.WORKERS] = workers = max(parts, call[Call.WORKERS])
        wake = functools.partial(thread_pool().wake, workers)
        self._run = runtime.built_in("call", call, wake, None)

    def __call__(self, starts: Sequence[list[Any]], words: np.ndarray) -> None:
        """`starts` has each part's first addresses. `words` is what the kernel `trips` takes."""
        for program, addresses in zip(self._programs, starts):
            program.addresses[: len(addresses)] = addresses
        self._slots[_WORDS] = words.ctypes.data
        self._run()
