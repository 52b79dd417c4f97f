"""The benchmarks' bookkeeping, and that their models train alike in both libraries."""

import numpy as np
import pytest

from benchmarks import chess, machine, neighbors, small_calls, tables, undecorated
from benchmarks.__main__ import main
from benchmarks.catalogue import CATALOGUE, parse
from benchmarks.engines import OURS, start
from benchmarks.measure import BenchmarkError, Settings, check_changes, check_outputs
from benchmarks.results import Report, Result, Timing

SMALLER = {
    "wide": "batch=9,inputs=50,hidden=70",
    "nnue128": "batch=33,hidden=20",
    "nnue1024": "batch=5,hidden=130",
    "fm": "batch=33,rows=500",
    "lenet": "batch=3,side=19",
    "gpt": "batch=2,depth=1,width=12,positions=7",
    "pinn": "batch=33,depth=2",
    "forecaster": "steps=3",
    "neural_ode": "steps=2",
    "heartbeat": "batch=5",
    "diffusion": "blocks=1",
    "flow": "layers=2",
    "residual": "batch=5,blocks=1",
    "segmentation": "batch=2,side=8",
    "tagger": "length=3",
}


def first_steps(run):
    return np.ravel([run.read(run.step(*batch)) for batch in run.batches])


@pytest.mark.parametrize("engine", OURS)
@pytest.mark.parametrize("name", CATALOGUE)
def test_treadle_trains_as_pytorch_does(name, engine):
    workload = parse(f"{name}:{SMALLER.get(name, '')}")
    reference = start("pytorch", workload)
    initial = {key: array.copy() for key, array in reference.weights().items()}
    run = start(engine, workload, initial)
    check_outputs(first_steps(run), first_steps(reference))
    check_changes(initial, run.weights(), reference.weights())


@pytest.mark.parametrize("name", ["mnist", "nnue128"])
def test_mixed_precision_trains_as_pytorchs_does(name):
    workload = parse(f"{name}:{SMALLER.get(name, '')}")
    workload.is_mixed = True
    reference = start("pytorch", workload)
    initial = {key: array.copy() for key, array in reference.weights().items()}
    run = start("treadle", workload, initial)
    check_outputs(first_steps(run), first_steps(reference), is_mixed=True)
    check_changes(initial, run.weights(), reference.weights(), is_mixed=True)


@pytest.mark.parametrize("loss", [1.001, np.nan])
def test_another_loss_is_refused(loss):
    with pytest.raises(BenchmarkError, match="first steps"):
        check_outputs([2, loss], [2, 1])


@pytest.mark.parametrize("trained", [1, 1.0009, np.nan])
def test_another_weight_change_is_refused(trained):
    with pytest.raises(BenchmarkError, match="bias"):
        check_changes(*({"bias": np.full(3, value)} for value in (1.0, trained, 1.001)))


def test_knn_is_timed_and_saved():
    problem = neighbors.Problem("manhattan", points=50, queries=4, features=3)
    search = neighbors.measure(problem, Settings(threads=1, seconds=0))
    report = Report.from_json(Report("a machine", {}, 1, searches=[search]).to_json())
    assert report.searches == [search]
    assert "| manhattan: 50 x 3 float32, queries=4, k=10 |" in tables.markdown(report)


@pytest.mark.skipif(not chess.GAMES.is_file(), reason=f"needs {chess.GAMES}")
def test_chess_is_timed_and_saved():
    rows = chess.measure(chess.GAMES, Settings(threads=1, seconds=0), ["width 128"])
    report = Report.from_json(Report("a machine", {}, 1, chess=rows).to_json())
    assert report.chess == rows and [row.format for row in rows] == [*chess.FORMATS]
    assert tables.markdown(report).count("% |") == 3


def test_a_step_is_timed_with_and_without_the_decorator():
    (row,) = undecorated.measure(Settings(threads=1, seconds=0), ("tabular:batch=5,hidden=8",))
    assert row["Calls"] == "10"  # Three layers, two activations, the loss, and four around it.
    assert row["Undecorated"].endswith("s") and row["Decorated"].endswith("s")


@pytest.mark.parametrize("name", small_calls.CALLS)
def test_a_small_call_gives_what_pytorch_does(name, monkeypatch):
    monkeypatch.setattr(small_calls, "CALLS_PER_TIMING", 2)
    check_outputs(*(small_calls.time_call(name, each, 0)[1] for each in small_calls.LIBRARIES))


def test_the_peak_is_measured(monkeypatch):
    monkeypatch.setattr(machine, "ROUNDS", 1000)
    assert 0 < machine.peak_flops(threads=1, avx2=False) < np.inf


def test_sizes_can_be_changed():
    assert parse("tabular:batch=1000,hidden=100").widths == [54, 100, 50, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tinny"], "no benchmark is named"),
        (["tiny:width=3"], "has no size 'width'"),
        (["tiny:batch=0"], "positive whole number"),
        (["--engines", "jaxx"], "no engine is named"),
        (["--threads", "0"], "--threads must be"),
        (["--chart", "speed.txt"], "must end in"),
        (["--quick"], "needs --against"),
        (["knn", "--against"], "but not knn"),
        (["--against", "no-such-commit"], "no commit named"),
    ],
)
def test_mistakes_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_saved_report_shows_ratios_misses_and_failures(tmp_path, capsys):
    steps = {"treadle": 1e-5, "pytorch": 3e-4, "jax": 4e-5}
    timings = {engine: Timing(step, 0.5, 10**8) for engine, step in steps.items()}
    result = Result("tiny", "workloads", 5, 10**6, timings, {"torch.compile": "no compiler"})
    saved = tmp_path / "results.json"
    saved.write_text(Report("a machine", {}, 4e11, [result]).to_json())

    assert main(["--load", str(saved)]) == 0
    text = capsys.readouterr().out
    row = next(line for line in text.splitlines() if line.startswith("| tiny"))
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["tiny", "10 µs", "300 µs", "fails", "40 µs", "4.00x", "missed 5x", "25%"]
    assert "no compiler" in text


def test_a_time_that_rounds_up_changes_unit():
    assert tables.duration(999.7e-6) == "1 ms"
