"""Long sums, far addresses, contended rows and deep graphs."""

import numpy as np
import pytest

import treadle
from treadle.compiler.cpu.program import Program
from treadle.compiler.graph import Graph, Input, Node
from treadle.core import primitives as p
from treadle.core.dispatch import apply
from treadle.core.primitives import Combine, TensorType
from treadle.core.primitives.matrices import Factorize
from treadle.nn import functional as F


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("total", "tolerance"),
    [
        (lambda x: x.sum(), 1e-7),
        (lambda x: x.view(-1, 2).sum(0).sum(), 1e-7),
        (lambda x: x.cumsum(0)[-1], 1e-7),
        (lambda x: x @ treadle.ones_like(x), 1e-5),
        (lambda x: (x.view(5, -1) @ treadle.ones(3, len(x) // 5).T)[:, 0].sum(), 1e-5),
        (lambda x: (x.view(-1, 20).T @ treadle.ones(len(x) // 20, 20))[0].sum(), 1e-5),
    ],
)
def test_long_sums_do_not_drift(total, tolerance, threads, use_threads):
    use_threads(threads)
    x = treadle.full((4_000_000,), 0.1)
    exact = len(x) * float(np.float32(0.1))
    assert treadle.compile(total)(x).item() == pytest.approx(exact, rel=tolerance)


def test_addresses_of_far_rows_have_64_bits():
    """The table is 12 GB long, but only the row in use exists."""
    rows, width, row = 3_000_001, 1024, 3_000_000
    arrays = [np.ones(width, np.float32), np.array([row], np.int32), np.zeros(width, np.float32)]
    types = TensorType((rows, width), arrays[0].dtype), TensorType((1,), arrays[1].dtype)
    table, index = (Node(Input(position, type_)) for position, type_ in enumerate(types))
    picked = Node(p.Gather(), (table, index))
    doubled = Node(p.Scatter(Combine.ADD), (table, index, picked))
    program = Program(Graph(types, (picked,), {0: doubled}, ()))
    program.addresses[:3] = [array.ctypes.data for array in arrays]
    program.addresses[0] -= row * width * 4
    program.run()
    assert (arrays[2] == 1).all()
    assert (arrays[0] == 2).all()


@pytest.mark.parametrize("rows", [3, 300_000])
def test_no_update_of_a_popular_row_is_lost(rows, use_threads):
    use_threads(4)
    table = treadle.zeros(rows, 40, requires_grad=True)
    indices = treadle.tensor([[1, 1, 1, 0, -1]]).repeat(50_000, 1)
    treadle.compile(lambda: F.sparse_linear(indices, table).sum().backward())()
    assert table.grad[:3, 7].tolist() == [50_000, 150_000, 0]


def test_a_deep_graph_needs_no_deep_stack():
    def chain(x):
        for _ in range(1500):
            x = (x + 1).t()
        return x

    assert treadle.compile(chain)(treadle.zeros(2, 3)).tolist() == [[1500] * 3] * 2


def test_merged_rows_are_not_transposed_before_they_are_written(use_threads):
    use_threads(2)
    weight = treadle.randn(384, 384) / 20

    def mixed(x, scales):
        rows = (x * scales[:, None, None]).reshape(-1, 48)
        first, second = (rows.view(-1, n, 48 // n).mT.reshape(-1, 48) for n in (2, 3))
        return (first + second).view_as(x) * scales[:, None, None]

    def function(x, scales):
        hidden = (mixed(x, scales) + x * scales[:, None, None]).flatten(1) @ weight
        result = mixed(hidden.tanh().view_as(x), scales)
        return result.sum((1, 2)) * scales, result

    arguments = treadle.randn(130, 8, 48), treadle.rand(130)
    for found, expected in zip(treadle.compile(function)(*arguments), function(*arguments)):
        assert treadle.allclose(found, expected, atol=1e-3)


def test_a_host_call_on_an_empty_operand():
    factorize = Factorize("qr", ((3, 3), (3, 0)), ("complete",))
    q = treadle.compile(lambda a: apply(factorize, a))(treadle.zeros(3, 0))
    assert q.view(3, 3).tolist() == treadle.eye(3).tolist()
