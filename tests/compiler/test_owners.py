"""A large table is shared out among owners of its rows, each of which lists its own indices."""

import numpy as np
import pytest

from tests.compiler.graphs import evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.cpu.templates import Sifted
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.pipeline import CpuPipeline
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType

THREADS = 7


@pytest.mark.parametrize(
    ("rows", "picks", "features", "dtype", "span"),
    [
        (2_000_003, (701, 13), (), "i8", range(-3, 2_000_006)),
        (100_003, (9001,), (5,), "i4", range(-3, 100_006)),
        (100_003, (31, 7, 11), (19,), "i8", range(99_960, 100_004)),
        (100_003, (256, 4), (3,), "i8", range(50)),
    ],
    ids=["scalars", "short rows", "all in the last tile", "lists that are just full"],
)
@pytest.mark.parametrize("name", runnable_targets())
def test_every_index_is_added_once(name, rows, picks, features, dtype, span, use_threads):
    target, numbers = runnable_targets()[name], np.random.default_rng(0)
    table, values = (numbers.integers(-3, 4, (*n, *features)).astype("f4") for n in ([rows], picks))
    arrays = [table, numbers.integers(span.start, span.stop, picks).astype(dtype), values]
    types = tuple(TensorType(x.shape, x.dtype) for x in arrays)
    total = Node(p.Scatter(Combine.ADD), tuple(Node(Input(*each)) for each in enumerate(types)))
    graph = Graph(types, (Node(p.Abs(), (total,)),), {}, ())
    use_threads(THREADS)
    kernels = CpuPipeline(graph, target, THREADS).link().kernels
    assert any(isinstance(template.form, Sifted) for template in kernels)
    np.testing.assert_array_equal(execute(graph, arrays, target)[0], evaluate(graph, arrays)[0])
