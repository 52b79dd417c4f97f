"""Gradients that cross the boundary of a compiled function, in either direction."""

import pytest

import treadle
from tests.capture.replay import grads, replays, training_step
from treadle import autograd, nn, optim


@replays(traces=1)
def test_training_around_a_compiled_module(compile):
    first = nn.Linear(2, 3)
    rest = compile(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 1)))
    model = nn.Sequential(first, rest)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    # Two calls come before the backward pass, and each must keep its own dropout mask.
    step = training_step(lambda x: model(x) * model(x + 1), optimizer)
    for _ in range(4):
        yield step(treadle.randn(5, 2), treadle.randn(5, 1)), grads(model), model.state_dict()


@replays(traces=1)
def test_higher_derivatives_from_outside(compile):
    model = compile(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)))
    for _ in range(4):
        model.zero_grad()
        x = treadle.randn(3, 1, requires_grad=True)
        (first,) = autograd.grad(model(x).square().sum(), x, create_graph=True)
        (second,) = autograd.grad(first.sum(), x, create_graph=True)
        second.square().sum().backward()
        yield first, second, x.grad, grads(model)


@replays(traces=1)
def test_only_some_results_are_used(compile):
    a, b = (treadle.ones(2, requires_grad=True) for _ in range(2))
    function = compile(lambda x: (a * x, (b - 1).sqrt()))
    for i in range(4):
        a.grad = b.grad = None
        function(treadle.randn(2))[i % 2].sum().backward()
        yield a.grad, b.grad


@replays(traces=1)
def test_a_result_made_from_another(compile):
    w = treadle.randn(3, requires_grad=True)

    @compile
    def function(x):
        hidden = (w * x).tanh()
        hidden.register_hook(lambda grad: grad * 3)
        hidden.retain_grad()
        return hidden.square().sum() * w, hidden, hidden[1:], w[:2]

    w.register_hook(lambda grad: grad * 2)
    for _ in range(4):
        y, hidden, part, own = function(treadle.randn(3))
        loss = y.sum() + hidden.sum() + part.prod() + own.sum()
        yield autograd.grad(loss, [hidden, w], retain_graph=True)
        loss.backward()
        yield w.grad


class Reverse(autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.strength, None


@replays(traces=1)
def test_a_float_that_only_the_backward_pass_uses(compile):
    function = compile(lambda x, strength: Reverse.apply(x, strength).sin())
    x = treadle.randn(2, requires_grad=True)
    results = [function(x, i / 4) for i in range(4)]
    for result in results:
        yield autograd.grad(result.sum(), x)


@replays(traces=1)
def test_an_argument_that_is_changed_in_place(compile):
    w = treadle.randn(2, requires_grad=True)
    function = compile(lambda x: x.mul_(w).sum())
    for _ in range(4):
        leaf = treadle.randn(2, requires_grad=True)
        x = leaf * 2
        (function(x) + x.square().sum()).backward()
        yield x, leaf.grad, w.grad


@replays()
def test_a_view_that_is_changed_in_place(compile):
    w = treadle.randn(2, requires_grad=True)
    function = compile(lambda x: x.mul_(w))
    for _ in range(4):
        leaf = treadle.randn(3, 2, requires_grad=True)
        base = leaf * 2
        function(base[0] * 1)
        function(base[1])
        base.sum().backward()
        yield base, leaf.grad, w.grad


@replays(traces=2)
def test_inputs_that_were_cast_once(compile):
    leaves = [treadle.randn(3, dtype=treadle.float64, requires_grad=True) for _ in range(2)]
    captured, passed = (leaf.float() for leaf in leaves)
    function = compile(lambda x: (x * captured).sum().backward())
    for _ in range(4):
        yield function(passed), [leaf.grad for leaf in leaves]


@replays(traces=2)
def test_a_captured_view_of_a_parameter(compile):
    w = treadle.randn(2, 3, requires_grad=True)
    tied = w.t()
    step = compile(training_step(lambda x: x @ w @ tied, optim.SGD([w], lr=0.1)))
    for _ in range(4):
        yield step(treadle.randn(4, 2), treadle.randn(4, 2)), w


@replays()
def test_a_backward_pass_that_leaves_the_function(compile):
    encoder, head = nn.Linear(2, 3), compile(nn.Linear(3, 3))
    optimizer = optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    step = compile(training_step(head, optimizer))
    for _ in range(4):
        hidden = head(encoder(treadle.randn(4, 2)).tanh())
        yield step(hidden, treadle.randn(4, 3)), encoder.state_dict(), grads(head)
        with pytest.raises(RuntimeError, match="a second time"):
            hidden.sum().backward()


def test_leaving_the_function_runs_the_python_and_compiles_once():
    w = treadle.ones(1, requires_grad=True)
    function = treadle.compile(lambda x: x.sum().backward())
    for _ in range(10):
        function(w * w)
    assert w.grad.item() == 20 and function.trace_count <= 3
    assert "made outside" in function.explain(w * w).obstacle.cause


def test_a_used_history_raises():
    model = nn.Linear(1, 1)
    step = treadle.compile(training_step(model, optim.SGD(model.parameters(), lr=0.1)))
    for _ in range(4):
        with pytest.raises(RuntimeError, match="a second time"):
            step(treadle.ones(1), treadle.ones(1)).backward()


@pytest.mark.parametrize("forward_is_compiled", [False, True])
def test_a_compiled_update_counts_as_an_edit(forward_is_compiled):
    w = treadle.ones(2, requires_grad=True)
    update = treadle.compile(treadle.no_grad()(lambda x: x.mul_(2)))
    forward = treadle.compile(treadle.prod) if forward_is_compiled else treadle.prod
    for edit in [lambda: update(w), treadle.compile(lambda: update(w))] * 4:
        loss = forward(w)
        edit()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@replays()
def test_a_hook_with_a_python_effect(compile):
    seen = []

    @compile
    def function(x):
        y = x * 2
        y.register_hook(seen.append)
        return y + 1

    for i in range(4):
        (function(treadle.ones(1, requires_grad=True)) * i).backward()
    yield seen
