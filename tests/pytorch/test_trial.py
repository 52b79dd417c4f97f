"""Which models are left to PyTorch, and the reasons that the report gives."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import treadle
from tests.pytorch.training import check, network, train
from treadle.pytorch import trial


def test_a_model_with_an_unknown_operation_is_left_to_pytorch():
    def program():
        model = network(nn.Softshrink(0.1))
        return train(model, torch.optim.SGD(model.parameters(), 0.1))

    left = check(program).left
    assert left["softshrink()", "treadle does not run it"] == 3
    assert left["linear()", "a model whose gradients pass through softshrink()"] >= 9


@pytest.mark.parametrize(
    ("width", "reads", "growth", "refusal"),
    [
        (8, 0, 0, trial.SMALL),
        (256, 0, 0, None),
        (256, 2, 0, trial.READ),
        (256, 0, 1, trial.RESIZED),
        (1024, 2, 1, None),
    ],
)
def test_a_model_is_kept_only_if_that_is_quicker(width, reads, growth, refusal, monkeypatch):
    def program():
        model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1))
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.001), []
        for step in range(trial.PASSES + 3):
            loss = model(torch.randn(128 + growth * step, 64)).t().square().mean()
            for _ in range(reads):
                seen.append((loss := loss * 0.5).item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return seen, model.state_dict()

    monkeypatch.undo()
    treadle.set_hot_threshold(1000)
    assert {cause for _, cause in check(program).left} == {refusal} - {None}
