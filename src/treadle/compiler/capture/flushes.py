"""Says where eager code needed its values, since each needless read costs speed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from treadle.compiler.capture.trie import Step
from treadle.core.source import user_line

SHOWN = 15  # How many places the printed table lists.


@dataclass
class Tally:
    """The stretches that ended at one line, for one cause."""

    count: int = 0
    deferred: int = 0  # The others were cold.
    native: int = 0
    calls: int = 0
    first_line: str = ""


class Flushes:
    """A context manager that notes where code without a decorator needed its tensors' values.

    Each such flush ends a stretch of recorded calls, and fewer, longer stretches run faster. Print
    it after the block. `tallies` has a `Tally` for each pair of a line and a cause.
    """

    def __init__(self) -> None:
        self.tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
        self._outer: Flushes | None = None

    def __enter__(self) -> Self:
        global log
        self._outer, log = log, self
        return self

    def __exit__(self, *exception: object) -> None:
        global log
        log = self._outer

    def add(self, cause: str, step: Step, is_deferred: bool) -> None:
        """Counts one flush at the user's current line. The recorder calls this."""
        tally = self.tallies[user_line(), cause]
        tally.count += 1
        tally.calls += step.depth
        tally.deferred += is_deferred
        tally.native += is_deferred and step.plan is not None and step.plan.runner.runs_natively
        tally.first_line = step.first.source

    def __str__(self) -> str:
        rows = sorted(self.tallies.items(), key=lambda row: -row[1].count)
        count, native = (sum(getattr(x, name) for _, x in rows) for name in ("count", "native"))
        lines = [
            f"{count:,} stretches ended at {len(rows)} place{'s' * (len(rows) != 1)}; "
            f"{native:,} ran as native code",
            f"{'times':>9} {'native':>7} {'calls':>6}  from, to, and why",
        ]
        for (line, cause), tally in rows[:SHOWN]:
            span = f"{Path(tally.first_line).name} to {Path(line).name}"
            share, length = tally.native / tally.count, tally.calls / tally.count
            lines.append(f"{tally.count:9,} {share:7.0%} {length:6.0f}  {span}: {cause}")
        if len(rows) > SHOWN:
            lines.append(f"and {len(rows) - SHOWN} rarer places, which `tallies` has")
        return "\n".join(lines)

    __repr__ = __str__


log: Flushes | None = None
