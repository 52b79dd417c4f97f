"""The verdicts of `--against`, and the processes that take turns."""

import pytest

from benchmarks import turns
from benchmarks.measure import ROOT, Settings
from benchmarks.regressions import QUICK, THOROUGH, NotAtCommit, Timed, Trial, compare, run_trial


def trials(steps, first_call=1):
    return iter([Trial(Timed(1, x, x), Timed(1, first_call, first_call)) for x in steps]).__next__


@pytest.mark.parametrize(
    ("effort", "steps", "losses"),
    [
        (QUICK, [1.04], []),
        (QUICK, [1.5, 1, 0.99], []),
        (QUICK, [1.1, 1.1, 0.7, 1.1, 1], ["step"]),
        (THOROUGH, [1.3, 1.3, 1, 1, 1], []),
        (THOROUGH, [1, *[1.08] * 8], ["step"]),
    ],
)
def test_only_a_loss_that_persists_is_flagged(effort, steps, losses):
    found = compare(trials(steps), effort)
    assert (found.losses, len(found.trials)) == (losses, len(steps))


def test_a_slower_first_call_is_flagged():
    assert compare(trials([1] * 5, first_call=1.3), QUICK).losses == ["first call"]


def test_disturbed_first_calls_are_not_flagged():
    taken = iter([Trial(Timed(1, 1, 1), Timed(1, x, x)) for x in (2, 1.5, 1.1)])
    assert compare(taken.__next__, QUICK).losses == []


def test_each_side_runs_its_own_source(tmp_path):
    now = turns.Job("tiny_inference", str(ROOT / "src"), 1, "", str(tmp_path))
    assert min(min(each) for each in run_trial(now, now, Settings(1, 0), seconds=0)) > 0

    (tmp_path / "treadle.py").write_text("raise ImportError('an older treadle')")
    with pytest.raises(NotAtCommit, match="an older treadle"):
        run_trial(now._replace(source=str(tmp_path)), now, Settings(1, 0), seconds=0)
