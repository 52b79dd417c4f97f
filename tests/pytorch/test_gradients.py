"""Gradients that cross between treadle's autograd graph and PyTorch's."""

import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import treadle
from tests.pytorch.training import check, network, train


def test_a_freed_graph_raises_even_where_no_gradient_arrives():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    def program():
        y = network()(torch.ones(4))
        stopped = Stop.apply(y)
        y.backward()
        stopped.backward()

    for run in program, treadle.compile(program):
        with pytest.raises(RuntimeError, match="second time"):
            run()


def test_hooks_see_every_gradient():
    def program():
        model, seen = network(), []
        model[0].weight.register_hook(lambda grad: grad * 2)
        model[0].bias.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
        first = train(model, torch.optim.SGD(model.parameters(), 0.1))
        model[2].register_full_backward_hook(lambda _, given, __: seen.append(given[0].clone()))
        return copy.deepcopy(first), train(model, torch.optim.SGD(model.parameters(), 0.1)), seen

    check(program)


@pytest.mark.parametrize("inputs", ["leaves", "views", "the base of views"])
def test_derivatives_by_the_inputs(inputs):
    def program():
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            both = torch.rand(5, 2, requires_grad=True)
            x, t = (each.detach().requires_grad_() for each in both.split(1, 1))
            if inputs != "leaves":
                x, t = both[:, :1], both[:, 1:]
            by = both if inputs == "the base of views" else x
            u = model(torch.cat([x, t], 1)) * x
            (slope,) = torch.autograd.grad(u, by, torch.ones_like(u), create_graph=True)
            optimizer.zero_grad()
            slope.square().mean().backward()
            optimizer.step()
        return model.state_dict(), both.grad, t.grad if inputs == "leaves" else None

    left = check(program).left["grad()", "an autograd graph that is PyTorch's"]
    assert (left <= 1) == (inputs != "the base of views")


def test_batched_gradients_and_other_compilers():
    def program():
        first, model, x = network(), network(), torch.randn(4, requires_grad=True)
        y = first(x) * x
        rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.eye(4))
        batched = torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)
        torch.compile(model, backend="eager")(first(x) * x).sum().backward()
        return rows, batched, [each.grad for each in (*first.parameters(), *model.parameters())]

    check(program)
    check(program)  # PyTorch's own run now goes through the wrappers too.
