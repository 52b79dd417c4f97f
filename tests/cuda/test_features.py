"""Deferral, varying sizes, loops, transforms and bfloat16 give on the GPU what NumPy gives."""

import math

import pytest

import treadle
from treadle import func, nn, optim
from treadle.graph import Node
from treadle.graph import primitives as p
from treadle.nn import functional as F

HOT_THRESHOLD = 3


@pytest.fixture
def agrees(gpu):
    """Runs `program(device)`, which gives tensors, hot on the GPU and in NumPy on the CPU."""

    def check(program):
        found = {}
        for device, threshold in ("cpu", math.inf), ("cuda", HOT_THRESHOLD):
            treadle.set_hot_threshold(threshold)
            treadle.manual_seed(0)
            found[device] = list(program(device))
        assert all(x.is_cuda for x in found["cuda"])
        for ours, expected in zip(found["cuda"], found["cpu"], strict=True):
            treadle.testing.assert_close(ours.cpu(), expected, rtol=1e-4, atol=1e-5)

    return check


def training(device, rows, decorate=lambda step: step, reads_loss=False):
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @decorate
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        assert not reads_loss or loss.item() > 0
        loss.backward()
        optimizer.step()
        return loss.detach()

    for count in rows:
        optimizer.param_groups[0]["lr"] *= 0.9
        yield step(treadle.randn(count, 5).to(device), treadle.randint(3, (count,)).to(device))
    yield from (x.detach() for x in model.parameters())


@pytest.mark.parametrize("reads_loss", [False, True])
def test_an_undecorated_loop(agrees, reads_loss):
    agrees(lambda device: training(device, [7] * 8, reads_loss=reads_loss))


@pytest.mark.parametrize("decorate", [lambda step: step, treadle.compile])
def test_batches_of_varying_size(agrees, decorate):
    agrees(lambda device: training(device, [3, 9, 5, 6, 9, 3, 9, 9], decorate))


def test_bfloat16_is_added_up_in_float32(agrees):
    def program(device):
        x = treadle.randint(-3, 4, (5, 600)).to(device, treadle.bfloat16)  # The sums are exact.
        rows = treadle.zeros(600, dtype=treadle.long, device=device)

        def totals(x):
            return x @ x.T, x.abs().sum(1), x.new_zeros(1, 5).index_add(0, rows, x.T.abs())

        return *totals(x), *treadle.compile(totals)(x)

    agrees(program)


def test_autocast_on_the_gpu_is_refused(gpu):
    with pytest.raises(NotImplementedError, match="on a GPU"), treadle.autocast("cuda"):
        pass


def test_a_hot_undecorated_step_is_one_launch(agrees, stand_in):
    treadle.set_hot_threshold(HOT_THRESHOLD)
    steps = training("cuda", [7] * 9)
    for _ in range(8):
        next(steps)
    stand_in.calls.clear()
    next(steps)
    assert sum("Launch" in name for name in stand_in.calls) == 1


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer(agrees, layer):
    def program(device):
        model = layer(3, 4).to(device)

        @treadle.compile
        def gradients(x):
            return treadle.autograd.grad(model(x)[0].square().sum(), list(model.parameters()))

        for length in 3, 5:
            yield from gradients(treadle.randn(length, 2, 3).to(device))

    agrees(program)


def test_a_mapped_gradient(agrees):
    def loss(weight, x, y):
        return F.cross_entropy(F.gelu(x) @ weight, y)

    def program(device):
        each = func.vmap(func.grad(loss), in_dims=(None, 0, 0))
        data = treadle.randn(5, 3), treadle.randn(6, 5), treadle.randint(3, (6,))
        for function in each, treadle.compile(each):
            yield function(*(x.to(device) for x in data))

    agrees(program)


def test_forward_mode(agrees):
    def program(device):
        slope = treadle.compile(lambda x, v: func.jvp(lambda x: x.sin() * x.sum(), (x,), (v,)))
        return slope(*treadle.randn(2, 7).to(device))

    agrees(program)


def test_a_rewrite_to_a_constant_stays_on_the_gpu(agrees):
    def exp_to_one(node):
        if node.primitive == p.Exp():
            return Node(p.Expand(node.shape), [Node(p.Constant(treadle.ones(()).numpy()))])

    def program(device):
        both = treadle.compile(lambda x: (x.exp(), x.exp() + x), rewrites=[exp_to_one])
        ones, shifted = both(treadle.arange(3.0).to(device))
        assert shifted.tolist() == [1, 2, 3]
        return ones, shifted

    agrees(program)
