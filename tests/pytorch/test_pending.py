"""A pending tensor works wherever a tensor does."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

from tests.pytorch.training import check, network, train
from treadle import pytorch


class Tagged(torch.Tensor):
    pass


NAMES = {"torch": torch, "nn": nn, "F": F, "Tagged": Tagged}


@pytest.mark.parametrize(
    "expression",
    [
        "Tagged(y).as_subclass(torch.Tensor) * isinstance(Tagged(y), Tagged)",
        "torch.Tensor(y)",
        "(y.t() * 2).relu().t().view(-1)",
        "F.dropout(F.dropout(y.t().clone()))",
        "F.dropout(x.t() * y.t()).t().view(-1)",
        "(x.t() * layer.bias[:, None]).t().view(-1)",
        "F.dropout(torch.einsum('ab,ac->cba', y, x))",
        "nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.BatchNorm2d(2), nn.MaxPool2d(2, 1))"
        ".to(memory_format=torch.channels_last)(y.view(1, 1, 3, 4)).permute(0, 2, 3, 1).view(-1)",
        "nn.Conv2d(2, 3, 1)(x.view(1, 2, 3, 2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1)",
        "y.t().clone(memory_format=torch.contiguous_format).view(-1)",
        "(z := y.t().exp() + 1, z.t().view(-1).mul_(2))[0]",
        "F.scaled_dot_product_attention(*[y.view(1, 3, 2, 2).transpose(1, 2)] * 3)"
        ".transpose(1, 2).view(-1)",
        "torch.from_dlpack(torch.to_dlpack(y.detach()))",
        "torch.tensor([y.sum().detach(), y.mean().detach()])",
        "x - y / x + 2**y",
        "x[: y.argmax() % 2 + 1]",
        "F.dropout(y.t())",
        "y @ layer.weight.t() + layer.bias[0]",
        "torch.utils.checkpoint.checkpoint(nn.Dropout(), y, use_reentrant=True)",
        "torch.distributions.Normal(y, layer.bias.exp()).rsample()",
        "nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))(y)",
        "nn.TransformerEncoderLayer(4, 2, 8)(y[None])",
        "torch.randn_like(y.t()) * y.t() + F.gumbel_softmax(y).t()",
        "F.dropout2d(y.view(2, 3, 2, 1))",
    ],
)
def test_a_pending_tensor_serves_as_any_other(expression):
    def program():
        layer, x = nn.Linear(4, 4), torch.randn(3, 4)
        for _ in range(5):
            result = eval(expression, {**NAMES, "layer": layer, "x": x, "y": layer(x).tanh()})
            if result.requires_grad:
                result.square().sum().backward()
        return result.detach(), layer.weight.grad

    assert check(program).recorded


def test_a_pending_tensor_can_be_assigned_to_data():
    def program():
        model, kept = network(), torch.zeros(1)
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        output = model(torch.ones(4)).detach()
        output.item()
        with torch.no_grad():
            kept.data = output
            model[2].weight.data = model[2].weight.data.t()
        return kept, F.linear(torch.ones(1), model[2].weight)

    check(program)


def test_pytorchs_other_modes_keep_their_meaning():
    def program():
        model, x = network(), torch.randn(3, 4)
        with torch.autocast("cpu"):
            low = model(x)
        with torch.inference_mode():
            inferred = model(x).erfc()
        jacobian = torch.func.jacrev(model)(x)
        sparse = torch.eye(3).to_sparse() @ model(x)
        torch.jit.trace(model[2], torch.ones(8))(model[0](x)).sum().backward()
        return low, inferred, jacobian, sparse, [each.grad for each in model.parameters()]

    check(program)


def test_pytorchs_compilers_see_through_the_wrappers():
    model, x = network(), torch.randn(3, 4)
    expected = pytorch.Adapted(model)((x,), {})
    for other in torch.compile(model, backend="eager", fullgraph=True), torch.jit.script(model):
        torch.testing.assert_close(other(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)
