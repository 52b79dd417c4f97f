"""Runs a test twice: with `prepare` leaving a function eager, and with it compiling one."""

import pytest

import treadle

eager_and_compiled = pytest.mark.parametrize(
    "prepare",
    [lambda function: function, lambda function: treadle.compile(function)],
    ids=["eager", "compiled"],
)


def assert_never_retraced(step):
    """The first call, which creates an optimizer's state, may have a trace of its own."""
    assert getattr(step, "trace_count", 0) <= 2
