"""Users' own operations, and the checks and whole derivatives that are built on `grad`."""

import numpy as np
import pytest
import torch

import treadle
from tests.modes import eager_and_compiled
from treadle import autograd
from treadle.autograd import Function
from treadle.autograd.function import once_differentiable


def leaf(*shape, library=treadle):
    return library.tensor(np.random.default_rng(shape).normal(size=shape), requires_grad=True)


class Polar(Function):
    """Two results and a label, from two tensors and a number. It saves its results."""

    @staticmethod
    def forward(ctx, log_radius, angle, turns):
        x, y = log_radius.exp() * (turns * angle).cos(), log_radius.exp() * (turns * angle).sin()
        ctx.save_for_backward(x, y)
        ctx.turns = turns
        return x, y, x > 0

    @staticmethod
    def backward(ctx, grad_x, grad_y, _):
        x, y = ctx.saved_tensors
        return grad_x * x + grad_y * y, ctx.turns * (grad_y * x - grad_x * y), None


class Cube(Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class NumpySine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return treadle.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * treadle.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


def identity_with(backward):
    class Identity(Function):
        forward = staticmethod(lambda ctx, x, label: x)

    Identity.backward = staticmethod(lambda ctx, grad: backward(grad))
    return lambda x: Identity.apply(x, "label")


def doubled_in_place(a, b):
    copy = a * b
    DoubleInPlace.apply(copy)
    return copy


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: Polar.apply(a, b, 2),
        lambda a, b: Polar.apply(a, b, 2)[1],
        lambda a, b: Polar.apply(a.detach() * 0, b, 2)[0],
        lambda a, b: Cube.apply(a) * b,
        doubled_in_place,
    ],
)
def test_own_rules_hold_to_second_order(function):
    inputs = (leaf(2, 3), leaf(3))
    assert autograd.gradcheck(function, inputs)
    assert autograd.gradgradcheck(function, inputs)


@eager_and_compiled
def test_a_rule_replaces_the_true_gradient(prepare):
    reverse = identity_with(lambda grad: (-grad, None))
    x = leaf(3)
    gradient = prepare(lambda scale: autograd.grad((reverse(x) * scale).sum(), x)[0])
    for scale in (1.0, 2.0, 3.0, 4.0):
        assert gradient(scale).tolist() == [-scale] * 3
    assert x.is_leaf


def test_numpy_works_eagerly_but_only_once_differentiable():
    x = leaf(3)
    assert autograd.gradcheck(NumpySine.apply, x)
    (slope,) = autograd.grad(NumpySine.apply(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_numpy_runs_when_compiled():
    sine = treadle.compile(NumpySine.apply)
    for _ in range(3):
        x = leaf(3)
        sine(x).sum().backward()
        assert treadle.allclose(x.grad, x.cos())


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad: grad, "1 gradients for 2 arguments"),
        (lambda grad: (grad, grad), "non-tensor argument 1"),
        (lambda grad: (grad[:2], None), r"shape \[2\] for argument 0, of shape \[3\]"),
    ],
)
def test_a_malformed_gradient_raises(backward, message):
    with pytest.raises(RuntimeError, match=f"IdentityBackward.*{message}"):
        identity_with(backward)(leaf(3)).sum().backward()


def test_a_returned_gradient_is_not_taken_over():
    kept, x = treadle.ones(3).double(), leaf(3)
    for _ in range(2):
        identity_with(lambda grad: (kept, None))(x).sum().backward()
    assert (kept.tolist(), x.grad.tolist()) == ([1] * 3, [2] * 3)


def test_saved_tensors_are_checked_and_freed():
    x = Polar.apply(leaf(3), leaf(3), 1)[0]
    total = x.sum()
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()
    x, y, _ = Polar.apply(leaf(3), leaf(3), 1)
    y.add_(1)
    with pytest.raises(RuntimeError, match=r"inplace operation.*PolarBackward"):
        x.sum().backward()


def test_gradcheck_finds_a_wrong_rule_and_restores_its_inputs():
    wrong, x = identity_with(lambda grad: (grad * 1.01, None)), leaf(3)
    assert not autograd.gradcheck(wrong, x, raise_exception=False)
    with pytest.raises(autograd.GradcheckError, match="Jacobian mismatch"):
        autograd.gradcheck(wrong, x)
    assert not autograd.gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert x.tolist() == leaf(3).tolist()


def flattened(nested):
    if isinstance(nested, tuple):
        return [array for part in nested for array in flattened(part)]
    return [nested.detach().numpy()]


@eager_and_compiled
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, a, b: f.jacobian(lambda a: a.tanh().sum(0), a),
        lambda f, a, b: f.jacobian(lambda a, b: (a * b, b.exp()), (a, b)),
        lambda f, a, b: f.jacobian(lambda b, c: b * c.sin(), (b, b), create_graph=True),
        lambda f, a, b: f.hessian(lambda b: b.logsumexp(0), b),
        lambda f, a, b: f.hessian(lambda a, b: (a.sin() @ b).sum(), (a, b)),
        lambda f, a, b: f.vjp(lambda a: a.exp(), a, a),
    ],
)
def test_whole_derivatives_match_pytorch(derivative, prepare):
    expected = derivative(
        torch.autograd.functional, leaf(2, 3, library=torch), leaf(3, library=torch)
    )
    found = prepare(lambda a, b: derivative(autograd.functional, a, b))(leaf(2, 3), leaf(3))
    for ours, theirs in zip(flattened(found), flattened(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


def test_a_strict_jacobian_refuses_an_unused_input():
    with pytest.raises(RuntimeError, match="independent of input 1"):
        autograd.functional.jacobian(lambda a, b: a * 2, (leaf(2), leaf(3)), strict=True)


@eager_and_compiled
def test_gradients_that_reach_the_users_code_can_be_viewed(prepare):
    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.view(-1).view_as(grad) * 2

    def padded_sum(x):  # The gradient of padding is a slice.
        return treadle.nn.functional.pad(x, (1, 1)).square().sum()

    def step(x):
        hooked = x + 0
        hooked.register_hook(lambda grad: grad.view(-1).view_as(grad))
        inputs = x, hooked, Double.apply(x)
        return [treadle.autograd.grad(padded_sum(y), x)[0].view(-1) for y in inputs]

    grads = prepare(step)(treadle.ones(2, 2, requires_grad=True))
    assert [grad.tolist() for grad in grads] == [[2] * 4, [2] * 4, [8] * 4]
