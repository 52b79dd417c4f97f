"""Runs a test twice: with `prepare` leaving a function eager, and with it compiling one."""

import pytest

import treadle

eager_and_compiled = pytest.mark.parametrize(
    "prepare",
    [lambda function: function, lambda function: treadle.compile(function)],
    ids=["eager", "compiled"],
)
