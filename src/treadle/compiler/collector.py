"""Pauses Python's cycle collector, whose passes over a growing graph take quadratic time."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. What exists afterwards counts as old, so no young collection goes through it."""
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # Or else the program has frozen objects of its own.
            gc.freeze()
            gc.unfreeze()
