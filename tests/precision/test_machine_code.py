"""Compiled bfloat16 gives NumPy's bits, on every target, with a faulting page after each array."""

from dataclasses import replace

import numpy as np
import pytest

import treadle
from tests.compiler import test_arm
from tests.compiler.graphs import RandomGraph, evaluate, execute
from treadle.compiler.cpu import jit
from treadle.compiler.cpu.target import Target, runnable_targets
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.pipeline import CpuPipeline
from treadle.compiler.schedule import tuning
from treadle.core import primitives as p

BFLOAT16, FLOAT32 = treadle.bfloat16.numpy, np.dtype(np.float32)
SEEDS = 6
SIZES = [1, 2, 4, 6, 7, 16, 18, 31, 32, 34, 37, 66, 130, 131]  # Most sums can go in pairs.


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float), strict=True)


def assert_compiles_exactly(build, arrays, target):
    inputs = [Node(Input(i, p.TensorType(x.shape, x.dtype))) for i, x in enumerate(arrays)]
    graph = Graph(tuple(x.type for x in inputs), tuple(build(*inputs)), {}, ())
    assert_same(execute(graph, arrays, target), evaluate(graph, arrays))


def take_paths_of_large_graphs(target, monkeypatch):
    monkeypatch.setattr(tuning, "SMALLEST_CHUNK_CYCLES", 20)
    monkeypatch.setattr(tuning, "LONGEST_RUNNING_SUM", 3)
    monkeypatch.setattr(tuning, "SMALL_STEP_CYCLES", 0)
    return replace(target, l1_bytes=1024, l2_bytes=16384)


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
        target = take_paths_of_large_graphs(target, monkeypatch)
    case = RandomGraph(seed + 10_000 * target.lanes, dtype=BFLOAT16, sizes=SIZES)
    assert_same(execute(case.graph, case.inputs, target), evaluate(case.graph, case.inputs))


class RandomProducts(RandomGraph):
    """Mostly contractions, of operands in every layout."""

    try_a = try_b = try_c = try_d = try_e = try_f = try_g = try_h = RandomGraph.try_contract
    try_i = try_j = RandomGraph.try_permute


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_products_in_pairs(seed, monkeypatch):
    """Without the instruction, each pair is taken apart again, so this runs on any processor."""
    target = next(iter(runnable_targets().values()))
    monkeypatch.setattr(Target, "pair_instruction", target.pair_instruction or "none")
    treadle.set_num_threads([1, 3, 7][seed % 3])
    if seed % 4:
        target = take_paths_of_large_graphs(target, monkeypatch)
    case = RandomProducts(seed, steps=8, dtype=BFLOAT16, sizes=SIZES)
    assert_same(execute(case.graph, case.inputs, target), evaluate(case.graph, case.inputs))


@pytest.mark.parametrize("rows", [33, 98, 257])
def test_sums_of_odd_lengths_and_over_odd_tiles(rows, monkeypatch):
    target = take_paths_of_large_graphs(next(iter(runnable_targets().values())), monkeypatch)
    monkeypatch.setattr(Target, "pair_instruction", target.pair_instruction or "none")
    treadle.set_num_threads(2)
    rng = np.random.default_rng(rows)
    arrays = [rng.integers(-1, 2, shape).astype(BFLOAT16) for shape in ((rows, 31), (31, 5))]

    def layer_and_gradient(x, weight):
        hidden = Node(p.Contract((0, 1), (1, 2), (0, 2)), (x, weight))
        return [Node(p.Contract((0, 1), (0, 2), (1, 2)), (x, hidden))]

    assert_compiles_exactly(layer_and_gradient, arrays, target)


@pytest.mark.parametrize("instruction", ["vdpbf16ps", "bfdot"])
def test_a_product_uses_the_instruction(instruction, tmp_path, monkeypatch):
    x86 = Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bf16", lanes=16, registers=32)
    target = replace(test_arm.ARM, features="+neon,+bf16") if instruction == "bfdot" else x86
    arrays = [*np.random.default_rng(0).integers(-3, 4, (2, 38, 38)).astype(BFLOAT16)]
    x, y = (Node(Input(i, p.TensorType((38, 38), BFLOAT16))) for i in range(2))
    products = [Node(p.Contract((0, 1), right, (0, 2)), (x, y)) for right in ((1, 2), (2, 1))]
    graph = Graph((x.type, y.type), tuple(products), {}, ())
    linker = CpuPipeline(graph, target, 2).link()
    assert instruction in jit.assembly(linker.source(linker.kernels), target)
    if instruction == "bfdot" and not test_arm.needs_emulator.args[0]:
        monkeypatch.setattr(test_arm, "ARM", target)
        assert_same(test_arm.emulate(graph, arrays, tmp_path), evaluate(graph, arrays))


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
