"""`testing.assert_close`, `jit.script` and `DataParallel` do what PyTorch's do."""

import math

import numpy as np
import pytest
import torch

import treadle

COMPARISONS = [
    lambda t: (t([1.0, 2.0]), t([1.0, 2.00001]), {}),
    lambda t: (t([1.0, 2.0]), t([1.0, 2.0001]), {}),
    lambda t: (t([1.0]).double(), t([1.00001]).double(), {}),
    lambda t: (t([1.0]), t([1.0]).double(), {}),
    lambda t: (t([1.0]), t([1.000001]).double(), {"check_dtype": False}),
    lambda t: (t([1.0]), t([[1.0]]), {}),
    lambda t: (t([2**60]), t([2**60 + 1]), {}),
    lambda t: (t([10]), t([11]), {"rtol": 0, "atol": 1}),
    lambda t: (t([1.0]), t([1.0]), {"rtol": 0}),
    lambda t: (t([math.nan, math.inf]), t([math.nan, math.inf]), {}),
    lambda t: (t([math.nan, math.inf]), t([math.nan, math.inf]), {"equal_nan": True}),
    lambda t: (t([True]), t([False]), {}),
    lambda t: (t([1.0]).to_sparse(), t([1.0]), {}),
    lambda t: (t([1.0]).to_sparse(), t([1.0]), {"check_layout": False}),
    lambda t: (t([[1, 1], [1, 1]]).T, t([[1, 1], [1, 1]]), {"check_stride": True}),
    lambda t: ({"a": [t(1.0), None, 2.0]}, {"a": (t(1.0), None, 2.0 + 1e-9)}, {}),
    lambda t: ({"a": t(1.0)}, {"b": t(1.0)}, {}),
    lambda t: ([1, 2], [1], {}),
    lambda t: (np.ones(2), np.ones(2) * 2, {}),
    lambda t: (np.ones(2), t([1.0, 1.0]), {}),
    lambda t: ("a", "a", {}),
]


@pytest.mark.parametrize("case", COMPARISONS)
def test_assert_close_gives_pytorchs_verdict(case):
    def verdict(library):
        actual, expected, options = case(library.tensor)
        try:
            return library.testing.assert_close(actual, expected, **options)
        except (AssertionError, TypeError, ValueError) as error:
            return type(error)

    assert verdict(treadle) == verdict(torch)


def test_assert_close_names_the_worst_element():
    actual, expected = {"w": treadle.tensor([1.0, 2.0, 3.0])}, {"w": treadle.tensor([1.5, 4, 3])}
    with pytest.raises(AssertionError, match=r"(?s)^mine: .*\['w'\].*2 / 3.*2.0 at index \(1,\)"):
        treadle.testing.assert_close(actual, expected, msg=lambda text: f"mine: {text}")


def test_wrappers_keep_results_and_keys():
    layer, x = treadle.nn.Linear(2, 3), treadle.ones(4, 2)
    wrapped = treadle.jit.script(treadle.nn.DataParallel(layer))
    assert wrapped(x).equal(layer(x))
    assert list(wrapped.state_dict()) == ["module.weight", "module.bias"]
