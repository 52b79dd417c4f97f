"""Ctrl-C, and a job scheduler's SIGTERM, wait until the run is in a state that can be saved."""

from __future__ import annotations

import signal
import threading
from typing import Any, NoReturn, Self

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Signals:
    """In its block, the first signal is only noted in `received`. A second takes effect at once."""

    def __init__(self) -> None:
        self.received = 0
        self._held: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # A program that has its own handlers keeps them.
            self._held = [x for x, default in _DEFAULTS.items() if signal.getsignal(x) == default]
        for number in self._held:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number in self._held:
            signal.signal(number, _DEFAULTS[number])

    def _note(self, number: int, frame: Any) -> None:
        self.received = number
        self.__exit__()


def end_by(number: int, is_alone: bool) -> NoReturn:
    """An exception in a rank would abort the job, so ranks just exit, with the usual status."""
    raise KeyboardInterrupt if is_alone and number == signal.SIGINT else SystemExit(128 + number)
