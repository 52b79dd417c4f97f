"""A value is the same number wherever it is used. Only a contraction fuses its products."""

import random

import numpy as np
import pytest

from tests.compiler.graphs import evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.graph import Graph, Input, Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType

ARITHMETIC = [p.Multiply(), p.Multiply(), p.Add(), p.Subtract(), p.Divide()]


def inputs_for(numbers, dtype, *shapes):
    arrays = [numbers.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays, [Node(Input(i, TensorType(x.shape, x.dtype))) for i, x in enumerate(arrays)]


def graph_of(inputs, outputs):
    return Graph(tuple(x.type for x in inputs), tuple(outputs), {}, ())


def exact_case(seed):
    """Operations that IEEE 754 rounds in one way only, and sums of two terms, which commute."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype = choose.choice(["f4", "f4", "f8"])
    shape = choose.choice([1, 3, 17, 67]), 2, choose.choice([1, 5, 37])
    arrays, inputs = inputs_for(numbers, dtype, shape, shape, shape[-1:], ())
    pool = [*inputs, Node(p.Constant(np.array(0.37, dtype)))]
    for _ in range(12):
        x, y = choose.choice(pool[-3:] + pool[:1]), choose.choice(pool)
        pool.append(Node(choose.choice(ARITHMETIC), (x, y)))
        if pool[-1].shape == shape and choose.random() < 0.4:
            reductions = [p.Reduce(Combine.ADD, (1,)), p.Reduce(Combine.MIN, (0, 2))]
            reduced = Node(choose.choice(reductions), (pool[-1],))
            pool.append(Node(p.Subtract(), (pool[-1], reduced)))
    return graph_of(inputs, pool[-3:]), arrays


def recomputed_case(seed):
    """`y - y.min()`, whose least element is zero however `y` is approximated."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    arrays, inputs = inputs_for(numbers, "f4", *[(choose.choice([2, 50, 131]),)] * 2)
    y = Node(p.Multiply(), tuple(inputs))
    for _ in range(choose.randint(0, 2)):
        y = Node(choose.choice([p.Tanh(), p.Sin(), p.Erf(), p.Negate()]), (y,))
        y = Node(p.Multiply(), (y, choose.choice(inputs)))
    gaps = Node(p.Subtract(), (y, Node(p.Reduce(Combine.MIN, (0,)), (y,))))
    return graph_of(inputs, [gaps]), arrays


def assert_rounds_as_numpy(run, seed):
    graph, arrays = exact_case(seed)
    for ours, theirs in zip(run(graph, arrays), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert run(*recomputed_case(seed))[0].min() == 0


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", runnable_targets())
def test_each_operation_is_rounded(name, seed):
    target = runnable_targets()[name]
    assert_rounds_as_numpy(lambda *case: execute(*case, target), seed + 100 * target.lanes)


@pytest.mark.parametrize("name", sorted(runnable_targets().keys() - {"baseline"}))
def test_a_contraction_rounds_only_its_sum(name):
    """The two products cancel, unless one of them keeps its last bits."""
    near_one = np.float32(1 + 2**-12)
    arrays = [np.full((40, 2), near_one), np.full((2, 40), near_one) * np.float32([[1], [-1]])]
    inputs = [Node(Input(i, TensorType(x.shape, x.dtype))) for i, x in enumerate(arrays)]
    product = Node(p.Contract((0, 1), (1, 2), (0, 2)), tuple(inputs))
    found = execute(graph_of(inputs, [product]), arrays, runnable_targets()[name])[0]
    np.testing.assert_array_equal(abs(found), 2**-24)
