"""Times the working tree against a commit, and flags each benchmark that has become slower.

Both sides run the working tree's benchmarks, each in a process of its own with an empty cache. The
two take short turns, so that a drift in the machine's speed slows both. A process can also be
unlucky for its whole life, in where its arrays lie. So a trial is a fresh pair of processes, and a
benchmark that seems to have lost gets more trials before it is flagged.
"""

import compileall
import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks import turns
from benchmarks.measure import ROOT, BenchmarkError, Settings, environment, failure
from benchmarks.tables import Row, duration, table

STEP_TOLERANCE = 1.05
FIRST_CALL_TOLERANCE = 1.2  # A process has only one first call, so it is the noisier.
FEWEST_TURNS = 4


class Effort(NamedTuple):
    fewest_trials: int
    most_trials: int
    seconds: float  # Of turns, in a trial.


THOROUGH, QUICK = Effort(3, 9, 1.0), Effort(1, 5, 0.4)


class Timed(NamedTuple):
    """A time at the commit, that in the working tree, and how many times as long the latter is."""

    before: float
    after: float
    ratio: float


class Trial(NamedTuple):
    step: Timed
    first_call: Timed


class NotAtCommit(BenchmarkError):
    """A benchmark cannot run at the commit, which may be older than what it uses."""


@dataclass
class Comparison:
    trials: list[Trial]

    @property
    def summary(self) -> Trial:
        """The median step. First calls take no turns, so each side's least disturbed one counts."""
        steps, first_calls = zip(*self.trials)
        before, after, _ = map(min, zip(*first_calls))
        step = Timed(*map(statistics.median, zip(*steps)))
        return Trial(step, Timed(before, after, after / before))

    @property
    def losses(self) -> list[str]:
        step, first_call = self.summary
        is_lost = {
            "step": step.ratio > STEP_TOLERANCE,
            "first call": first_call.ratio > FIRST_CALL_TOLERANCE,
        }
        return [name for name in is_lost if is_lost[name]]


def compare(trial: Callable[[], Trial], effort: Effort) -> Comparison:
    """Takes the fewest trials, and then more for as long as they show a loss."""
    found = Comparison([trial() for _ in range(effort.fewest_trials)])
    while found.losses and len(found.trials) < effort.most_trials:
        found.trials += trial(), trial()
    return found


def find_commit(name: str) -> str:
    """The short hash. With no name: `HEAD` if the source has been edited since, else its parent."""
    name = name or ("HEAD" if _git("status", "--porcelain", "src") else "HEAD~")
    revision = ["--verify", "--short", "--end-of-options", name + "^{commit}"]
    try:
        return _git("rev-parse", *revision).decode().strip()
    except ValueError:
        raise ValueError(f"this repository has no commit named {name!r}") from None


def _git(*arguments: str) -> bytes:
    process = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if process.returncode != 0:
        raise ValueError(process.stderr.decode(errors="replace").strip())
    return process.stdout


@contextlib.contextmanager
def _started(
    job: turns.Job, settings: Settings, error: type[BenchmarkError]
) -> Iterator[tuple[float, Callable[[], float]]]:
    """The time of a new process's first call, and a function that gives the process a turn."""
    with (
        tempfile.TemporaryDirectory(dir=job.folder) as cache,
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-m", turns.__name__, json.dumps(job)],
            cwd=ROOT,
            env=environment(settings, PYTHONPATH=job.source, TREADLE_CACHE_DIR=cache),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        ) as process,
    ):

        def answer() -> float:
            if line := process.stdout.readline():
                return json.loads(line)
            status = process.wait()
            errors.seek(0)
            raise error(failure(errors.read(), status))

        def turn() -> float:
            with contextlib.suppress(BrokenPipeError):  # `answer` says why.
                process.stdin.write(b"\n")
            return answer()

        yield answer(), turn


def run_trial(before: turns.Job, after: turns.Job, settings: Settings, seconds: float) -> Trial:
    with (
        _started(after, settings, BenchmarkError) as (new_call, new_turn),
        _started(before, settings, NotAtCommit) as (old_call, old_turn),
    ):
        pairs, deadline = [], perf_counter() + seconds
        while len(pairs) < FEWEST_TURNS or perf_counter() < deadline:
            pairs.append((old_turn(), new_turn()))
            pairs.append((new_turn(), old_turn())[::-1])  # Neither side always goes first.
    step = (statistics.median(each) for each in zip(*((old, new, new / old) for old, new in pairs)))
    return Trial(Timed(*step), Timed(old_call, new_call, new_call / old_call))


def report(
    names: list[str], commit: str, settings: Settings, games: Path, effort: Effort
) -> tuple[str, bool]:
    """The results as Markdown, and whether any benchmark has lost or fails in the working tree."""
    rows, reasons, flagged = [], [], []
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        with zipfile.ZipFile(io.BytesIO(_git("archive", "--format=zip", commit, "src"))) as archive:
            archive.extractall(folder)
        sources = [str(Path(root, "src")) for root in (folder, ROOT)]
        for source in sources:  # Or one side's first call would include making bytecode.
            compileall.compile_dir(source, quiet=2)
        for name in names:
            print(name, end=" ", file=sys.stderr, flush=True)
            jobs = [turns.Job(name, x, settings.threads, str(games), folder) for x in sources]
            trial = partial(run_trial, *jobs, settings, effort.seconds)
            try:
                if name in turns.CHESS:
                    trial()  # numba compiles the decoders once, and keeps them beside the source.
                found = compare(trial, effort)
            except BenchmarkError as error:
                is_new = isinstance(error, NotAtCommit)
                reasons.append(f"- {name} fails {f'at {commit}' if is_new else 'now'}: {error}")
                flagged += [] if is_new else [name]
                print("fails", file=sys.stderr)
            else:
                rows.append(_row(name, commit, found))
                flagged += [name] if found.losses else []
                print(rows[-1]["Change"], file=sys.stderr)
    verdict = f"Lost against {commit}: {', '.join(flagged) or 'none'}."
    blocks = [table(rows) if rows else "", "\n".join(reasons), verdict]
    return "\n\n".join(filter(None, blocks)) + "\n", bool(flagged)


def _row(name: str, commit: str, found: Comparison) -> Row:
    step, first_call = found.summary
    ratios = [trial.step.ratio for trial in found.trials]
    return {
        "Benchmark": name,
        f"Step at {commit}": duration(step.before),
        "Step now": duration(step.after),
        "Change": f"{step.ratio - 1:+.1%}",
        "Range": f"{min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%}" if len(ratios) > 1 else "",
        "Trials": str(len(ratios)),
        "First call now": duration(first_call.after),
        "Its change": f"{first_call.ratio - 1:+.0%}",
        "Lost": " and ".join(found.losses),
    }
