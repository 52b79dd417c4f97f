"""Runs parts of a build at the same time. LLVM works without the GIL, so that takes less time."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

SWITCH_SECONDS = 1e-4  # LLVM's threads need the GIL only for moments, but would wait 5 ms for each.


def together(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """The result of each job. The calling thread takes the first, and any that gets no thread.

    These are plain threads, since an executor refuses all work once the main thread has ended.
    """
    results: dict[int, Any] = {}

    def attempt(number: int) -> None:
        with contextlib.suppress(Exception):  # The caller tries again below, and meets the error.
            results[number] = jobs[number]()

    helpers = [threading.Thread(target=attempt, args=[number]) for number in range(1, len(jobs))]
    interval = sys.getswitchinterval()
    try:
        if interval > SWITCH_SECONDS:  # Or else an outer call has set it, and will put it back.
            sys.setswitchinterval(SWITCH_SECONDS)
        with contextlib.suppress(RuntimeError):  # Python may start no thread during its shutdown.
            for helper in helpers:
                helper.start()
        if jobs:
            results[0] = jobs[0]()
    finally:
        if interval > SWITCH_SECONDS:
            sys.setswitchinterval(interval)
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [results[number] if number in results else job() for number, job in enumerate(jobs)]
