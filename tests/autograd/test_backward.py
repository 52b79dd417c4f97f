"""The backward loop: order, accumulation, ownership of gradients, and stale saved tensors."""

import gc
import weakref

import numpy as np
import pytest

import treadle
from tests.modes import eager_and_compiled
from treadle import autograd, optim
from treadle.core.dispatch import custom_gradient
from treadle.core.primitives import Saving


def leaf(values):
    return treadle.tensor(values, requires_grad=True)


@eager_and_compiled
def test_a_loss_of_second_derivatives_reaches_the_weights(prepare):
    w = leaf(2.0)

    @prepare
    def step(x):
        w.grad = None
        x = x.detach().requires_grad_()
        (slope,) = autograd.grad(w * x**3, x, create_graph=True)
        (bend,) = autograd.grad(slope, x, create_graph=True)
        bend.square().backward()
        return slope.detach(), bend.detach()

    for _ in range(4):
        slope, bend = step(treadle.tensor(3.0))
        assert (slope.item(), bend.item(), w.grad.item()) == pytest.approx((54, 36, 1296))


def test_derivatives_of_any_order():
    x = leaf(0.5)
    y = (2 * x).exp()
    for order in range(1, 7):
        (y,) = autograd.grad(y, x, create_graph=True)
        assert y.item() == pytest.approx(2**order * np.e)


def test_a_shared_node_and_repeated_passes():
    x = leaf(3.0)
    h = x * x
    y = h * h + h
    y.backward(retain_graph=True)
    assert x.grad.item() == 114
    y.backward()
    assert x.grad.item() == 228
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    assert x.grad.item() == 228


@pytest.mark.parametrize(
    "once",
    [
        lambda x: x.float(),
        lambda x: x[:, :1].t(),
        lambda x: treadle.cat([x, x - 1]),
        lambda x: (2 * x).mean(0),
        lambda x: x.repeat(2, 1).reshape(-1).clone(),
    ],
)
def test_operations_that_save_nothing_can_be_passed_through_again(once):
    x = leaf(np.ones((2, 3)))
    shared = once(x)
    shared.square().sum().backward()
    first = x.grad.clone()
    shared.square().sum().backward()
    assert treadle.equal(x.grad, 2 * first)


def test_a_deep_graph_overflows_no_stack():
    y = x = leaf(0.0)
    one = treadle.tensor(1.0)
    for _ in range(100_000):
        y = y + one
    y.backward()
    del y
    assert x.grad.item() == 1


@pytest.mark.parametrize(
    "edit",
    [lambda y: y[:1].mul_(2), lambda y: y.detach().zero_(), lambda y: y.view(2, 1).t().add_(1)],
)
def test_editing_a_saved_tensor_raises(edit):
    y = leaf([1.0, 2.0]).exp()
    total = y.sum()
    edit(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@eager_and_compiled
def test_an_optimizer_step_between_forward_and_backward_raises(prepare):
    w = leaf([1.0, 2.0])
    optimizer = optim.SGD([w], lr=0.1)
    step = prepare(lambda: optimizer.step())
    w.grad = treadle.ones(2)
    for _ in range(4):
        loss = (w * w).sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: (a + b) * 2,
        lambda a, b: (a.t() + b.t()).t() * 2,
        lambda a, b: (a + b).view(1, 2, 3).mul(2).view(2, 3),
        lambda a, b: treadle.cat([a, b])[1:3],
        lambda a, b: a * b.sum(),
    ],
)
def test_each_gradient_has_contiguous_memory_of_its_own(function):
    a, b, seed = leaf(np.ones((2, 3))), leaf(np.ones((2, 3))), treadle.ones(2, 3).double()
    seen = []
    result = function(a, b)
    result.register_hook(seen.append)
    result.backward(seed)
    arrays = [tensor.numpy() for tensor in (a.grad, b.grad, seed, *seen)]
    for i, array in enumerate(arrays[:2]):
        assert array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[i + 1 :])


def test_a_gradient_that_a_hook_kept_is_not_edited_later():
    x, seen = leaf([1.0]), []
    x.register_hook(seen.append)
    for _ in range(2):
        (x * 3).sum().backward()
    assert [grad.item() for grad in seen] == [3, 3]
    assert x.grad.item() == 6


def test_backward_frees_saved_tensors_without_the_cycle_collector():
    gc.disable()
    try:
        hidden = leaf([1.0]).exp()
        reference = weakref.ref(hidden)
        loss = hidden.sin().sum()
        del hidden
        assert reference() is not None
        loss.backward()
        assert reference() is None
    finally:
        gc.enable()


def test_backward_to_chosen_inputs():
    a, b = leaf(2.0), leaf(3.0)
    product = a * b
    autograd.backward([product * 5, a * 1], [None, treadle.tensor(10.0)], inputs=[a, product])
    assert (a.grad.item(), b.grad, product.grad.item()) == (25, None, 5)


def test_a_leaf_frozen_after_the_forward_pass_gets_no_gradient():
    a, b = leaf(2.0), leaf(3.0)
    loss = a * b
    a.requires_grad_(False)
    loss.backward()
    assert (a.grad, b.grad.item()) == (None, 2)


def test_grad_of_an_unused_input():
    a, b = leaf(2.0), leaf([3.0])
    with pytest.raises(RuntimeError, match="input 1 appears to not have been used"):
        autograd.grad(a * a, [a, b])
    assert autograd.grad(a * a, [a, b], allow_unused=True)[1] is None
    assert autograd.grad(a * a, [a, b], materialize_grads=True)[1].tolist() == [0]
    assert a.grad is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y: y.backward(), RuntimeError, "scalar outputs"),
        (lambda y: y.backward(treadle.ones(3)), RuntimeError, r"\[3\].*\[2\]"),
        (lambda y: y.backward([1, 1]), TypeError, "must be a tensor"),
        (lambda y: y.detach().sum().backward(), RuntimeError, "does not require grad"),
        (lambda y: y.sum().backward(inputs=[]), RuntimeError, "cannot be empty"),
        (lambda y: autograd.grad(y, y, [y, y]), RuntimeError, "1 tensors and 2 gradients"),
        (lambda y: y.detach().register_hook(print), RuntimeError, "does not require grad"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(leaf([1.0, 2.0]) * 2)


@eager_and_compiled
def test_hooks_run_in_order_and_replace_the_gradient(prepare):
    x = leaf([1.0])
    handle = x.register_hook(lambda grad: grad * 10)

    @prepare
    def gradients():
        x.grad = None
        y = x * 2
        y.retain_grad()
        y.register_hook(lambda grad: grad + 1)
        y.register_hook(lambda grad: grad * 3)
        y.sum().backward()
        return y.grad

    for _ in range(2):
        assert (gradients().item(), x.grad.item()) == (6, 120)
    handle.remove()
    assert (gradients().item(), x.grad.item()) == (6, 12)


def test_a_hook_may_not_change_the_shape():
    x = leaf([1.0, 2.0])
    x.register_hook(lambda grad: grad[:1])
    with pytest.raises(RuntimeError, match="changed the shape"):
        x.sum().backward()


def test_a_retained_gradient_follows_an_in_place_change():
    x = leaf([1.0])
    y = x * 2
    assert not y.retains_grad
    y.retain_grad()
    y.mul_(5)
    (y * 3).sum().backward()
    assert (y.retains_grad, y.grad.item(), x.grad.item()) == (True, 3, 30)


def test_a_saved_tensor_is_checked_wherever_the_pullback_keeps_it():
    def vjp(result, x, factor):
        held = [factor]
        return [Saving(held, lambda grad: grad * held[0]), None]

    x, factor = treadle.ones(2, requires_grad=True), treadle.ones(2)
    y = custom_gradient(vjp)(lambda x, factor: x * factor)(x, factor)
    factor.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
