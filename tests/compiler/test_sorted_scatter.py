"""A scatter of long rows, many of them to the same place, sorts its indices first."""

import numpy as np
import pytest

from tests.compiler.graphs import evaluate, execute
from treadle.compiler.cpu.target import runnable_targets
from treadle.compiler.cpu.templates import Sorted
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.pipeline import CpuPipeline
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType


@pytest.mark.parametrize(
    ("rows", "picks", "features", "dtype", "span", "threads"),
    [
        (67, (701, 5), 531, "i4", range(-30, 70), 2),
        (3, (300,), 512, "i8", range(3), 1),
        (11, (130, 3, 2), 600, "i8", range(10, 11), 1),
        (11, (130, 3), 515, "i4", range(11, 14), 1),
    ],
    ids=["ragged bags", "single rows", "all in the last row", "none in range"],
)
@pytest.mark.parametrize("name", runnable_targets())
def test_every_index_is_added_once(name, rows, picks, features, dtype, span, threads, use_threads):
    target, numbers = runnable_targets()[name], np.random.default_rng(0)
    bags = picks[:1] + (1,) * len(picks[1:])  # The indices of a bag share one row of values.
    table, values = (numbers.integers(-3, 4, (*n, features)).astype("f4") for n in ([rows], bags))
    arrays = [table, numbers.integers(span.start, span.stop, picks).astype(dtype), values]
    types = tuple(TensorType(x.shape, x.dtype) for x in arrays)
    base, index, shared = (Node(Input(*each)) for each in enumerate(types))
    spread = Node(p.Expand((*picks, features)), (shared,))
    total = Node(p.Scatter(Combine.ADD), (base, index, spread))
    graph = Graph(types, (Node(p.Abs(), (total,)),), {}, ())
    use_threads(threads)
    kernels = CpuPipeline(graph, target, threads).link().kernels
    assert any(isinstance(template.form, Sorted) for template in kernels)
    np.testing.assert_array_equal(execute(graph, arrays, target)[0], evaluate(graph, arrays)[0])
