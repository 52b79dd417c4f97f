"""A report as a picture: for each workload, the speed of treadle and of the fastest peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Report
from benchmarks.tables import LABELS, duration

OURS, PEER, INK, FAINT = "#0f766e", "#b6bec9", "#1f2937", "#6b7280"
STYLE = {"font.size": 10, "text.color": INK, "svg.hashsalt": "treadle"}


def draw(report: Report, path: Path) -> None:
    """Shows the workloads that have targets or, if none was timed, whatever was."""
    timed = [result for result in report.results if result.ratio is not None]
    results = [result for result in timed if result.group == "workloads"] or timed
    if not results:
        raise ValueError("a chart needs a workload that was timed on treadle and on a peer")
    results.sort(key=lambda result: -result.ratio)

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 1 + 0.46 * len(results)), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.12)
        axes = figure.subplots()

        def label(text: str, x: float, y: float, gap: float = 5, **style: object) -> None:
            axes.annotate(
                text, (x, y), (gap, 0), textcoords="offset points", va="center_baseline", **style
            )

        for row, result in enumerate(results):
            ours, peer = result.timings["treadle"], result.timings[result.fastest_peer]
            axes.barh(row - 0.16, result.ratio, height=0.44, color=OURS)
            axes.barh(row + 0.24, 1, height=0.26, color=PEER)
            label(f"{result.ratio:.1f}x", result.ratio, row - 0.16, color=OURS, weight="bold")
            label(f"treadle, {duration(ours.step)}", result.ratio, row - 0.16, gap=42, size=9)
            peer_time = f"{LABELS[result.fastest_peer]}, {duration(peer.step)}"
            label(peer_time, 1, row + 0.26, color=FAINT, size=8)

        axes.set_yticks(range(len(results)), [result.name for result in results], color=INK)
        axes.set(
            xticks=[], xlim=(0, 1.35 * max(results[0].ratio, 1)), ylim=(len(results) - 0.4, -0.7)
        )
        axes.tick_params(length=0, pad=8)
        axes.spines[:].set_visible(False)
        axes.set_title(
            "treadle's speed over the fastest peer's", loc="left", weight="bold", size=13, pad=22
        )
        caption = f"Median time of a whole step in float32, on {report.machine}"
        axes.annotate(
            caption, (0, 1), (0, 6), "axes fraction", "offset points", color=FAINT, size=9
        )
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
