"""Small calls that go straight to NumPy give what PyTorch gives, or leave it to the function."""

import itertools
import operator

import numpy as np
import pytest
import torch

import treadle
from tests.op_db import assert_agrees

VALUES = np.array([[0, 1, 2], [-3, 100, 1]])
ARRAYS = [VALUES.astype(dtype) for dtype in ("f4", "f8", "i8", "i4", "i1", "?")]
NUMBERS = [1, -2, 0.5, 100, True]


def outcome(function, *operands):
    try:
        return function(*operands)
    except (RuntimeError, TypeError):
        return None


def check(function, *operands):
    expected, actual = (
        outcome(function, *[lib.tensor(x) if isinstance(x, np.ndarray) else x for x in operands])
        for lib in (torch, treadle)
    )
    assert (actual is None) == (expected is None), operands
    if expected is not None:
        assert_agrees(actual, expected, str(operands))
        assert actual.is_contiguous()


@pytest.mark.parametrize("name", ["add", "mul", "truediv", "eq", "ne", "lt", "ge", "and_", "or_"])
def test_operators(name):
    for x in ARRAYS:
        others = [y[key] for y in ARRAYS for key in (..., 0, (1, 1, ...), (..., slice(2)))]
        for y in [*others, *NUMBERS]:
            check(getattr(operator, name), x, y)
            check(getattr(operator, name), y, x)


@pytest.mark.parametrize("name", ["add_", "mul_", "div_"])
def test_updates_by_a_number(name):
    for x, number in itertools.product(ARRAYS, NUMBERS):
        check(lambda x, number: getattr(x, name)(number), x, number)


def test_an_update_counts_as_an_edit():
    x, weight = treadle.ones(2), treadle.ones(2, requires_grad=True)
    product = (x * weight).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat(dim):
    for x, y in itertools.product(ARRAYS[:3], [*ARRAYS[:3], VALUES[:1], VALUES[0, :0]]):
        check(lambda x, y: (treadle if treadle.is_tensor(x) else torch).cat([x, y], dim=dim), x, y)
