"""Real sample files where there are some, and the command line."""

from pathlib import Path
from typing import NamedTuple

import pytest

import treadle
from treadle.cli import main

SAMPLES = Path(__file__).parents[3] / "shared/data/chess"


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        pytest.skip(f"no chess samples in {SAMPLES}")
    return SAMPLES


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `treadle chess ...` in an empty folder, and checks whether it fails."""

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as ending:
            main(["chess", *map(str, arguments)])
        outcome = Outcome(ending.value.code, *capsys.readouterr())
        assert bool(outcome.status) == fails, outcome
        return outcome

    monkeypatch.chdir(tmp_path)
    threads = treadle.get_num_threads()
    yield run
    treadle.set_num_threads(threads)
