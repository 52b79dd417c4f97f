"""Switches for anomaly detection, under which a NaN gradient raises and names its line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.execution import context


class set_detect_anomaly:
    """Turns anomaly detection on or off for this thread; see `detect_anomaly`.

    It takes effect at once. Used as a context manager, it is undone at the end of the block.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self.previous = context.detects_anomalies
        if mode and check_nan and (recorder := context.recorder) is not None:
            recorder.stretch.end("detect_anomaly()")
        context.detects_anomalies = bool(mode and check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        context.detects_anomalies = self.previous


@contextmanager
def detect_anomaly(check_nan: bool = True) -> Iterator[None]:
    """A context in which a NaN gradient raises, and names the line of the forward operation.

    It makes training slow, so use it only to debug. With `check_nan=False` it does nothing.
    """
    with set_detect_anomaly(True, check_nan):
        yield


def is_anomaly_enabled() -> bool:
    """Whether anomaly detection is on for this thread."""
    return context.detects_anomalies
