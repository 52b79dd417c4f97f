"""Machine code gives what NumPy gives, on any graph, vector width and number of threads."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.graphs import RandomGraph, evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.graph.simplify import simplify
from treadle.compiler.schedule import tuning


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(100))
def test_simplifying_keeps_the_values(seed):
    case = RandomGraph(seed)
    assert_same(evaluate(simplify(case.graph), case.inputs), evaluate(case.graph, case.inputs))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("name", runnable_targets())
def test_machine_code_agrees_with_numpy(name, count, seed, monkeypatch, use_threads):
    target = runnable_targets()[name]
    use_threads(count)
    if seed % 4:
        # Tiny caches and free threads make small graphs take the paths of large ones.
        target = replace(target, l1_bytes=1024, l2_bytes=16384)
        monkeypatch.setattr(tuning, "SMALLEST_CHUNK_CYCLES", 20)
        monkeypatch.setattr(tuning, "LONGEST_RUNNING_SUM", 3)
        monkeypatch.setattr(tuning, "SMALL_STEP_CYCLES", 0)
    case = RandomGraph(seed + 1000 * count + 10_000 * target.lanes)
    assert_same(execute(case.graph, case.inputs, target), evaluate(case.graph, case.inputs))
