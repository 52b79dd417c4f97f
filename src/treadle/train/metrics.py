"""Metrics that are not means over rows, and so need the whole validation set at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import Tensor


@dataclass(frozen=True)
class WholeSetMetric:
    """A metric such as the area under the ROC curve, which cannot be averaged over batches.

    `columns(model, batch)` returns a tuple of tensors, each with an entry for every row. Those of
    all batches are joined, and `score` gets them as NumPy arrays and returns a number::

        WholeSetMetric(roc_auc_score, lambda model, batch: (batch[1], model(batch[0])))
    """

    score: Callable[..., Any]
    columns: Callable[[Any, Any], Tensor | Sequence[Tensor]]
