"""A report as Markdown, aligned so that it also reads well in a terminal."""

import statistics
from collections.abc import Callable, Iterator

from benchmarks.engines import ENGINES, PEERS
from benchmarks.results import Report, Result, Search, Throughput

LABELS = dict(zip(ENGINES, ("treadle", "treadle eager", "PyTorch", "torch.compile", "JAX")))
TITLES = {
    "workloads": "Training steps",
    "programs": "Other programs",
    "inference": "Inference on one row",
}

Row = dict[str, str]  # Cells by their column's heading.


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if rounded >= 1 else ("ms", 1e3) if rounded >= 1e-3 else ("µs", 1e6)
    return f"{rounded * scale:.3g} {unit}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"


def markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    peak = f"measured peak {report.peak_flops / 1e9:.0f} GFLOP/s"
    blocks = [f"{report.machine}; {peak}. {versions}."]
    for group, title in TITLES.items():
        if results := report.group(group):
            blocks += [f"### {title}", table([_speed(result, report) for result in results])]
            blocks += _means(results)
    if costs := [_costs(result) for result in report.results if result.timings]:
        blocks += ["### First call and peak memory", table(costs)]
    if report.searches:
        blocks += ["### Nearest neighbours", table(list(map(_search, report.searches)))]
    if report.chess:
        blocks += ["### Chess, in positions per second", table(list(map(_chess, report.chess)))]
    for title, rows in report.studies.items():
        blocks += [f"### {title}", table(rows)]
    if report.import_times:
        rows = [{"Module": name, "Time": duration(t)} for name, t in report.import_times.items()]
        blocks += ["### Import", table(rows)]
    failures = [
        f"- {result.name} on {LABELS[engine]}: {_code(reason)}"
        for result in report.results
        for engine, reason in result.failures.items()
    ]
    failures += [f"- {_code(name)}: {_code(why)}" for name, why in report.failed_scripts.items()]
    if failures:
        blocks += ["### Failures", "\n".join(failures)]
    return "\n\n".join(blocks) + "\n"


def _code(text: str) -> str:
    return "`" + text.replace("`", "'") + "`"


def _speed(result: Result, report: Report) -> Row:
    row = {"Workload": result.name}
    for engine, label in LABELS.items():
        timing = result.timings.get(engine)
        row[label] = "fails" if engine in result.failures else duration(timing and timing.step)
    row["Ratio"] = times(result.ratio)
    missed = result.ratio is not None and result.ratio < result.target
    row["Target"] = f"{'missed ' if missed else ''}{result.target:g}x"
    ours = result.timings.get("treadle")
    row["Of peak"] = (
        f"{result.flops / ours.step / report.peak_flops:.0%}" if ours and result.flops else ""
    )
    return row


def _costs(result: Result) -> Row:
    def cell(engine: str, field: str, show: Callable[[float], str]) -> str:
        return show(getattr(result.timings[engine], field)) if engine in result.timings else ""

    def megabytes(size: float) -> str:
        return f"{size / 1e6:.0f} MB"

    leanest = min(PEERS, key=lambda peer: getattr(result.timings.get(peer), "memory", float("inf")))
    return {
        "Workload": result.name,
        "treadle, cold": cell("treadle", "first_call", duration),
        "treadle, cached": cell("treadle", "cached_first_call", duration),
        "torch.compile, cold": cell("torch.compile", "first_call", duration),
        "JAX, cold": cell("jax", "first_call", duration),
        "treadle's memory": cell("treadle", "memory", megabytes),
        "Leanest peer's": cell(leanest, "memory", megabytes),
    }


def _search(search: Search) -> Row:
    return {
        "Search": search.name,
        "treadle": duration(search.treadle),
        "scikit-learn": duration(search.scikit_learn),
        "Ratio": times(search.scikit_learn / search.treadle),
        "treadle, cold": duration(search.first_call),
    }


def _chess(found: Throughput) -> Row:
    return {
        "Network": found.network,
        "Format": found.format,
        "From the file": f"{found.from_file:,.0f}",
        "Bare step": f"{found.bare:,.0f}" if found.bare else "",
        "Extra time": f"{found.bare / found.from_file - 1:+.0%}" if found.bare else "",
    }


def _means(results: list[Result]) -> Iterator[str]:
    comparisons = {
        "treadle over the fastest peer": [result.ratio for result in results],
        "treadle eager over PyTorch": [
            result.speed_up("treadle-eager", "pytorch") for result in results
        ],
    }
    for name, ratios in comparisons.items():
        known = [ratio for ratio in ratios if ratio is not None]
        if len(known) > 1:
            mean, lowest = times(statistics.geometric_mean(known)), times(min(known))
            yield f"Speed of {name}: geometric mean {mean} over {len(known)}, lowest {lowest}."


def table(rows: list[Row]) -> str:
    """Leaves out the columns that are empty, and aligns all but the first to the right."""
    columns = []
    for heading in rows[0]:
        cells = [row[heading] for row in rows]
        if any(cells):
            width = max(3, *map(len, [heading, *cells]))
            align, rule = (
                (str.rjust, "-" * (width - 1) + ":") if columns else (str.ljust, "-" * width)
            )
            columns.append([align(text, width) for text in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns))
