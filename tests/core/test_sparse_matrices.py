"""Sparse matrices against PyTorch's: values, gradients and which results are sparse."""

import pytest
import torch
from torch.testing._internal.opinfo.core import SampleInput

import treadle
from tests.op_db import check_call

INDICES = [[2, 0, 2, 3, 0, 2], [1, 2, 1, 0, 0, 2]]  # Out of order, with a repeat and an empty row.

# Of a library, a sparse 4 x 3 matrix and a dense 3 x 4 one.
TRACEABLE = [
    lambda lib, s, d: s,
    lambda lib, s, d: lib.sparse.mm(s, d),
    lambda lib, s, d: lib.spmm(s, d) + lib.mm(s, d) + lib.matmul(s, d) + s @ d,
    lambda lib, s, d: d @ s,
    lambda lib, s, d: s @ d[:, 0],
    lambda lib, s, d: d + s.t() * 2,
    lambda lib, s, d: -s / 2 + s.double().float(),
    lambda lib, s, d: s * d.T,
    lambda lib, s, d: lib.sparse.sum(s),
]
EAGER = [
    lambda lib, s, d: lib.sparse.sum(s, 1),
    lambda lib, s, d: lib.sparse.mm(s, d.relu().to_sparse()),
    lambda lib, s, d: s.coalesce().indices(),
    lambda lib, s, d: s.coalesce().values(),
    lambda lib, s, d: d.detach().relu().to_sparse().indices(),
    lambda lib, s, d: (d.detach() * 0).to_sparse() @ s.detach(),
]


@pytest.mark.parametrize(
    ("function", "compiled"),
    [(f, False) for f in TRACEABLE + EAGER] + [(f, True) for f in TRACEABLE[1:4]],
)
def test_against_pytorch(function, compiled):
    def of(library):
        def call(values, dense):
            matrix = library.sparse_coo_tensor(INDICES, values, (4, 3))
            result = function(library, matrix, dense)
            return result.to_dense(), result.is_sparse

        return call

    torch.manual_seed(0)
    sample = SampleInput(torch.randn(6, requires_grad=True), torch.randn(3, 4, requires_grad=True))
    check_call(of(torch), of(treadle), sample, compiled=compiled)


def test_a_compiled_function_follows_its_sparse_argument():
    product, x = treadle.compile(lambda a, x: treadle.spmm(a, x)), treadle.arange(6.0).view(3, 2)
    for dense in treadle.eye(3), treadle.eye(3).flip(0) * 2, treadle.ones(3, 3):
        assert product(dense.to_sparse(), x).equal(dense @ x)


def test_requires_grad_leaves_the_given_values_alone():
    values = treadle.ones(6)
    matrix = treadle.sparse_coo_tensor(INDICES, values, requires_grad=True)
    assert ((matrix @ treadle.ones(3)).requires_grad, values.requires_grad) == (True, False)


def test_a_huge_matrix_stays_sparse():
    size = 10**6
    matrix = treadle.sparse_coo_tensor([[size - 1], [5]], [2.0], (size, size))
    assert (matrix @ treadle.ones(size, 1))[-1].item() == 2
    assert (matrix @ matrix.t()).indices().tolist() == [[size - 1], [size - 1]]


def test_mistakes_are_named():
    matrix = treadle.sparse_coo_tensor(INDICES, treadle.ones(6))
    assert matrix.shape == (4, 3)
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        treadle.sparse_coo_tensor(INDICES, treadle.ones(6), (3, 3))
    with pytest.raises(RuntimeError, match="each of the 5 values"):
        treadle.sparse_coo_tensor(INDICES, treadle.ones(5))
    with pytest.raises(RuntimeError, match=r"float32\[4, 3\] and float32\[4, 2\]"):
        matrix @ treadle.ones(4, 2)
    with pytest.raises(RuntimeError, match="coalesce"):
        matrix.values()
