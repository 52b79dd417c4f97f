"""Products whose rows each pick a matrix run a matrix at a time, and give the same results."""

import random

import numpy as np
import pytest

from tests.compiler.graphs import evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.cpu.templates import Groups
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.pipeline import CpuPipeline
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType


def experts(rows, matrices, outputs, inputs, picks, dtype="f4"):
    """A layer's result and both of its gradients, on small integers so that sums are exact."""
    numbers = np.random.default_rng(rows)
    shapes = (rows, inputs), (matrices, outputs, inputs), (rows, outputs)
    arrays = [numbers.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    arrays.append(numbers.choice(picks, rows))
    types = tuple(TensorType(x.shape, x.dtype) for x in arrays)
    x, weights, gradient, choice = (Node(Input(*each)) for each in enumerate(types))
    picked = Node(p.Gather(), (weights, choice))
    outer = Node(p.Contract((0, 1), (0, 2), (0, 1, 2)), (gradient, x))
    results = (
        Node(p.Contract((0, 2), (0, 1, 2), (0, 1)), (x, picked)),
        Node(p.Contract((0, 1), (0, 1, 2), (0, 2)), (gradient, picked)),
        Node(p.Scatter(Combine.ADD), (weights, choice, outer)),
    )
    return Graph(types, results, {}, ()), arrays


def groups_in(graph, target, threads):
    return sum(
        isinstance(x.form, Groups) for x in CpuPipeline(graph, target, threads).link().kernels
    )


@pytest.mark.parametrize("name", runnable_targets())
def test_all_three_products_of_a_layer_are_grouped(name):
    graph, _ = experts(4096, 8, 16, 512, range(8))
    assert groups_in(graph, runnable_targets()[name], threads=2) == 3


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", runnable_targets())
def test_any_sizes_of_groups_agree_with_numpy(name, seed, use_threads):
    target = runnable_targets()[name]
    choose = random.Random(seed + 100 * target.lanes)
    matrices, threads = choose.choice([2, 3, 8]), choose.choice([1, 3])
    # Every matrix, only one, and some that do not exist.
    picks = [range(matrices), [matrices - 1], [-1, *range(matrices + 1)], range(matrices)][seed % 4]
    sizes = (
        choose.choice([61, 128, 203]),
        matrices,
        choose.choice([16, 19]),
        choose.choice([200, 777]),
    )
    graph, arrays = experts(*sizes, picks, choose.choice(["f4", "f4", "f8"]))
    use_threads(threads)
    assert groups_in(graph, target, threads)
    for ours, theirs in zip(execute(graph, arrays, target), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
