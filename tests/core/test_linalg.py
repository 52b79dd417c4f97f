"""Solvers and factorisations against PyTorch, on its own samples, and finite differences."""

import math

import pytest
import torch

import treadle
from tests.modes import eager_and_compiled
from tests.op_db import check_call, check_samples, entries, samples_of
from treadle import linalg
from treadle.autograd import gradcheck, gradgradcheck

# Their results are unique, so they can be compared as they are.
UNIQUE = ["solve", "inv", "det", "slogdet", "svdvals", "eigvalsh", "matrix_norm"]


@pytest.mark.parametrize("name", [*(f"linalg.{name}" for name in UNIQUE), "logdet"])
def test_samples(name):
    check_samples(name, dtypes=[torch.float64], limit=40)
    check_samples(name, dtypes=[torch.float32], compiled=True)


# The sign of a singular vector or an eigenvector is arbitrary.
SIGNLESS = {
    "qr": lambda q, r: (q.abs(), r.abs()),
    "svd": lambda u, s, vh: (u[..., : s.shape[-1]].abs(), s, vh[..., : s.shape[-1], :].abs()),
    "eigh": lambda values, vectors: (values, vectors.abs()),
    "lstsq": lambda solution, residuals, rank, values: (solution, residuals, rank, values.detach()),
    "pinv": None,
}


@pytest.mark.parametrize("name", SIGNLESS)
def test_samples_apart_from_signs(name):
    def of(library):
        def call(*args, **kwargs):
            results = getattr(library.linalg, name)(*args, **kwargs)
            return SIGNLESS[name](*results) if SIGNLESS[name] else results

        return call

    samples = samples_of(entries(f"linalg.{name}")[0], torch.float64)
    for sample in samples[:: 1 + len(samples) // 40]:
        check_call(of(torch), of(treadle), sample)
    check_call(of(torch), of(treadle), samples[0], compiled=name != "lstsq")


@pytest.mark.parametrize("shape", [(4, 2), (2, 3, 3), (2, 4)])
def test_factors_multiply_back(shape):
    treadle.manual_seed(0)
    a, count = treadle.randn(shape), min(shape[-2:])
    u, s, vh = linalg.svd(a)
    assert (u.shape[-1], vh.shape[-2]) == shape[-2:]
    treadle.testing.assert_close(u[..., :count] * s[..., None, :] @ vh[..., :count, :], a)
    for mode in "reduced", "complete":
        treadle.testing.assert_close(treadle.matmul(*linalg.qr(a, mode)), a)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.solve(a, a[0].sin()),
        lambda a: linalg.solve(a, a.cos(), left=False),
        lambda a: a.inverse(),
        lambda a: a.det(),
        lambda a: linalg.pinv(a[:2]),
        lambda a: linalg.qr(a[:, :2]).Q,
        lambda a: linalg.svd(a[:2], full_matrices=False).Vh.square(),
        lambda a: linalg.eigh(a + a.T).eigenvectors.square(),
    ],
)
def test_two_derivatives(function):
    treadle.manual_seed(0)
    a = treadle.randn(3, 3, dtype=treadle.float64, requires_grad=True)
    assert gradcheck(function, (a,))
    assert gradgradcheck(function, (a,))


@eager_and_compiled
def test_a_matrix_without_a_result_raises(prepare):
    invert, singular_values = prepare(linalg.inv), prepare(linalg.svdvals)
    assert invert(treadle.eye(2) * 2).tolist() == [[0.5, 0], [0, 0.5]]
    with pytest.raises(linalg.LinAlgError, match="singular"):
        invert(treadle.ones(2, 2))
    with pytest.raises(linalg.LinAlgError, match="not finite"):
        singular_values(treadle.full((2, 2), math.inf))


def test_singular_matrices():
    a = treadle.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    a.det().backward()
    treadle.testing.assert_close(a.grad, treadle.tensor([[4.0, -2.0], [-2.0, 1.0]]))
    fit = linalg.lstsq(a, treadle.tensor([5.0, 10.0]))
    treadle.testing.assert_close(fit.solution, treadle.tensor([1.0, 2.0]))
    assert fit.rank == linalg.matrix_rank(a) == 1
