"""What is passed to a compiled function may differ from call to call."""

import collections
import dataclasses
import math

import numpy as np
import pytest

import treadle
from tests.capture.replay import replays, training_step
from treadle import nn, optim
from treadle.compiler.cpu.program import Program


class Plain:
    value = 0


@pytest.mark.filterwarnings("ignore::treadle.compiler.compiled.RetraceWarning")
@replays()
def test_arguments_that_are_equal_but_not_alike(compile):
    function = compile(lambda x, a, both=False: (x * a, 1 / (x * a).float()) if both else x * a)
    for a in (1, True, 1.0, 0.0, -0.0, np.float32(2), np.float64(3), np.int64(4)):
        yield function(treadle.arange(1, 3), a), function(treadle.arange(1, 3), both=True, a=a)


@replays(traces=2)
def test_float_arithmetic_is_pythons(compile):
    @compile
    def function(x, a):
        assert isinstance(a, float)
        b = np.exp(-a) * 2 ** (a % 1) if a > 0.5 else abs(-a) / 3
        return x * b + max(a, 0.5), b, treadle.tensor([a, 1.0]), treadle.full((2,), a)

    for a in (0.1, 0.7, 0.2, 0.9, 1.3, -4.0):
        yield function(treadle.ones(2), a)


@replays()
def test_a_float_that_python_looks_at(compile):
    function = compile(lambda x, a: (x[: int(a)] * math.exp(a), f"{a:.1f}", (a - 2) ** 0.5))
    for a in (2.5, 3.5, 1.5, 2.5):
        yield function(treadle.ones(4), a)


def test_constants_keep_their_bits():
    function = treadle.compile(lambda x, a: (x * (1 / 7), x * a))
    for result in function(treadle.ones(1), 1 / 7):
        assert result.numpy().view(np.uint32)[0] == 0x3E124925


@dataclasses.dataclass
class Batch:
    x: treadle.Tensor
    weight: float


Pair = collections.namedtuple("Pair", "first second")


@replays(traces=2)  # The second finds that a float varies.
def test_trees_of_arguments_and_results(compile):
    @compile
    def function(tree, batch, *, pair):
        total = tree["a"][0] + tree["a"][1] * batch.x * batch.weight
        scaled = Batch(total, batch.weight * 2)
        return {"pair": Pair(total, None), "all": [pair, "text", 3]}, scaled

    for i in range(4):
        x, y, z = treadle.randn(3, 2)
        tree, batch = function({"a": [x, y]}, Batch(z, i / 3), pair=Pair(x + 1, (5, None)))
        yield tree, vars(batch)


@replays(traces=3)
def test_a_new_object_for_each_batch(compile):
    function = compile(lambda batch: batch.value * 2)
    for _ in range(6):
        batch = Plain()
        batch.value = treadle.randn(2)
        yield function(batch)


def test_numpy_arguments_of_any_layout():
    function = treadle.compile(lambda x: treadle.from_numpy(x) * 2)
    array = np.arange(12.0).reshape(3, 4)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(3, 4)
    for x in (array, array[::-1], array[:, ::2], array.T, unaligned, array[:0]) * 2:
        np.testing.assert_array_equal(function(x).numpy(), x * 2, strict=True)


def test_new_floats_and_short_batches_build_nothing_more(monkeypatch):
    built, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: built.append(build(*args)))
    model = nn.Linear(3, 1)
    step = training_step(model, optim.Adam(model.parameters()))
    function = treadle.compile(lambda x, scale: step(x * scale, x[:, :1]))
    for i in range(10_000):
        function(treadle.ones(8 if i % 5 else 3, 3), i / 10_000)
    # Each size is recorded before and after the float varies. The short batch's first is not hot.
    assert (function.trace_count, len(built)) == (4, 3)


def test_a_slice_of_a_compiled_sequence_is_an_ordinary_one():
    model = treadle.nn.Sequential(treadle.nn.Linear(4, 8), treadle.nn.Linear(8, 3))
    assert treadle.compile(model)[:1](treadle.ones(4)).shape == (8,)
