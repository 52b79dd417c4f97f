"""Timing whole scripts under both libraries."""

import math

import pytest

from benchmarks import unchanged
from benchmarks.__main__ import main, split_scripts
from benchmarks.measure import BenchmarkError, Settings

SHORT = Settings(threads=1, seconds=0, scale=0.001)


def test_every_script_is_listed():
    listed = {script.path for script in unchanged.SCRIPTS.values()}
    assert listed == set(unchanged.FOLDER.glob("*.py"))


def test_a_script_runs_on_treadle():
    outcome = unchanged.run(unchanged.find("heat_equation"), "treadle", SHORT)
    assert outcome.seconds > 0 and 0 < outcome.merit < 10


def test_a_script_gets_the_library_its_neighbours_and_an_empty_cache(tmp_path):
    (tmp_path / "neighbour.py").write_text("ANSWER = -2.5e-7")
    (tmp_path / "mine.py").write_text(
        "import os, sys, torch, neighbour\n"
        "assert torch.Tensor.__module__.startswith('treadle') and len(sys.argv) == 1\n"
        "assert os.environ['BENCHMARK_SCALE'] == '0.001'\n"
        "assert not os.listdir(os.environ['TREADLE_CACHE_DIR'])\n"
        "print('epoch 3: error', neighbour.ANSWER, end='')\n"
        "sys.exit(0)\n"
    )
    script = unchanged.find(str(tmp_path / "mine.py"))
    assert unchanged.run(script, "treadle", SHORT).merit == -2.5e-7


def test_means_leave_out_a_script_that_disagrees(monkeypatch):
    ours = {"supervised": 1, "on_policy": 4, "padded_rnn": 16, "graph_net": 1}

    def run(script, library, settings):
        if library == "PyTorch":
            return unchanged.Outcome(8, 8, 0.9)
        name = script.path.stem
        return unchanged.Outcome(ours[name], 1, 0.5 if name == "graph_net" else 0.9)

    monkeypatch.setattr(unchanged, "run", run)
    rows, failures = unchanged.measure(list(ours), Settings(threads=1, seconds=0))
    assert [row["Ratio"] for row in rows] == ["8.00x", "2.00x", "0.50x", "4.00x", "2.00x"]
    assert list(failures) == ["graph_net"]


@pytest.mark.parametrize("merit", [math.nan, None])
def test_a_missing_figure_of_merit_is_refused(merit):
    with pytest.raises(BenchmarkError, match="figure of merit"):
        unchanged.check_merit(unchanged.find("supervised"), merit, 0.9, scale=0.1)


def test_scripts_follow_their_word():
    words = ["tiny", "scripts", "graph_net", "mine.py", "knn"]
    assert split_scripts(words) == (["tiny", "scripts", "knn"], ["graph_net", "mine.py"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["scripts", "lost.py"], "there is no script 'lost.py'"), (["--scale", "0"], "--scale must")],
)
def test_mistakes_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
