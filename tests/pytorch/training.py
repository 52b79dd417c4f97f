"""A small model and its training loop, and the comparison with PyTorch alone."""

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

from treadle import pytorch


def check(program):
    """Runs it on PyTorch alone and through the adapter. Returns the adapter's report."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    adapted = pytorch.Adapted(program)
    torch.testing.assert_close(adapted((), {}), expected, rtol=1e-3, atol=1e-4)
    return adapted.report


def network(middle=None):
    return nn.Sequential(nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 1))


def train(model, optimizer, steps=12, after_backward=lambda: None):
    losses = []
    for _ in range(steps):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :1])
        loss.backward()
        after_backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), optimizer.state_dict()["state"]
