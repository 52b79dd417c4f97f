"""Short programs that must do the same with `T` as PyTorch and as treadle: equal results, or
the same type of error. Each is statements separated by semicolons, of which the last is compared.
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

LINES = Path(__file__).with_name("programs.txt").read_text().splitlines()
PROGRAMS = [line for line in LINES if line and not line.startswith("#")]


def run(library, program):
    def grad(y, x):
        return library.autograd.grad(y.sum(), x, create_graph=True)[0]

    names = {
        "T": library,
        "x": library.arange(12.0).view(3, 4),
        "i": library.arange(3),
        "leaf": lambda values: library.tensor(values, requires_grad=True),
        "grad": grad,
        **{"np": np, "copy": copy, "pickle": pickle, "inf": math.inf, "nan": math.nan},
    }
    *statements, last = program.split("; ")
    exec("\n".join(statements), names)
    return eval(last, names)


@pytest.mark.parametrize("program", [x for x in PROGRAMS if not x.startswith("!")])
def test_same_results(program):
    with warnings.catch_warnings(action="ignore"):
        expected = tree_leaves(run(torch, program))
    with warnings.catch_warnings(action="error"):
        actual = tree_leaves(run(treadle, program))
    assert len(actual) == len(expected)
    for position, pair in enumerate(zip(actual, expected)):
        assert_agrees(*pair, f"result {position}")


@pytest.mark.parametrize("program", [x.removeprefix("! ") for x in PROGRAMS if x.startswith("!")])
def test_same_type_of_error(program):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        run(torch, f"{program}; None")
    with pytest.raises(expected.type):
        run(treadle, f"{program}; None")
