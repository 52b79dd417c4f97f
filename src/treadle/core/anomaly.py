"""Anomaly detection: finds the user's line behind a NaN gradient.

While it is on, no call is deferred.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle.core.primitives import Require
from treadle.core.source import user_line

if TYPE_CHECKING:
    from treadle.core.state import Backward
    from treadle.core.tensor import Tensor


class Origin(NamedTuple):
    """Where an operation was called, and whether it turned numbers into NaN."""

    line: str
    made_nan: Tensor


def origin_of(results: Sequence[Tensor], operands: Sequence[Tensor]) -> Origin:
    made_nan = has_nan(*results)
    return Origin(user_line(), made_nan & ~has_nan(*operands) if operands else made_nan)


def has_nan(first: Tensor, *others: Tensor) -> Tensor:
    found = first.isnan().any()
    for other in others:
        found = found | other.isnan().any()
    return found


def report(returned_nan: Sequence[tuple[Backward, Tensor]]) -> None:
    """Raises if any gradient was NaN. The entries are in the order of the backward pass.

    A NaN made on the way forward spoils every gradient after it, so such a cause comes first.
    """
    for node, failed in reversed(returned_nan):
        if node.origin is not None:
            cause = f"it made nan in the forward pass, at {node.origin.line}"
            _refuse(failed & node.origin.made_nan, node, cause)
    for node, failed in returned_nan:
        if node.origin is None:
            _refuse(failed, node, "run the forward pass under detect_anomaly too, to see where")
        else:
            _refuse(failed, node, f"its forward pass was at {node.origin.line}")


def _refuse(failed: Tensor, node: Backward, cause: str) -> None:
    message = f"Function '{node.name()}' returned nan values; {cause}"
    (~failed)._apply(Require(RuntimeError, message), failed.long())
