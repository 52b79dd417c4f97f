"""What PyTorch's samples leave out: our own functions, edge values, errors, higher derivatives."""

import math

import numpy as np
import pytest

import treadle
from tests.modes import eager_and_compiled
from treadle import nn, ones, tensor
from treadle.autograd import gradcheck, gradgradcheck
from treadle.nn import functional as F


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=1e-4, atol=1e-7)


def zeros(*shape):
    return treadle.zeros(shape, dtype=treadle.int64)


TABLE = [[1.0], [2.0], [4.0]]
RAMP = [-1.0, 0.0, 0.5, 1.0, 2.0]
FAR = [-200.0, 200.0]


def bags(offsets, **options):
    return lambda table: F.embedding_bag(tensor([0, 2]), table, tensor(offsets), **options)


# A function, its argument, its value, and the gradient of that value's sum.
VALUES = {
    "crelu": (F.crelu, RAMP, [0, 0, 0.5, 1, 1], [0, 1, 1, 1, 0]),
    "screlu": (F.screlu, RAMP, [0, 0, 0.25, 1, 1], [0, 0, 1, 2, 0]),
    "sqrrelu": (F.sqrrelu, RAMP, [0, 0, 0.25, 1, 4], [0, 0, 1, 2, 4]),
    "pairwise_mul": (F.pairwise_mul, [[1.0, 2, 3, 4]], [[3, 8]], [[3, 4, 1, 2]]),
    "select_bucket": (
        lambda x: F.select_bucket(x, tensor([1, 0], dtype=treadle.uint8), 2),
        [[math.nan, 2, 3, 4], [5, 6, 7, 8]],
        [[3, 4], [5, 6]],
        [[0, 0, 1, 1], [1, 1, 0, 0]],
    ),
    "bucket_linear": (
        lambda w: F.bucket_linear(
            tensor([[1.0, 2], [3, 4], [5, 6]]), w, tensor([1, 0, 1]), tensor([[10.0], [20], [30]])
        ),
        [[[1.0, 0]], [[0, 2]], [[math.nan, 0]]],
        [[24], [13], [32]],
        [[[3, 4]], [[6, 8]], [[0, 0]]],
    ),
    "abs_power_error": (
        lambda x: F.abs_power_error(x, ones(3), 0.5, "none"),
        [-3.0, 1, 2],
        [2, 0, 1],
        [-0.25, 0, 0.5],
    ),
    "fake_quantize, to the nearest": (
        lambda x: F.fake_quantize(x, 64) * 64,
        [0.999, 2.5 / 64, -0.5 / 64, 0.49999997 / 64],
        [64, 3, -1, 0],
        [64] * 4,
    ),
    "fake_quantize, toward zero": (
        lambda x: F.fake_quantize(x, 10, round=False),
        [0.999, -0.19, 0.7],  # The float32 nearest to 0.7 is below it.
        [0.9, -0.1, 0.6],
        [1] * 3,
    ),
    "clamp_pass_through": (lambda x: F.clamp_pass_through(x, 0, 1), [-1.0, 2], [0, 1], [1, 1]),
    "sparse_linear": (
        lambda table: F.sparse_linear(tensor([[2, -1, 2], [-1, -1, -1]]), table, tensor([0.5])),
        TABLE,
        [[8.5], [0.5]],
        [[0], [0], [2]],
    ),
    "sparse_linear with values": (
        lambda values: F.sparse_linear(tensor([-1, 2, 1]), tensor(TABLE), values=values),
        [math.nan, 3, 5],
        [22],
        [0, 4, 2],
    ),
    "sparse_linear with narrow indices": (
        lambda table: F.sparse_linear(tensor([127, -1], dtype=treadle.int8), table.expand(300, 1)),
        [3.0],
        [3],
        [1],
    ),
    "one_hot": (lambda x: F.one_hot(x.long(), 3) * x[:, None], [2.0], [[0, 0, 2]], [1]),
    "sum of empty bags": (bags([0, 0, 2], mode="sum"), TABLE, [[0], [5], [0]], [[1], [0], [1]]),
    "mean of empty bags": (bags([0, 0, 2]), TABLE, [[0], [2.5], [0]], [[0.5], [0], [0.5]]),
    "mean without padding": (bags([0], padding_idx=0), TABLE, [[4]], [[0], [0], [1]]),
    "variance far from zero": (
        lambda x: F.layer_norm(x, [3]),
        [10000.0, 10001, 10002],
        [-1.2247, 0, 1.2247],
        [0, 0, 0],
    ),
    "saturated softplus": (F.softplus, FAR, [0, 200], [0, 1]),
    "saturated logsigmoid": (F.logsigmoid, FAR, [-200, 0], [1, 0]),
    "saturated sigmoid": (F.sigmoid, FAR, [0, 1], [0, 0]),
    "saturated tanh": (F.tanh, FAR, [-1, 1], [0, 0]),
    "saturated elu": (F.elu, FAR, [-1, 200], [0, 1]),
    **{f"saturated {f.__name__}": (f, FAR, [0, 200], [0, 1]) for f in (F.silu, F.mish, F.gelu)},
    "saturated tanh gelu": (lambda x: F.gelu(x, "tanh"), FAR, [0, 200], [0, 1]),
    "saturated logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, tensor([1.0, 0]), reduction="none"),
        FAR,
        [200, 200],
        [-1, 1],
    ),
    "certain probabilities": (
        lambda x: F.binary_cross_entropy(x, ones(2), reduction="none"),
        [0.0, 1],
        [100, 0],
        [-1e12, 0],
    ),
    "impossible class": (
        lambda x: F.cross_entropy(x, tensor(0)),
        [0, 0, -math.inf],
        0.6931,
        [-0.5, 0.5, 0],
    ),
    "tied maxima": (lambda x: F.max_pool1d(x, 2, 1), [[5.0, 5, 5]], [[5, 5]], [[1, 1, 0]]),
    "padding never wins": (
        lambda x: F.max_pool1d(x, 2, padding=1),
        [[-math.inf, math.nan, 1]],
        [[-math.inf, math.nan]],
        [[1, 1, 0]],
    ),
    "query with no key": (
        lambda x: F.scaled_dot_product_attention(x, x, x, tensor([[False, False], [True, False]])),
        [[2.0], [3]],
        [[0], [2]],
        [[1], [0]],
    ),
}


@pytest.mark.parametrize("name", VALUES)
@eager_and_compiled
def test_value_and_gradient(prepare, name):
    function, argument, *expected = VALUES[name]

    def both(x):
        value = function(x)
        return value, *treadle.autograd.grad(value.sum(), x)

    for pair in zip(prepare(both)(tensor(argument, requires_grad=True)), expected, strict=True):
        assert_close(*pair)


# The functions that have a gradient rule of their own, on a tensor of shape (2, 3, 4).
OWN_GRADIENTS = {
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, "tanh"),
    "screlu": F.screlu,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "layer_norm": lambda x: F.layer_norm(x, [4], x[0, 0], x[1, 1]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "max_pool": lambda x: F.max_pool2d(x, 2, 1).square(),
    "cross_entropy": lambda x: F.cross_entropy(x, tensor([[0, 1, 2, -100]] * 2)).square(),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(*x.sigmoid()),
    "logit cross-entropy": lambda x: F.binary_cross_entropy_with_logits(*x),
}


@pytest.mark.parametrize("name", OWN_GRADIENTS)
def test_own_gradients_hold_to_second_order(name):
    treadle.manual_seed(0)
    x = treadle.randn(2, 3, 4, dtype=treadle.float64, requires_grad=True)
    assert gradcheck(OWN_GRADIENTS[name], (x,))
    assert gradgradcheck(OWN_GRADIENTS[name], (x,))


# A function, its arguments, and what the error shows after the function's name.
MISMATCHES = [
    (F.linear, (ones(2, 3), ones(4, 5)), r"\[2, 3\].*\[4, 5\]"),
    (F.linear, (ones(2, 3).double(), ones(4, 3)), r"float64\[2, 3\].*float32\[4, 3\]"),
    (F.linear, (ones(2, 3), ones(4, 3), ones(3)), r"\[4, 3\].*\[3\]"),
    (F.sparse_linear, (ones(2, 3), ones(4, 5)), r"integers.*float32\[2, 3\]"),
    (F.sparse_linear, (zeros(2, 3), ones(4, 5), None, ones(2, 1)), r"\[2, 3\].*\[2, 1\]"),
    (F.embedding_bag, (zeros(2, 3), ones(4, 5), zeros(1)), r"\[2, 3\].*\[1\]"),
    (F.conv2d, (ones(1, 2, 5, 5), ones(4, 3, 3, 3)), r"\[1, 2, 5, 5\].*\[4, 3, 3, 3\]"),
    (F.conv1d, (ones(1, 3, 2), ones(4, 3, 5)), r"\[5\].*\[1, 3, 2\]"),
    (F.conv_transpose1d, (ones(1, 3, 2), ones(4, 3, 5)), r"\[1, 3, 2\].*\[4, 3, 5\]"),
    (F.max_pool2d, (ones(4, 4), 2), r"\[4, 4\]"),
    (F.layer_norm, (ones(2, 3), [4]), r"\[4\].*\[2, 3\]"),
    (F.batch_norm, (ones(2, 3), ones(4), ones(4)), r"\[2, 3\].*\[4\]"),
    (F.batch_norm, (ones(1, 3), None, None, None, None, True), r"more than 1 value.*\[1, 3\]"),
    (F.mse_loss, (ones(4, 2), ones(3, 2)), r"\[4, 2\].*\[3, 2\]"),
    (F.cross_entropy, (ones(4, 2), zeros(3)), r"\[4, 2\].*\[3\]"),
    (F.cross_entropy, (ones(4, 2), ones(4)), r"integers.*float32\[4\]"),
    (F.nll_loss, (ones(4, 2), zeros(4, 1)), r"\[4, 2\].*\[4, 1\]"),
    (F.binary_cross_entropy_with_logits, (ones(4, 1), ones(4)), r"\[4, 1\].*\[4\]"),
    (F.scaled_dot_product_attention, (ones(2, 3), ones(2, 4), ones(2, 4)), r"\[2, 3\].*\[2, 4\]"),
    (F.cosine_similarity, (ones(2, 3), ones(2, 4)), r"\[2, 3\].*\[2, 4\]"),
    (F.bucket_linear, (ones(4, 6), ones(2, 3, 5), zeros(4).long()), r"\[4, 6\].*\[2, 3, 5\]"),
    (F.select_bucket, (ones(4, 6), zeros(3), 2), r"\[4, 6\].*\[3\]"),
    (F.pairwise_mul, (ones(4, 3),), r"\[4, 3\]"),
    (nn.GRU(3, 4), (ones(5, 2, 3), ones(1, 7, 4)), r"\[5, 2, 3\].*\[1, 7, 4\]"),
    (nn.MultiheadAttention(4, 2), (ones(5, 2, 4), *ones(2, 5, 3, 4)), r"\[5, 2, 4\].*\[5, 3, 4\]"),
]


def name_of(function):
    return getattr(function, "__name__", type(function).__name__)


@pytest.mark.parametrize(
    ("function", "args", "shown"), MISMATCHES, ids=[name_of(row[0]) for row in MISMATCHES]
)
@eager_and_compiled
def test_a_mismatch_names_the_call_and_the_shapes(prepare, function, args, shown):
    with pytest.raises((RuntimeError, ValueError), match=f"^{name_of(function)}: .*{shown}"):
        prepare(function)(*args)


@pytest.mark.parametrize(
    ("function", "values", "error", "shown"),
    [
        (lambda i: F.embedding(i, ones(3, 1)), [0, 3], IndexError, "index 3 "),
        (lambda i: F.embedding(i, ones(3, 1)), [0, -1], IndexError, "index -1 "),
        (lambda i: F.sparse_linear(i, ones(3, 1)), [-1, 3], IndexError, "index 3 "),
        (lambda i: F.sparse_linear(i, ones(3, 1)), [-1, -2], IndexError, "index -2 "),
        (lambda i: F.embedding_bag(zeros(4), ones(3, 1), i), [0, 3, 2], RuntimeError, "offset 2 "),
        (lambda i: F.embedding_bag(zeros(4), ones(3, 1), i), [1, 2], RuntimeError, "offset 1 "),
        (lambda i: F.embedding_bag(zeros(4), ones(3, 1), i), [0, 5], RuntimeError, "offset 5 "),
        (lambda i: F.cross_entropy(ones(2, 3), i), [-100, 3], IndexError, "target 3 "),
        (lambda i: F.select_bucket(ones(2, 4), i, 2), [0, 2], IndexError, "bucket 2 "),
        (lambda i: F.one_hot(i, 3), [0, -1], RuntimeError, "class -1 "),
        (lambda p: F.binary_cross_entropy(p, ones(1)), [1.5], RuntimeError, "between 0 and 1"),
    ],
)
@eager_and_compiled
def test_a_value_out_of_range_raises(prepare, function, values, error, shown):
    with pytest.raises(error, match=shown):
        prepare(function)(tensor(values))


@eager_and_compiled
def test_a_loss_that_broadcasts_warns(prepare):
    with pytest.warns(UserWarning, match=r"\[2\].*\[2, 1\]") as warned:
        loss = prepare(lambda *pair: F.mse_loss(*pair))(tensor([[0.0], [4]]), tensor([0.0, 4]))
    assert loss.item() == 8
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    "function",
    [
        F.dropout,
        F.leaky_relu,
        F.elu,
        F.softplus,
        F.fake_quantize,
        F.clamp_pass_through,
        lambda x, bound: F.hardtanh(x, -bound, bound),
        lambda x, power: F.abs_power_error(*x, power),
        lambda x, delta: F.huber_loss(*x, delta=delta),
        lambda x, var: F.gaussian_nll_loss(*x, var),
        lambda x, share: F.cross_entropy(x, zeros(2), label_smoothing=share),
        lambda x, eps: F.layer_norm(x, [9], eps=eps),
        lambda x, scale: F.scaled_dot_product_attention(x, x, x, scale=scale),
    ],
)
def test_a_float_setting_changes_without_retracing(function):
    def both(x, setting):
        value = function(x, setting)
        return value, *treadle.autograd.grad(value.square().sum(), x)

    x, compiled = treadle.linspace(-2, 2, 18).reshape(2, 9).requires_grad_(), treadle.compile(both)
    for setting in (0.3, 0.6, 0.7, 0.75, 0.8, 0.85):
        treadle.manual_seed(0)
        expected = both(x, setting)
        treadle.manual_seed(0)
        for pair in zip(compiled(x, setting), expected):
            np.testing.assert_allclose(*(y.detach().numpy() for y in pair), rtol=1e-4, atol=1e-5)
    assert compiled.trace_count <= 3  # One for each float that is found to vary.


def test_evaluation_uses_running_statistics_and_no_dropout():
    norm, x = nn.BatchNorm1d(1), tensor([[2.0], [6]])
    assert_close(norm(x), [[-1], [1]])
    assert_close(nn.Sequential(norm, nn.Dropout()).eval()(x), [[1.2271], [4.2950]])
    assert_close(norm.running_mean, [0.4])


@pytest.mark.parametrize(
    ("dropout", "by_channel"), [(F.dropout, False), (F.dropout1d, True), (F.dropout2d, True)]
)
def test_dropout_keeps_the_mean_and_its_mask(dropout, by_channel):
    treadle.manual_seed(0)
    x = ones(100, 100, 2, requires_grad=True)
    dropped = dropout(x, 0.2)
    dropped.sum().backward()
    assert set(dropped.flatten().tolist()) == {0, 1.25}
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    assert treadle.equal(x.grad, dropped)
    assert treadle.equal(dropped[..., 0], dropped[..., 1]) == by_channel


@eager_and_compiled
def test_gumbel_softmax_draws_by_the_softmax(prepare):
    def draw(logits):
        hard = F.gumbel_softmax(logits.expand(20_000, 3), tau=0.5, hard=True)
        return hard, treadle.autograd.grad(hard[:, 0].mean(), logits)[0]

    treadle.manual_seed(0)
    logits = treadle.tensor([0.0, 1.0, -1.0], requires_grad=True)
    hard, grad = prepare(draw)(logits)
    assert hard.unique().tolist() == [0, 1] and (hard.sum(1) == 1).all()
    assert hard.mean(0).allclose(logits.softmax(0), atol=0.01)
    assert grad.sign().tolist() == [1, -1, -1]
