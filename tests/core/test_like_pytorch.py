"""Short programs that must do the same with `T` as PyTorch and as treadle.

Each is statements separated by semicolons. The last is an expression, whose values are compared.
"""

import copy
import math
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import treadle
from tests.op_db import assert_agrees


def programs(*, raising):
    """Pairs of a program and whether to compile it."""
    ways = [False]
    for line in Path(__file__).with_name("programs.txt").read_text().splitlines():
        if line.startswith("#"):
            ways = [False, True] if line.endswith("*") else [False]
        elif line and line.startswith("!") == raising:
            yield from ((line.removeprefix("! "), compiled) for compiled in ways)


def run(library, program, compiled=False):
    def data(values, requires_grad=False):
        # From an array, so that the compiler cannot fold it as a constant.
        return library.tensor(np.array(values, np.float32), requires_grad=requires_grad)

    def grad(y, x):
        return library.autograd.grad(y.sum(), x, create_graph=True)[0]

    def execute(x, i):
        names = {"T": library, "x": x, "i": i, "data": data, "grad": grad}
        names["leaf"] = lambda values: data(values, requires_grad=True)
        names |= {"np": np, "copy": copy, "pickle": pickle, "inf": math.inf, "nan": math.nan}
        *statements, last = program.split("; ")
        exec("\n".join(statements), names)
        return eval(last, names)

    function = treadle.compile(execute) if compiled else execute
    return function(library.arange(12.0).view(3, 4), library.arange(3))


@pytest.mark.parametrize(("program", "compiled"), list(programs(raising=False)))
def test_same_results(program, compiled):
    with warnings.catch_warnings(action="ignore"):
        expected = tree_leaves(run(torch, program))
    with warnings.catch_warnings(action="error"):
        actual = tree_leaves(run(treadle, program, compiled))
    assert len(actual) == len(expected)
    for position, pair in enumerate(zip(actual, expected)):
        assert_agrees(*pair, f"result {position}")


@pytest.mark.parametrize(("program", "compiled"), list(programs(raising=True)))
def test_same_type_of_error(program, compiled):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        run(torch, f"{program}; None")
    with pytest.raises(expected.type) as actual:
        run(treadle, f"{program}; None", compiled)
    assert "cannot replay" not in str(actual.value)
