"""`out=` against PyTorch's."""

import numpy as np
import pytest
import torch

import treadle

CALLS = {
    "add": lambda t, x, out: t.add(x, x, alpha=2, out=out),
    "in its own operand": lambda t, x, out: t.exp(x, out=x),
    "matmul": lambda t, x, out: t.matmul(x, x.t(), out=out),
    "a view": lambda t, x, out: t.sum(x, 0, out=t.zeros(3, 3)[:, 1]),
    "cat": lambda t, x, out: t.cat([x, x], out=out),
    "a wider dtype": lambda t, x, out: t.mul(x, 3, out=out.double()),
    "two results": lambda t, x, out: t.max(x, 1, out=(out, out.long())).indices,
    "zeros": lambda t, x, out: t.zeros(2, 2, out=out),
    "none": lambda t, x, out: t.tanh(x, out=None),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("prepare", [lambda function: function, treadle.compile])
def test_results_and_targets_are_pytorchs(name, prepare):
    def run(t, call):
        x, out = t.arange(6.0).reshape(2, 3) / 4, t.empty(0)
        result = call(t, x, out)
        return [each.numpy() for each in (result, x, out)], result is out

    call = prepare(CALLS[name])
    expected, is_out = run(torch, CALLS[name])
    for _ in range(3):
        found, found_is_out = run(treadle, call)
        assert found_is_out == is_out
        for pair in zip(found, expected):
            np.testing.assert_allclose(*pair, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (treadle.ones(2, requires_grad=True), treadle.zeros(2), RuntimeError, "requires grad"),
        (treadle.ones(2), treadle.zeros(2).long(), RuntimeError, "cannot store"),
        (treadle.ones(2), treadle.zeros(3), RuntimeError, r"shape \[3\], and the result \[2\]"),
        (treadle.ones(2), np.zeros(2), TypeError, "out must be a tensor"),
    ],
)
def test_an_unfit_target_is_refused_and_unchanged(x, out, error, message):
    with pytest.raises(error, match=message):
        treadle.exp(x, out=out)
    assert not out.any()
