"""Says which calls were left to PyTorch, and why."""

from __future__ import annotations

from collections import Counter

SHOWN = 15


class Report:
    """`recorded` counts the calls that treadle took, and `left` the others by name and cause.

    Calls that involve no parameter and nothing that treadle computed are in neither.
    """

    def __init__(self) -> None:
        self.recorded = 0
        self.left: Counter[tuple[str, str]] = Counter()

    def summary(self) -> str:
        return f"treadle took {self.recorded:,} PyTorch calls, and left {self.left.total():,} to it"

    def __str__(self) -> str:
        rows = self.left.most_common(SHOWN)
        lines = [f"{count:9,}  {name}: {cause}" for (name, cause), count in rows]
        if len(self.left) > SHOWN:
            lines.append(f"and {len(self.left) - SHOWN} rarer ones, which `left` has")
        return "\n".join([self.summary(), *lines])

    __repr__ = __str__
