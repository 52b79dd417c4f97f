"""What a run has measured."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECORDED = ("epoch", "step", "loss", "validation_loss", "lr", "seconds")  # Besides the metrics.


@dataclass
class History:
    """What a run has measured: `losses` for each step, and a record in `epochs` for each epoch.

    A record holds `epoch`, `step` (the steps so far), its mean `loss`, `lr` and `seconds`; with
    validation, also `validation_loss` and each metric. `kept_epoch` is the one whose weights the
    model was left with, if `EarlyStopping` chose one.
    """

    losses: list[float] = field(default_factory=list, repr=False)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int | None = None

    @property
    def epoch_start(self) -> int:
        """The number of steps in the finished epochs."""
        return self.epochs[-1]["step"] if self.epochs else 0

    @property
    def columns(self) -> list[str]:
        """Every name that appears in an epoch's record."""
        return list(dict.fromkeys(name for record in self.epochs for name in record))

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics among `columns`."""
        return [name for name in self.columns if name not in RECORDED]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draws the losses and any metrics. A notebook shows the figure that this returns.

        With a `path`, it is also saved, in the format that the suffix names.
        """
        from treadle.train import curves  # matplotlib is an extra, and slow to load.

        return curves.draw(self, path)
