"""`torch.distributions` draws and raises as it does without the adapter."""

import math

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributions import Categorical

from tests.pytorch.training import check
from treadle import pytorch


def test_a_failed_validation_raises():
    def program():
        scale = nn.Parameter(torch.ones(2))
        for sign in [1.0] * 12 + [-1.0]:
            torch.distributions.Normal(0, scale * torch.tensor(sign), True).entropy().sum().item()

    with pytest.raises(ValueError, match="distribution"):
        pytorch.Adapted(program)((), {})


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return [type(error) is ValueError]


@pytest.mark.parametrize("shape", [(3,), (1, 2), (2, 3, 4), (2, 20), (70, 2), (0, 2), ()])
@pytest.mark.parametrize("name", ["probs", "logits"])
def test_categorical(name, shape):
    def use(weights, **options):
        choices = Categorical(**{name: weights}, **options)
        drawn = choices.sample()
        values = (
            drawn,
            drawn + 2,
            drawn - 1,
            drawn + 0.5,
            drawn.float(),
            drawn.expand(2, *drawn.shape),
        )
        found = [outcome(choices.log_prob, value) for value in values]
        (grad,) = torch.autograd.grad(found[0].sum(), weights)
        return drawn, choices.sample((2,)), found, grad, "_validate_args" in vars(choices)

    def program():
        found = []
        for first in 0.5, 0, -0.1, math.nan, math.inf:
            weights = torch.rand(shape) + 0.2
            weights.view(-1)[:1] = first
            weights.requires_grad_()
            found += outcome(use, weights), outcome(use, weights, validate_args=False)
        return found, torch.rand(4)

    check(program)
