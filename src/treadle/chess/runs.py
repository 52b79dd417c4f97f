"""A run's record: `log.csv` in its folder has a row for each superbatch."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.chess.data.files import new_file
from treadle.chess.formats.faults import DataError, PathLike
from treadle.extras import needs
from treadle.serialization import atomic_write

LOG = "log.csv"
COLUMNS = ("superbatch", "loss", "validation_loss", "lr", "wdl", "seconds")
_MOST_MARKERS = 40


def read_log(run: PathLike) -> list[dict[str, float]]:
    """Reads a run's `log.csv`, given it or its folder, as a dict for each superbatch.

    A figure that was not measured is left out.
    """
    path = Path(run, LOG) if Path(run).is_dir() else Path(run)
    rows = []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        try:
            for row in reader:
                rows.append({name: float(row[name]) for name in COLUMNS if row.get(name)})
                if not rows[-1].keys() >= {"superbatch", "loss"}:
                    raise ValueError("expected the columns superbatch and loss")
        except (ValueError, csv.Error) as error:
            raise DataError(f"{path}: line {reader.line_num}: {error}") from None
    return rows


def write_log(run: PathLike, rows: Sequence[dict[str, Any]]) -> None:
    """Replaces the `log.csv` of a run's folder."""
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{row[name]:.8g}" for name in COLUMNS if name in row} for row in rows)
    with atomic_write(Path(run, LOG)) as file:
        file.write(text.getvalue().encode())


def plot_runs(runs: Sequence[PathLike], path: PathLike) -> None:
    """Draws the training and validation losses of runs into a new file, such as a PNG or an SVG."""
    with needs("plotting", "matplotlib"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

    logs = [read_log(run) for run in runs]
    columns = [x for x in ("loss", "validation_loss") if any(x in r for log in logs for r in log)]
    if not columns:
        raise DataError("no run has finished a superbatch")
    figure = Figure(figsize=(2 + 4.5 * len(columns), 4), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)[0]
    for axes, column in zip(panels, columns):
        for log in logs:  # Even with nothing to draw, so that a run keeps its colour.
            rows = [row for row in log if column in row]
            marker = "." * (len(rows) <= _MOST_MARKERS)
            axes.plot([x["superbatch"] for x in rows], [x[column] for x in rows], marker=marker)
        axes.set(title=column.replace("_", " "), xlabel="superbatch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    labels = [" " + str(run).replace("$", r"\$") for run in runs]  # "_" would hide a label.
    panels[-1].legend(panels[-1].lines, labels, frameon=False)
    with new_file(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:] or "png")
