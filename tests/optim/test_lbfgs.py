"""L-BFGS against PyTorch's trajectory, on Rosenbrock's valley."""

import numpy as np
import pytest
import torch

import treadle
from tests.modes import eager_and_compiled


def valley(library, prepare=lambda closure: closure, seed=0, **options):
    start = np.random.default_rng(seed).normal(size=6)
    parts = [library.tensor(part, requires_grad=True) for part in (start[:2], start[2:])]
    optimizer = library.optim.LBFGS(parts, **options)

    @prepare
    def closure():
        optimizer.zero_grad()
        x = library.cat(parts)
        loss = (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        return loss.detach()

    return optimizer, closure


@eager_and_compiled
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 1},
        {"lr": 0.5, "max_iter": 4, "history_size": 3},
        {"line_search_fn": "strong_wolfe"},
        {"line_search_fn": "strong_wolfe", "max_iter": 1, "max_eval": 9, "lr": 30},
        {"line_search_fn": "strong_wolfe", "max_iter": 2, "max_eval": 4, "lr": 0.001},
    ],
)
def test_trajectories_match_pytorch(options, prepare):
    ours, our_closure = valley(treadle, prepare, **options)
    theirs, their_closure = valley(torch, **options)
    for _ in range(50):
        expected = theirs.step(their_closure).item()
        assert ours.step(our_closure).item() == pytest.approx(expected, rel=1e-6, abs=1e-9)
    (our_state,), (their_state,) = ours.state.values(), theirs.state.values()
    assert our_state["func_evals"] == their_state["func_evals"]


def test_the_line_search_backs_away_from_nan():
    x = treadle.tensor([3.0], requires_grad=True)
    optimizer = treadle.optim.LBFGS([x], lr=100, line_search_fn="strong_wolfe", max_eval=100)

    def closure():
        optimizer.zero_grad()
        loss = (x - x.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert x.item() == pytest.approx(1, abs=1e-2)


def test_the_whole_step_can_be_compiled():
    losses = []
    for prepare in (lambda step: step, treadle.compile):
        optimizer, closure = valley(treadle)
        prepare(optimizer.step)(closure)
        losses.append(closure().item())
    assert losses[1] == pytest.approx(losses[0])
