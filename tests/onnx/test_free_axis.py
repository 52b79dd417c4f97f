"""At every size of its free axis, an export gives the eager result or raises."""

import random

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import treadle
from tests.onnx.test_export import Transformer, exported
from treadle.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:onnx.export")
FREE = {"input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}


def accepted(function, example, sizes, make=lambda size: treadle.randn(2, size)):
    """The sizes at which the export runs. It must be right at each."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    proto = exported(function, make(example), **FREE)
    session, found = onnxruntime.InferenceSession(proto.SerializeToString(), options), []
    for size in sizes:
        x = make(size)
        try:
            (actual,) = session.run(None, {"x": x.numpy()})
        except (Fail, InvalidArgument, RuntimeException):
            continue
        expected = function(x).detach().numpy()
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True, err_msg=str(size))
        found.append(size)
    return found


@pytest.mark.parametrize(
    ("function", "example", "least", "most"),
    [
        (lambda x: x[:, :128].mean(1), 128, 128, 4000),
        (lambda x: x[:, -4:].amax(1), 10, 4, 4000),
        (lambda x: x[:, :-3].sum(1), 10, 3, 4000),
        (lambda x: x[:, :2048].amax(1), 10, 1, 2048),
        (lambda x: x[:, -5], 10, 5, 4000),
        (lambda x: x[:, 5:].squeeze(), 90, 7, 4000),
        (lambda x: x.sum(1) / min(x.shape[1], 20), 60, 20, 4000),
        (lambda x: F.conv1d(x[None], treadle.ones(1, 2, 3)), 8, 3, 4000),
        (lambda x: x[:, 1:] - x[:, :-1], 8, 1, 4000),
        (lambda x: x.split(4, 1)[0].mean(1), 10, 4, 4000),
        (lambda x: x * 2, 8, 0, 4000),
    ],
)
def test_the_sizes_that_are_accepted(function, example, least, most):
    sizes = [*range(140), 2047, 2048, 2049, 4000]
    assert accepted(function, example, sizes) == [n for n in sizes if least <= n <= most]


def test_a_table_of_positions_can_be_used_to_its_end():
    def tokens(size):
        return treadle.randint(30, (2, size))

    assert accepted(Transformer().eval(), 5, range(1, 15), tokens) == list(range(1, 13))


def test_a_limit_that_the_model_does_not_have_is_announced():
    with pytest.warns(UserWarning, match="'length' must be at least 4") as caught:
        exported(lambda x: x[:, -4:], treadle.zeros(2, 9), **FREE)
    assert caught[0].filename.endswith("test_export.py")


@pytest.mark.parametrize("seed", range(60))
def test_random_slices(seed):
    rng = random.Random(seed)

    def bound():
        return rng.choice([None, None, rng.randint(-6, 6), rng.randint(-40, 40), 3000, -3000])

    cuts = [(slice(bound(), bound()), rng.random() < 0.2) for _ in range(rng.randint(1, 2))]
    ending = rng.choice([lambda x: x, lambda x: x.sum(1), lambda x: F.pad(x, (1, 0)).mean(1)])

    def function(x):
        for cut, is_flipped in cuts:
            x = (x.flip(1) if is_flipped else x)[:, cut]
        return ending(x)

    example = rng.choice([2, 7, 20, 100])
    try:
        sizes = accepted(function, example, [*range(90), 100, 2999, 3001, 3050, 7000])
    except RuntimeError as error:
        assert "cannot leave axis 1" in str(error)
    else:
        assert example in sizes
