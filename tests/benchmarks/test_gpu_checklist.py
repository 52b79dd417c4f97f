"""The checklist goes on after a step that fails or hangs, and its rounds fit their time."""

import sys
from pathlib import Path

import pytest

from benchmarks import gpu_checklist
from benchmarks.gpu_checklist import Step


def test_each_round_takes_under_ten_minutes(monkeypatch):
    monkeypatch.setattr("benchmarks.machine.usable_cores", lambda: 16)
    for steps in gpu_checklist.rounds(Path("games.binpack")).values():
        assert gpu_checklist.PROBE.seconds + sum(step.seconds for step in steps) < 600
        paths = [word for step in steps for word in step.command if word.startswith("tests/")]
        assert all((gpu_checklist.ROOT / path).exists() for path in paths)


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize(
    ("seconds", "command", "outcome"),
    [
        (60, [sys.executable, "-c", "print('done')"], "passed"),
        (60, [sys.executable, "-c", "raise SystemExit(3)"], "failed"),
        (0, [sys.executable, "-c", "import time; time.sleep(60)"], "timed out"),
        (60, ["no-such-sanitizer"], "found no no-such-sanitizer"),
    ],
)
def test_a_step_reports_how_it_ended(seconds, command, outcome, tmp_path, capsys):
    assert gpu_checklist.run(Step("step", seconds, command), tmp_path) == (outcome == "passed")
    assert f"== step: {outcome} after" in capsys.readouterr().out
    assert (tmp_path / "step.log").read_text().strip() == ("done" if outcome == "passed" else "")
