"""Times treadle against PyTorch and JAX, and prints the results as Markdown.

Each engine runs in its own process, from the same weights and data. A step is zero_grad, forward,
backward, AdamW and reading the loss. Its time counts only if the first steps' losses and weight
changes agree with PyTorch's. The ratio is the fastest peer's median time over treadle's.

With --against, it times the working tree against a commit instead, and flags what has lost.
"""

import argparse
import math
import os
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import (
    chess,
    epochs,
    machine,
    mixed,
    mixed_quality,
    neighbors,
    ranks,
    regressions,
    search,
    sizes,
    small_calls,
    tables,
    turns,
    unchanged,
    undecorated,
    whole_run,
)
from benchmarks.catalogue import GROUPS, describe_sizes, parse
from benchmarks.engines import ENGINES, OURS
from benchmarks.measure import BenchmarkError, Settings, import_time, measure
from benchmarks.results import Report

IMPORTS = "imports"
KNN = "knn"
CHESS = "chess"
SCRIPTS = "scripts"
STUDIES = {
    "undecorated": undecorated,
    "small-calls": small_calls,
    "sizes": sizes,
    "epochs": epochs,
    "whole-run": whole_run,
    "ranks": ranks,
    "search": search,
    "bfloat16": mixed,
    "bfloat16-quality": mixed_quality,
}
EVERYTHING = (*GROUPS, SCRIPTS, KNN, CHESS, *STUDIES, IMPORTS)
COMPARED = {**GROUPS, CHESS: turns.CHESS}
LIBRARIES = ("treadle", "numpy", "torch", "jax")


def argument_parser() -> argparse.ArgumentParser:
    listing = [
        f"{group}:\n" + "\n".join(f"  {name}:{describe_sizes(name)}" for name in members)
        for group, members in GROUPS.items()
    ]
    listing.append(f"{CHESS}, with --against:\n" + "\n".join(f"  {name}" for name in turns.CHESS))
    listing.append(f"{SCRIPTS}:\n" + "\n".join(f"  {name}" for name in unchanged.SCRIPTS))
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="workload",
        help=f"a name with any sizes to change, such as tabular:batch=1000,hidden=100; a group; "
        f"'{SCRIPTS}' for whole PyTorch scripts, or only those whose names or paths follow it; "
        "'undecorated' for the steps without treadle.compile; 'small-calls' for indexing and such; "
        "'bfloat16' and 'bfloat16-quality' for the speed and the results of mixed precision; "
        "'sizes' for sizes that vary and long loops; "
        "'search' for a grid search against scikit-learn; "
        f"'{KNN}' for nearest neighbours against scikit-learn; "
        "'epochs' for the cost of DataLoader and Trainer; 'whole-run' for the time to an accuracy; "
        "'ranks' for two MPI ranks against one; "
        f"'{CHESS}' for training from chess data files; "
        f"or '{IMPORTS}' for import times (default: everything)",
    )
    add(
        "--against",
        nargs="?",
        const="",
        metavar="COMMIT",
        help=f"compare {', '.join(COMPARED)}, or the names given before it, with a commit "
        "(default: HEAD if src has been edited, or else its parent); exit with 1 if any has lost",
    )
    add("--quick", action="store_true", help="with --against, take one trial unless it loses")
    add("--engines", type=lambda text: text.split(","), help=f"some of {','.join(ENGINES)}")
    add("--seconds", type=float, default=2, help="how long to time each engine (default: 2)")
    add("--scale", type=float, default=1, help="the share of their steps that scripts take")
    add("--threads", type=int, default=machine.usable_cores(), help="cores to use (default: all)")
    add("--avx2", action="store_true", help="restrict every engine to AVX2")
    add("--games", type=Path, default=chess.GAMES, metavar="FILE", help=f"a .binpack for '{CHESS}'")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--markdown", type=Path, metavar="FILE", help="save the tables")
    add("--chart", type=Path, metavar="FILE", help="save a chart, as .svg or .png")
    add("--load", type=Path, metavar="FILE", help="show results saved by --json; time nothing")
    return parser


def split_scripts(words: list[str]) -> tuple[list[str], list[str]]:
    """The benchmarks, and the scripts: the words after `scripts` that name nothing else."""
    start = words.index(SCRIPTS) if SCRIPTS in words else len(words)
    names = words[:start] + [word for word in words[start:] if word in EVERYTHING]
    return names, [word for word in words[start:] if word not in EVERYTHING]


def check(options: argparse.Namespace) -> None:
    """Finds mistakes before the minutes of timing, not after them."""
    known = EVERYTHING if options.against is None else (*COMPARED, *turns.CHESS)
    for name in options.names:
        if name in EVERYTHING and name not in known:
            raise ValueError(f"--against compares {', '.join(COMPARED)}, but not {name}")
        if name not in known:
            parse(name)
    if options.against is None and options.quick:
        raise ValueError("--quick needs --against")
    for option in ("engines", "json", "chart", "load") if options.against is not None else ():
        if getattr(options, option):
            raise ValueError(f"--against takes no --{option}")
    for name in options.scripts:
        unchanged.find(name)
    if not 0 < options.scale < math.inf:
        raise ValueError("--scale must be a positive number")
    for engine in options.engines or ():
        if engine not in ENGINES:
            raise ValueError(f"no engine is named {engine!r}; choose from {', '.join(ENGINES)}")
    if not 1 <= options.threads <= machine.usable_cores():
        raise ValueError(f"--threads must be from 1 to {machine.usable_cores()}")
    if options.threads < machine.usable_cores() and sys.platform != "linux":
        raise ValueError("--threads needs Linux, where every engine can be bound to some cores")
    if options.avx2 and machine.vector_unit(avx2=True)[0] != "AVX2":
        raise ValueError("--avx2 needs a processor that has AVX2")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart must end in .svg or .png, unlike {options.chart}")
    for path in options.json, options.markdown, options.chart:
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no such folder")


def claim_machine(settings: Settings) -> None:
    if (load := os.getloadavg()[0]) > machine.usable_cores() / 2:
        print(f"warning: the load average is {load:.1f}, so times may be wrong", file=sys.stderr)
    if settings.threads < machine.usable_cores():
        machine.keep_to_cores(settings.threads)


def compare(options: argparse.Namespace, commit: str, settings: Settings) -> int:
    claim_machine(settings)
    names = [member for name in options.names for member in COMPARED.get(name, [name])]
    if not options.games.is_file() and turns.CHESS.keys() & names:
        print(f"{CHESS} skipped: there is no {options.games}; see --games", file=sys.stderr)
        names = [name for name in names if name not in turns.CHESS]
    effort = regressions.QUICK if options.quick else regressions.THOROUGH
    text, has_lost = regressions.report(names, commit, settings, options.games.resolve(), effort)
    print(text, end="")
    if options.markdown:
        options.markdown.write_text(text, encoding="utf-8")
    return int(has_lost)


def run(names: list[str], scripts: list[str], settings: Settings, games: Path) -> Report:
    claim_machine(settings)
    report = Report(
        machine.describe(settings.threads, settings.avx2),
        {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)},
        machine.peak_flops(settings.threads, settings.avx2),
    )
    members = [member for name in names for member in GROUPS.get(name, [name])]
    for name in members:
        print(name, end=" ", file=sys.stderr, flush=True)
        if name == IMPORTS:
            report.import_times = {name: import_time(name, settings) for name in report.versions}
            print(file=sys.stderr)
        elif name == CHESS:
            report.chess = chess.measure(games, settings) if games.is_file() else []
            print(
                "" if report.chess else f"skipped: there is no {games}; see --games",
                file=sys.stderr,
            )
        elif name == SCRIPTS:
            rows, report.failed_scripts = unchanged.measure(scripts, settings)
            if rows:
                report.studies[unchanged.TITLE] = rows
            print(file=sys.stderr)
        elif name in STUDIES:
            try:
                report.studies[STUDIES[name].TITLE] = STUDIES[name].measure(settings)
                print(file=sys.stderr)
            except BenchmarkError as error:
                print(f"skipped: {error}", file=sys.stderr)
        elif name == KNN:
            report.searches = [neighbors.measure(each, settings) for each in neighbors.PROBLEMS]
            print(file=sys.stderr)
        else:
            report.results.append(measure(name, settings))
            print(tables.times(report.results[-1].ratio), file=sys.stderr)
    return report


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 1 if something failed, or lost to a commit. Targets are only reported."""
    parser = argument_parser()
    options = parser.parse_args(arguments)
    options.names, options.scripts = split_scripts(
        options.names or list(EVERYTHING if options.against is None else COMPARED)
    )
    try:
        check(options)
        commit = options.against is not None and regressions.find_commit(options.against)
        saved = options.load and Report.from_json(options.load.read_text())
    except (ValueError, OSError) as error:
        parser.error(str(error))
    settings = Settings(
        options.threads, options.seconds, options.avx2, options.engines, scale=options.scale
    )
    if commit:
        return compare(options, commit, settings)
    scripts = options.scripts or list(unchanged.SCRIPTS)
    report = saved or run(options.names, scripts, settings, options.games)

    text = tables.markdown(report)
    print(text, end="")
    if options.json:
        options.json.write_text(report.to_json())
    if options.markdown:
        options.markdown.write_text(text, encoding="utf-8")
    if options.chart:
        from benchmarks import chart  # matplotlib is slow to load.

        try:
            chart.draw(report, options.chart)
        except ValueError as error:
            parser.error(str(error))
    failed = any(engine in result.failures for result in report.results for engine in OURS)
    return int(failed or bool(report.failed_scripts))


if __name__ == "__main__":
    sys.exit(main())
