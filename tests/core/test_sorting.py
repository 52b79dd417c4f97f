"""Long sorts take a quicker way, which must give the same stable order."""

import numpy as np
import pytest
import torch

import treadle
from treadle.core.primitives import ArgSort


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_order_is_stable_with_nan_last(axis):
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1.5, -1.5, -2.0]
    x = np.random.default_rng(0).choice(np.array(special, np.float32), (37, 5, 41))
    order = treadle.from_numpy(x).argsort(axis)
    np.testing.assert_array_equal(order.numpy(), np.argsort(x, axis, kind="stable"))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("spread", [1, 1e6])  # With many ties, and with none.
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1", "?"])
def test_a_few_of_a_long_row_come_in_stable_order(dtype, spread, largest):
    values = np.random.default_rng(0).normal(0, spread, (20, 300)).astype("i8").astype(dtype)
    if values.dtype.kind == "f" and spread == 1:
        values[3, 4], values[4, 5:], values[5, :9] = np.nan, -np.nan, -0.0
    expected = torch.from_numpy(values).sort(descending=largest, stable=True).indices[:, :7]
    found = treadle.tensor(values).topk(7, largest=largest).indices
    np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("spread", [300, 1e6])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i2", "?"])
def test_sifting_a_large_matrix_keeps_the_stable_order(dtype, spread, largest):
    values = np.random.default_rng(0).normal(0, spread, (700, 5, 10)).astype("i8").astype(dtype)
    if values.dtype.kind == "f":
        values[:3, 0], values[-2:, 1], values[5:9, 2] = np.nan, np.inf, -np.inf
    expected = torch.from_numpy(values).sort(dim=0, descending=largest, stable=True).indices[:7]
    found = ArgSort(0, largest, 7).evaluate(values)
    np.testing.assert_array_equal(found, expected.numpy())


@pytest.mark.parametrize("descending", [True, False])
@pytest.mark.parametrize("spread", [10, 1e12])
@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_wide_values_are_sorted_stably(dtype, spread, descending):
    values = np.random.default_rng(0).normal(0, spread, (2, 900)).astype("i8").astype(dtype)
    expected = torch.from_numpy(values).argsort(descending=descending, stable=True)
    found = treadle.tensor(values).argsort(descending=descending)
    np.testing.assert_array_equal(found.numpy(), expected.numpy())
