"""A long Python loop is rolled up into native loops, and gives what it gives unrolled."""

import math
import random

import numpy as np
import pytest

import treadle
import treadle.nn.functional as F
from tests.capture.replay import assert_same, snapshot
from tests.capture.resizing import hot_threshold
from treadle import nn
from treadle.compiler import compiled, costs
from treadle.compiler.capture import running
from treadle.compiler.looping import periods, rolling
from treadle.compiler.looping.loop import Loop

STEPS, ROWS, WIDTH = 24, 3, 4


@pytest.fixture
def graphs(monkeypatch):
    """The largest graph of each function, once rolled. Short loops count as long ones."""
    monkeypatch.setattr(rolling, "FEWEST_TRIPS", 8)
    monkeypatch.setattr(rolling, "FEWEST_NODES", 60)
    monkeypatch.setattr(periods, "LONGEST_PERIOD", 70)
    found = []
    monkeypatch.setattr(running, "rolled", lambda x: found.append(rolling.rolled(x)) or found[-1])
    return found


def loops_in(graphs):
    return sum(type(node.primitive) is Loop for graph in graphs for node in graph.nodes)


def last_state(layers, x):
    h = x.new_zeros(ROWS, WIDTH)
    for t in range(len(x)):
        h = (layers[0](x[t]) + layers[1](h)).tanh()
    return h


def every_state(layers, x):
    h, states = x[0], []
    for row in x.transpose(0, 1).unbind(1):
        states.append(h := (layers[0](h) + row).relu() / 2)
    return treadle.stack(states, 1)


def backward_in_time(layers, x):
    h, total = x[-1], 0
    for t in reversed(range(len(x))):
        h = layers[0](h).sin() + x[t] * (t / STEPS)
        total = total + h.square().mean()
    return total


def two_layers(layers, x):
    states = [x[0], x[1]]
    for row in x:
        for i, layer in enumerate(layers):
            row = states[i] = layer(states[i] + row).tanh()
    return states[1]


def two_steps_back(layers, x):
    older, newer = x[0], x[1]
    for _ in range(len(x)):
        older, newer = newer, (layers[0](newer) + older).tanh()
    return newer


def with_dropout_and_checks(layers, x):
    h, labels, total = x[0], (x[..., 0] > 0).long(), 0
    for t in range(len(x)):
        h = F.dropout(layers[0](h + x[t]).tanh(), 0.25)
        total = total + F.cross_entropy(h, labels[t])
    return total


def written_to_a_buffer(layers, x):
    h, buffer = x[0], treadle.zeros_like(x)
    for t in range(len(x)):
        buffer[t] = h = layers[0](h - x[t]).sigmoid()
    return buffer


def random_cell(seed):
    def cell(layers, x):
        values = [x[0], x[1], x[2]]
        for t in range(len(x)):
            choices, new = random.Random(seed), [*values, x[t], x[len(x) - 1 - t]]
            for _ in range(4):
                a, b = choices.choice(new[-3:]), choices.choice(new)
                options = a * b, layers[0](a), a.where(b > 0, -b), a - b.mean(0), b.flip(1) + a
                new.append(choices.choice(options).tanh())
            values = [new[-1], *choices.sample(new[:-1], 2)]
        return treadle.stack(values)

    cell.__name__ = f"random_cell_{seed}"
    return cell


def results_and_gradients(program, prepare, needs_input_gradient, calls=1):
    treadle.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, dtype=treadle.float64) for _ in range(2)]
    x = treadle.randn(STEPS, ROWS, WIDTH, dtype=treadle.float64, requires_grad=needs_input_gradient)
    inputs = [layers[0].weight, layers[0].bias, layers[1].weight, *[x] * needs_input_gradient]

    @prepare
    def step(x):
        result = program(layers, x)
        loss = result.cos().sum() + layers[0].weight.sum()
        return result.detach(), treadle.autograd.grad(loss, inputs, allow_unused=True)

    return [snapshot(step(x)) for _ in range(calls)], step


def expected(program, needs_input_gradient, calls=1):
    with hot_threshold(math.inf):
        return results_and_gradients(program, lambda x: x, needs_input_gradient, calls)[0]


CELLS = [last_state, every_state, backward_in_time, two_layers, written_to_a_buffer]
ODD_CELLS = [two_steps_back, with_dropout_and_checks, *map(random_cell, range(8))]


@pytest.mark.parametrize("needs_input_gradient", [False, True])
@pytest.mark.parametrize("program", CELLS + ODD_CELLS, ids=lambda x: x.__name__)
def test_rolling_keeps_the_values(program, needs_input_gradient, graphs, monkeypatch):
    monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)
    found, _ = results_and_gradients(program, treadle.compile, needs_input_gradient)
    assert_same(found, expected(program, needs_input_gradient))
    assert loops_in(graphs) or program not in CELLS or needs_input_gradient


def test_both_passes_run_as_native_loops_until_unrolling_has_paid(graphs, monkeypatch):
    monkeypatch.setattr(costs, "RUNS_BEFORE_UNROLLING", 3)
    fills, fill = [], Loop.fill
    monkeypatch.setattr(Loop, "fill", lambda *args: fills.append(fill(*args)))
    found, step = results_and_gradients(last_state, treadle.compile, False, calls=7)
    assert_same(found, expected(last_state, False, calls=7))
    assert (loops_in(graphs), len(fills), step.trace_count) == (2, 2 * 3, 1)


def test_the_code_does_not_grow_with_the_length(graphs):
    cell = nn.LSTMCell(2, 3)

    def step(x):
        state = None
        for row in x:
            state = cell(row, state)
        return treadle.autograd.grad(state[0].sum(), cell.weight_hh)

    for length in (30, 60):
        assert np.isfinite(treadle.compile(step)(treadle.ones(length, 1, 2))[0].numpy()).all()
    assert len(graphs[0].nodes) == len(graphs[1].nodes)
