"""One padded program gives what NumPy gives, on any graph and at every size up to its capacity."""

import itertools
import math

import numpy as np
import pytest

from tests.compiler.graphs import RandomGraph, evaluate, fenced
from treadle.compiler.cpu.program import Program
from treadle.compiler.graph import Input, Node
from treadle.compiler.graph.padding import specialized
from treadle.compiler.graph.padding_rules import padded
from treadle.compiler.graph.verify import VerificationError, verify_graph
from treadle.core import primitives as p
from treadle.core.kinds import is_float
from treadle.core.primitives import TensorType
from treadle.core.sizes import Assumptions, Symbol, SymbolicInt, sliced, span, substitute
from treadle.core.sizes.assumptions import Relation

ROWS, LENGTH = Symbol(0, 0), Symbol(0, 1)
TRACED, CAPACITIES = {ROWS: 19, LENGTH: 11}, {ROWS: 24, LENGTH: 16}
SIZES = list(itertools.product([0, 1, 2, 7, 23, 24], [1, 3, 13, 16]))


class RandomSizedGraph(RandomGraph):
    """About half of its axes have one of two sizes that vary."""

    def __init__(self, seed):
        self.assumptions = assumptions = Assumptions()
        self.symbols = [SymbolicInt(assumptions.declare(*x), assumptions) for x in TRACED.items()]
        self.ranges = []
        super().__init__(seed)

    def size(self):
        return self.random.choice([*self.symbols * 2, 1, 2, 3, 5, 16])

    def input(self, shape, dtype=None, low=-2, high=3):
        self.ranges.append((low, high))
        type_ = TensorType(shape, np.dtype(dtype or self.dtype))
        self.input_nodes.append(Node(Input(len(self.input_nodes), type_)))
        return self.input_nodes[-1]

    def values(self, sizes):
        return [
            self.numbers.integers(*substitute((*bounds, x.shape), sizes)).astype(x.dtype)
            for x, bounds in zip(self.input_nodes, self.ranges)
        ]

    def try_reshape(self, x):
        shape = self.random.sample(x.shape, len(x.shape))
        cut = self.random.randint(0, len(shape))
        return Node(p.Reshape((math.prod(shape[:cut]), *shape[cut:])), (x,))

    def try_unwindow(self, x):
        return super().try_unwindow(x) if x.shape and type(x.shape[-1]) is int else None

    def fits(self, sizes):
        """Whether the graph is well formed at these sizes. A slice, for example, may not fit."""
        equalities = [x for x in self.assumptions.guards if x.relation is Relation.EQUAL]
        shapes = [x.shape for x in self.graph.nodes + self.input_nodes]
        if any(size < 0 for shape in substitute(shapes, sizes) for size in shape):
            return False
        try:
            verify_graph(specialized(self.graph, sizes))
        except (VerificationError, ValueError):
            return False
        return all(guard.holds(sizes) for guard in equalities)

    def slice(self, x):
        def part(size):
            bounds = [None, None, 1, -1, size // 2, -2]
            key = slice(*self.random.sample(bounds, 2), self.random.choice([1, 1, 2]))
            key = slice(None) if self.random.random() < 0.4 else key
            is_reversed = self.random.random() < 0.1
            return span(size - 1, size, -1) if is_reversed else sliced(size, key)

        return p.Slice(tuple(map(part, x.shape)))


def run_padded(program, graph, values, inputs, expected):
    """The outputs and then the inputs, cut down to their true sizes."""
    arrays = [fenced(*type_) for type_ in (*graph.inputs, *(x.type for x in graph.outputs))]
    for array, true in zip(arrays, [*inputs, *map(np.array, values)]):
        array[...] = np.nan if is_float(array.dtype) else 1
        array[(*map(slice, true.shape), ...)] = true
    program.addresses[: len(arrays)] = [array.ctypes.data for array in arrays]
    program.arena[:] = 0xFF
    program.run()
    results = arrays[len(graph.inputs) :] + arrays[: len(inputs)]
    return [x[(*map(slice, like.shape), ...)] for x, like in zip(results, expected, strict=True)]


@pytest.mark.parametrize("seed", range(30))
def test_one_program_serves_every_size(seed, use_threads):
    use_threads(1 + seed % 3)
    case = RandomSizedGraph(seed)
    graph, polynomials = padded(case.graph, case.assumptions.resolver(), CAPACITIES)
    program = Program(graph)
    for sizes in filter(case.fits, [TRACED, *(dict(zip(TRACED, pair)) for pair in SIZES)]):
        exact, inputs = specialized(case.graph, sizes), case.values(sizes)
        expected, values = evaluate(exact, inputs), [x.evaluate(sizes) for x in polynomials]
        for ours, theirs in zip(run_padded(program, graph, values, inputs, expected), expected):
            np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=str(sizes))
    assert case.fits(TRACED)
