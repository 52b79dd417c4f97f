"""What a run prints: a line for each epoch, under which a terminal shows a bar."""

from __future__ import annotations

import datetime
import math
import statistics
import sys
import time
from typing import Any, Self

from treadle.train.history import History

BAR_SECONDS = 0.2
LINE_SECONDS = 30.0


class Progress:
    """Call `update` after each step. `total` is the run's number of steps, if that is known."""

    def __init__(self, history: History, epochs: int, total: int | None, is_shown: bool) -> None:
        self._history, self._epochs, self._total, self._is_shown = history, epochs, total, is_shown
        self._bar: Any = _new_bar() if is_shown and sys.stdout.isatty() else None
        self._interval = LINE_SECONDS if self._bar is None else BAR_SECONDS
        self._due = 0.0 if is_shown else math.inf
        self._shown_steps = len(history.losses)
        self._rows = 0.0
        # Rates are measured from the end of the first step, which compiles, or of the last epoch.
        self._origin: tuple[float, int, float] | None = None

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._task = self._bar.add_task("compiling", total=self._total, status="")
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, rows: float) -> None:
        self._rows += rows
        if (now := time.perf_counter()) < self._due:
            return
        self._due = now + self._interval
        losses = self._history.losses
        if self._origin is None:
            self._origin = now, len(losses), self._rows
            return
        epoch = self._epoch(len(self._history.epochs) + 1)
        recent = losses[min(self._shown_steps, len(losses) - 1) :]
        status = "  ".join([f"loss {statistics.fmean(recent):.4g}", *self._rates()])
        self._shown_steps = len(losses)
        if self._bar is None:
            self.say(f"{epoch}  step {len(losses):,}  {status}")
        else:
            changes = {"description": epoch, "completed": len(losses), "status": status}
            self._bar.update(self._task, refresh=True, **changes)

    def end_epoch(self) -> None:
        record = dict(self._history.epochs[-1])
        epoch = self._epoch(record.pop("epoch"))
        values = [
            f"{name.replace('_', ' ')} {value:#.4g}"
            for name, value in record.items()
            if name not in ("step", "lr", "seconds") and isinstance(value, int | float)
        ]
        self.say("  ".join([epoch, *values, *self._rates()]))
        self._origin = time.perf_counter(), len(self._history.losses), self._rows
        if self._is_shown and self._bar is None:
            self._due = time.perf_counter() + self._interval

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.console.out(line, highlight=False)
        elif self._is_shown:
            print(line, flush=True)

    def _epoch(self, number: int) -> str:
        return f"epoch {number:{len(str(self._epochs))}}/{self._epochs}"

    def _rates(self) -> list[str]:
        steps = len(self._history.losses)
        if self._origin is None or steps == self._origin[1]:
            return []
        started, steps_before, rows_before = self._origin
        seconds = time.perf_counter() - started
        rates = [f"{(self._rows - rows_before) / seconds:,.0f} samples/s"]
        total = self._total
        if total is None and self._history.epochs:
            total = self._history.epoch_start * self._epochs // len(self._history.epochs)
        if total is not None and total > steps:
            left = round(seconds * (total - steps) / (steps - steps_before))
            rates.append(f"{datetime.timedelta(seconds=left)} left")
        return rates


def _new_bar() -> Any:
    from rich import progress  # Only a terminal pays for loading it.

    # It is redrawn between steps: a thread of its own would compete with them for the GIL.
    columns = "{task.description}", progress.BarColumn(None), "{task.fields[status]}"
    return progress.Progress(*columns, auto_refresh=False, transient=True, expand=True)
