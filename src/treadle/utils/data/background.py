"""Runs an iterator one item ahead of its reader, on another thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")


def in_background(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yields `items`, while a thread makes each next one. The first is started at once.

    An error reaches the reader in place of the item that raised it.
    """
    requests: SimpleQueue[bool] = SimpleQueue()
    replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def serve() -> None:
        try:
            while requests.get():
                replies.put((next(items), None))
        except BaseException as error:
            replies.put((None, error))

    # A daemon, so that a source that blocks cannot keep the program from ending.
    thread = threading.Thread(target=serve, name="treadle-loader", daemon=True)

    def read() -> Generator[Any, None, None]:
        is_waiting = False
        thread.start()
        try:
            requests.put(True)
            yield None
            while True:
                is_waiting = True
                item, error = replies.get()
                is_waiting = False
                if isinstance(error, StopIteration):
                    return
                if error is not None:
                    raise error
                requests.put(True)
                yield item
        finally:
            requests.put(False)
            # The next pass must not find this one still at work on the same dataset.
            if not (is_waiting or sys.is_finalizing() or thread is threading.current_thread()):
                thread.join()

    reader = read()
    next(reader)
    return reader
