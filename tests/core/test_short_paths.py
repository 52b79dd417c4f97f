"""Small calls that go straight to NumPy give what PyTorch gives, or leave it to the function."""

import itertools
import operator
from unittest import mock

import numpy as np
import pytest
import torch

import treadle
from tests.op_db import assert_agrees

VALUES = np.array([[0, 1, 2], [-3, 100, 1]])
ARRAYS = [VALUES.astype(dtype) for dtype in ("f4", "f8", "i8", "i4", "i1", "?")]
NUMBERS = [1, -2, 0.5, 100, True, np.float64(0.1), np.int64(3)]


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


def agree(function, *operands):
    """The short path, the function behind it and PyTorch give the same, or all of them raise."""

    def run(lib):
        try:
            tensors = [lib.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
            return function(*tensors)
        except (IndexError, RuntimeError, ValueError):
            return None

    expected, short = run(torch), run(treadle)
    with mock.patch("treadle.core.short.plain", return_value=None):
        general = run(treadle)
    assert (short is None) == (general is None) == (expected is None), operands
    if expected is not None:
        assert_agrees(short, expected, str(operands))
        assert_agrees(general, expected, str(operands))
        assert short.storage_offset() == general.storage_offset()


KEYS = [1, -3, (1, -1), (0, 3), (0, 0, 0), slice(1, None), (slice(None), 2), (-1, slice(2)), ()]
KEYS += [(slice(-9, 9), slice(1, -1)), (0, slice(None)), (slice(None),) * 3]


def test_reading_by_integers_and_lists():
    for key in [*KEYS, [1, 0, -1], [2], [True, False], np.array(-1), np.array(2)]:
        agree(operator.getitem, ARRAYS[0], key)


@pytest.mark.parametrize("key", [(1,), (-1, 2), (0, 3), (1, 1), (slice(1, None), -2), (2,)])
def test_an_integer_may_be_numpys_or_a_tensor(key):
    def counted(x, *key):
        x[key] += 1
        return x

    for kind in np.int64, np.uint8, np.array, lambda i: np.array(i, "i4"):
        if kind is not np.uint8 or key in [(1,), (0, 3), (1, 1)]:
            entries = [kind(i) if type(i) is int else i for i in key]
            agree(lambda x, *key: x[key if key[1:] else key[0]], ARRAYS[0], *entries)
            agree(counted, ARRAYS[0], *entries)


def test_assigning_to_integers_and_slices():
    def assigned(x, key, value):
        x[key] = value
        return x

    for x, key in itertools.product(ARRAYS, KEYS):
        for value in (
            3,
            0.5,
            True,
            np.float64(0.1),
            np.int64(3),
            x[0],
            x[:, 0],
            ARRAYS[1][0, 1, ...],
        ):
            agree(assigned, x, key, value)


@pytest.mark.parametrize("key", [(-1, -2), (slice(None), -2), (1, slice(1, 9)), (0, slice(2, 1))])
def test_a_write_through_a_view_reaches_the_gradient(key):
    x, weight = treadle.zeros(2, 3), treadle.ones((), requires_grad=True)
    x[key].add_(weight)
    (x * treadle.arange(6).view(2, 3)).sum().backward()
    assert weight.grad == np.arange(6).reshape(2, 3)[key].sum()


def test_argmax():
    with_nan = np.array([[1, np.nan, np.nan], [5, 5, 0]], "f4")
    for x, dim in itertools.product([*ARRAYS, with_nan, VALUES[:, :0]], [None, 0, -1, 2]):
        agree(lambda x, dim: x.argmax(dim=dim), x, dim)


def test_repeat_interleave():
    for counts, dim in itertools.product([[2, 0], [1, 0, 3], [2], 3, [1, -1]], [None, 0, -1]):
        for given in (np.array(counts), np.min(counts).item()):
            agree(lambda x, n, dim: x.repeat_interleave(n, dim), ARRAYS[0], given, dim)


@pytest.mark.parametrize("numbers", [[1, -2], [0.1, 1e39], [1, 0.5], [True, 2], [], [2**53 + 1]])
@pytest.mark.parametrize("name", [None, "int64", "float32", "float64"])
def test_a_tensor_of_a_list(numbers, name):
    if name == "int64" and 1e39 in numbers:
        numbers = numbers[:1]
    ours, theirs = (x.tensor(numbers, dtype=name and getattr(x, name)) for x in (treadle, torch))
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("kind", [int, float, bool, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("name", [None, "float32", "float64"])
def test_a_tensor_of_one_number(kind, name):
    for data in kind(-7.1), [kind(-7.1)]:
        ours, theirs = (x.tensor(data, dtype=name and getattr(x, name)) for x in (treadle, torch))
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
