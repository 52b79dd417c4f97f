"""`as_strided` and `scatter_reduce` against PyTorch."""

import random

import pytest
import torch
from torch.testing._internal.opinfo.core import SampleInput

import treadle
from tests.op_db import check_call, check_samples


@pytest.mark.parametrize("compiled", [False, True])
def test_scatter_reduce(compiled):
    check_samples("scatter_reduce", compiled=compiled, dtypes=[torch.float32, torch.int64])


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce_with_ties_and_zeros(reduce):
    torch.manual_seed(0)
    start, values = (torch.randint(3, (n, 4)).float().requires_grad_() for n in (5, 9))
    sample = SampleInput(start, 0, torch.randint(4, (9, 4)), values, reduce)
    for compiled in False, True:
        check_call(torch.scatter_reduce, treadle.scatter_reduce, sample, compiled=compiled)


def test_scatter_reduce_checks_its_index():
    x = treadle.zeros(3)
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        x.scatter_reduce(0, treadle.tensor([3]), x, "sum")


@pytest.mark.parametrize("seed", range(40))
def test_any_strides(seed):
    draw = random.Random(seed).randrange
    axes = range(draw(4))
    view = [draw(4) for _ in axes], [draw(6) for _ in axes], draw(9)
    x = torch.arange(60.0).view(6, 10)
    sample = SampleInput((x.T if seed % 2 else x).requires_grad_(), *view)
    check_call(torch.as_strided, treadle.as_strided, sample, compiled=seed % 8 == 0)


def test_as_strided_is_a_view_that_stays_in_bounds():
    x = treadle.zeros(3, 3)
    x.as_strided((3,), (4,)).add_(1)
    assert x.equal(treadle.eye(3))
    assert x[1:, 1:].as_strided((), ()).item() == 1
    with pytest.raises(NotImplementedError, match="not part of"):
        x.as_strided((4,), (3,))
    with pytest.raises(RuntimeError, match="negative"):
        x.as_strided((2,), (-1,))
