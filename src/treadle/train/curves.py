"""A run's losses and metrics as a picture."""

from __future__ import annotations

import io
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle.extras import needs
from treadle.serialization import atomic_write

with needs("plotting", "matplotlib"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

if TYPE_CHECKING:
    from treadle.train.history import History

BLUE, ORANGE, GREEN = "#0072B2", "#D55E00", "#009E73"  # Apart for colour-blind readers too.
MOST_POINTS = 80
MOST_MARKERS = 40
SCREEN_DPI = 100


class _InlineFigure(Figure):
    """A notebook shows a plain `Figure` as a picture only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png", dpi=SCREEN_DPI)
        return picture.getvalue()


def draw(history: History, path: str | os.PathLike[str] | None) -> Figure:
    if not history.losses:
        raise ValueError("plot: the history has no steps")
    metrics = history.metrics
    heights = [3.6] + [1.6] * len(metrics)
    figure = _InlineFigure(figsize=(7.5, sum(heights) + 0.4), dpi=150, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    if kept := history.kept_epoch:
        step, label = history.epochs[kept - 1]["step"], f"kept: epoch {kept}"
        for axes in panels:
            axes.axvline(step, color="0.4", linestyle="--", linewidth=1, label=label)
    _draw_losses(panels[0], history)
    for axes, name in zip(panels[1:], metrics):
        label = name.replace("_", " ").replace("$", r"\$")
        last = _draw_epochs(axes, history, name, GREEN)[-1]
        axes.set_title(f"{label}, last {last:.4g}", loc="left", fontsize=10)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    panels[-1].set_xlabel("step")
    panels[-1].set_xlim(left=0)
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    if path is not None:
        with atomic_write(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png")
    return figure


def _draw_losses(axes: Axes, history: History) -> None:
    """Long runs show the mean of each run of steps, in a band that holds most of them."""
    width = math.ceil(len(history.losses) / MOST_POINTS)
    runs = np.array_split(np.array(history.losses), math.ceil(len(history.losses) / width))
    lengths = np.array([len(run) for run in runs])
    steps, means = lengths.cumsum() - (lengths - 1) / 2, [run.mean() for run in runs]
    label = "training" if width == 1 else f"training, mean of {width:,} steps"
    axes.plot(steps, means, color=BLUE, linewidth=1.5, marker="o" * (len(runs) == 1), label=label)
    if width > 1:
        low, high = np.transpose([np.percentile(run, [10, 90]) for run in runs])
        axes.fill_between(steps, low, high, color=BLUE, alpha=0.18, lw=0, label="middle 80%")
    if "validation_loss" in history.columns:
        means += _draw_epochs(axes, history, "validation_loss", ORANGE, "validation")
    lowest, highest = np.nanmin(means), np.nanmax(means)
    if highest / 5 > lowest > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 1e3 * lowest else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title("loss", loc="left", fontsize=10)
    # Above the panel, where it hides no curve.
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=4, frameon=False, fontsize=9)


def _draw_epochs(
    axes: Axes, history: History, name: str, color: str, label: str = ""
) -> list[float]:
    steps, values = zip(*((row["step"], row[name]) for row in history.epochs if name in row))
    marker = "o" * (len(steps) <= MOST_MARKERS)
    axes.plot(steps, values, color=color, linewidth=1.5, marker=marker, markersize=3.5, label=label)
    return list(values)
