"""The switches for recording gradients and for detecting anomalies."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle
from tests.modes import eager_and_compiled
from treadle import autograd


@pytest.mark.parametrize(
    "decorator",
    [
        lambda: treadle.no_grad,
        lambda: treadle.no_grad(),
        lambda: treadle.inference_mode,
        lambda: treadle.inference_mode(),
        lambda: treadle.set_grad_enabled(False),
    ],
)
def test_decorators(decorator):
    @decorator()
    def recurse(depth):
        return recurse(depth - 1) if depth else treadle.is_grad_enabled()

    assert treadle.is_grad_enabled()
    assert not recurse(2)
    assert treadle.is_grad_enabled()


def test_blocks_nest_and_survive_exceptions():
    x = treadle.ones(1, requires_grad=True)
    off = treadle.no_grad()
    with pytest.raises(ZeroDivisionError), off, off:
        with treadle.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise ZeroDivisionError
    assert (x * 2).requires_grad


def test_set_grad_enabled_is_also_a_plain_call_and_stays_on_its_thread():
    with treadle.set_grad_enabled(True), ThreadPoolExecutor() as pool:
        treadle.set_grad_enabled(False)
        assert not treadle.is_grad_enabled()
        assert pool.submit(treadle.is_grad_enabled).result()
    assert treadle.is_grad_enabled()


def test_a_generator_does_not_leak_its_mode_while_suspended():
    @treadle.no_grad()
    def modes():
        sent = yield treadle.is_grad_enabled()
        try:
            yield sent, treadle.is_grad_enabled()
        except KeyError:
            yield treadle.is_grad_enabled()

    generator = modes()
    assert (next(generator), treadle.is_grad_enabled()) == (False, True)
    assert generator.send(7) == (7, False)
    assert generator.throw(KeyError()) is False
    generator.close()


def nan_going_forward(x):
    root = (x - 1).sqrt()
    return (root * root).sum()


def nan_going_back(x):
    root = (x * x).sum().sqrt()
    return root * 0 + x.sum()


@eager_and_compiled
@pytest.mark.parametrize("loss", [nan_going_forward, nan_going_back])
def test_anomaly_detection_names_the_line_that_made_a_nan(loss, prepare):
    x = treadle.tensor([2.0, 5.0], requires_grad=True)
    step = prepare(lambda: loss(x).backward())
    line = inspect.getsourcelines(loss)[1] + 1
    with autograd.detect_anomaly():
        step()
        x.grad = None
        x.detach().zero_()
        with pytest.raises(RuntimeError, match=rf"SqrtBackward.*nan.*test_modes\.py:{line}\b"):
            step()
    assert x.grad is None
    step()
    assert x.grad.isnan().all()


def test_a_nan_that_reaches_no_gradient_is_no_anomaly():
    x = treadle.tensor([-1.0, 2.0], requires_grad=True)
    with autograd.set_detect_anomaly(True):
        x.log().where(x > 0, 0).sum().backward()
    assert x.grad.tolist() == [0, 0.5]
    assert not autograd.is_anomaly_enabled()
