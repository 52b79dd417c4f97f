"""Settings of the whole process that recorded calls depend on, and the threshold for compiling."""

from __future__ import annotations

from treadle.core.execution import context
from treadle.core.stretch import finish_all

DEFAULT_HOT_THRESHOLD = 40

# Each holds a token that is replaced when what was learned so far must be forgotten.
version: list[object] = [object()]  # The default dtype or the number of threads has changed.
counts_version: list[object] = [object()]  # So has that, or the default generator's seed.

hot_threshold: float = DEFAULT_HOT_THRESHOLD


def before_change(cause: str) -> None:
    """Flushes and forgets all recordings, before a change to a setting built into them."""
    reset_counts(cause)
    version[0] = object()


def reset_counts(cause: str) -> None:
    """Makes all eager code cold again. The programs that were compiled for it are kept."""
    _end_stretches(cause)
    counts_version[0] = object()


def set_hot_threshold(calls: float) -> None:
    """Sets how often a stretch of eager code must repeat before it is compiled.

    A stretch on large tensors gets there in fewer calls. `math.inf` keeps all eager code on NumPy,
    one call at a time.
    """
    global hot_threshold
    if not calls >= 0:
        raise ValueError(f"set_hot_threshold: expected at least 0 calls, got {calls}")
    _end_stretches("set_hot_threshold()")
    hot_threshold = calls


def get_hot_threshold() -> float:
    """How often code without a decorator must repeat before it is compiled."""
    return hot_threshold


def _end_stretches(cause: str) -> None:
    if (recorder := context.recorder) is not None:
        recorder.note_effect(cause)
        recorder.stretch.end(cause)
    finish_all(cause)
