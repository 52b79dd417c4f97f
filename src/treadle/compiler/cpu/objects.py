"""Turns modules of LLVM IR into object code on a second thread, while Python writes the next."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue

from treadle.compiler.cpu import jit
from treadle.compiler.cpu.target import Target

_ONE_AT_A_TIME = threading.Lock()


def compile_modules(sources: Iterable[str], target: Target) -> list[bytes]:
    """The object code of each source. The calling thread compiles what the helper did not.

    An executor would refuse all work once the main thread has ended.
    """
    waiting: SimpleQueue[str | None] = SimpleQueue()
    objects: dict[str, bytes] = {}

    def serve() -> None:
        with contextlib.suppress(RuntimeError):  # The caller meets the same error below.
            for source in iter(waiting.get, None):
                objects[source] = jit.object_code(source, target)

    helper = threading.Thread(target=serve, name="treadle-llvm")
    with contextlib.suppress(RuntimeError):  # Python may start no thread during its shutdown.
        helper.start()
    written = []
    with _ONE_AT_A_TIME, _switching_often():
        try:
            for source in sources:
                written.append(source)
                waiting.put(source)
                gc.collect(0)  # A module is full of cycles, and the collector may be paused.
        finally:
            waiting.put(None)
        if helper.is_alive():
            helper.join()
    return [objects.get(source) or jit.object_code(source, target) for source in written]


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """LLVM's thread needs the GIL only for moments, but would wait five milliseconds for each."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
