"""Switches for anomaly detection, under which a NaN gradient raises and names its line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.execution import context


class set_detect_anomaly:
    """Takes effect at once, on this thread. As a context manager it is undone at the end."""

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
    with set_detect_anomaly(True, check_nan):
        yield


def is_anomaly_enabled() -> bool:
    return context.detects_anomalies
