"""Layers through the adapter, and the shorter ways through PyTorch's own code."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

from tests.pytorch.training import check, network, train


def test_layers_that_were_changed_are_called(monkeypatch):
    def program():
        model = network()
        model[0].register_forward_hook(lambda layer, given, output: output * 2)
        model[1].forward = torch.sin
        prune.l1_unstructured(model[2], "weight", 0.5)
        first = train(model, torch.optim.SGD(model.parameters(), 0.1))
        with monkeypatch.context() as patch:
            patch.setattr(nn.Tanh, "forward", lambda self, x: x.cos())
            patch.setattr(F, "linear", lambda x, weight, bias: x @ weight.t() - bias)
            return first, network()(torch.ones(4))

    check(program)


@pytest.mark.parametrize(
    "expression",
    [
        "nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True)",
        "nn.GRU(4, 3, bias=False, batch_first=True)",
        "nn.RNN(4, 3, 2, nonlinearity='relu')",
        "nn.LSTMCell(4, 3)",
        "nn.GRUCell(4, 3, bias=False)",
        "nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)",
    ],
)
def test_layers_that_are_taken_whole(expression):
    def program():
        first, layer = nn.Linear(2, 4), eval(expression)
        for length in [5, 5, 5, 5, 5, 5, 3]:
            x = first(torch.randn(length, 6, 2))
            results = tree_leaves(layer(x[0] if "Cell" in expression else x))
            sum(each.sin().sum() for each in results).backward()
        return results, [each.grad for each in (*first.parameters(), *layer.parameters())]

    assert not check(program).left


def test_sizes_that_vary():
    def program():
        table, layer, head = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True), network()
        model = nn.ModuleList([table, layer, head])
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for step in range(60):
            tokens = torch.randint(9, (3 + step % 7, 3 + step % 4))
            loss = head(F.dropout(layer(table(tokens))[0].mean(1))).square().sum() / len(tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.state_dict()

    assert not check(program).left


def test_a_model_that_begins_outside_any_module_is_taken_after_one_miss():
    def program():
        model, scale = network(), nn.Parameter(torch.zeros(4))
        optimizer = torch.optim.SGD([scale, *model.parameters()], 0.1)
        return train(
            type(
                "Scaled",
                (),
                {"__call__": lambda _, x: model(x * scale.exp()), "state_dict": model.state_dict},
            )(),
            optimizer,
            30,
        )

    assert check(program).left.total() < 8


def test_loader_workers():
    def program():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = TensorDataset(model(torch.randn(64, 4)).detach().repeat(1, 4))
        for (x,) in DataLoader(data, 8, shuffle=True, num_workers=1):
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    check(program)


def test_batches_of_a_tensor_dataset_are_pytorchs():
    def program():
        data = TensorDataset(torch.randn(20, 2, 3), torch.arange(20))
        part, _ = torch.utils.data.random_split(data, [15, 5])
        return [*DataLoader(part, 4, shuffle=True), *DataLoader(data, batch_sampler=[[-1, 0]])]

    check(program)


@pytest.mark.parametrize("is_pending", [False, True])
def test_large_dropout_draws_what_pytorch_would(is_pending):
    def program():
        x = torch.randn(50, 40, requires_grad=True)
        y = nn.Linear(40, 40)(x) if is_pending else x
        results = [nn.Dropout(0.3)(each) for each in (y, y.t(), y[:, ::2], y.expand(2, 50, 40))]
        sum(each.square().sum() for each in results).backward()
        return results, x.grad, nn.Dropout().eval()(y), torch.rand(4)

    check(program)
