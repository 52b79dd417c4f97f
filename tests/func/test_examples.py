"""The examples of the transforms, and the benchmark's step against JAX's."""

import importlib.util

import pytest

from benchmarks.measure import Settings, run_python
from tests.examples.test_examples import last_number_after, run  # noqa: F401

# ruff: noqa: F811


def test_ensemble(run, tmp_path):
    output = run("ensemble", tmp_path / "ensemble.png")
    assert last_number_after("elsewhere", output) > 3 * last_number_after("near the data", output)
    assert (tmp_path / "ensemble.png").read_bytes().startswith(b"\x89PNG")


def test_per_sample_gradients(run):
    assert last_number_after("gradients find", run("per_sample_gradients")) >= 26


def test_oscillator(run):
    assert last_number_after("exact solution", run("oscillator")) < 0.01


@pytest.mark.skipif(not importlib.util.find_spec("optax"), reason="needs JAX and Optax")
def test_the_benchmark_trains_the_same_ensemble_in_both_libraries():
    options = ["--networks", "3", "--widths", "4", "2", "--seconds", "0.01"]
    output = run_python(["-m", "benchmarks.ensemble", *options], Settings(1, 0))
    assert output.startswith("3 networks of 4-2 at batch 32: treadle ")
