"""Edits through aliases, between forward and backward, give PyTorch's gradients in every tier.

A program is statements separated by semicolons, in two parts. Only the first is ever compiled.
"""

import math
import random
import textwrap

import numpy as np
import pytest
import torch

import treadle
from treadle.compiler import compiled

pytestmark = pytest.mark.filterwarnings("ignore::treadle.compiler.compiled.RetraceWarning")

# What the forward pass does, and what happens between it and the backward pass.
PROGRAMS = [
    ("y = k[:1] * w", "k.data[1] = 5.0"),
    ("y = k * w", "k.data.mul_(3)"),
    ("y = k * w", "k.data += 1"),
    ("y = k * w", "k.data.detach()[0].zero_()"),
    ("y = k * w", "k.data.data.t()[0].fill_(7)"),
    ("y = k * w", "k.data.mul_(3); k.mul_(2)"),
    ("y = k * w", "k.mul_(2); k.data.mul_(3)"),
    ("y = k * w", "k.detach().mul_(2)"),
    ("y = w * w", "w.data.clamp_(0, 1)"),
    ("h = w.tanh(); y = h * h", "h.data.mul_(0.5)"),
    ("h = T.tensor([1.0, 2.0]); y = h * w", "h.data.add_(1)"),
    ("h = T.tensor([1.0, 2.0]); y = h * w", "h.add_(1)"),
    ("y = k.data * w", "k.add_(1)"),
    ("y = k.data * w", "k.data.add_(1)"),
    ("h = k.data; y = h * w", "h.add_(1)"),
    ("h = k.data; y = h[0] * w", "h[1].add_(1)"),
    ("y = d * w", "k.add_(1)"),
    ("y = d * w", "d.add_(1)"),
    ("y = k * w", "d.add_(1)"),
    ("y = k * w", "k.data = k * 3"),
    ("y = k * w", "h = k.clone().mul_(3); k.data = h; h.add_(1)"),
    ("y = k * w", "k.data = k * 3; k.add_(1)"),
    ("h = k + 1; y = h * w", "h.data = k * 5"),
    ("h = w.tanh(); y = h * h", "h.data = k * 5"),
    ("h = w[0]; float(h.detach()[0])", "T.no_grad()(h.add_)(1); y = h * k"),
    ("h = w.tanh(); k[1].add_(h[0].clone()); y = h * k", "pass"),
    ("d = k.detach(); h = d[:]", "d[0].add_(w[1]); y = h * w"),
    ("h = k.t(); k.mul_(2); h.requires_grad_(); y = h * w", "d = h"),
    ("h = w * 2; h.retain_grad(); h[0] = 0.5; y = h * k", "d = h"),
    ("h = w.tanh().clone(); h.retain_grad(); h.mul_(3); y = h * k", "d = h"),
]


def outcomes(library, first, second, prepare=lambda function: function, runs=1):
    """The gradient and the values that each run leaves, or nothing where it refuses."""
    names = {"T": library}
    for name, part in ("first", first), ("second", second):
        body = textwrap.indent(part.replace("; ", "\n"), "    ")
        exec(f"def {name}(w, k, d, h, y):\n{body}\n    return w, k, d, h, y", names)
    forward, found = prepare(names["first"]), []
    for _ in range(runs):
        w = library.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
        k = library.tensor([[1.0, 2.0], [3.0, 4.0]])
        *_, d, _, y = names["second"](*forward(w, k, k.data, None, None))
        try:
            y.sum().backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            found.append([])
        else:
            seen = [
                k,
                *(x.grad for x in (w, d) if x.retains_grad or (x.is_leaf and x.requires_grad)),
            ]
            found.append([value for x in seen for value in x.flatten().tolist()])
    return found


@pytest.fixture(autouse=True)
def quick_tiers(monkeypatch):
    monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)


@pytest.mark.parametrize(("forward", "between"), PROGRAMS)
def test_the_same_gradient_or_error_as_pytorch(forward, between):
    (expected,) = outcomes(torch, forward, between)
    ways = [
        (math.inf, forward, between, lambda function: function),
        (20, forward, between, lambda function: function),
        (20, f"{forward}; float(w.detach().sum())", between, lambda function: function),
        (100, f"{forward}; {between}", "pass", treadle.compile),
        (0, forward, between, treadle.compile),
        (0, f"{forward}; {between}", "pass", treadle.compile),
    ]
    for threshold, first, second, prepare in ways:
        treadle.set_hot_threshold(threshold)
        for found in outcomes(treadle, first, second, prepare, runs=7):
            assert found == pytest.approx(expected, 1e-4), (threshold, first, second)


def test_a_loop_goes_on_after_the_gradient_of_a_leaf_that_was_dropped():
    treadle.set_hot_threshold(20)
    w = treadle.ones(2, requires_grad=True)
    for has_backward in [False] * 5 + [True] * 8:
        y = (treadle.ones(2, requires_grad=True) * w).sum()
        for _ in range(2 * has_backward):
            w.grad = None
            y.backward(retain_graph=True)
            y = y + (w * 3).sum()
        assert y.item() == 2 + 12 * has_backward
    assert w.grad.tolist() == [4, 4]


def test_a_step_that_edits_through_data_skips_its_python_and_counts_no_edit():
    w, k = treadle.ones(2, requires_grad=True), treadle.ones(2)
    counted, uncounted = treadle.compile(lambda: k.add_(1)), treadle.compile(lambda: k.data.add_(1))
    for count in range(1, 5):
        w.grad, y = None, (k * w).sum()
        uncounted()
        y.backward(retain_graph=True)
        assert w.grad.tolist() == [2 * count] * 2
        counted()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
    assert uncounted.explain().skips_python


@pytest.mark.parametrize("is_varying", [False, True])
def test_views_that_are_apart_overlap_or_coincide_in_turn(is_varying):
    def run(library):
        rng, seen = random.Random(0), []
        memory, other = library.arange(16.0) / 16, library.zeros(16)
        w = library.ones(1, requires_grad=True)
        for _ in range(300):
            size = rng.choice([2, 3, 4]) if is_varying else 4
            owners = memory, rng.choice([memory, memory, other]), memory
            a, b, c = (x.narrow(0, rng.choice([0, 2, 4, 8]), size) for x in owners)
            with library.no_grad():
                b.copy_(library.addcmul(w, a, c).sin())
                seen.append((a * w + c * w).sum().item())
        return seen + memory.tolist()

    treadle.set_hot_threshold(10)
    assert run(treadle) == pytest.approx(run(torch), 1e-3)


@pytest.mark.parametrize("shared", [{4}, {0, 1, 2, 3}])
def test_memory_that_numpy_has_only_at_times(shared):
    treadle.set_hot_threshold(10)
    w = treadle.ones(2, requires_grad=True)
    for i in range(40):
        array = np.full(2, i, np.float32)
        x = treadle.from_numpy(array if i % 5 in shared else array.copy())
        y = (x * w).sum()
        array += 100
        z = (w * treadle.from_numpy(array if i % 3 else array + 0)).sum()
        array += 100
        assert (y.item(), z.item()) == (2 * i, 2 * i + 200)
