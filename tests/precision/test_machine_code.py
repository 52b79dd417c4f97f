"""Compiled bfloat16 gives NumPy's bits, on every target, with a faulting page after each array."""

from dataclasses import replace

import numpy as np
import pytest

import treadle
from tests.compiler.graphs import RandomGraph, evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.schedule import tuning
from treadle.core import primitives as p

BFLOAT16, FLOAT32 = treadle.bfloat16.numpy, np.dtype(np.float32)
SEEDS = 8
EVEN_SIZES = [1, 2, 4, 6, 7, 16, 18, 32, 34, 66, 130]  # So that most sums can go in pairs.


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float), strict=True)


def assert_compiles_exactly(build, arrays, target):
    inputs = [Node(Input(i, p.TensorType(x.shape, x.dtype))) for i, x in enumerate(arrays)]
    graph = Graph(tuple(x.type for x in inputs), tuple(build(*inputs)), {}, ())
    assert_same(execute(graph, arrays, target), evaluate(graph, arrays))


@pytest.fixture(autouse=True)
def threads():
    before = treadle.get_num_threads()
    yield
    treadle.set_num_threads(before)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", runnable_targets())
def test_random_graphs(name, seed, monkeypatch):
    target = runnable_targets()[name]
    treadle.set_num_threads([1, 3, 7][seed % 3])
    if seed % 4:
        target = replace(target, l1_bytes=1024, l2_bytes=16384)
        monkeypatch.setattr(tuning, "SMALLEST_CHUNK_CYCLES", 20)
        monkeypatch.setattr(tuning, "LONGEST_RUNNING_SUM", 3)
        monkeypatch.setattr(tuning, "SMALL_STEP_CYCLES", 0)
    case = RandomGraph(seed + 10_000 * target.lanes, dtype=BFLOAT16, sizes=EVEN_SIZES)
    assert_same(execute(case.graph, case.inputs, target), evaluate(case.graph, case.inputs))


@pytest.mark.parametrize("name", runnable_targets())
def test_rounding_of_ties_subnormals_infinities_and_nan(name):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    every = (upper[:, None] | lower).view(FLOAT32)

    def there_and_back(x):
        rounded = Node(p.Cast(BFLOAT16), (x,))
        return rounded, Node(p.Cast(FLOAT32), (rounded,))

    assert_compiles_exactly(there_and_back, [every], runnable_targets()[name])


@pytest.mark.parametrize("name", runnable_targets())
def test_a_narrowed_value_alone_in_its_vector_is_stored_narrow(name):
    def narrowed(x):
        return [Node(p.Cast(np.dtype(narrow)), (x,)) for narrow in (BFLOAT16, "i4", "i2", "i1")]

    assert_compiles_exactly(narrowed, [np.arange(17)], runnable_targets()[name])


def test_arithmetic_on_every_value():
    every = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16)
    others = np.random.default_rng(0).permutation(every)

    def results(x, y):
        pairs = p.Add(), p.Subtract(), p.Multiply(), p.Divide(), p.Maximum(), p.Less(), p.Equal()
        singles = p.Negate(), p.Abs(), p.Sqrt(), p.Floor(), p.Round(), p.Cast(np.dtype(bool))
        return [Node(each, (x, y)) for each in pairs] + [Node(each, (x,)) for each in singles]

    assert_compiles_exactly(results, [every, others], None)
