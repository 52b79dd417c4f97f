"""Gradients through `unbind`, `split` and `chunk` into many parts, beside PyTorch's."""

import pytest
import torch

import treadle
from tests.modes import eager_and_compiled
from tests.op_db import assert_agrees

CUTS = {
    "rows": lambda x: x.unbind(),
    "middle": lambda x: x.unbind(1),
    "columns": lambda x: x.unbind(-1),
    "numbers": lambda x: x[0, 0].unbind(),
    "uneven": lambda x: x.split([1, 0, 2, 1, 0, 3], 1),
    "chunks": lambda x: x.transpose(0, 2).chunk(5),
}


def leaf(library):
    return (library.arange(6 * 7 * 9.0).view(6, 7, 9) / 300).requires_grad_()


@eager_and_compiled
@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("name", CUTS)
def test_two_derivatives_of_some_parts(name, step, prepare):
    def derivatives(library, x):
        parts = CUTS[name](x)[::step]
        loss = sum([(part**3).sum() * (i + 1) for i, part in enumerate(parts)])
        (first,) = library.autograd.grad(loss, x, create_graph=True)
        return first.detach(), library.autograd.grad(first.square().sum(), x)[0]

    ours = prepare(lambda x: derivatives(treadle, x))(leaf(treadle))
    for pair in zip(ours, derivatives(torch, leaf(torch)), strict=True):
        assert_agrees(*pair)


def test_a_backward_pass_for_each_part():
    x = leaf(treadle)
    for i, row in enumerate(x.unbind()):
        (row.sum() * i).backward()
    assert x.grad[:, 2, 3].tolist() == [0, 1, 2, 3, 4, 5]


def test_parts_are_views_that_follow_a_write():
    x = treadle.ones(6, 2, requires_grad=True)
    y = x * 1
    rows = y.unbind()
    rows[1].mul_(3)
    y.mul_(2)
    assert rows[1].tolist() == [6, 6]
    (rows[1] + rows[2]).sum().backward()
    assert x.grad[:, 0].tolist() == [0, 6, 2, 0, 0, 0]


def test_a_part_keeps_its_own_gradient():
    rows = leaf(treadle).unbind()
    rows[2].retain_grad()
    (rows[2] * 5 + rows[3]).sum().backward()
    assert (rows[2].grad == 5).all()
