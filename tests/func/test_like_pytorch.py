"""Programs that nest the transforms, run by both libraries: cold, deferred and compiled."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

import treadle
from tests.op_db import assert_agrees

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def scalar(x):
    return (x.sin() * x).log_softmax(-1)[..., 0].sum() + x.sigmoid().prod()


def vector(x):
    return (x[:2] * x[1:].exp()).softmax(0)


@program
def nested_maps(t, x, w):
    dot = t.vmap(t.vmap(lambda a, b: a.dot(b).sigmoid(), (None, 0)), (0, None))
    return dot(x, w), t.vmap(t.outer, (1, -1), 2)(x, w), t.vmap(lambda a: w * 2)(x)


@program
def trees(t, x, w):
    def function(given, scale=1):
        return {"top": (given["x"] * given["w"][0]).max(0).values * scale, "w": given["w"][0] + 1}

    mapped = t.vmap(function, ({"w": None, "x": 0},), {"top": 0, "w": None})
    return mapped({"w": [w], "x": x}, scale=3)


@program
def chunks(t, x, w):
    return t.vmap(vector, 0, 1, chunk_size=3)(x), t.func.jacrev(vector, chunk_size=1)(x[0])


@program
def writes(t, x, w):
    def function(row):
        out = row.new_zeros(2, 3)
        out[0] = row.exp()
        out[1, t.tensor([0, 2])] = w[0, :2]
        out.T[1].mul_(row[0]).sigmoid_()
        out = (out + 1).unsqueeze_(0)
        return out + t.zeros(3).double().index_add(0, t.tensor([1, 1, 0]), row) * row.detach()

    return t.vmap(function)(x), t.func.jacfwd(function)(x[0])


@program
def gradients(t, x, w):
    def function(a, b):
        return scalar(a @ b["w"].T), a * 2

    both = t.func.grad_and_value(function, (0, 1), has_aux=True)
    return both(x, {"w": w}), t.vmap(both, (0, None))(x, {"w": w})


@program
def gradients_of_gradients(t, x, w):
    grad = t.func.grad
    inner = grad(lambda a: grad(lambda b: scalar(a * b))(w[0]).square().sum())
    return inner(x[0]), grad(lambda a: t.vmap(grad(scalar))(a).square().sum())(x)


@program
def unused_input(t, x, w):
    return t.func.grad(lambda a, b: a.sum(), (0, 1))(x, w), t.func.jvp(lambda a: w * 2, (x,), (x,))


@program
def products_with_a_vector(t, x, w):
    output, pullback = t.func.vjp(lambda a, b: (vector(a), a * b), x[0], w[0])
    along = t.vmap(lambda v: t.func.jvp(vector, (x[0],), (v,)))(w)
    return output, pullback((w[1, :2], x[1])), t.vmap(pullback)((x[:, :2], x)), along


@program
def tangents_of_tangents(t, x, w):
    def slope(a):
        return t.func.jvp(scalar, (a,), (w[0],))[1]

    return t.func.jvp(slope, (x[0],), (x[1],)), t.func.grad(slope)(x[0]), t.vmap(slope)(x)


@program
def jacobians(t, x, w):
    def function(a, b):
        return [vector(a) * b.sum(), {"b": b.tanh()}], a + 1

    kinds = t.func.jacrev, t.func.jacfwd
    return [t.vmap(kind(function, (0, 1), has_aux=True), (0, None))(x, w) for kind in kinds]


@program
def hessians(t, x, w):
    kinds = t.func.jacrev, t.func.jacfwd
    every = [outer(inner(vector))(x[0]) for outer in kinds for inner in kinds]
    return every, t.vmap(t.func.hessian(scalar))(x), t.func.hessian(lambda a: t.vmap(scalar)(a))(w)


@program
def stable_gradients(t, x, w):
    def function(a):
        big = a * 500
        return t.nn.functional.softplus(big).sum() + big.sigmoid().sum() + big.logsumexp(0)

    zero = x * t.tensor([0, 1, 1])
    norms = t.vmap(lambda a: (a * 0).norm() + a.prod() + a.cumprod(0).sum())(zero)
    return t.vmap(t.func.grad(function))(x), t.vmap(t.func.jacfwd(function))(x), norms


@program
def masked_tangents(t, x, w):
    return t.func.jvp(lambda a: t.where(a > 0, a.sqrt(), 0), (x.detach(),), (x.detach(),))


@program
def constant_gradient_within_jvp(t, x, w):
    return t.func.jvp(lambda a: a * t.func.grad(scalar)(w.detach()[0]), (x,), (x.cos(),))


@program
def reads(t, x, w):
    def function(a):
        hidden = (a @ w.T).sigmoid()
        return vector(a) * hidden.sum() if hidden.sum() > 1 else hidden

    total = t.func.grad(lambda a: function(a).sum())
    return total(x[0]), t.func.jacrev(function)(x[1]), t.func.hessian(function)(x[2])


@program
def an_index_for_each_example(t, x, w):
    def function(row, i):
        out = row.new_zeros(2, 3)
        out[:, i] = row[i] * w[:, i]
        return out + x[i] + x[i, i]

    return t.vmap(function)(x, t.tensor([2, 0, -1, 2]))


@program
def own_gradient(t, x, w):
    class Scaled(t.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(a, b, factor):
            return (a * b).exp(), a.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:2], output[0])
            ctx.mark_non_differentiable(output[1])
            ctx.factor = inputs[2]

        @staticmethod
        def backward(ctx, grad, _):
            a, b, result = ctx.saved_tensors
            return grad * result * b * ctx.factor, (grad * result * a).sum(0, keepdim=True), None

    def function(a, b):
        return Scaled.apply(a.expand(2, 3), b[None], 3)[0].sum()

    pairs = t.vmap(t.vmap(function, (None, 0)), (0, None))(x, w)
    return pairs, t.vmap(t.func.grad(function, (0, 1)), (0, None))(x, w[0])


@program
def batched_backward(t, x, w):
    leaf = x.detach().requires_grad_()
    y = (leaf @ w.detach().T).sigmoid().sum(0)
    return t.vmap(lambda v: t.autograd.grad(y, leaf, v, retain_graph=True))(t.eye(2))


def run(library, function, x, w):
    """The results, whether each requires grad, and the gradients of a pass back through them."""
    results, structure = tree_flatten(function(library, x, w))
    flags = [result.requires_grad for result in results]
    if not (x.requires_grad and any(flags)):
        return results, flags, str(structure)
    total = sum((result * 0.3).sin().sum() for result in results)
    grads = library.autograd.grad(total, (x, w), materialize_grads=True)
    return [*results, *grads], None, str(structure)


def operands(library, seed, requires_grad):
    rng = np.random.default_rng(seed)
    return [library.tensor(rng.normal(size=(n, 3)), requires_grad=requires_grad) for n in (4, 2)]


@pytest.fixture
def soon_hot():
    treadle.set_hot_threshold(2)


def check(function, ours, seed, requires_grad):
    expected, *their_rest = run(torch, function, *operands(torch, seed, requires_grad))
    actual, *our_rest = ours(*operands(treadle, seed, requires_grad))
    assert our_rest == their_rest
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        assert_agrees(*pair, f"result {position}")


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("function", PROGRAMS)
def test_cold(function, requires_grad):
    check(function, lambda x, w: run(treadle, function, x, w), 0, requires_grad)


@pytest.mark.parametrize(
    ("function", "requires_grad"), [(gradients, False), (writes, True), (reads, False)]
)
def test_deferred(function, requires_grad, soon_hot):
    for seed in range(5):
        check(function, lambda x, w: run(treadle, function, x, w), seed, requires_grad)


@pytest.mark.parametrize(
    ("function", "requires_grad"), [(nested_maps, True), (jacobians, False), (own_gradient, True)]
)
def test_compiled(function, requires_grad):
    compiled = treadle.compile(lambda x, w: run(treadle, function, x, w))
    for seed in range(2):
        check(function, compiled, seed, requires_grad)
