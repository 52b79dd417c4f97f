"""At every size of its free axes, an export gives the eager result or raises."""

import builtins
import itertools
import numbers
import random

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import treadle
from tests.onnx.test_export import Transformer, assert_reproduces, exported, run, shapes
from treadle import nn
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
        (lambda x: x[:, 5:].squeeze().amax(-1), 90, 7, 4000),
        (lambda x: x.sum(1) / min(x.shape[1], 20), 60, 20, 4000),
        (lambda x: F.conv1d(x[None], treadle.ones(1, 2, 3)), 8, 3, 4000),
        (lambda x: x[:, 1:] - x[:, :-1], 8, 1, 4000),
        (lambda x: x.split(4, 1)[0].mean(1), 10, 8, 13),
        (lambda x: x.chunk(2, 1)[1].amax(1), 10, 2, 4000),
        (lambda x: (x > 9).any(1), 10, 0, 4000),
        (lambda x: x * 2, 8, 0, 4000),
        (lambda x: x * (2 if x.shape[1] <= 8 else 3), 8, 0, 8),
    ],
)
def test_the_sizes_that_are_accepted(function, example, least, most):
    sizes = [*range(140), 2047, 2048, 2049, 4000]
    assert accepted(function, example, sizes) == [n for n in sizes if least <= n <= most]


def test_a_branch_on_one_size_is_seen():
    sizes = [0, 1, 499, 500, 501]
    assert accepted(lambda x: -x if x.shape[1] == 500 else x, 3, sizes) == [0, 1, 499, 501]


@pytest.mark.parametrize("size", [1, 7])
def test_a_branch_that_small_inputs_do_not_tell_apart(size):
    def function(x):
        return x.clamp(-2, 2) if x.shape[1] == size else x * 1

    assert accepted(function, 4, range(1, 9)) == [n for n in range(1, 9) if n != size]


@pytest.mark.parametrize(
    "is_integer",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n, numbers.Integral),
        lambda n: type(n) is int,
        lambda n: type(int(n)) is int and int is int and type(Exception) is type,
        lambda n: type(n / 2) is float and isinstance(Exception, type),
    ],
)
def test_a_size_passes_for_an_int(is_integer):
    def function(x):
        return x * (2 if is_integer(x.shape[1]) and x.shape[1] > 8 else 3)

    assert accepted(function, 4, range(1, 12)) == list(range(1, 9))
    assert not {"int", "type"} & globals().keys()


@pytest.mark.parametrize(
    "factor", [lambda n: {7: 2}.get(n, 1), lambda n: 1 + (n in {7, 9}), lambda n: int(n / 4)]
)
def test_a_size_that_must_be_a_number_is_refused_at_its_line(factor):
    with pytest.raises(RuntimeError, match=r"Python number at .*test_free_axis"):
        exported(lambda x: x * factor(x.shape[1]), treadle.ones(2, 4), **FREE)


def test_float_is_still_a_type_while_it_is_replaced():
    def function(x):
        assert float in {builtins.float} and issubclass(np.float64, float)
        assert np.ones(1, dtype=float).dtype == np.float64
        return x.to(float) / float(x.shape[1])

    assert accepted(function, 4, [2, 9]) == [2, 9]


def test_a_length_that_must_divide():
    assert accepted(lambda x: x.view(2, -1, 4).sum(2), 8, range(1, 14)) == [4, 8, 12]


def test_an_image_of_whole_patches():
    def patches(x):
        return x.view(len(x), x.size(1) // 16, 16, x.size(2) // 16, 16).mean((2, 4))

    proto = exported(patches, treadle.zeros(1, 32, 32), dynamic_axes={"input": [0, 1, 2]})
    assert shapes(proto.graph.input) == [["batch", "input_axis_1", "input_axis_2"]]
    for shape in (1, 16, 16), (3, 48, 16), (2, 32, 80):
        assert_reproduces(proto, patches, (treadle.randn(shape),))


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


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(6, 18)

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.projection(x).split(width, 2)
        query, key, value = (part.view(batch, length, 2, 3).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).contiguous().view(batch, length, width), x.mean((0, 1))


def convolution_over_time():
    return nn.Sequential(nn.Conv1d(6, 4, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())


SEQUENCES = {
    "attention": Attention,
    "encoder": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "lstm": lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(6, 4),
    "rnn": lambda: nn.RNN(6, 4, bias=False, nonlinearity="relu", batch_first=True),
    "convolution": lambda: lambda x, layers=convolution_over_time(): layers(x.mT),  # noqa: B008
}


@pytest.mark.parametrize("example", [(1, 1), (6, 6)])  # Sizes that broadcast, or coincide.
@pytest.mark.parametrize("name", SEQUENCES)
def test_batch_and_length_are_both_free(name, example):
    model, axes = SEQUENCES[name](), {"input": {0: "batch", 1: "length"}}
    proto = exported(model, treadle.randn(*example, 6), dynamic_axes=axes)
    assert shapes(proto.graph.input) == [["batch", "length", 6]]
    model = model.eval() if isinstance(model, nn.Module) else model
    for sizes in [*itertools.product((0, 1, 2, 6), repeat=2), (3, 47)]:
        x = treadle.randn(*sizes, 6)
        try:
            run(proto, x)
        except (Fail, InvalidArgument, RuntimeException):
            assert 0 in sizes
        else:
            assert_reproduces(proto, model, (x,))


def test_a_recurrent_layer_does_not_grow_with_its_length():
    model = nn.LSTM(3, 4)
    short, long = (exported(model, treadle.zeros(n, 2, 3), dynamic_axes={}) for n in (3, 300))
    kinds = [node.op_type for node in long.graph.node]
    assert kinds == [node.op_type for node in short.graph.node] and kinds.count("Scan") == 1


def test_unnamed_axes_that_the_model_needs_equal():
    proto = exported(lambda x: x @ x, treadle.ones(3, 3), dynamic_axes={"input": [0, 1]})
    assert_reproduces(proto, lambda x: x @ x, (treadle.randn(5, 5),))


def test_axes_of_one_name_must_have_one_size():
    proto = exported(lambda x, y: (x.mean(), y.mean()), (treadle.ones(3), treadle.ones(3)))
    with pytest.raises(InvalidArgument, match="must have one size"):
        run(proto, (treadle.ones(4), treadle.ones(5)))


def test_python_has_its_own_names_again_afterwards():
    exported(lambda x: x * int(x.size(0)) / float(len(x)), treadle.ones(3))
    assert not globals().keys() & {"len", "int", "float"}
