"""Eager composites give the same answers once they are compiled, and are compiled only when hot."""

import gc
import math
import weakref

import pytest

import treadle
from tests.tracing.replay import assert_same, grads, snapshot, training_step
from treadle import autograd, nn, optim, randint, randn
from treadle.core import hot
from treadle.nn import functional as F


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(hot, "_compiled", {})
    monkeypatch.setattr(hot, "_heat", {})
    monkeypatch.setattr(hot, "_threshold", math.inf)


def agrees(program):
    """Runs a generator on NumPy alone, and then with every composite compiled at once."""
    runs = []
    for threshold in (math.inf, 0):
        treadle.set_hot_threshold(threshold)
        treadle.manual_seed(0)
        runs.append([snapshot(seen) for seen in program()])
    assert_same(runs[1], runs[0])
    assert hot._compiled and -1 not in hot._heat.values(), "it fell back to NumPy"
    assert all(compiled.trace_count <= 2 for compiled in hot._compiled.values())


def leaf(*shape):
    return randn(*shape, dtype=treadle.float64, requires_grad=True)


def wide():
    return leaf(129, 131)


COMPOSITES = {
    "linear": lambda: (F.linear, leaf(5, 3), leaf(2, 3), leaf(2)),
    "convolution": lambda: (nn.Conv2d(2, 3, 3, padding=1).double(), leaf(2, 2, 5, 5)),
    "transposed": lambda: (nn.ConvTranspose1d(2, 3, 3, stride=2).double(), leaf(2, 2, 5)),
    "max pool": lambda: (nn.MaxPool2d(2), leaf(2, 2, 5, 5)),
    "average pool": lambda: (nn.AvgPool1d(3, 2, 1), leaf(2, 2, 7)),
    "attention": lambda: (F.scaled_dot_product_attention, *leaf(3, 2, 5, 4)),
    "sparse layer": lambda: (F.sparse_linear, randint(-1, 6, (4, 3)), leaf(6, 2)),
    "embedding": lambda: (F.embedding, randint(6, (4, 3)), leaf(6, 2), 1),
    "layer norm": lambda: (nn.LayerNorm(3).double(), leaf(4, 3)),
    "batch norm": lambda: (nn.BatchNorm1d(3).double(), leaf(4, 3)),
    "group norm": lambda: (nn.GroupNorm(2, 4).double(), leaf(2, 4, 3)),
    "dropout": lambda: (F.dropout, leaf(4, 3)),
    "cross entropy": lambda: (F.cross_entropy, leaf(4, 3), randint(3, (4,))),
    "logit loss": lambda: (F.binary_cross_entropy_with_logits, leaf(4), leaf(4).sigmoid()),
    "squared error": lambda: (F.mse_loss, leaf(4), leaf(4)),
    "gelu": lambda: (F.gelu, leaf(4)),
    "lstm": lambda: (lambda x: nn.LSTM(2, 3).double()(x)[0], leaf(3, 2, 2)),
    "gru": lambda: (lambda x: nn.GRU(2, 3).double()(x)[0], leaf(3, 2, 2)),
    "relu in place": lambda: (lambda x: F.relu(x * 1, inplace=True), wide()),
    "clamped square": lambda: (lambda x: x.clamp(0.0, 1.0) ** 2, wide()),
    "saturating": lambda: (lambda x: x.tanh().sigmoid(), wide()),
    "softmax": lambda: (lambda x: x.softmax(0) + x.log_softmax(1), wide()),
    "reductions": lambda: (lambda x: x.t().sum(0) + x.amax(1), wide()),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_values_and_two_derivatives(name):
    def program():
        for _ in range(4):
            function, *arguments = COMPOSITES[name]()
            inputs = [x for x in arguments if treadle.is_tensor(x) and x.requires_grad]
            result = function(*arguments)
            first = autograd.grad(result.sin().sum(), inputs, create_graph=True)
            second = autograd.grad(sum(grad.square().sum() for grad in first), inputs)
            yield result, first, second

    agrees(program)


@pytest.mark.parametrize(
    "kind", [optim.SGD, optim.AdamW, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.SparseAdam]
)
def test_training_under_a_schedule(kind):
    def program():
        model = nn.Embedding(5, 2, sparse=kind is optim.SparseAdam)
        optimizer = kind(model.parameters(), lr=0.1)
        step = training_step(model, optimizer)
        for i in range(10):
            optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
            yield step(randint(5, (3,)), randn(3, 2)), model.weight

    agrees(program)


def test_edits_that_numpy_allows_are_allowed():
    def program():
        x = wide()
        for function in (treadle.tanh, treadle.relu, treadle.sum, F.dropout):
            operand = x * 1
            result = function(operand)
            operand.zero_()
            yield autograd.grad(result.sum(), x)
        total = x.sum()
        yield autograd.grad(total, x), autograd.grad(total, x)

    agrees(program)


def test_errors_are_numpys_and_do_not_stop_the_compiling():
    def program():
        table = leaf(3, 2)
        for index in (0, 3, 1):
            try:
                yield F.embedding(treadle.tensor([index]), table)
            except IndexError as error:
                yield str(error)

    agrees(program)


def test_a_composite_is_compiled_when_hot_or_large():
    treadle.set_hot_threshold(10)
    for size in range(30):
        F.gelu(randn(size))
    with autograd.detect_anomaly():
        F.gelu(randn(1_000_000))
    assert not hot._compiled
    for _ in range(10):
        F.gelu(randn(3))
    F.gelu(randn(1_000_000))
    assert len(hot._compiled) == 2


def test_a_seeded_run_repeats_exactly():
    def run():
        treadle.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 9), nn.GELU())
        step = training_step(model, optim.Adam(model.parameters()))
        losses = [step(randn(7, 9), randn(7, 9)).item() for _ in range(10)]
        return losses, [grad.tolist() for grad in grads(model)]

    treadle.set_hot_threshold(5)
    assert run() == run() and hot._compiled


def test_what_is_compiled_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(hot, "MAX_COMPILED", 2)
    treadle.set_hot_threshold(0)
    arrays = []
    for size in range(1, 5):
        x = leaf(size)
        F.gelu(x).sum().backward()
        arrays += weakref.ref(x._data), weakref.ref(x.grad._data)
    del x
    gc.collect()
    assert len(hot._compiled) == 2 and all(array() is None for array in arrays)
