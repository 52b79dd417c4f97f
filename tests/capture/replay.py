"""The harness: a program must show the same things with `treadle.compile` as without it."""

import numpy as np

import treadle
from treadle import Tensor


def snapshot(value):
    """What can be seen of a value now, in a form that later writes do not change."""
    if isinstance(value, Tensor):
        return type(value), value.requires_grad, value.is_leaf, value.detach().numpy().copy()
    if isinstance(value, dict):
        return type(value), [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [snapshot(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, strict=True)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif isinstance(expected, float):  # An `item()` in float64: kernels fuse multiply and add.
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    else:
        assert repr(found) == repr(expected)


def replays(traces=None):
    """Makes a test of a generator that takes `compile`, and yields what it sees along the way.

    `traces` is the most that its compiled functions may be traced, in all.
    """

    def decorate(program):
        def test():
            functions = []

            def compile(function):
                functions.append(treadle.compile(function))
                return functions[-1]

            runs = []
            for mode in (lambda function: function, compile):
                treadle.manual_seed(0)
                runs.append([snapshot(seen) for seen in program(mode)])
            assert runs[0] and functions
            assert_same(runs[1], runs[0])
            if traces is not None:
                assert sum(function.trace_count for function in functions) <= traces

        return test

    return decorate


def training_step(model, optimizer, loss_function=treadle.nn.functional.mse_loss):
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_function(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def grads(model):
    return [parameter.grad for parameter in model.parameters()]
