"""Random numbers under the transforms, and what the transforms refuse."""

import pytest

import treadle
from tests.modes import eager_and_compiled
from treadle.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from treadle.nn import functional as F
from treadle.testing import assert_close

DRAWS = [
    lambda x: treadle.randn(64),
    lambda x: F.dropout(x),
    lambda x: F.dropout(treadle.ones(64)),
    lambda x: treadle.empty_like(x).uniform_(),
    lambda x: treadle.randperm(64, generator=treadle.Generator()),
    lambda x: treadle.multinomial(x, 30),
    lambda x: treadle.distributions.Normal(x, 1).rsample(),
]


def distinct(rows):
    return len(set(map(tuple, rows.tolist())))


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("draw", DRAWS)
def test_randomness(draw, chunk_size):
    x = treadle.ones(2 if draw is DRAWS[4] else 3, 64)  # A new generator starts each chunk again.
    assert distinct(vmap(draw, randomness="different", chunk_size=chunk_size)(x)) == len(x)
    assert distinct(vmap(draw, randomness="same", chunk_size=chunk_size)(x)) == 1
    with pytest.raises(RuntimeError, match="randomness='different'"):
        vmap(draw)(x)


@eager_and_compiled
def test_each_level_has_its_own_randomness(prepare):
    inner = vmap(lambda x: treadle.rand(5), randomness="different")
    draw, x = prepare(vmap(inner, randomness="same")), treadle.ones(2, 3)
    treadle.manual_seed(1)
    expected = [treadle.rand(3, 5).expand(2, 3, 5) for _ in range(3)]
    treadle.manual_seed(1)
    assert_close([draw(x) for _ in range(3)], expected)


def test_randomness_of_a_jacobian():
    def noisy(x):
        return x.sum() * treadle.rand(())

    x = treadle.ones(4)
    assert len(jacfwd(noisy, randomness="same")(x).unique()) == 1
    assert len(jacfwd(noisy, randomness="different")(x).unique()) == 4
    with pytest.raises(RuntimeError, match="random"):
        jacfwd(noisy)(x)
    assert_close(jacfwd(lambda x: F.dropout(x, training=False))(x), treadle.eye(4))


def test_derivatives_allow_branches_and_ignore_an_outer_no_grad():
    def function(x):
        return x * x if x > 0 else -x

    with treadle.no_grad():
        x = treadle.tensor(3.0, requires_grad=True)
        found = [grad(function)(x), jacfwd(function)(x), jacrev(function)(-x)]
    assert found == [6, 6, -1]
    assert not any(x.requires_grad for x in found)


class Cube(treadle.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def test_a_users_own_gradient():
    x = treadle.tensor([1.0, 2.0])
    assert_close(vmap(Cube.apply)(x), x**3)
    for jacobian in (jacrev, jacfwd):
        assert_close(jacobian(Cube.apply)(x), treadle.diag(3 * x * x))


def test_a_compiled_function_within_a_transform():
    compiled, x = treadle.compile(lambda x: x.sin().sum()), treadle.randn(2, 3)
    compiled(x[0]), compiled(x[0])
    assert_close(vmap(grad(compiled))(x), x.cos())
    assert_close(grad(compiled)(x[0]), x[0].cos())
    assert_close(jacfwd(compiled)(x[0]), x[0].cos())


def test_an_empty_batch():
    assert vmap(grad(lambda x: x.softmax(0)[0]))(treadle.ones(0, 3)).shape == (0, 3)


def escape(x):
    kept = []
    vmap(lambda row: kept.append(row) or row)(x)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: vmap(treadle.add)(x, x.T), ValueError, r"one size, got \[2, 3\]"),
        (lambda x: vmap(treadle.add)(x, 1), ValueError, "cannot map over"),
        (lambda x: vmap(treadle.add, (0,))(x, x), ValueError, "structure"),
        (lambda x: vmap(treadle.sin, 2)(x), ValueError, "in_dims has 2"),
        (lambda x: vmap(treadle.sin, None)(x), ValueError, "at least one"),
        (lambda x: vmap(treadle.sin, 0, None)(x), ValueError, "depends on the example"),
        (lambda x: vmap(len)(x), ValueError, "must return tensors"),
        (lambda x: vmap(treadle.sin, randomness="some"), RuntimeError, "one of"),
        (lambda x: vmap(lambda a: a if a[0] else -a)(x), RuntimeError, "a truth test"),
        (lambda x: vmap(lambda a: a[a > 0])(x), RuntimeError, "values of a batched"),
        (lambda x: vmap(lambda a: a.numpy())(x), RuntimeError, "values of a batched"),
        (lambda x: vmap(treadle.zeros(3).add_)(x), RuntimeError, "in place"),
        (lambda x: vmap(lambda a: a.requires_grad_())(x), RuntimeError, "func.grad"),
        (lambda x: vmap(lambda a: a.sum().backward())(x.requires_grad_()), RuntimeError, "func.gr"),
        (lambda x: vmap(lambda i: x[i])(treadle.tensor([[0], [5]])), IndexError, "5"),
        (lambda x: jacfwd(treadle.no_grad(grad(treadle.sum)))(x), NotImplementedError, "no_grad"),
        (escape, RuntimeError, "outside its function"),
        (lambda x: grad(treadle.sin)(x), RuntimeError, "without axes"),
        (lambda x: grad(treadle.sum, 1)(x), RuntimeError, "argnums"),
        (lambda x: grad(treadle.sum)(x.long()), RuntimeError, "floats"),
        (lambda x: grad(treadle.sum, has_aux=True)(x), RuntimeError, "pair"),
        (lambda x: vjp(treadle.sin, x)[1](x.T), RuntimeError, "cotangents"),
        (lambda x: jvp(treadle.sin, x, x), RuntimeError, "tuples"),
        (lambda x: jvp(treadle.ones_like, (x,), (x,), strict=True), RuntimeError, "not depend"),
        (lambda x: jvp(treadle.no_grad(treadle.sin), (x,), (x,)), NotImplementedError, "no_grad"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(treadle.ones(2, 3))
    assert (treadle.rand(2) < 1).all()  # No transform is left in force.


def test_forward_mode_refuses_a_backward_that_leaves_autograd():
    class Doubled(treadle.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: treadle.from_numpy(grad.detach().numpy() * 2))

    x = treadle.ones(3)
    with pytest.raises(NotImplementedError, match="DoubledBackward"):
        treadle.func.jvp(Doubled.apply, (x,), (x,))
