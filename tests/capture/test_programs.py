"""Generated programs give the same results on NumPy alone, deferred, and under `compile`."""

import math

import pytest

import treadle
from tests.capture import programs
from tests.capture.replay import assert_same
from treadle.compiler import compiled

pytestmark = pytest.mark.filterwarnings("ignore::treadle.compiler.compiled.RetraceWarning")


@pytest.mark.parametrize("seed", range(60))
def test_the_three_ways_agree(seed, monkeypatch):
    is_native = seed % 4 == 0  # The others stay in the interpreter, which is quicker to start.
    if not is_native:
        monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)
    threshold, runs = treadle.get_hot_threshold(), []
    try:
        for calls, prepare in (
            (math.inf, None),
            (2 if is_native else 30, None),
            (100, treadle.compile),
        ):
            treadle.set_hot_threshold(calls)
            runs.append(programs.run(seed, prepare or (lambda step: step)))
    finally:
        treadle.set_hot_threshold(threshold)
    for run in runs[1:]:
        assert_same(run, runs[0])
