"""Runs one program at many sizes, deferred and with NumPy alone, with NaN in all padding."""

import contextlib
import math

import numpy as np

import treadle
from tests.capture.replay import assert_same, snapshot
from treadle.compiler.capture import running
from treadle.core.kinds import is_float


@contextlib.contextmanager
def hot_threshold(calls):
    before = treadle.get_hot_threshold()
    treadle.set_hot_threshold(calls)
    try:
        yield
    finally:
        treadle.set_hot_threshold(before)


class PaddedRuns(list):
    """The bucket of each padded run. Before each, it spoils what the last one left behind."""

    def __init__(self, monkeypatch):
        run = running.SizedRunner._run_padded

        def poisoned(runner, arrays):
            self.append(runner._bucket)
            for array in runner._bucket.staging.values():
                array[...] = np.nan if is_float(array.dtype) else len(self) % 2 * 99
            run(runner, arrays)

        monkeypatch.setattr(running.SizedRunner, "_run_padded", poisoned)

    @property
    def programs(self):
        return {bucket for bucket in self if bucket.runner.is_native}


def assert_same_as_numpy(program, threshold):
    """`program` is a generator function. Returns what it yields."""
    runs = []
    for calls in (math.inf, threshold):
        with hot_threshold(calls):
            treadle.manual_seed(0)
            runs.append([snapshot(seen) for seen in program()])
    assert runs[0]
    assert_same(runs[1], runs[0])
    return runs[1]
