"""Autograd's rarer uses give the same results on NumPy alone, deferred, and under `compile`."""

import math

import numpy as np
import pytest

import treadle
from tests.capture.replay import assert_same, snapshot


def hook_after_its_consumer(w, x):
    def forward():
        hidden = (x * w / 10).tanh()
        output = hidden * 3
        hidden.register_hook(lambda grad: grad * 2)
        return output

    loss = forward().sum()
    loss.item()
    loss.backward()
    return w.grad


def gradient_at_a_spent_node(w, x):
    hidden = x * w
    output = hidden * 2
    hidden.sum().backward()
    output.sum().item()
    return treadle.autograd.grad(output.sum(), hidden)


def write_through_an_older_view(w, x):
    hidden = x * w
    view = hidden.view(2, 2)
    view.sum().item()
    flat = hidden.reshape(-1)
    view[0] = x[1]
    flat.sum().backward()
    return w.grad


def retained_view_of_a_written_base(w, x):
    hidden = x * w
    row = hidden[0]
    row.retain_grad()
    hidden.mul_(2)
    row.sum().backward()
    return row.grad


def caught_factorisation(w, x):
    try:
        return treadle.linalg.cholesky(w * treadle.eye(2) * x[0, 0])
    except RuntimeError:
        return w * 0


@pytest.mark.parametrize(
    "program",
    [
        hook_after_its_consumer,
        gradient_at_a_spent_node,
        write_through_an_older_view,
        retained_view_of_a_written_base,
        caught_factorisation,
    ],
)
def test_the_three_ways_agree(program):
    def run(function, calls):
        treadle.set_hot_threshold(calls)
        w, seen = treadle.nn.Parameter(treadle.ones(2, 2)), []
        for i in range(12):
            w.grad = None
            seen.append(snapshot(function(w, treadle.full((2, 2), 9.5 - i))))
        return seen

    threshold = treadle.get_hot_threshold()
    try:
        expected = run(program, math.inf)
        assert_same(run(program, 20), expected)
        assert_same(run(treadle.compile(program), 20), expected)
    finally:
        treadle.set_hot_threshold(threshold)


def test_an_in_place_view_of_a_saved_tensor_is_an_edit():
    x = treadle.ones(2, 2)
    loss = (x * treadle.ones(2, 2, requires_grad=True)).sum()
    x.t_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_check_that_is_compiled_during_a_proof():
    table, rows = treadle.arange(5.0), np.arange(3_000_000) % 5
    total = treadle.compile(lambda rows: table[rows * 1].sum(), fullgraph=True)
    assert total(rows).item() == total(rows).item() == 6_000_000


def test_arrays_of_text_and_arrays_on_an_object_stay_arrays():
    class Running:
        def __init__(self):
            self.mean = np.zeros(2, np.float32)

    @treadle.compile
    def update(running, batch):
        running.mean = running.mean + batch["x"]

    running = Running()
    for _ in range(3):
        update(running, {"x": np.ones(2, np.float32), "id": np.array(["a", "b"])})
    assert type(running.mean) is np.ndarray and running.mean.tolist() == [3, 3]
